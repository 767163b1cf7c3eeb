"""Follows the notice that the node's agent leaves for this gateway."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker_core.errors import StokerError
from stoker_fleet.control import GatewaySpec
from stoker_fleet.gateway_notice import GatewayNotice, read_notice

_LOOK_S = 0.25


class Notices:
    def __init__(self, spec: GatewaySpec, on_nodes: Callable[[dict[str, str]], None]) -> None:
        self._directory = Path(spec.directory)
        self._on_nodes = on_nodes
        self._notice = GatewayNotice(spec.nodes, inter_token_ms=spec.inter_token_ms)
        with suppress(StokerError):
            self._notice = read_notice(self._directory) or self._notice

    @property
    def drained(self) -> bool:
        return self._notice.drained

    def inter_token_s(self) -> float | None:
        return self._notice.inter_token_ms and self._notice.inter_token_ms / 1000

    @property
    def warnings(self) -> list[str]:
        return ["drained: its /health fails until `stoker gateway resume`"] if self.drained else []

    async def follow(self) -> None:
        """While the file cannot be read, what it last said stands."""
        while True:
            await asyncio.sleep(_LOOK_S)
            with suppress(StokerError):
                if notice := await asyncio.to_thread(read_notice, self._directory):
                    self._notice = notice
                    self._on_nodes(notice.nodes)
