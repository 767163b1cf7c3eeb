"""The result of one check."""

from enum import StrEnum

from msgspec import Struct


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"  # it works, but slower or less safely than it could
    FAILED = "failed"
    SKIPPED = "skipped"  # it does not apply here


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        assert self.fix or self.verdict in (Verdict.OK, Verdict.SKIPPED), "every problem comes with its fix"
