"""Reads what the agents have recorded. The lead has the whole fleet; where it has nothing, each node has itself."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.client.agents import Agents, each, listed
from stoker_fleet.config import host_of
from stoker_fleet.history.archive import (
    MAX_ENTRIES,
    MAX_TRAFFIC_ROWS,
    MOMENT_PATH,
    SAME_MOMENT_S,
    TIMELINE_PATH,
    TRAFFIC_PATH,
    Archive,
    Chronicle,
    Moment,
    Seek,
    Stretch,
    TrafficRow,
)
from stoker_fleet.history.entries import entries_of, gap_entries, gap_entry, in_order
from stoker_fleet.history.frames import UNRECORDED, Frame, RecordedNode, nodes_of, pack, raw, unpack
from stoker_fleet.history.secrecy import Scrubber, secrets_of
from stoker_fleet.history.traffic_rows import fullest, row_of
from stoker_fleet.timeline import EntryKind, TimelineEntry

HISTORY_FILE = "history.db"
LATE_AFTER_S = 30.0  # a recording whose last frame is older than this has stopped
_ANSWERS: dict[str, Any] = {MOMENT_PATH: Moment, TIMELINE_PATH: Chronicle, TRAFFIC_PATH: list[TrafficRow]}


class Past(Archive):
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._config = agents.config

    @property
    def _others(self) -> list[str]:
        lead_id = self._agents.lead_id
        return [node.id for node in self._config.nodes if node.id != lead_id]

    def secrets(self) -> list[str]:
        return secrets_of(self._config)

    async def moment(self, seek: Seek) -> Moment:
        lead_id, other_ids = self._agents.lead_id, self._others
        of_lead, failures = await self._ask_all([lead_id], MOMENT_PATH, seek)
        lead: Moment | None = of_lead.get(lead_id)
        if lead and lead.at is not None and (not self._config.store or await asyncio.to_thread(_is_whole, lead)):
            return lead
        others, more_failures = await self._ask_all(other_ids, MOMENT_PATH, seek)
        if self._config.store:  # another node may have led then
            others |= of_lead
        if lead is None and not others:
            raise StokerError(f"no history can be read: {listed(failures + more_failures)}")
        answers: list[Moment] = [*of_lead.values(), *others.values()]
        first_at, last_at = _least(one.first_at for one in answers), _most(one.last_at for one in answers)
        times = [one.at for one in answers if one.at is not None]
        if not times:
            gap = _most(one.gap[0] for one in answers), _least(one.gap[1] for one in answers)
            return Moment(first_at, last_at, gap=gap)
        at = min(times) if seek.forward else max(times)
        ahead = [node_id for node_id, one in others.items() if one.at and one.at > at + SAME_MOMENT_S]
        earlier, _ = await self._ask_all(ahead, MOMENT_PATH, replace(seek, at=at, forward=False))
        parts = {node_id: one for node_id, one in others.items() if node_id not in ahead} | earlier
        return replace(await asyncio.to_thread(self._pieced_together, at, parts), first_at=first_at, last_at=last_at)

    async def entries(self, stretch: Stretch) -> list[TimelineEntry]:
        lead_id, view = self._agents.lead_id, self._agents.view()
        answers, failures = await self._ask_all([lead_id, *self._others], TIMELINE_PATH, stretch)
        if not answers and not any(node.status for node in view.nodes):
            raise StokerError(f"no history can be read: {listed(failures)}")
        chronicles: list[Chronicle] = list(answers.values())
        entries = [entry for one in chronicles for entry in one.entries]
        recorded, scrubber = {entry.key for entry in entries}, Scrubber(self.secrets())
        entries += [
            scrubber.entry(entry)
            for entry in entries_of(view)  # the last seconds, or all that there is while a disk is full
            if entry.key not in recorded and stretch.since <= entry.at <= stretch.until
        ]
        if stretch.incident:
            return in_order(entry for entry in entries if entry.incident == stretch.incident)
        whole_from = max((one.entries[0].at for one in chronicles if one.cut_short), default=0.0)
        entries = [entry for entry in in_order(entries) if entry.at >= whole_from]
        if whole_from or len(entries) > MAX_ENTRIES:
            entries = entries[-MAX_ENTRIES:]
            words = f"only the last {len(entries):,} entries are listed: ask for an earlier time to see the rest"
            entries.insert(0, TimelineEntry(entries[0].at, EntryKind.EVENT, "", words, key="cut short"))
        gaps = self._gaps(answers, failures)
        return in_order(entries + [gap for gap in gaps if gap.at <= stretch.until and stretch.since <= _end(gap)])

    async def traffic(self, stretch: Stretch) -> list[TrafficRow]:
        async def all_of(node_id: str) -> list[TrafficRow]:
            rows: dict[tuple[int, str], TrafficRow] = {}
            while True:
                since = next(reversed(rows))[0] if rows else stretch.since
                page = await self._ask(node_id, TRAFFIC_PATH, Stretch(since, stretch.until))
                rows |= {(row.second, row.node): row for row in page}
                if len(page) < MAX_TRAFFIC_ROWS or page[-1].second <= since:
                    return list(rows.values())

        others = self._others
        with_gateways = [node.id for node in self._config.nodes if node.gateway and node.id in others]
        copies, failures = await each(map(all_of, [self._agents.lead_id, *with_gateways]))
        if not copies:
            raise StokerError(f"the traffic's history cannot be read: {listed(failures)}")
        latest = [
            row_of(node.id, sample)
            for node in self._agents.view().nodes
            for sample in (node.status.traffic if node.status else ())
            if stretch.since <= sample.second < stretch.until
        ]
        return fullest([*copies, latest])

    def _gaps(self, answers: dict[str, Chronicle], failures: list[StokerError]) -> list[TimelineEntry]:
        lead_id, now = self._agents.lead_id, time.time()
        other_runs = [run for node_id, one in answers.items() if node_id != lead_id for run in one.runs]
        lead_runs = answers[lead_id].runs if lead_id in answers else None
        gaps = gap_entries(lead_id, lead_runs, other_runs)
        last_at = max((until for _, until in [*(lead_runs or ()), *other_runs]), default=now)
        if now - last_at > LATE_AFTER_S:
            gaps.append(gap_entry("", last_at, now, UNRECORDED))
        elif lead_runs and now - lead_runs[-1][1] > LATE_AFTER_S:
            gaps.append(gap_entry(lead_id, lead_runs[-1][1], now, "the lead recorded nothing (other nodes did)"))
        if lead_runs is None:
            words = f"the lead's recording is missing from this timeline: {failures[0]}"
            gaps.append(TimelineEntry(now, EntryKind.GAP, lead_id, words, key="gap/unread"))
        return gaps

    def _pieced_together(self, at: float, parts: dict[str, Moment]) -> Moment:
        parts = {node_id: part for node_id, part in parts.items() if part.at is not None}
        nodes = {node.id: RecordedNode(node.id, node.url, error=UNRECORDED) for node in self._config.nodes}
        frame = Frame(self._config.name)
        for node_id, part in parts.items():
            with suppress(StokerError):
                frame, age_s = unpack(part.frame, Frame), max(0.0, at - (part.at or at))
                for node in nodes_of(frame):  # more than one, if it was the lead then
                    if node.id == node_id or nodes.get(node.id, node).status is None:
                        nodes[node.id] = replace(node, age_s=node.age_s if node.age_s is None else node.age_s + age_s)
        moments = parts.values()
        return Moment(
            at=at,
            frame=pack(replace(frame, nodes=[raw(node) for node in nodes.values()])),
            caches=[(at - round((one.at or at) - then), packed) for one in moments for then, packed in one.caches],
            traffic=fullest(one.traffic for one in moments),
            journal=in_order(entry for one in moments for entry in one.journal),
        )

    async def _ask_all(
        self, node_ids: Sequence[str], path: str, question: object
    ) -> tuple[dict[str, Any], list[StokerError]]:
        async def named(node_id: str) -> tuple[str, Any]:
            return node_id, await self._ask(node_id, path, question)

        answers, failures = await each(map(named, node_ids))
        return dict(answers), failures

    async def _ask(self, node_id: str, path: str, question: object) -> Any:
        link = self._agents.links[node_id]
        try:
            if link.error:  # so that a frozen agent does not hold up every seek
                raise UnreachableError(f"cannot reach {node_id} at {link.url}: {link.error}")
            return await link.ask(path, question, _ANSWERS[path])
        except UnreachableError:
            if (file := self._local_file(node_id)) is None:
                raise
        from stoker_fleet.history.reel import Reel, read_file  # sqlite-utils is slow to import

        read = {MOMENT_PATH: Reel.moment, TIMELINE_PATH: Reel.chronicle, TRAFFIC_PATH: Reel.traffic}[path]
        return await asyncio.to_thread(read_file, file, read, question)

    def _local_file(self, node_id: str) -> Path | None:
        """Only where the fleet file leaves no doubt that it is this node's."""
        entry = next(node for node in self._config.nodes if node.id == node_id)
        if self._config.state_dir and host_of(entry) == "localhost":
            file = Path(self._config.state_dir) / "nodes" / node_id / HISTORY_FILE
            with suppress(OSError):
                return file if file.is_file() else None
        return None


def _is_whole(moment: Moment) -> bool:
    """Whether it was recorded by the lead of its time."""
    with suppress(StokerError):
        return len(unpack(moment.frame, Frame).nodes) > 1
    return False


def _end(gap: TimelineEntry) -> float:
    return gap.until or gap.at


def _least(times: Any) -> float | None:
    return min((float(at) for at in times if at is not None), default=None)


def _most(times: Any) -> float | None:
    return max((float(at) for at in times if at is not None), default=None)
