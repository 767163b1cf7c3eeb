"""Watches the lead from another agent. Of the agents that are left, the first in the fleet file reports its death.

With a `store` a lead is replaced within seconds, so what is reported is that nobody leads, by any agent.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_core.errors import StokerError
from stoker_fleet.client.agents import each
from stoker_fleet.control import READ_PREFIX
from stoker_fleet.diagnosis import report
from stoker_fleet.diagnosis.memory import Memory
from stoker_fleet.diagnosis.processes import FIRST_HEARING_S, LEADERLESS_S, SILENT_NODE_S, lead_down, nobody_leads
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.incident import Incident

PULSE_PATH = f"{READ_PREFIX}incidents/pulse"
_CLOSE_WATCHERS = 3
_CLOSE_WATCH_S, _LOOSE_WATCH_S = 2.0, 30.0  # so 125 nodes ask the lead six times a second in all
_PULSE_TIMEOUT_S = 3.0
_BACK_FOR_S = 4.0
_RELAPSE_S, _LONGEST_WAIT_S = 900.0, 320.0
_ASKED_AT_ONCE = 4


class Pulse(Struct, frozen=True):
    hears_lead: bool
    reports_lead: bool
    revision: str = ""  # of the lead's open incidents


class Deputy:
    def __init__(self, post: Post, new_id: Callable[[], str]) -> None:
        self._post, self._id, self._client, self._new_id = post, post.node.id, post.client, new_id
        self._elects = post.fleet.store is not None
        self._peers = [node.id for node in post.fleet.nodes if self._elects or node.id != post.fleet.lead]
        self._rank = self._peers.index(self._id)
        self._answering_since_s: float | None = None
        self._silent_since_s: float | None = None
        self._heard_s: float | None = None
        self._farewell_s: float | None = None
        self._closed_s, self._back_for_s = -_RELAPSE_S, _BACK_FOR_S
        self.lead_revision = ""  # at the last look; empty if the lead did not answer

    def pause_s(self, reporting: bool) -> float:
        if not reporting and self._rank >= _CLOSE_WATCHERS:
            return _LOOSE_WATCH_S
        return _CLOSE_WATCH_S if self._heard_s else _CLOSE_WATCH_S / 4

    @property
    def hears_lead(self) -> bool:
        return self._heard_s is not None and time.monotonic() - self._heard_s < 2 * _CLOSE_WATCH_S

    def note_farewell(self) -> None:
        """The lead was told to stop, so its silence is no incident until it has been back."""
        self._farewell_s = time.monotonic()

    async def look(self, reported: Incident | None) -> list[Incident]:
        """What has opened or closed."""
        answers, now_s = await self._lead_answers(), time.monotonic()
        if answers:
            if self._farewell_s and (self._silent_since_s or now_s - self._farewell_s > FIRST_HEARING_S):
                self._farewell_s = None
            self._heard_s, self._silent_since_s = now_s, None
            self._answering_since_s = self._answering_since_s or now_s
            if reported and now_s - self._answering_since_s >= self._back_for_s:
                self._closed_s = now_s
                return [replace(reported, closed_at=max(time.time(), reported.opened_at))]
            return []
        self._answering_since_s, self._silent_since_s = None, self._silent_since_s or now_s
        patience_s = FIRST_HEARING_S if self._heard_s is None else SILENT_NODE_S
        patience_s = LEADERLESS_S if self._elects else patience_s
        if reported or self._farewell_s or now_s - self._silent_since_s < patience_s or await self._has_a_senior():
            return []
        return await self._report(now_s)

    async def _lead_answers(self) -> bool:
        try:
            self.lead_revision = (await self._pulse_of(self._post.lead_id)).revision
        except StokerError:
            self.lead_revision = ""
            return False
        return bool(self.lead_revision) or not self._elects  # the lease's last holder may be a deputy by now

    async def _pulse_of(self, node_id: str) -> Pulse:
        return await self._client.link(node_id).ask(PULSE_PATH, None, Pulse, _PULSE_TIMEOUT_S)

    async def _has_a_senior(self) -> bool:
        seniors = self._peers[: self._rank]
        for start in range(0, len(seniors), _ASKED_AT_ONCE):
            if (await each(map(self._pulse_of, seniors[start : start + _ASKED_AT_ONCE])))[0]:
                return True
        return False

    async def _report(self, now_s: float) -> list[Incident]:
        """Unless a junior did while this agent was away, or hears the lead, which then reports this node instead."""
        juniors = self._peers[self._rank + 1 :]
        pulses, _ = await each(map(self._pulse_of, juniors))
        if any(pulse.hears_lead or pulse.reports_lead for pulse in pulses):
            return []
        others = (self._client.link(node_id).refresh() for node_id in self._peers)
        await asyncio.gather(self._client.link(self._post.lead_id).refresh(), *others)
        view = self._client.view()
        lead = next(node for node in view.nodes if node.id == self._post.lead_id)
        leadership = self._post.node.leadership()
        if view.acting_lead or (leadership is None and lead.error is None):
            return []
        # Whatever this agent once read of the lead, and whatever took long to read, would mislead as to ages.
        nodes = tuple(dataclasses.replace(node, age_s=None if node.error else 0.0) for node in view.nodes)
        scene = Scene(dataclasses.replace(view, nodes=nodes), Memory())
        silent_s = now_s - (self._silent_since_s or now_s)
        if leadership:
            finding = nobody_leads(leadership, self._id, silent_s)
        else:
            finding = lead_down(scene, dataclasses.replace(lead, age_s=silent_s), len(self._peers) > 1 and not pulses)
        relapse = now_s - self._closed_s < _RELAPSE_S
        self._back_for_s = min(2 * self._back_for_s, _LONGEST_WAIT_S) if relapse else _BACK_FOR_S
        return [report.opened(scene, finding, [], self._new_id(), self._id)]
