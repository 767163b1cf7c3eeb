"""Opens and closes incidents, whether or not a console is open."""

import asyncio
import logging
import time

from aiohttp import web
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.incidents.archive import Archive, Case
from stoker_agent.incidents.casebook import Casebook
from stoker_agent.incidents.deputy import PULSE_PATH, Deputy, Pulse
from stoker_agent.incidents.pager import Pager
from stoker_agent.incidents.standby import COPY_PATH, HAND_OVER_PATH, Copy, Standby
from stoker_core.errors import StokerError
from stoker_fleet.client.agents import each
from stoker_fleet.diagnosis.diagnosis import Diagnosis
from stoker_fleet.event import by
from stoker_fleet.incident import (
    FIND_PATH,
    TEST_PAGE_PATH,
    TRIAGE_PATH,
    TRIAGE_PREFIX,
    Incident,
    IncidentKind,
    IncidentsQuery,
    Triage,
)
from stoker_fleet.operation import Actor

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
_MAX_CPU_SHARE = 0.03  # of one core; on a fleet so large that a look takes longer, the looks get rarer
_LONGEST_PAUSE_S = 5.0
_FAREWELL_PATH = "/v1/incidents/farewell"
_FAREWELL_TIMEOUT_S = 1.0
_FAREWELL_HOLDS_S = 60.0  # for an agent that comes to lead after hearing it


