import subprocess
import sys

# In a process of its own, whose heap no other test has used. Every other piece stays, so the heap cannot shrink.
HOLES = """
import psutil
from stoker_core.host import return_freed_memory

pieces = [b"x" * 2**16 + bytes([number % 256]) for number in range(1024)]
del pieces[::2]
before = psutil.Process().memory_info().rss
return_freed_memory()
print(before - psutil.Process().memory_info().rss)
"""


def test_holes_in_the_heap_go_back_to_the_kernel():
    returned_bytes = int(subprocess.run([sys.executable, "-c", HOLES], capture_output=True, check=True).stdout)
    assert returned_bytes > 24 * 2**20  # of 32, less the pages that a hole shares with its neighbours
