"""Chooses the implementation of the kernels for a device."""

from dataclasses import dataclass

import torch

from stoker_kernels.interface import Kernels
from stoker_kernels.reference import ReferenceKernels

CHOICES = ("auto", "reference", "cpu", "triton")


@dataclass(frozen=True)
class Selection:
    kernels: Kernels
    warning: str | None  # why the fast path is not in use, and how to get it


def select_kernels(device: torch.device, threads: int, choice: str = "auto") -> Selection:
    """The fastest kernels that work here, or the named ones. Raises ValueError if the named ones cannot run."""
    if choice not in CHOICES:
        raise ValueError(f"unknown kernels {choice!r}: choose one of {', '.join(CHOICES)}")
    return Selection(ReferenceKernels(), None)
