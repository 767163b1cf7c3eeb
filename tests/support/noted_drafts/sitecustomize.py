"""On PYTHONPATH, this makes workers note each draft in $STOKER_TEST_DRAFTS, and fail if a file there says so."""

import json
import os
import sys
from pathlib import Path

if {"stoker_engine", "stoker_engine.ranks.follower"} & {*sys.orig_argv}:
    from stoker_core.speculation.control import Speculation
    from stoker_engine.speculation.guesser import Guesser

    _checked_drafts, _pick, _folder = Speculation._checked_drafts, Guesser.pick, Path(os.environ["STOKER_TEST_DRAFTS"])

    def noting(speculation, asks):
        drafts = _checked_drafts(speculation, asks)
        with (_folder / "drafts").open("a") as file:
            file.writelines(json.dumps([ask.token_ids, draft]) + "\n" for ask, draft in zip(asks, drafts, strict=True))
        return drafts

    def faulty_pick(*arguments):
        if (_folder / "fail").exists():
            raise RuntimeError("out of guesses")
        return _pick(*arguments)

    Speculation._checked_drafts, Guesser.pick = noting, faulty_pick
