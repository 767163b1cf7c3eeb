"""Fuzzes one of Stoker's parsers, guided by coverage. It needs `pip install atheris`.

It goes on after a fault, prints the shortest input for each place that raised, and then exits 1.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(
    include=["stoker_core", "stoker_engine", "stoker_fleet", "stoker_gateway", "stoker_console"]
):
    from support.fuzz_targets import TARGETS
    from support.mutating import mutate

MOST_INPUT_BYTES = 16_384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    target, ends_s, faults, runs = TARGETS[options.target], time.monotonic() + options.seconds, {}, 0
    corpus = tempfile.TemporaryDirectory()
    logging.disable()

    def run(data: bytes) -> None:
        nonlocal runs
        runs += 1
        try:
            target.check(data)
        except Exception as error:
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            place = f"{type(error).__name__} at {', '.join(f'{Path(f.filename).name}:{f.lineno}' for f in ours[1:6])}"
            faults[place] = min(faults.get(place, data), data, key=len)
        if time.monotonic() > ends_s:
            for place, shortest in faults.items():
                print(f"{place}\n    {shortest!r}")
            print(f"{options.target}: {runs:,} inputs, {len(faults)} faults", flush=True)
            corpus.cleanup()
            os._exit(bool(faults))  # libFuzzer never returns

    def mutated(data: bytes, most_bytes: int, seed: int) -> bytes:
        return mutate(random.Random(seed), data, target.seeds, target.codec)[:most_bytes]

    for number, seed in enumerate(target.seeds):
        (Path(corpus.name) / str(number)).write_bytes(seed)
    flags = [f"-seed={options.seed}", f"-max_len={MOST_INPUT_BYTES}", "-len_control=0", "-verbosity=0", "-timeout=20"]
    atheris.Setup([sys.argv[0], corpus.name, *flags], run, custom_mutator=mutated)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
