"""The processes of one worker: the one that serves, one that is to replace it, and those that are leaving."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
from msgspec.structs import replace

from stoker_agent.host.supervisor import NodeContext, Program, Supervisor
from stoker_agent.workers import succession
from stoker_agent.workers.first_copy import FirstCopy
from stoker_agent.workers.kinds import Spec, Start, WorkerKind
from stoker_agent.workers.process import WorkerProcess
from stoker_agent.workers.record import Posting, WorkerRecord
from stoker_core.cache_report import TierBudget
from stoker_core.protocol import PROTOCOL_VERSION, Availability, Duty
from stoker_core.report import WAITING_PHASE, Progress
from stoker_fleet.cache_change import ResizeStage
from stoker_fleet.state import Replacement
from stoker_fleet.stored import Version

MAX_LEAVING = 2  # with more, the next replacement waits


class Generations:
    def __init__(
        self,
        kind: WorkerKind,
        duty: Callable[[], Duty],
        node: NodeContext,
        session: aiohttp.ClientSession,
        budget: TierBudget | None = None,
    ) -> None:
        """`duty` is that of whichever process is not leaving."""
        self._kind = kind
        self._spec = kind.spec
        self.budget = budget or TierBudget()  # for the next process to start
        self.halt: str | None = None  # why none may be started
        self._duty = duty
        self._node = node
        self._session = session
        self._copies: dict[int, FirstCopy] = {}  # by generation, as the next two are
        self._processes = {posting.generation: self._new_process(posting) for posting in self._wanted()}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    @property
    def record(self) -> WorkerRecord:
        return self._node.store.workers[self._spec.id]

    @property
    def processes(self) -> list[WorkerProcess]:
        return list(self._processes.values())

    @property
    def supervisors(self) -> list[Supervisor]:
        return [process.supervisor for process in self._processes.values()]

    @property
    def shown(self) -> WorkerProcess | None:
        """The one that stands for the worker: in the middle of a swap, the new one."""
        pending = self.record.succession
        return self._processes.get((pending.posting if pending and pending.vacated else self.record.current).generation)

    @property
    def fetching(self) -> Progress | None:
        """While its first process waits for the weights."""
        copy = self._copies.get(self.record.current.generation)
        return copy.progress if copy else None

    @property
    def replacement(self) -> Replacement | None:
        pending = self.record.succession
        if pending is None:
            return self.record.failure
        return succession.describe(pending, self._processes.get(pending.posting.generation))

    def save(self, record: WorkerRecord) -> None:
        if record != self.record:
            self._node.store.workers.save(self._spec.id, record)
            self._node.on_change()

    async def poll(self) -> None:
        await asyncio.gather(*(process.poll() for process in self._processes.values()))

    async def give_draft_length(self) -> None:
        for posting in self._wanted() if self._spec.id in self._node.store.workers else ():
            tokens = self._kind.draft_length(posting.model)
            if tokens is not None and (process := self._processes.get(posting.generation)):
                await process.give_draft_length(tokens)

    async def advance(self, tasks: asyncio.TaskGroup) -> None:
        """Move the record on by what the processes last said, then make the processes match it."""
        try:
            self._note_version()
            self._advance_succession()
            self._let_go()
        finally:  # a full disk must not keep a worker from being started
            await self._match_record(tasks)

    async def stop(self) -> None:
        """Call it once the tasks that `advance` made are cancelled."""
        await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors))

    def _note_version(self) -> None:
        """From now on a restart loads the same files, whatever becomes of their source."""
        current = self.record.current
        process = self._processes.get(current.generation)
        report = process.report if process else None
        if report and report.version and (current.version is None or current.version.id != report.version):
            version = Version(
                report.version, (current.version.source if current.version else current.origin), report.weight_bytes
            )
            self.save(replace(self.record, current=replace(current, version=version)))

    def _advance_succession(self) -> None:
        before = self.record
        pending = before.succession
        if pending is None or (new := self._processes.get(pending.posting.generation)) is None:
            return
        old = None if pending.vacated else self._processes.get(before.current.generation)
        self.save(succession.advance(before, old, new, time.time()))
        if self.record.succession is None:
            outcome = succession.describe(pending, None)
            what = f"version {outcome.version} of {outcome.model}"
            failure = self.record.failure
            self._node.store.journal(
                self._spec.id, f"cannot run {what}: {failure.error}" if failure else f"now runs {what}"
            )

    def _let_go(self) -> None:
        def needed(posting: Posting) -> bool:
            process = self._processes.get(posting.generation)
            return process is not None and not process.unneeded

        record = replace(self.record, leaving=tuple(filter(needed, self.record.leaving)))
        if record.retiring and not record.leaving and not needed(record.current):
            record = replace(record, retired=True)
        self.save(record)

    async def _match_record(self, tasks: asyncio.TaskGroup) -> None:
        for generation in self._processes.keys() - {posting.generation for posting in self._wanted()}:
            if task := self._tasks.pop(generation, None):
                task.cancel()
            await self._processes[generation].supervisor.stop()
            del self._processes[generation], self._copies[generation]
            self._node.on_change()
        for posting in self._wanted():
            if posting.generation not in self._processes and posting not in self.record.leaving:
                self._processes[posting.generation] = self._new_process(posting)
        for generation in self._processes.keys() - self._tasks.keys():
            self._tasks[generation] = tasks.create_task(self._supervise(generation))
        pending = self.record.succession
        new = self._processes.get(pending.posting.generation) if pending and pending.vacated else None
        if new and new.progress.phase == WAITING_PHASE:
            await new.allow_loading()

    async def _supervise(self, generation: int) -> None:
        supervisor = self._processes[generation].supervisor
        if supervisor.process is None:
            await self._kind.fetch_ahead(self._copies[generation])
        await supervisor.run()

    def _wanted(self) -> list[Posting]:
        record, pending = self.record, self.record.succession
        if record.retired:
            return []
        current = [] if pending and pending.vacated else [record.current]
        following = [pending.posting] if pending and len(record.leaving) <= MAX_LEAVING else []
        return [*current, *following, *record.leaving]

    def _new_process(self, posting: Posting) -> WorkerProcess:
        program = Program(
            name=self._spec.id,
            module=self._kind.module,
            spec=lambda: self._spec_of(posting),
            settings=(self._kind.settings(posting.model), PROTOCOL_VERSION),  # gateways refuse a survivor of another
            host=self._spec.host,
            generation=posting.generation,
            halt=lambda: self.halt,
            private_fields=self._kind.private_fields,
        )
        self._copies[posting.generation] = FirstCopy(self._node.machine.models, posting)
        return WorkerProcess(program, lambda: self._duty_of(posting.generation), self._node, self._session)

    def _duty_of(self, generation: int) -> Duty:
        record, pending, duty = self.record, self.record.succession, self._duty()
        if pending and generation == pending.posting.generation:
            return duty
        makes_room = pending is not None and pending.drain_deadline is not None
        stays = generation == record.current.generation and not (record.retiring or makes_room)
        return duty if stays else Duty(duty.role, Availability.RETIRING)

    def _spec_of(self, posting: Posting) -> Spec:
        record, pending = self.record, self.record.succession
        version = record.current.version if posting.generation == record.current.generation else posting.version
        start = Start(
            model=posting.model,
            source=version.source if version else posting.origin,
            version=version,
            copy=self._copies[posting.generation],
            duty=self._duty_of(posting.generation),
            waits_to_load=pending is not None and pending.posting == posting and not pending.beside,
            budget=self.budget,
            trial_device_bytes=self._trial_device_bytes(posting),
        )
        return self._kind.spec_for(start)

    def _trial_device_bytes(self, posting: Posting) -> int | None:
        """For the process that is starting. A new size gets one try, and is the worker's own only once that serves."""
        record, resize = self.record, self.record.resize
        if resize and resize.stage is ResizeStage.RESTARTING and posting.generation == record.current.generation:
            incarnation = record.earlier_incarnations + self._processes[posting.generation].incarnation
            if incarnation == resize.incarnation + 1:
                return resize.size_bytes
        return None
