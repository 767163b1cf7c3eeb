"""On PYTHONPATH, this gives a worker minutes for a layer. The interpreter takes seconds, more on a busy machine."""

import sys

if "stoker_engine" in sys.orig_argv:
    from stoker_core.serving import watchdog

    watchdog.STALL_AFTER_S = 300.0
