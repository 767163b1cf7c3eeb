"""Every benchmark of speed that this machine can run, one after another. `make bench` builds the peers and runs it."""

import subprocess
import sys
from pathlib import Path

import torch


def main() -> int:
    names = ["cpu_peer", "scheduling", "relay", *(["gpu"] if torch.cuda.is_available() else [])]
    missed = []
    for name in names:
        print(f"\n== {name}.py", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            missed.append(name)
    print(f"\nsee above: {', '.join(missed)}" if missed else f"\nall passed: {', '.join(names)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
