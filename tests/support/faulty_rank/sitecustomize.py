"""On PYTHONPATH, this makes a rank leave out one collective, when a file in $STOKER_TEST_FAULTS says so."""

import os
import sys
from pathlib import Path

if "stoker_engine.ranks.follower" in sys.orig_argv:
    from stoker_engine.ranks.links import Links

    _sum, _faults = Links.sum, Path(os.environ["STOKER_TEST_FAULTS"])

    def faulty_sum(links, x):
        if (skip := _faults / f"skip-{os.getpid()}").exists():
            skip.unlink()
            return x
        return _sum(links, x)

    Links.sum = faulty_sum
