"""The built-in `agent` traffic: conversations that share a system prompt and grow by a tool result each turn."""

import asyncio
import random
from dataclasses import dataclass

import aiohttp
import msgspec

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.view import FleetView

_SYSTEM_PROMPT = """\
You are an operations agent for a small web shop. You investigate alerts with the tools below and report to the \
engineer on call. Keep each answer to two or three sentences, name the service that you mean, and say what you would \
check next. Never restart or scale anything without saying why.

Tools:
- read_log(service): the last lines of a service's log.
- read_metric(service, name): one metric over the last five minutes.
- list_deploys(service): recent deploys, newest first."""
_SERVICES = ("checkout", "search", "payments", "inventory", "accounts", "images", "shipping", "reviews")
_SYMPTOMS = ("is slow", "returns errors", "uses too much memory", "restarts in a loop", "drops connections")
_LOG_LINES = (
    "timeout after {} ms waiting for the database",
    "connection pool exhausted, {} requests queued",
    "cache miss rate rose to {} per second",
    "retrying upstream call, attempt {}",
    "garbage collection paused the process for {} ms",
    "disk write took {} ms",
)
_QUESTIONS = ("What does this tell you?", "What is the likely cause?", "What would you check next?", "Is it urgent?")

_CONVERSATIONS_PER_WORKER = {"cpu": 3, "cuda": 32}
_SHORTEST_SYSTEM_CHARACTERS = 20
_TURNS = (4, 8)
_ANSWER_TOKENS = (24, 64)
_THINK_S = (0.2, 1.5)
_PAUSE_AFTER_ERROR_S = 2.0
_TYPICAL_CONVERSATION_BLOCKS = 48
_REQUEST_TIMEOUT_S = 300.0


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    text: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Refusal(msgspec.Struct):
    message: str
    code: str | None = None


def conversations_for(fleet: FleetView) -> int:
    """As many as the decoding workers can batch and their KV pools can hold."""
    decoding = [worker for worker in fleet.workers if worker.role is not Role.PREFILL] or fleet.workers
    total = 0
    for report in (worker.report for worker in decoding if worker.report):
        batch = _CONVERSATIONS_PER_WORKER[(report.device or "cpu").partition(":")[0]]
        total += max(1, min(batch, report.kv.total_blocks // _TYPICAL_CONVERSATION_BLOCKS))
    return total


async def run_agent_traffic(gateway_url: str, fleet: FleetView) -> None:
    """Until cancelled. Each conversation waits for its answer, so the load cannot outrun the fleet."""
    timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
    async with aiohttp.ClientSession(gateway_url, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as session:
        agents = [_Agent(session, fleet.workers[0].model, random.Random(n)) for n in range(conversations_for(fleet))]
        try:
            async with asyncio.TaskGroup() as tasks:
                for agent in agents:
                    tasks.create_task(agent.run())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


@dataclass
class _Agent:
    session: aiohttp.ClientSession
    model: str
    chance: random.Random
    system_characters: int = len(_SYSTEM_PROMPT)  # halved until a first turn fits
    chats: bool = True  # until the model turns out to have no chat template

    async def run(self) -> None:
        while True:
            try:
                await self._converse()
            except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
                await asyncio.sleep(_PAUSE_AFTER_ERROR_S)  # the gateway counts these, and the console shows them

    async def _converse(self) -> None:
        chance = self.chance
        service, ticket = chance.choice(_SERVICES), chance.randrange(1000, 10_000)
        messages = [{"role": "system", "content": _SYSTEM_PROMPT[: self.system_characters]}]
        text = f"Alert {ticket}: the {service} service {chance.choice(_SYMPTOMS)}. Where do you start?"
        for turn in range(chance.randint(*_TURNS)):
            await asyncio.sleep(chance.uniform(*_THINK_S))
            messages.append({"role": "user", "content": text})
            answer = await self._ask(messages, f"alert-{ticket}")
            if isinstance(answer, _Refusal):
                if turn == 0:  # later, the conversation has merely outgrown the context
                    self._adapt(answer)
                return
            messages.append({"role": "assistant", "content": answer})
            lines = [line.format(chance.randrange(2, 900)) for line in chance.sample(_LOG_LINES, chance.randint(2, 4))]
            text = "\n".join([f"read_log({service}) returned:", *lines, chance.choice(_QUESTIONS)])

    def _adapt(self, refusal: _Refusal) -> None:
        too_long = refusal.code == "context_length_exceeded"
        if too_long and self.system_characters > _SHORTEST_SYSTEM_CHARACTERS:
            self.system_characters //= 2
        elif self.chats and not too_long:
            self.chats = False
        else:
            raise StokerError(f"the built-in traffic cannot run on this fleet. {refusal.message}")

    async def _ask(self, messages: list[dict[str, str]], conversation_id: str) -> str | _Refusal:
        answer_tokens = self.chance.randint(*_ANSWER_TOKENS) * self.system_characters // len(_SYSTEM_PROMPT)
        body: dict[str, object] = {"model": self.model, "max_tokens": max(answer_tokens, 4), "temperature": 0.7}
        if self.chats:
            path, body["messages"] = "/v1/chat/completions", messages
        else:
            transcript = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
            path, body["prompt"] = "/v1/completions", f"{transcript}assistant:"
        async with self.session.post(path, json=body, headers={"x-session-affinity": conversation_id}) as response:
            if response.status == 400:
                return msgspec.json.decode(await response.read(), type=dict[str, _Refusal])["error"]
            response.raise_for_status()
            choice = msgspec.json.decode(await response.read(), type=_Completion).choices[0]
        return (choice.message.content if choice.message else choice.text) or ""
