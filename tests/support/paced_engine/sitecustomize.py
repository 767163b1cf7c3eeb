"""On PYTHONPATH, this makes a real worker's step take time for its work, asleep, as if each had a device of its own."""

import sys
import time

STEP_S, PROMPT_TOKEN_S, STREAM_S = 0.01, 0.0004, 0.012

if "stoker_engine" in sys.orig_argv:
    from stoker_engine.runner import Runner

    _execute = Runner.execute

    def execute(runner, plan):
        counts = [len(work.token_ids) for work in plan.work]
        time.sleep(STEP_S + sum(STREAM_S if count == 1 else count * PROMPT_TOKEN_S for count in counts))
        return _execute(runner, plan)

    Runner.execute = execute
