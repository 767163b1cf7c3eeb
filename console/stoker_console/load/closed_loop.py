"""The load of `stoker up --traffic`: clients that each wait for their answer, so they cannot outrun the fleet."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field, replace

from stoker_console.load.endpoint import Dialect, Endpoint, open_endpoint
from stoker_console.load.profiles import Profile, Scale, converse, next_turn
from stoker_console.load.reply import Failure
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.view import FleetView

PHASE_S = 60.0
_CLIENTS_PER_WORKER = {"cpu": 3, "cuda": 32}
_TYPICAL_BLOCKS = {Profile.AGENT: 48, Profile.SUMMARIZE: 80, Profile.WRITE: 24}  # that one client holds
# For each worker in any role, so that the load stays as it is when the split changes. `summarize` wants about half of
# them for prefill and `write` as many for decode.
_CLIENTS_PER_SIMULATED_WORKER = {Profile.AGENT: 4.0, Profile.SUMMARIZE: 1.5, Profile.WRITE: 12.0}
_MOST_SIMULATED_CLIENTS = 384  # their tokens all pass through one real gateway, and this process
_SMALLEST_SCALE = 1 / 32
_FEWEST_ANSWER_TOKENS = 4  # however far lengths shrink, or the decode pool would have nothing to do
_TEMPERATURE = 0.7
_THINK_S = (0.2, 1.5)
_PAUSE_AFTER_ERROR_S = 2.0
_OPEN_CONVERSATIONS = 8  # of each client of `agent`; most wait for a tool, and come back once their KV has gone down
_RESUME_CHANCE = 0.4  # of each, in order of its last turn
_JOINING_S = 10.0  # clients that sat a phase out come back over this long


def clients_for(fleet: FleetView, profile: Profile) -> dict[Profile, int]:
    """In each of its phases."""
    if not any(node.status and node.status.host.simulated for node in fleet.nodes):
        return dict.fromkeys(profile.phases, _clients_that_fit(fleet, profile))
    wanted = {phase: math.ceil(_CLIENTS_PER_SIMULATED_WORKER[phase] * len(fleet.workers)) for phase in profile.phases}
    return {phase: min(count, _MOST_SIMULATED_CLIENTS) for phase, count in wanted.items()}


def _clients_that_fit(fleet: FleetView, profile: Profile) -> int:
    """As many as the decoding workers can batch and their KV pools can hold."""
    decoding = [worker for worker in fleet.workers if worker.role is not Role.PREFILL] or fleet.workers
    blocks = max(_TYPICAL_BLOCKS[phase] for phase in profile.phases)
    total = 0
    for report in (worker.report for worker in decoding if worker.report):
        batch = _CLIENTS_PER_WORKER[(report.device or "cpu").partition(":")[0]]
        total += max(1, min(batch, report.kv.total_blocks // blocks))
    return total


def phase_at(profile: Profile, elapsed_s: float) -> Profile:
    return profile.phases[int(elapsed_s / PHASE_S) % len(profile.phases)]


async def run_traffic(gateway_url: str, fleet: FleetView, profile: Profile, api_key: str | None = None) -> None:
    """Until cancelled."""
    counts = clients_for(fleet, profile)
    async with open_endpoint(gateway_url, api_key) as endpoint:
        try:
            async with asyncio.TaskGroup() as tasks:
                for rank in range(max(counts.values())):
                    client = Client(endpoint, fleet.workers[0].model, random.Random(rank))
                    tasks.create_task(client.run(profile, [phase for phase in counts if rank < counts[phase]]))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


@dataclass
class Client:
    endpoint: Endpoint
    model: str
    chance: random.Random
    think_s: tuple[float, float] = _THINK_S
    scales: dict[Profile, float] = field(default_factory=dict)  # each halved until a first turn fits
    chats: bool = True  # until the model turns out to have no chat template

    async def run(self, profile: Profile, active_in: Collection[Profile]) -> None:
        started_s = time.monotonic()
        if profile is Profile.AGENT:
            await self._juggle(profile)
        while True:
            elapsed_s = time.monotonic() - started_s
            if (phase := phase_at(profile, elapsed_s)) in active_in:
                await self.converse(phase)
            else:
                await asyncio.sleep(PHASE_S - elapsed_s % PHASE_S + self.chance.uniform(0, _JOINING_S))

    async def converse(self, phase: Profile) -> None:
        async for _ in self._turns(phase):
            pass

    async def _juggle(self, phase: Profile) -> None:
        talks = [self._turns(phase) for _ in range(_OPEN_CONVERSATIONS)]  # the latest first
        while True:
            talk = talks.pop(next((n for n in range(len(talks)) if self.chance.random() < _RESUME_CHANCE), -1))
            talks.insert(0, talk if await anext(talk, False) else self._turns(phase))

    async def _turns(self, phase: Profile) -> AsyncIterator[bool]:
        """True after each turn that was answered."""
        scale = self.scales.setdefault(phase, 1.0)
        # An agent's answers come back in its prompts, so they end where the model ends them.
        dialect = Dialect(self.model, self.chats, ignore_eos=phase is not Profile.AGENT, temperature=_TEMPERATURE)
        conversation = converse(phase, self.chance, Scale(scale, scale))
        answer = None
        while request := next_turn(conversation, answer):
            await asyncio.sleep(self.chance.uniform(*self.think_s))
            request = replace(request, max_tokens=max(request.max_tokens, _FEWEST_ANSWER_TOKENS))
            reply, text = await self.endpoint.ask(request, dialect)
            if reply.failure:
                if reply.failure.kind != "http_400":
                    await asyncio.sleep(_PAUSE_AFTER_ERROR_S)  # the gateway counts these, and the console shows them
                elif answer is None:  # later, the conversation has merely outgrown the context
                    self._adapt(phase, reply.failure)
                return
            answer = text
            yield True

    def _adapt(self, phase: Profile, refusal: Failure) -> None:
        too_long = refusal.code == "context_length_exceeded"
        if too_long and self.scales[phase] > _SMALLEST_SCALE:
            self.scales[phase] /= 2
        elif self.chats and not too_long:
            self.chats = False
        else:
            raise StokerError(f"the built-in traffic cannot run on this fleet. {refusal.message}")
