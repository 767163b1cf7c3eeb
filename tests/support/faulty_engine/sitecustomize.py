"""On PYTHONPATH, this makes a real worker's steps slow, stuck or fatal, as files in $STOKER_TEST_FAULTS say."""

import os
import signal
import sys
import time
from pathlib import Path

POISON = [255] * 20

if "stoker_engine" in sys.orig_argv:
    from stoker_engine.runner import Runner

    _execute, _faults = Runner.execute, Path(os.environ["STOKER_TEST_FAULTS"])

    def execute(runner, plan):
        while (_faults / f"stuck-{os.getpid()}").exists():
            time.sleep(0.05)
        if any(joined.token_ids[: len(POISON)] == POISON for joined in plan.joined):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)  # so that streams last
        return _execute(runner, plan)

    Runner.execute = execute
