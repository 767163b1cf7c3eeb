"""One rank of a layout, run on one checkpoint after another, so that torch is imported once for all of them."""

import json
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Role
from stoker_engine.models import latent
from stoker_engine.ranks.links import Meeting
from stoker_engine.startup import start_engine
from support.generating import BRIEF_REQUESTS, generate


def main(rank, degrees, device, jobs, out):
    layout, runs = Layout(*degrees), {}
    latent.EXPANDED_TOKENS = 64

    def share(result):
        dist.broadcast_object_list(box := [result], layout.ranks - layout.tp, device="cpu")
        return box[0]

    for folder, port, listener_fd in jobs:
        settings = {"device": device, "kv_device_bytes": 2**20, "layout": layout, "peer_count": layout.ranks}
        spec = WorkerSpec("worker", "model", folder, Role.MIXED, "127.0.0.1", **settings)
        meeting = Meeting(rank, rank, spec.host, port, None if rank else listener_fd)
        engine = start_engine(spec, open_checkpoint(folder), lambda _: None, meeting=meeting)
        runs[Path(folder).name] = (generate(engine, BRIEF_REQUESTS, share=share)[:2], engine.figures())
        dist.barrier()
        dist.destroy_process_group()
    Path(out, str(rank)).write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
