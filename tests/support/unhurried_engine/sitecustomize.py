"""On PYTHONPATH, this makes a real worker rest in each step, so that streams last and leave the cores to the test."""

import sys
import time

if {"stoker_engine", "stoker_engine.ranks.follower"} & {*sys.orig_argv}:
    from stoker_engine.runner import Runner

    _execute = Runner.execute

    def execute(runner, plan):
        time.sleep(0.01)
        return _execute(runner, plan)

    Runner.execute = execute
