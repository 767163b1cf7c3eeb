"""What NVIDIA's Xid errors mean and ask for, after its catalog for Ampere and later, and how the kernel logs them."""

import re
from collections.abc import Iterable

from stoker_fleet.gpu import Recovery, Xid

MAX_XIDS = 8  # for each GPU
RECOVERY_CHANGED = 154

_CATALOG = {
    13: ("engine exception", Recovery.RESTART_WORKER),
    31: ("memory page fault", Recovery.RESTART_WORKER),
    43: ("channel stopped", Recovery.NONE),
    45: ("clean-up after another error", Recovery.NONE),
    46: ("time-out", Recovery.RESET_GPU),
    48: ("double-bit ECC error", Recovery.RESET_GPU),
    62: ("firmware halted", Recovery.RESET_GPU),
    63: ("memory row remapped", Recovery.NONE),
    64: ("row remapping failed", Recovery.RESET_GPU),
    74: ("NVLink error", Recovery.CHECK_NVLINK),
    79: ("fallen off the bus", Recovery.RESTART_HOST),
    92: ("many single-bit ECC errors", Recovery.NONE),
    94: ("contained memory error", Recovery.RESTART_WORKER),
    95: ("uncontained memory error", Recovery.RESET_GPU),
    109: ("context switch time-out", Recovery.RESET_GPU),
    119: ("firmware time-out", Recovery.RESET_GPU),
    120: ("firmware error", Recovery.RESET_GPU),
    140: ("unrecovered ECC error", Recovery.RESET_GPU),
    143: ("failed to start", Recovery.RESET_GPU),
    **dict.fromkeys(range(144, 151), ("NVLink error", Recovery.CHECK_NVLINK)),
    RECOVERY_CHANGED: ("recovery action changed", Recovery.UNKNOWN),
}
_DRIVER_ACTIONS = {  # NVML_GPU_RECOVERY_ACTION_*
    0: Recovery.NONE,
    1: Recovery.RESET_GPU,
    2: Recovery.RESTART_HOST,
    3: Recovery.RESET_GPU,  # once its peers' traffic has drained
    4: Recovery.RESET_GPU,  # once it has drained
    5: Recovery.CHECK_NVLINK,  # the IMEX domain
    6: Recovery.RESET_GPU,  # its bus
    7: Recovery.RESTART_HOST,
}
# After the address may come its function, or a MIG instance.
_MESSAGE = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F]{4,8}):([0-9a-fA-F]{2}):([0-9a-fA-F]{2})[^)]*\): (\d{1,6}),")
_NEW_ACTION = re.compile(r" to 0x([0-9a-fA-F]{1,8})")


def xid_of(code: int, at: float) -> Xid:
    return Xid(code, at, *_CATALOG.get(code, ("not a code that Stoker knows", Recovery.UNKNOWN)))


def driver_action(number: int) -> Recovery:
    return _DRIVER_ACTIONS.get(number, Recovery.UNKNOWN)


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def parse_kernel_message(message: str, at: float) -> tuple[str, Xid] | None:
    """The GPU's PCI address and its error, if the message is an Xid."""
    if (found := _MESSAGE.match(message)) is None:
        return None
    xid = xid_of(int(found[4]), at)
    if xid.code == RECOVERY_CHANGED and (action := _NEW_ACTION.search(message)):
        xid = Xid(xid.code, at, xid.meaning, driver_action(int(action[1], 16)))
    return pci_address(*(int(part, 16) for part in found.groups()[:3])), xid


def merged(xids: Iterable[Xid]) -> list[Xid]:
    """The latest of each code, oldest first. One fault sets off hundreds, which must not push out the gravest."""
    latest = {xid.code: xid for xid in sorted(xids, key=lambda xid: xid.at)}
    kept = sorted(latest.values(), key=lambda xid: (xid.recovery.rank, xid.at))[-MAX_XIDS:]
    return sorted(kept, key=lambda xid: xid.at)
