"""Writes a stretch of history as a bundle, and as a Markdown timeline beside it."""

import asyncio
import os
import tempfile
import zipfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.history import bundle_format as layout
from stoker_fleet.history.archive import LONGEST_ROW_S, SAME_MOMENT_S, Archive, Moment, Seek, Stretch, possible
from stoker_fleet.history.frames import Frame, decode, merged_caches, nodes_of, pack, unpack
from stoker_fleet.history.impact import Impact
from stoker_fleet.history.report import Story, markdown
from stoker_fleet.history.secrecy import Scrubber
from stoker_fleet.history.times import BUNDLE_SUFFIX, utc_range
from stoker_fleet.incident import Incident
from stoker_fleet.timeline import EntryKind, TimelineEntry
from stoker_fleet.traffic import HISTORY_S, TrafficSample

_AROUND_INCIDENT_S = 600.0
_DETAIL_S = (60.0, 300.0)  # before and after an alert or an action
_FRAMES = 900  # over the whole stretch, and as many again for the details


@dataclass(frozen=True)
class Exported:
    bundle: Path
    timeline: Path
    since: float
    until: float
    frames: int
    incidents: list[str]
    impact: Impact
    bundle_bytes: int


@dataclass
class _Gathered:
    """From the frames, as they pass."""

    frames: list[tuple[float, int]] = field(default_factory=list)
    incidents: dict[str, Incident] = field(default_factory=dict)
    last: Frame | None = None
    simulated: bool = False
    watch_only: bool = False


def export_paths(file: Path) -> tuple[Path, Path]:
    """The bundle's, and the timeline's."""
    if not file.name or file.name == ".." or os.path.isdir(file):  # noqa: PTH112 (Path's raises for a long name)
        raise StokerError(f"{file} is a folder: name a file, such as {file / f'night{BUNDLE_SUFFIX}'}")
    return (file.with_suffix(BUNDLE_SUFFIX), file) if file.suffix == ".md" else (file, file.with_suffix(".md"))


async def incident_times(past: Archive, incident_id: str) -> tuple[float, float | None]:
    """When it opened, and when it closed."""
    entries = await past.entries(Stretch(incident=incident_id)) if 0 < len(incident_id) <= 128 else []
    if not entries:
        raise StokerError(f"there is no incident {incident_id[:128]!r} in the history; `stoker history` lists them")
    return entries[0].at, next((entry.at for entry in entries if entry.kind is EntryKind.RESOLVED), None)


def around_incident(opened_at: float, closed_at: float | None, now: float) -> tuple[float, float]:
    return opened_at - _AROUND_INCIDENT_S, min(now, (closed_at or now) + _AROUND_INCIDENT_S)


async def export(
    past: Archive, file: Path, since: float, until: float, opens_at: float | None = None, overwrite: bool = False
) -> Exported:
    """Both files appear whole or not at all. The bundle opens at `opens_at`; else at its first alert, else its end."""
    paths = export_paths(file)
    for path in paths:
        if os.path.lexists(path) and not (overwrite and path.is_file()):
            raise StokerError(f"{path} exists already, and was left as it is")
    first_at, since, until = await _within_history(past, possible(since), possible(until))
    scrubber = Scrubber(past.secrets())
    entries = [scrubber.entry(entry) for entry in await past.entries(Stretch(since, until))]
    since = max(since, min([first_at, *(entry.at for entry in entries[:1])]))
    traffic = await past.traffic(Stretch(possible(since - HISTORY_S - LONGEST_ROW_S), until))
    gathered = _Gathered()
    with _drafts(paths, overwrite) as (bundle, timeline), zipfile.ZipFile(bundle, "w") as archive:
        async for moment, run in _moments(past, since, until, entries):
            await asyncio.to_thread(_add_frame, archive, scrubber, moment, run, gathered)
        if (last := gathered.last) is None:
            raise StokerError(f"nothing was recorded from {utc_range(since, until)}")
        samples = await asyncio.to_thread(lambda: [decode(row.sample, TrafficSample) for row in traffic])
        incidents = _incidents(gathered, entries, since, until)
        story = Story(
            last.name, since, until, last.targets, gathered.simulated, entries, incidents, samples, gathered.watch_only
        )
        report = await asyncio.to_thread(markdown, story, paths[0].name)
        alerts = (entry.at for entry in entries if entry.kind is EntryKind.ALERT)
        opens_at = min(opens_at or next(alerts, until), gathered.frames[-1][0])
        manifest = layout.Manifest(
            layout.FORMAT, layout.BUNDLE_VERSION, last.name, since, until, opens_at, gathered.frames
        )
        parts = {layout.MANIFEST: manifest, layout.TIMELINE: entries, layout.TRAFFIC: traffic}
        await asyncio.to_thread(_add_parts, archive, parts, report)
        timeline.write_text(report, encoding="utf-8")
    impact, ids = story.impact(since, until), [incident.id for incident in incidents]
    return Exported(*paths, since, until, len(gathered.frames), ids, impact, paths[0].stat().st_size)


async def _extent(past: Archive) -> Moment:
    return await past.moment(Seek(0.0, for_export=True))  # before any frame, so that every agent is asked


async def _within_history(past: Archive, since: float, until: float) -> tuple[float, float, float]:
    """With the time of its first frame."""
    await past.moment(Seek(until, forward=False, for_export=True))  # if that is now, the agents record it
    extent = await _extent(past)
    if extent.first_at is None or extent.last_at is None:
        raise StokerError("nothing has been recorded yet")
    if since > until:
        raise StokerError(f"{utc_range(since, until)} ends before it begins")
    if until < extent.first_at or since > extent.last_at:
        raise StokerError(
            f"nothing was recorded then: the history is from {utc_range(extent.first_at, extent.last_at)}"
        )
    # A process's start is journalled just before the first frame, and the last seconds are not in a frame yet.
    return extent.first_at, max(since, extent.first_at - LONGEST_ROW_S), min(until, extent.last_at + LONGEST_ROW_S)


