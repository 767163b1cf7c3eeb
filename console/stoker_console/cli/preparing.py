"""What `stoker up` and `stoker demo` do before any process starts: claim the directory, and fetch the model."""

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from stoker_agent.cache.capacity import require_room
from stoker_console.cli.common import accept_signals, checked_text
from stoker_console.formatting import size
from stoker_console.local.layout import DEFAULT_PORT, CacheOptions, LocalFleet, LocalOptions, claim_local_fleet
from stoker_console.local.startup import StartupProgress
from stoker_core.checkpoint.draft import open_draft
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.host import expand_home
from stoker_core.mooncake import load_transfer_engine, master_program
from stoker_core.parallel.advice import require_divides
from stoker_core.parallel.draft import draw_draft
from stoker_core.parallel.footprint import Setup
from stoker_core.speculation.settings import NGRAM
from stoker_fleet.fleet_file.files import default_state_dir

PortOption = Annotated[
    int | None, typer.Option(min=0, max=65535, help=f"The gateway's. Default: {DEFAULT_PORT}, or else a free one.")
]
StateDirOption = Annotated[Path | None, typer.Option(metavar="DIR", help="For the fleet file, state and logs.")]


def checked_state_dir(given: Path | None) -> Path:
    return expand_home(checked_text(str(given or default_state_dir()), "--state-dir")).absolute()


def prepare(options: LocalOptions, stack: ExitStack) -> LocalFleet:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    try:
        accept_signals()
        if options.transport == "mooncake" and options.simulation is None:
            load_transfer_engine()
        if options.cache.uses_cluster:
            master_program()
        fleet = stack.enter_context(claim_local_fleet(options))
        if options.simulation:
            print(f"SIMULATED: no model runs and no GPU is used ({len(options.roles)} workers)", file=sys.stderr)
            return fleet
        require_room(fleet.config, fleet.config.nodes[0])
        _say_disk_total(options.cache, len(fleet.config.nodes))
        with StartupProgress() as progress:
            checkpoint = open_checkpoint(
                fleet.config.models[0].source, lambda step: progress.show(options.source, step)
            )
            if (draft := fleet.config.models[0].speculate) and draft != NGRAM:
                draw_draft(open_draft(draft, checkpoint, lambda step: progress.show(draft, step)), None)
        setup = Setup(checkpoint.config, checkpoint.tensors, "cpu")
        setup.require_whole()
        require_divides(setup, options.layout)
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(0)  # nothing has been started, and a download's threads would hold up a normal exit
    return fleet


def _say_disk_total(cache: CacheOptions, nodes: int) -> None:
    """A local fleet has a node for each worker, so it takes more than the flag says."""
    for what, each in (("Disk tier", cache.disk), ("Cluster SSD", cache.cluster_ssd)):
        if each:
            shares = f", {size(each)} for each of {nodes} nodes" if nodes > 1 else ""
            print(f"{what}: up to {size(each * nodes)} on this host{shares}", file=sys.stderr)
