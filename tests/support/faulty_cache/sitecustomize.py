"""On PYTHONPATH, this gives real workers a bug that leaks leases, or a small volume.

While the file $STOKER_TEST_LEAKY is there, a lease that is granted is never released and never expires; it is overdue
after 2 s. The folder $STOKER_TEST_VOLUME holds at most $STOKER_TEST_VOLUME_BYTES.
"""

import os
import sys
import time
from pathlib import Path


def leak_leases(switch):
    from stoker_core.scheduling import leases
    from stoker_engine.runner import Runner

    grant, release, expire, execute = leases.Leases.grant, leases.Leases.release, leases.Leases.expire, Runner.execute
    stuck = set()

    def grant_for_ever(self, lease_id, *arguments):
        if switch.exists():
            stuck.add(lease_id)
        grant(self, lease_id, *arguments)

    def execute_slowly(runner, plan):
        time.sleep(0.005)  # so that streams last until they are aborted
        return execute(runner, plan)

    leases.LEASE_S = 2.0
    leases.Leases.grant = grant_for_ever
    leases.Leases.release = lambda self, lease_id: None if lease_id in stuck else release(self, lease_id)
    leases.Leases.expire = lambda self, now_s: [] if any(each in self for each in stuck) else expire(self, now_s)
    Runner.execute = execute_slowly


if "stoker_engine" in sys.orig_argv:
    import small_volume

    if _switch := os.environ.get("STOKER_TEST_LEAKY"):
        leak_leases(Path(_switch))
    if _volume := os.environ.get("STOKER_TEST_VOLUME"):
        small_volume.limit(_volume, lambda: int(os.environ["STOKER_TEST_VOLUME_BYTES"]))
