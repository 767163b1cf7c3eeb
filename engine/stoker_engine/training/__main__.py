"""Started by `stoker train-draft`; `stoker_core.training` has the contract."""

import os
import select
import sys
from contextlib import suppress

import msgspec
import torch

from stoker_core.errors import StokerError
from stoker_core.training import Event, Failed, Job
from stoker_engine.training.run import train


def main() -> None:
    events = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # or a library's print would pass for an event

    def tell(event: Event) -> None:
        with suppress(BrokenPipeError):
            events.write(msgspec.json.encode(event) + b"\n")

    def report(event: Event) -> None:
        tell(event)
        if select.select([sys.stdin], [], [], 0)[0]:  # closed: the command was interrupted, or has died
            raise KeyboardInterrupt

    try:
        if (line := sys.stdin.buffer.readline()).endswith(b"\n"):
            train(msgspec.json.decode(line, type=Job), report)
            return
    except KeyboardInterrupt:
        pass
    except (StokerError, OSError) as error:
        tell(Failed(str(error)))
    except (MemoryError, torch.OutOfMemoryError):
        tell(Failed("training ran out of memory; lower --max-tokens, --draft-tokens or --draft-vocab"))
    sys.exit(1)


main()
