"""Any name is a model. Its last word may give it a defect, with which to rehearse a bad rollout."""

import hashlib
import re
from enum import StrEnum

from stoker_agent.simulation.costs import WEIGHT_BYTES
from stoker_fleet.stored import Version

DEFAULT_SOURCE = "simulated-70b"


class Defect(StrEnum):
    MISSING = "missing"  # cannot be described or fetched
    CORRUPT = "corrupt"  # fails its checksum when fetched
    HUGE = "huge"  # fits on no GPU
    NAN = "nan"  # fails the probe
    SLOW = "slow"
    CRASH = "crash"  # passes the probe, and ends its process under traffic


def defect_of(source: str) -> Defect | None:
    last_word = re.split(r"[^a-z0-9]", source.lower())[-1]
    return next((defect for defect in Defect if defect == last_word), None)


def version_of(source: str) -> Version:
    weight_bytes = WEIGHT_BYTES * (4 if defect_of(source) is Defect.HUGE else 1)
    return Version(hashlib.sha256(source.encode(errors="replace")).hexdigest()[:12], source, weight_bytes)
