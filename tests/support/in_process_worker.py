"""A real worker's service on the test's own loop, with the test as its gateway."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from stoker_core.protocol import Duty, Outputs, Refused, Role
from stoker_core.serving.service import WorkerService


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ending: object = None  # a `Finish` or a `Refused`
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Client:
    def __init__(self, service):
        self.service, self.answers = service, defaultdict(Answer)
        service.connect(self._hear)

    def send(self, message):
        self.service.receive(self._hear, message)

    async def ask(self, *requests):
        for request in requests:
            self.send(request)
        return [await self.answer(request.request_id) for request in requests]

    async def answer(self, request_id):
        await self.answers[request_id].ended.wait()
        return self.answers.pop(request_id)

    def _hear(self, message):
        if isinstance(message, Refused):
            self._end(message.request_id, message)
        for output in message.outputs if isinstance(message, Outputs) else ():
            self.answers[output.request_id].token_ids += output.token_ids
            self.answers[output.request_id].logprobs += output.logprobs or []
            if output.finish:
                self._end(output.request_id, output.finish)

    def _end(self, request_id, ending):
        answer = self.answers[request_id]
        assert answer.ending is None
        answer.ending = ending
        answer.ended.set()


@asynccontextmanager
async def serving(config, executor):
    client = Client(WorkerService(config, Duty(Role.MIXED), executor, source=None))
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(client.service.run())
        yield client
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
