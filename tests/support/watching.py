"""`stoker watch`, with no console."""

import select
import subprocess
from contextlib import contextmanager

from support.fleet import DEADLINE_S, Family, Fleet


@contextmanager
def watching(state_dir, *arguments):
    """It must stop cleanly, and leave nothing behind."""
    with Family() as family:
        process = family.start("watch", "--headless", "--state-dir", state_dir, *arguments, stdout=subprocess.PIPE)
        assert select.select([process.stdout], [], [], DEADLINE_S)[0]
        word, _, url = process.stdout.readline().strip().partition(" ")
        assert word == "ready"
        yield Fleet(state_dir / "fleet.toml", family, url, process)
        process.terminate()
        process.communicate(timeout=DEADLINE_S)
        assert (process.returncode, family.members()) == (0, [])


def id_of(server):
    return f"localhost-{server.url.rpartition(':')[2]}"
