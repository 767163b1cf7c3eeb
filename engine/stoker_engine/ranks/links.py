"""One rank's collectives, over `torch.distributed`: gloo on CPUs, and NCCL on GPUs. With one rank, none is made."""

import hashlib
import os
import socket
from collections import deque
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from stoker_core.network import is_loopback
from stoker_core.parallel.layout import Layout
from stoker_engine.ranks.messages import Pulse

_PATIENCE = timedelta(days=1)  # it is for the agent to end a stall, once it has named the rank
_OPENING_ELEMENTS = 2**20  # since NCCL opens few of its channels for a small message


@dataclass(frozen=True)
class Meeting:
    """Where a worker's ranks find each other."""

    rank: int
    local_rank: int
    host: str
    port: int
    listener_fd: int | None = None  # rank 0's; torch would listen on every interface


class Links:
    def __init__(self, layout: Layout, rank: int, device: torch.device, stage: dist.ProcessGroup | None = None) -> None:
        self._layout, self._rank, self._device, self._stage = layout, rank, device, stage
        self._sending: deque[dist.Work] = deque()
        self.width = layout.tp
        self.pulse = Pulse()

    @classmethod
    def join(cls, layout: Layout, meeting: Meeting, own_host: str, device: torch.device) -> "Links":
        if interface := _interface_of(own_host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # or eth1 would match eth10 too
        store = dist.TCPStore(  # type: ignore[attr-defined]
            meeting.host, meeting.port, layout.ranks, meeting.rank == 0, _PATIENCE, master_listen_fd=meeting.listener_fd
        )
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=meeting.rank, world_size=layout.ranks, timeout=_PATIENCE)
        stages = [
            dist.new_group(list(range(first, first + layout.tp)), _PATIENCE)
            for first in range(0, layout.ranks if layout.tp > 1 else 0, layout.tp)
        ]
        return cls(layout, meeting.rank, device, stages[meeting.rank // layout.tp] if stages else None)

    def open(self) -> None:
        """On every rank, before the KV pool is sized: NCCL connects, takes its buffers and fails only at first use."""
        if self._layout.ranks == 1:
            return
        stage, last_stage = self._rank // self.width, self._layout.pp - 1
        x = torch.zeros(_OPENING_ELEMENTS, device=self._device)
        self.sum(self.receive(x.shape, x.dtype) if stage else x)
        if stage < last_stage:
            self.send(x)
        elif self.width > 1:
            self.gather_to_first(x)

    def least(self, number: int) -> int:
        """Over all of the worker's ranks."""
        numbers = torch.tensor([number])
        if self._layout.ranks > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MIN)
        return int(numbers)

    def all_have(self, text: str) -> bool:
        """Whether it is the same on all of the worker's ranks."""
        number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
        return self.least(number) == -self.least(-number)

    def sum(self, x: Tensor) -> Tensor:
        """Over the stage, as are the next three. In place."""
        if self.width > 1:
            with self.pulse.waits():
                dist.all_reduce(x, group=self._stage)
        return x

    def gather_all(self, x: Tensor) -> Tensor:
        """Each rank's, along a new first axis."""
        if self.width == 1:
            return x[None]
        out = x.new_empty(self.width, *x.shape)
        with self.pulse.waits():
            dist.all_gather(list(out), x.contiguous(), group=self._stage)
        return out

    def swap(self, x: Tensor) -> Tensor:
        """Rank i gets `x[i]` of each rank."""
        out = x.new_empty(x.shape)
        with self.pulse.waits():
            dist.all_to_all_single(out, x.contiguous(), group=self._stage)
        return out

    def gather_to_first(self, x: Tensor) -> list[Tensor] | None:
        first = self._rank - self._rank % self.width
        parts = [torch.empty_like(x) for _ in range(self.width)] if self._rank == first else None
        with self.pulse.waits():
            dist.gather(x, parts, first, group=self._stage)
        return parts

    def send(self, x: Tensor) -> None:
        """To the same rank of the next stage, which need not be ready for it."""
        if len(self._sending) == self._layout.pp:  # no more plans than stages are in flight, so the oldest has arrived
            with self.pulse.waits():
                self._sending.popleft().wait()
        if work := dist.isend(x, self._rank + self.width):
            self._sending.append(work)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=self._device)
        with self.pulse.waits():
            dist.recv(x, self._rank - self.width)
            if x.is_cuda:  # or the wait would count as work
                torch.cuda.current_stream(x.device).synchronize()
        return x


def _interface_of(host: str) -> str | None:
    """Left to themselves, both libraries go by the host's name, which may lead to another network."""
    wanted = {found[4][0] for found in socket.getaddrinfo(host, None)}
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address in wanted or (is_loopback(host) and is_loopback(each.address)) for each in addresses):
            return name
    return None
