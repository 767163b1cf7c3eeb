"""Takes a GPU that needs a person out of service. It never resets one."""

import asyncio
import logging
import math
import time

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_agent.gpu_verdict import Verdict, judge
from stoker_agent.xids import merged
from stoker_core.errors import StokerError
from stoker_core.protocol import Availability
from stoker_fleet.gpu import GPU_GUARD, GpuStatus, Recovery, Xid

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
_FORMAT = 1


class _History(Struct, frozen=True):
    xids: list[Xid] = []
    cleared_at: float = 0.0  # Unix time at which an operator last vouched for it
    halt: str | None = None  # why its workers are not restarted
    workers: list[str] = []  # those halted


class _Saved(Struct, frozen=True):
    """For the next agent, which may have no way to learn of earlier Xids. A reboot ends it; cordons are not in it."""

    format: int
    boot_id: str
    gpus: dict[str, _History]  # by `GpuStatus.key`


class GpuGuard:
    def __init__(self, post: Post) -> None:
        self._node = post.node
        self._file = post.directory / "gpus.json"
        self._histories = self._load()
        self._verdicts: dict[str, Verdict] = {}
        self._node.judged_gpu = self._judged
        self._node.before_uncordon = self._vouch
        self._halt_workers()  # before any is started

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self) -> None:
        while True:
            self.look()
            await asyncio.sleep(_LOOK_EVERY_S)

    def look(self) -> None:
        before = dict(self._histories)
        for gpu in self._node.machine.gpus():
            unwell = gpu.xids or gpu.lost or gpu.remap_pending or gpu.remap_failed
            if unwell or gpu.driver_verdict not in (None, Recovery.NONE) or gpu.key in self._histories:
                self._look_at(gpu)
        if self._histories != before:
            self._halt_workers()
            self._save()
            self._node.announce()

    def _look_at(self, gpu: GpuStatus) -> None:
        known, name = self._histories.get(gpu.key, _History()), _name(gpu)
        xids = merged([*known.xids, *gpu.xids])
        for xid in xids:  # a storm of one code is one line
            if not any(old.code == xid.code and xid.at - old.at < 60 for old in known.xids):
                self._node.store.journal(self._node.id, f"{name} reports Xid {xid.code}, {xid.meaning}")
        verdict = self._verdicts[gpu.key] = self._judge(replace(gpu, xids=xids), known.cleared_at)
        halt, workers = None, []
        if verdict.recovery.needs_a_person:
            halt = f"restarts halted: {name}: {verdict.fault}; {verdict.recovery}"
            workers = sorted({*known.workers, *self._node.workers_on(gpu)} & self._node.workers.keys())
        elif gpu.error:  # silence is not health
            halt, workers = known.halt, known.workers
        for worker_id in workers:
            self._cordon(worker_id, f"{name} ({gpu.uuid or 'no UUID'}): {verdict.fault}", worker_id in known.workers)
        for worker_id in sorted(set(known.workers) - set(workers)):
            self._node.store.journal(worker_id, f"restarts resume: {name} no longer needs a person", GPU_GUARD)
        self._histories[gpu.key] = _History(xids, known.cleared_at, halt, workers)

    def _cordon(self, worker_id: str, cause: str, already_halted: bool) -> None:
        store = self._node.store
        if not already_halted:
            store.journal(worker_id, f"cordoned, and its restarts halted by {GPU_GUARD}: {cause}", GPU_GUARD)
        if store.availability(worker_id) is Availability.OPEN:
            try:
                store.set_availability(worker_id, Availability.CORDONED)
            except StokerError as error:  # its halt holds it meanwhile, and the next look tries again
                log.debug("cannot cordon %s: %s", worker_id, error)

    def _judge(self, gpu: GpuStatus, cleared_at: float) -> Verdict:
        starts = (self._node.workers[worker_id].started_at for worker_id in self._node.workers_on(gpu))
        return judge(gpu, time.time(), cleared_at, min(starts, default=math.inf))

    def _judged(self, gpu: GpuStatus) -> GpuStatus:
        if (verdict := self._verdicts.get(gpu.key)) is None:
            return gpu
        return replace(gpu, xids=self._histories[gpu.key].xids, recovery=verdict.recovery, fault=verdict.fault)

    def _vouch(self, worker_id: str | None) -> None:
        """To uncordon is to say that past Xids have been dealt with. What the driver still reports cannot be."""
        self.look()
        now = time.time()
        for gpu in self._node.machine.gpus():
            known = self._histories.get(gpu.key)
            if known is None or worker_id not in (None, *known.workers, *self._node.workers_on(gpu)):
                continue
            verdict = self._judge(gpu, now)
            if not (verdict.recovery.needs_a_person or (gpu.error and known.halt)):
                self._histories[gpu.key] = replace(known, cleared_at=now)
            elif worker_id:
                advice = verdict.recovery if verdict.recovery.needs_a_person else "mend it"
                raise StokerError(f"{_name(gpu)} of {self._node.id}: {verdict.fault or gpu.error}; {advice} first")
        self.look()
        self._save()

    def _halt_workers(self) -> None:
        halts = {worker_id: history.halt for history in self._histories.values() for worker_id in history.workers}
        for worker_id, worker in self._node.workers.items():
            worker.halt(halts.get(worker_id))

    def _load(self) -> dict[str, _History]:
        try:
            saved = msgspec.json.decode(self._file.read_bytes(), type=_Saved)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            log.warning("ignoring %s: %s", self._file, error)
            return {}
        return saved.gpus if (saved.format, saved.boot_id) == (_FORMAT, self._node.machine.boot_id) else {}

    def _save(self) -> None:
        if not self._histories:
            return
        draft = self._file.with_suffix(".new")
        try:
            draft.write_bytes(msgspec.json.encode(_Saved(_FORMAT, self._node.machine.boot_id, self._histories)))
            draft.replace(self._file)
        except OSError as error:
            log.warning("cannot save %s: %s", self._file, error.strerror)


def _name(gpu: GpuStatus) -> str:
    return f"GPU {gpu.index}"
