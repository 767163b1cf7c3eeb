"""How long a prefill and a decode worker take to reload under traffic, and what clients notice."""

import json
import shutil
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet, spread
from stoker_core.checkpoint.source import open_checkpoint

ROUNDS = 3
LIMIT_S = 20.0


def write_revision(folder: Path, number: int) -> Path:
    """The demo's model with one weight nudged, so that nothing about it is known to the store."""
    shutil.copytree(open_checkpoint(SMALL_MODEL).folder, folder, copy_function=shutil.copyfile)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)  # the low byte of the last bfloat16
        nudged = file.read(1)[0] ^ number
        file.seek(-2, 2)
        file.write(bytes([nudged]))
    return folder


def outcomes(fleet: LiveFleet) -> dict[str, int]:
    with urllib.request.urlopen(f"{fleet.url}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    samples = [sample for family in families for sample in family.samples if sample.name == "stoker_requests_total"]
    return {sample.labels["outcome"]: int(sample.value) for sample in samples}


def main() -> bool:
    met = True
    tiers = ("--kv-device", "192MiB", "--kv-host", "384MiB", "--kv-disk", "1GiB")
    with live_fleet(SMALL_MODEL, "--traffic", "agent", *tiers) as fleet:
        for way, flags in enumerate(([], ["--swap"])):
            times_s = []
            for number in range(1, ROUNDS + 1):
                with tempfile.TemporaryDirectory() as folder:
                    revision = write_revision(Path(folder) / "model", way * ROUNDS + number)
                    time.sleep(10)  # for the traffic to settle on the last version
                    started_s = time.perf_counter()
                    operation = fleet.run("reload", revision, *flags, "--yes")["operation"]
                    times_s.append(time.perf_counter() - started_s)
            print(f"{' '.join(['stoker reload', *flags])}: {spread(times_s, 1)} s; the last one's steps:")
            for step in operation["steps"]:
                phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in step["phases_s"].items())
                print(f"  {step['subject']}, {step['text']}: {phases}")
            met &= bool(flags) or max(times_s) < LIMIT_S
        counts = outcomes(fleet)
    print(f"requests: {json.dumps(counts)}")
    return met and counts["completed"] > 0 and not counts["failed"] and not counts["rejected"]


if __name__ == "__main__":
    passed = main()
    print("every mark is met" if passed else "a mark was missed")
    sys.exit(0 if passed else 1)