class IncidentWatch:
    def __init__(self, post: Post) -> None:
        self._post, self._node = post, post.node
        journal = post.node.store.journal
        self._pager = Pager(post.fleet, journal)
        self._archive = Archive(post.directory)
        self._cases = Casebook(self._archive, self._pager.page, journal, time.time())
        self._farewells: dict[str, float] = {}  # when, by node
        self._last_failure = ""
        self._trouble: str | None = None
        self._standby = Standby(post.directory)
        self._take_up_part(time.time())
        self._node.incidents = self._cases.for_status(time.time())

    def _take_up_part(self, now: float) -> None:
        """This node may have had the other part when it last ran, or until a moment ago."""
        self._diagnosis = Diagnosis(self._node.id, self._cases.new_id)
        self._deputy = None if self._post.leads else Deputy(self._post, self._cases.new_id)
        if self._deputy is None:
            for node_id, at in self._farewells.items():
                if now - at < _FAREWELL_HOLDS_S:
                    self._diagnosis.memory.note_farewell(node_id, at)
            ended = [each for each in self._cases.open_incidents if each.kind is IncidentKind.LEAD_DOWN]
            for case in self._standby.copy.cases:
                self._cases.adopt(case, self._node.id, now)
            self._cases.record([replace(each, closed_at=max(now, each.opened_at)) for each in ended], now)
            if not self._archive.trouble:
                self._standby.keep(Copy())
        elif as_lead := [case for case in self._cases.lasting(now) if case.incident.kind is not IncidentKind.LEAD_DOWN]:
            self._standby.keep(Copy(self._node.id, cases=as_lead))
            self._cases.give_up(as_lead)

    def routes(self) -> list[web.RouteDef]:
        return [
            endpoint(FIND_PATH, IncidentsQuery, self._find),
            endpoint(PULSE_PATH, None, self._pulse),
            endpoint(COPY_PATH, None, self._copy),
            endpoint(HAND_OVER_PATH, Case, self._take_over),
            endpoint(TRIAGE_PATH, Triage, self._triage),
            endpoint(TEST_PAGE_PATH, Actor, self._send_test_page),
            endpoint(_FAREWELL_PATH, str, self._hear_farewell),
        ]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pager.run())
                while True:
                    await self._pause(await self._look())
        finally:
            self._cases.save()
            self._archive.close()
            if self._node.stop_wanted.is_set():
                await self._say_farewell()

    async def _pause(self, pause_s: float) -> None:
        """A deputy's is long, and a change of lead cuts it short."""
        lead_id, until_s = self._post.lead_id, time.monotonic() + pause_s
        while (left_s := until_s - time.monotonic()) > 0 and lead_id == self._post.lead_id and not self._part_changed:
            await asyncio.sleep(min(left_s, LOOK_EVERY_S / 2) if self._post.fleet.store else left_s)

    @property
    def _part_changed(self) -> bool:
        return self._post.leads != (self._deputy is None)

    async def _look(self) -> float:
        """Returns how long to pause."""
        began_s = time.thread_time()
        try:
            if self._part_changed:
                self._take_up_part(time.time())
            if self._deputy:
                changed = await self._deputy.look(next(iter(self._cases.open_incidents), None))
                # It may have been triaged while the deputy was asking around.
                now_open = {each.id: each for each in self._cases.open_incidents}
                self._record([replace(now_open.get(each.id, each), closed_at=each.closed_at) for each in changed])
                if revision := self._deputy.lead_revision:
                    await self._standby.keep_up(self._post.client.link(self._post.lead_id), revision)
                return self._deputy.pause_s(reporting=bool(self._cases.open_incidents))
            self._record(self._diagnosis.look(self._post.client.view(), self._cases.open_incidents))
        except Exception as error:
            if repr(error) != self._last_failure:
                log.exception("looking for incidents met a bug")
            self._last_failure = repr(error)
        return min(_LONGEST_PAUSE_S, max(LOOK_EVERY_S, (time.thread_time() - began_s) / _MAX_CPU_SHARE))

    def _record(self, changed: list[Incident]) -> None:
        self._cases.record(changed, time.time())
        if (trouble := self._archive.trouble) and not self._trouble:
            self._node.store.journal(self._node.id, f"incidents are not being saved: {trouble}")
        self._trouble = trouble
        if (shown := self._cases.for_status(time.time())) != self._node.incidents:
            self._node.incidents = shown
            self._node.announce()

    async def _find(self, query: IncidentsQuery) -> list[Incident]:
        return self._cases.find(query)

    async def _pulse(self, _: None) -> Pulse:
        if self._deputy:
            return Pulse(self._deputy.hears_lead, bool(self._cases.open_incidents))
        return Pulse(True, False, self._cases.revision(time.time()))

    async def _copy(self, _: None) -> Copy:
        self._require_lead()
        return Copy(self._node.id, self._cases.revision(now := time.time()), self._cases.lasting(now))

    async def _take_over(self, case: Case) -> object:
        self._require_lead()
        self._cases.adopt(case, self._node.id, time.time())
        self._record([])
        return {}

    def _require_lead(self) -> None:
        if self._deputy and self._post.fleet.store:
            raise StokerError(f"{self._node.id} is not the lead")
        if self._deputy:
            raise StokerError(f"by its own fleet file, {self._node.id} is not the lead: {self._post.fleet.lead} is")

    async def _triage(self, triage: Triage) -> object:
        self._cases.triage(triage, time.time())
        self._record([])
        return {}

    async def _send_test_page(self, actor: str) -> list[str]:
        self._node.store.journal(self._node.id, f"{TRIAGE_PREFIX}test page asked for{by(actor)}", actor)
        return await self._pager.send_test_page()

    async def _say_farewell(self) -> None:
        """To whoever would report this node's silence. A crash says none, which is how the two are told apart."""
        fleet = self._post.fleet
        others = [node.id for node in fleet.nodes if node.id != self._node.id]
        watchers = others if fleet.store or self._post.leads else [fleet.lead]
        link = self._post.client.link
        await each(link(node_id).post(_FAREWELL_PATH, self._node.id, _FAREWELL_TIMEOUT_S) for node_id in watchers)

    async def _hear_farewell(self, node_id: str) -> object:
        fleet = self._post.fleet
        if self._deputy and node_id == fleet.lead and not fleet.store:
            self._deputy.note_farewell()
        elif any(node.id == node_id for node in fleet.nodes):
            self._farewells[node_id] = time.time()
            self._diagnosis.memory.note_farewell(node_id, time.time())
        return {}
