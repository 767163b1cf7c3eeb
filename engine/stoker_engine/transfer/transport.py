"""Chooses how KV moves, and builds both ends."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from stoker_core.errors import StokerError
from stoker_core.launch import TransportChoice, WireChoice
from stoker_core.mooncake import load_transfer_engine
from stoker_core.network import is_loopback
from stoker_core.serving.peers import PeerSource
from stoker_core.serving.transfer import TransferError
from stoker_engine.transfer.holder import Holder, Leased, Stage
from stoker_engine.transfer.lane import SocketLane
from stoker_engine.transfer.medium import Gpu, needs_dma_buf, shortfall, switches_for
from stoker_engine.transfer.mooncake import MooncakeEngine, MooncakeReader
from stoker_engine.transfer.nics import SYSFS, active_nics, nearest_nics

if TYPE_CHECKING:
    from stoker_engine.kv_store import KvStore
    from stoker_engine.transfer.device_staging import DeviceStaging

log = logging.getLogger(__name__)

HOST_SLOT_BYTES = 32 * 2**20  # with less, the event loop's work for each chunk shows in the rate


class Transport:
    def __init__(
        self, choice: TransportChoice, host: str, token: str, wire: WireChoice = "auto", gpu: Gpu | None = None
    ) -> None:
        self._host = host
        self._token = token
        self._gpu = gpu
        self._mooncake: MooncakeEngine | None = None
        self._device: DeviceStaging | None = None
        self.warning: str | None = None
        # Mooncake listens on every interface with no authentication, which a loopback fleet has not agreed to.
        if choice == "mooncake" or (choice == "auto" and not is_loopback(host)):
            try:
                self._start_mooncake(wire)
            except (StokerError, TransferError) as error:
                if choice == "mooncake":
                    raise StokerError(str(error)) from error
                self._warn(f"KV moves over the built-in TCP transport. {error}")
        elif wire in ("rdma", "nvlink"):
            self._warn(f"KV moves over the built-in TCP transport, not {wire}: set transport to mooncake")

    @property
    def name(self) -> str:
        return "mooncake" if self._mooncake else "tcp"

    @property
    def wire(self) -> str:
        """What really carries the bytes, such as `tcp` or `rdma mlx5_2, GPU-direct`."""
        return self._mooncake.medium.describe(self._device is not None) if self._mooncake else "tcp"

    @property
    def reaches_gpu(self) -> bool:
        return bool(self._gpu and self._mooncake and self._mooncake.medium.takes_gpu_memory)

    def stage_on_device(self, allocate: Callable[[], "DeviceStaging"]) -> None:
        """Call it before building the ends. If it cannot be done, that is a warning, and KV goes through the host."""
        assert self._mooncake
        try:
            device = allocate()
            # Mooncake leaves a refusal as its thread's last CUDA error, which would fail torch's next kernel there.
            with ThreadPoolExecutor(1, "register") as apart:
                apart.submit(device.register_with, self._mooncake.register).result()
        except (TransferError, RuntimeError) as error:  # torch's errors, running out of memory among them
            self._warn(
                f"KV passes through host memory, because Mooncake cannot use the GPU's: {str(error).splitlines()[0]}. "
                "RDMA needs the nvidia-peermem module or DMA-BUF, and NVLink needs torch's expandable_segments off"
            )
        else:
            self._device = device

    def source(self, staging_bytes: int, store: "KvStore | None" = None) -> PeerSource:
        """Without `store`, no blocks are streamed into it."""

        def new_lane() -> SocketLane:
            reader = MooncakeReader(self._mooncake, staging_bytes, self._device) if self._mooncake else None
            return SocketLane(staging_bytes, self._token, reader, store)

        return PeerSource(new_lane)

    def holder(self, stage: Stage, staging_bytes: int, leased: Leased | None = None) -> Holder:
        """Without `leased`, all goes through `stage`."""
        return Holder(stage, staging_bytes, self._token, self._mooncake, leased, self._device)

    def _start_mooncake(self, asked: WireChoice) -> None:
        load_transfer_engine()
        from mooncake.engine import SUPPORT_INTRA_NVLINK

        gpu, active = self._gpu, active_nics(SYSFS)
        can_nvlink = bool(gpu and SUPPORT_INTRA_NVLINK)
        if gpu and needs_dma_buf(SYSFS, gpu):
            os.environ.setdefault("WITH_NVIDIA_PEERMEM", "0")
        nics = nearest_nics(SYSFS, gpu.pci_address) if gpu else active
        self._mooncake = MooncakeEngine(self._host, nics, switches_for(asked, can_nvlink))
        if warning := shortfall(asked, self._mooncake.medium, active, can_nvlink):
            self._warn(warning)

    def _warn(self, warning: str) -> None:
        log.warning("%s", warning)
        self.warning = f"{self.warning}. {warning}" if self.warning else warning
