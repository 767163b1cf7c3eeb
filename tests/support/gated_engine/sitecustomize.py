"""On PYTHONPATH, this lets a test hold a real worker between steps, and see its reads through Mooncake.

While the folder `$STOKER_TEST_GATES/PID` exists, each step waits for a file named `step` there, and takes it.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

if "stoker_engine" in sys.orig_argv:
    from stoker_core.serving import watchdog
    from stoker_engine.runner import Runner
    from stoker_engine.transfer.mooncake import MooncakeEngine

    _execute, _read, _folder = Runner.execute, MooncakeEngine.read, Path(os.environ["STOKER_TEST_GATES"])
    _gate = _folder / str(os.getpid())

    def execute(runner, plan):
        while _gate.exists():
            with suppress(FileNotFoundError):
                (_gate / "step").unlink()
                break
            time.sleep(0.05)
        return _execute(runner, plan)

    def read(*arguments):
        (_folder / "mooncake").touch()
        return _read(*arguments)

    Runner.execute, MooncakeEngine.read = execute, read
    watchdog.STALL_AFTER_S = 600.0  # a held worker is not to be restarted