async def _moments(
    past: Archive, since: float, until: float, entries: Sequence[TimelineEntry]
) -> AsyncIterator[tuple[Moment, int]]:
    """As many frames as a bundle may hold, closer together where something happened. Each with its run."""
    gaps = [entry.at for entry in entries if entry.kind is EntryKind.GAP and entry.until and not entry.subject]
    marks = [entry.at for entry in entries if entry.kind in (EntryKind.ALERT, EntryKind.RESOLVED, EntryKind.ACTION)]
    details = _joined([(at - _DETAIL_S[0], at + _DETAIL_S[1]) for at in marks])
    detailed_s = sum(end - start for start, end in details)
    at, count, size_bytes = since, 0, 0
    last_at = until + SAME_MOMENT_S  # a frame that was recorded for this export is a little after its end
    end = min(last_at, (await _extent(past)).last_at or last_at)  # the lead's own recording may end sooner
    while count < layout.MAX_FRAMES:
        moment = await past.moment(Seek(at, forward=count > 0 and at < last_at, for_export=True))
        if moment.at is None:
            if moment.gap[1] is None or not at < moment.gap[1] <= last_at:
                return
            at = moment.gap[1]
            continue
        if moment.at > last_at > at:
            at = last_at
            continue
        frame_bytes = len(moment.frame) + sum(len(packed) for _, packed in moment.caches)
        if (size_bytes := size_bytes + frame_bytes) > layout.MAX_FRAMES_BYTES:
            raise StokerError(f"a bundle holds at most {layout.MAX_FRAMES_BYTES >> 20} MiB: export a shorter time")
        yield moment, sum(gap < moment.at for gap in gaps)
        count, then = count + 1, max(at, moment.at)
        if then >= end:
            return
        frames = max(1, min(_FRAMES, layout.MAX_FRAMES_BYTES // 3 // frame_bytes))
        in_detail = any(start <= then < stop for start, stop in details)
        step_s = max(SAME_MOMENT_S, min(detailed_s if in_detail else until - since, until - since) / frames)
        stops = [*gaps, *(start for start, _ in details[:frames]), end]
        at = min(then + step_s, *(stop for stop in stops if stop > then))
    raise StokerError(f"a bundle holds at most {layout.MAX_FRAMES:,} frames: export a shorter time")


def _joined(windows: list[tuple[float, float]]) -> list[tuple[float, float]]:
    joined: list[tuple[float, float]] = []
    for start, end in windows:
        if joined and start <= joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _add_frame(archive: zipfile.ZipFile, scrubber: Scrubber, moment: Moment, run: int, gathered: _Gathered) -> None:
    assert moment.at is not None
    if gathered.frames and moment.at <= gathered.frames[-1][0]:
        return
    packed, names = scrubber.packed(moment.frame), layout.frame_names(len(gathered.frames))
    caches = [each for _, each in moment.caches]
    archive.writestr(names[0], packed)
    archive.writestr(names[1], caches[0] if len(caches) == 1 else pack(merged_caches(caches)))
    gathered.frames.append((moment.at, run))
    gathered.last = unpack(packed, Frame)
    for status in sorted((node.status for node in nodes_of(gathered.last) if node.status), key=lambda each: each.at):
        gathered.simulated |= status.host.simulated
        gathered.watch_only |= status.watching_since is not None
        for incident in status.incidents:
            known = gathered.incidents.get(incident.id)
            gathered.incidents[incident.id] = (
                known if known and known.closed_at and not incident.closed_at else incident
            )


def _incidents(gathered: _Gathered, entries: Sequence[TimelineEntry], since: float, until: float) -> list[Incident]:
    """One may have closed after the last frame that shows it."""
    ends = {entry.incident: entry.at for entry in entries if entry.kind is EntryKind.RESOLVED}
    incidents = [replace(each, closed_at=each.closed_at or ends.get(each.id)) for each in gathered.incidents.values()]
    return sorted((each for each in incidents if (each.closed_at or until) >= since), key=lambda each: each.opened_at)


def _add_parts(archive: zipfile.ZipFile, parts: dict[str, object], report: str) -> None:
    texts = {name: msgspec.json.encode(part) for name, part in parts.items()} | {layout.REPORT: report.encode()}
    for name, text in texts.items():
        if len(text) > layout.MAX_PART_BYTES:
            raise StokerError(f"a bundle's {name} is at most {layout.MAX_PART_BYTES >> 20} MiB: export a shorter time")
        archive.writestr(name, text, zipfile.ZIP_DEFLATED)


@contextmanager
def _drafts(paths: Sequence[Path], overwrite: bool) -> Iterator[list[Path]]:
    """Files that take those names if the block succeeds."""
    with ExitStack() as undo:
        try:
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=".stoker-", dir=paths[0].parent)))
            drafts = [folder / str(index) for index in range(len(paths))]
            yield drafts
            for draft in drafts:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
            with ExitStack() as claims:
                for path in () if overwrite else paths:
                    path.touch(exist_ok=False)  # fails if another export has taken the name meanwhile
                    claims.callback(path.unlink)
                for draft, path in zip(drafts, paths, strict=True):
                    draft.replace(path)
                claims.pop_all()
        except OSError as error:
            raise StokerError(f"cannot write {paths[0]}: {error.strerror}") from error
