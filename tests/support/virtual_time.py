"""An event loop on which sleeping takes no time."""

import asyncio
import selectors


class _VirtualTimeSelector(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: everything waits, and no timer is set"
        self.now_s += timeout
        return []


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _VirtualTimeSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=_VirtualTimeLoop) as runner:
        return runner.run(coroutine)
