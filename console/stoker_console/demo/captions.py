"""What the demo says, and to whom."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from stoker_console.formatting import plain

CHAPTERS = 5
_LONGEST_SILENCE_S = 10.0

Key = tuple[str, str]  # and what it does


@dataclass(frozen=True)
class Caption:
    chapter: int | None  # None once the story is over
    headline: str  # holds still, while the figures in `detail` change
    detail: str
    keys: tuple[Key, ...] = ()
    screen: str = "Fleet"  # where it can be seen
    subject: str | None = None  # the row there

    @property
    def label(self) -> str:
        return f"{self.chapter}/{CHAPTERS}" if self.chapter else "end"


class Audience(Protocol):
    def tell(self, caption: Caption) -> None:
        """Called several times a second."""

    def time_to_act_s(self, asked_for_s: float) -> float:
        """How much longer a person has to apply the fix, before the demo does."""


class Narrator:
    """The audience with no terminal: a line for each headline, and again when one lasts."""

    def __init__(self) -> None:
        self._now_s = asyncio.get_running_loop().time
        self._began_s = self._said_s = self._now_s()
        self._headline = ""

    def tell(self, caption: Caption) -> None:
        now_s = self._now_s()
        if caption.headline != self._headline or now_s - self._said_s >= _LONGEST_SILENCE_S:
            self._headline, self._said_s = caption.headline, now_s
            line = f"{now_s - self._began_s:3.0f} s  {caption.label}  {caption.headline}. {caption.detail}"
            print(plain(line), flush=True)

    def time_to_act_s(self, asked_for_s: float) -> float:
        return 0.0
