"""A `Backend` that plays a script, to test the client APIs without workers."""

import asyncio

from stoker_gateway.backend import Delta, Placement, Usage

MODEL = "acme/tiny-chat"
HANG = object()


def delta(text, completion_tokens=1, finish_reason=None, logprobs=()):
    usage = Usage(prompt_tokens=20, cached_tokens=16, completion_tokens=completion_tokens)
    return Delta(text, usage, Placement("p0", "d1"), tuple(logprobs), finish_reason)


class ScriptedBackend:
    """Each step of `script` is a delta to yield, an exception to raise, or HANG."""

    def __init__(self):
        self.script = [delta("Hel", 1), delta("", 2), delta("lo 中", 3), delta("", 4, "stop")]
        self.requests = []
        self.hanging = asyncio.Event()
        self.closed = asyncio.Event()
        self._generators = []  # kept alive, or garbage collection would close what the API forgot to

    def models(self):
        return [MODEL, "other"]

    def generate(self, request):
        self.requests.append(request)
        self._generators.append(self._play())
        return self._generators[-1]

    async def _play(self):
        try:
            for step in self.script:
                if step is HANG:
                    self.hanging.set()
                    await asyncio.Future()
                if isinstance(step, Exception):
                    raise step
                yield step
                await asyncio.sleep(0)
        finally:
            await asyncio.sleep(0)
            self.closed.set()
