"""Checks and times the Triton kernels, real fleets and each layout, on random weights and with no network.

It runs from a checkout, installed or not. On a host that has only torch, Triton and transformers, bring the folder
that `make gpu-deps` fills.
"""

import argparse
import os
import shutil
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

ROOT = Path(__file__).resolve().parents[1]
TIME_LIMIT_S = 450  # leaves time to stop the fleet within 8 minutes
_VLLM_S = 300


class OutOfTime(BaseException):
    pass


def use_checkout() -> None:
    """For this process and the fleet's."""
    folders = [str(ROOT / name) for name in ("console", "node_agent", "engine", "kernels")]
    if list(ROOT.glob(f".gpu-deps/msgspec/*.{sys.implementation.cache_tag}-*")):  # only if built for this Python
        folders.append(str(ROOT / ".gpu-deps"))
    sys.path[1:1] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"


def check_kernels(device: "torch.device", small: bool) -> bool:
    import gpu_kernels

    results = gpu_kernels.run(device, small=small)
    for result in results:
        print(
            f"{'ok  ' if result.passed else 'FAIL'} {result.name} [{result.shape}]: "
            f"error {result.max_error:.1e} of {result.tolerance:.1e}; {result.time_us:.1f} us, "
            f"{result.peer} {result.peer_time_us:.1f} us, ratio {result.peer_time_us / result.time_us:.2f}"
        )
    return all(result.passed for result in results)


def time_attention(device: "torch.device", small: bool) -> bool:
    import gpu_marks

    gpu_marks.run(device, small=small)
    return True


def time_serving(device: "torch.device", small: bool) -> bool:
    import gpu_serving

    gpu_serving.run(device, small=small)
    return True


def check_fleet(device: "torch.device", small: bool) -> bool:
    import torch

    import gpu_fleet

    torch.cuda.empty_cache()  # the workers size their pools from what is free
    return gpu_fleet.run(device, small=small)


def check_layouts(device: "torch.device", small: bool) -> bool:
    import torch

    import gpu_layouts

    torch.cuda.empty_cache()
    return gpu_layouts.run(device, small=small)


def check_hand_off(device: "torch.device", small: bool) -> bool:
    """From pool to pool. Mooncake takes RDMA if there is any; a second GPU adds a run over NVLink."""
    import torch

    import hand_off
    from stoker_core.errors import StokerError
    from stoker_core.mooncake import load_transfer_engine

    tokens, rounds = (64, 1) if small else (16000, 5)
    setting = hand_off.Setting("tcp", tokens, rounds, devices=(str(device), str(device)))
    settings = [] if small else [setting]
    try:
        load_transfer_engine()
    except StokerError as error:
        print(f"skip Mooncake: {error}")
    else:
        settings.append(replace(setting, transport="mooncake", force_device_staging=small))
        if torch.cuda.device_count() > 1:
            settings.append(replace(setting, transport="mooncake", wire="nvlink", devices=("cuda:0", "cuda:1")))
    return all(intact for intact, _ in list(map(hand_off.run, settings)))


def give_up(*_: object) -> None:
    import psutil

    for child in psutil.Process().children():  # so that threads which wait for the fleet end too
        child.terminate()
    raise OutOfTime


def main() -> int:
    parts = {
        "kernels": check_kernels,
        "attention": time_attention,
        "fleet": check_fleet,
        "hand-off": check_hand_off,
        "layouts": check_layouts,
        "serving": time_serving,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same code at tiny shapes on the CPU")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    use_checkout()
    if arguments.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(TIME_LIMIT_S + (_VLLM_S if shutil.which("vllm") else 0))
    started_s = time.monotonic()
    import torch

    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs without one")
    device = torch.device("cpu" if arguments.rehearse else "cuda:0")
    hardware = "REHEARSAL on the CPU: its times mean nothing" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"{hardware}; torch {torch.__version__}")

    failed = []
    for name in [arguments.only] if arguments.only else parts:
        print(f"\n== {name}", flush=True)
        try:
            passed = parts[name](device, arguments.rehearse)
        except OutOfTime:
            failed.append(f"{name} (out of time)")
            break
        except Exception:  # the other parts still have something to say
            traceback.print_exc()
            passed = False
        failed += [] if passed else [name]
    print(f"\n{'FAILED: ' + ', '.join(failed) if failed else 'all passed'} in {time.monotonic() - started_s:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
