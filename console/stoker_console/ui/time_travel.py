"""Shows the past on the same screens."""

import asyncio
import os
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from stoker_console.formatting import size
from stoker_core.errors import StokerError
from stoker_fleet.history.archive import SAME_MOMENT_S, Archive, Moment, Seek, Stretch, possible
from stoker_fleet.history.past import LATE_AFTER_S
from stoker_fleet.history.replay import Replay, Scene, scene_of
from stoker_fleet.history.times import (
    BUNDLE_SUFFIX,
    EXAMPLES,
    NotATimeError,
    names_a_file,
    parse_time,
    utc_range,
    utc_time,
)
from stoker_fleet.timeline import EntryKind
from stoker_fleet.view import FleetSource

_EARLY_S = 60.0  # "03:05" finds a recording that began within that minute
_EXPORTED_S = 1800.0  # before the moment shown, and after it


@dataclass(frozen=True)
class ReplayState:
    """For the banner."""

    at: float  # Unix time
    first_at: float
    last_at: float
    playing: bool
    in_gap: bool  # nothing was recorded at this moment
    bundle: str | None = None  # its file's name
    gaps: tuple[tuple[float, float], ...] = ()


class TimeTravel:
    """Every call raises `StokerError` with words for the operator, and then changes nothing."""

    def __init__(self, live: FleetSource) -> None:
        """`live` may itself be an opened bundle, which is a replay that cannot be left."""
        self._live = live
        self._replay = live if isinstance(live, Replay) else None
        self._playing = False
        self._gaps: tuple[tuple[float, float], ...] | None = None  # None until they have been asked for
        self._opened = ExitStack()
        self._departures = 0  # so that an answer that comes after `leave` does not bring the replay back

    @property
    def source(self) -> FleetSource:
        """What the screens should show."""
        return self._replay or self._live

    @property
    def state(self) -> ReplayState | None:
        """None while live."""
        if self._replay is None:
            return None
        scene, bundle, gaps = self._replay.scene, self._replay.bundle, self._gaps or ()
        return ReplayState(scene.view.at, scene.first_at, scene.last_at, self._playing, bool(scene.gap), bundle, gaps)

    async def go_to(self, when: str) -> None:
        """Such as "03:05", "-10m", an ISO time or an incident's id; or a bundle's path."""
        when, departures = when.strip(), self._departures
        if names_a_file(when):
            await self._open(_path(when))
            return
        past = self._past()
        try:
            at = parse_time(when, self._now())
        except NotATimeError:
            entries = await past.entries(Stretch(incident=when)) if 0 < len(when) <= 128 else []
            if not entries:
                raise StokerError(f"{when[:64]!r} is no incident, bundle or time, such as {EXAMPLES}") from None
            at = entries[0].at
        moment = await past.moment(Seek(at))
        first_at, last_at = _extent(moment)
        if not first_at - _EARLY_S <= at <= last_at + LATE_AFTER_S:
            raise StokerError(f"{utc_time(at)} is outside the history, which is from {utc_range(first_at, last_at)}")
        if not first_at <= at <= last_at:
            at = min(max(at, first_at), last_at)
            moment = await past.moment(Seek(at))
        scene = await scene_of(moment, at, self.source.view())
        if departures == self._departures:
            self._show(past, scene)
            self._playing = False

    async def step(self, seconds: float) -> None:
        """By at least one frame. The first step into a gap shows it, and the next crosses it."""
        if not await self._move(self._replaying(), seconds):
            raise StokerError(f"this is the {'end' if seconds > 0 else 'start'} of the history")

    async def tick(self) -> None:
        """Call once a second: it moves a replay that is playing, by a frame."""
        if replay := self._replay:
            if self._playing:
                moved = False
                try:
                    moved = await self._move(replay, SAME_MOMENT_S)
                finally:
                    self._playing &= moved
            if self._gaps is None:
                await self._find_gaps(replay)

    def toggle_playing(self) -> None:
        self._replaying()
        self._playing = not self._playing

    def leave(self) -> None:
        if isinstance(self._live, Replay) and self._replay is self._live:
            raise StokerError("this is a bundle, so there is no live fleet to go back to")
        self._departures += 1
        self._replay = self._live if isinstance(self._live, Replay) else None
        self._playing, self._gaps = False, None
        self._opened.close()

    async def export(self, file: str) -> str:
        """Around the moment shown; "" picks a name. Says what was written."""
        from stoker_fleet.history.export import export

        view, now = self.source.view(), self._now()
        at = view.at if self._replay else now
        path = _path(file.strip()) if file.strip() else _free_name(view.name, at)
        until = min(at + _EXPORTED_S, now)
        done = await export(self._past(), path, until - 2 * _EXPORTED_S, until, opens_at=at)
        written = f"{done.bundle} ({size(done.bundle_bytes)}) and {done.timeline.name}"
        return f"Wrote {written}: {utc_range(done.since, done.until)}"

    def _past(self) -> Archive:
        past = getattr(self.source, "past", None)
        if not isinstance(past, Archive):
            raise StokerError("this fleet keeps no history")
        return past

    def _replaying(self) -> Replay:
        if self._replay is None:
            raise StokerError("this is live; `:replay TIME` goes back")
        return self._replay

    def _now(self) -> float:
        """A bundle's is its end."""
        return self._replay.scene.last_at if self._replay and self._replay.bundle else self._live.view().at

    def _show(self, past: Archive, scene: Scene) -> None:
        if self._replay:
            self._replay.scene = scene
        else:
            self._replay = Replay(past, scene)

    async def _move(self, replay: Replay, seconds: float) -> bool:
        scene, forward = replay.scene, seconds > 0
        at = scene.view.at + (max(seconds, SAME_MOMENT_S) if forward else min(seconds, -SAME_MOMENT_S))
        if scene.gap and (edge := scene.gap[forward]) is not None:
            at = edge
        # Frames are a little early or late, and that must not add one to each step.
        slack_s = 0.0 if scene.gap or abs(seconds) <= 2 * SAME_MOMENT_S else 0.5 if forward else -0.5
        moment = await replay.past.moment(Seek(possible(at - slack_s), forward))
        first_at, last_at = _extent(moment)
        if moment.at is None and not first_at <= at <= last_at:
            at = min(max(at, first_at), last_at)
            if abs(at - scene.view.at) < SAME_MOMENT_S:
                return False
            moment = await replay.past.moment(Seek(at, forward))
        replay.scene = await scene_of(moment, at, scene.view)
        return True

    async def _find_gaps(self, replay: Replay) -> None:
        self._gaps = ()
        with suppress(StokerError):
            entries = await replay.past.entries(Stretch(gaps_only=True))
            if replay is self._replay:
                whole = [entry for entry in entries if entry.kind is EntryKind.GAP and not entry.subject]
                self._gaps = tuple((gap.at, gap.until) for gap in whole if gap.until)

    async def _open(self, path: Path) -> None:
        from stoker_fleet.history.bundle import open_bundle  # sqlite-utils is slow to import

        opened = ExitStack()
        replay = await asyncio.to_thread(opened.enter_context, open_bundle(path))
        self._opened.close()
        self._opened, self._replay, self._playing, self._gaps = opened, replay, False, None


def _extent(moment: Moment) -> tuple[float, float]:
    if moment.first_at is None or moment.last_at is None:
        raise StokerError("nothing has been recorded yet")
    return moment.first_at, moment.last_at


def _path(text: str) -> Path:
    if "\0" in text:
        raise StokerError("a file's name cannot hold a NUL")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)


def _free_name(fleet: str, at: float) -> Path:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", fleet)[:40].strip("-") or "fleet"
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(at))}"
    paths = [Path(f"{stem}{f'-{number}' if number > 1 else ''}{BUNDLE_SUFFIX}").absolute() for number in range(1, 100)]
    return next((path for path in paths if not path.exists() and not path.with_suffix(".md").exists()), paths[0])
