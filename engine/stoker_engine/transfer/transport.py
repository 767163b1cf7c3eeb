"""Chooses how KV moves, and builds both ends."""

import logging

from stoker_core.errors import StokerError
from stoker_core.launch import TransportChoice
from stoker_core.network import is_loopback
from stoker_core.serving.peers import PeerSource
from stoker_core.serving.transfer import TransferError
from stoker_engine.transfer.holder import Holder, Stage
from stoker_engine.transfer.lane import SocketLane
from stoker_engine.transfer.mooncake import MooncakeEngine, MooncakeReader

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, choice: TransportChoice, host: str, token: str) -> None:
        self._host = host
        self._token = token
        self._mooncake: MooncakeEngine | None = None
        self.warning: str | None = None
        # Mooncake listens on every interface with no authentication, which a loopback fleet has not agreed to.
        if choice == "mooncake" or (choice == "auto" and not is_loopback(host)):
            try:
                self._mooncake = MooncakeEngine(host)
            except (StokerError, TransferError) as error:
                if choice == "mooncake":
                    raise StokerError(str(error)) from error
                self.warning = f"KV moves over the built-in TCP transport. {error}"
                log.warning("%s", self.warning)

    @property
    def name(self) -> str:
        return "mooncake" if self._mooncake else "tcp"

    def source(self, staging_bytes: int) -> PeerSource:
        def new_lane() -> SocketLane:
            reader = MooncakeReader(self._host, staging_bytes) if self._mooncake else None
            return SocketLane(staging_bytes, self._token, reader)

        return PeerSource(new_lane)

    def holder(self, stage: Stage, staging_bytes: int) -> Holder:
        return Holder(stage, staging_bytes, self._token, self._mooncake)
