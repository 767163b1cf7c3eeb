"""In a fleet with a `store`: stands for election, and does the lead's work for as long as each term lasts."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker_agent.database.choice import store_for
from stoker_agent.database.interface import Connection
from stoker_agent.database.members import REPORT_S, forget_removed, remove_member, report_member
from stoker_agent.duty import DutyFactory, Post
from stoker_agent.endpoint import endpoint
from stoker_agent.lead.admittance import Admittance
from stoker_agent.lead.election import POLL_S, Election, Term
from stoker_agent.lead.lease_table import PostgresLease
from stoker_agent.lead.ledger import open_ledger
from stoker_agent.lead.routes import refusing_routes
from stoker_agent.lead.seat import seated
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_fleet.event import by
from stoker_fleet.leadership import LEADERSHIP_PATH, NOT_THE_LEAD, PROMOTE_PATH, Leadership, Promotion
from stoker_fleet.previews.promotion import preview_promotion

_CLOSE_CANDIDATES = 8  # the first nodes of the fleet file; the others ask less often, and keep no connection
_LOOSE_POLL_S = 2.5
_REPORT_AGAIN_S = 5.0  # after a report that failed
_REOPEN_S = (1.0, 60.0)  # the first pause, and the longest
_TERM_ENDED = 504  # the HTTP status of a call that may or may not have been done


def _running_s() -> float:
    """Linux's monotonic clock stands still while the host sleeps, which would stretch a term."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()


class Office:
    def __init__(self, post: Post, duties: Sequence[DutyFactory]) -> None:
        """`duties` are the lead's alone, and are made anew for each term."""
        self._post, self._node, self._duties = post, post.node, duties
        close = self._node.id in [node.id for node in post.fleet.nodes[:_CLOSE_CANDIDATES]]
        admittance = Admittance(post.client, self._node.id, post.directory, self._node.store.sqlite_lead)
        self._table = PostgresLease(post.fleet, admittance, stay_connected=close)
        poll_s = POLL_S if close else _LOOSE_POLL_S
        self._election = Election(self._node.id, post.fleet.lead, self._table, _running_s, self._tell, poll_s)
        self._election.least_epoch = self._node.store.epoch
        self._node.leadership = self._election.status
        self._node.standing_aside = self._election.standing_aside
        self._handlers: dict[str, Handler] = {}  # this term's, by path
        self._calls: set[asyncio.Timeout] = set()
        self._store_was_lost = False

    def routes(self) -> list[web.RouteDef]:
        of_terms = [route for duty_at in self._duties for route in duty_at(self._post).routes()]
        of_terms += [*refusing_routes(""), self._promotion_route()]
        return [
            endpoint(LEADERSHIP_PATH, None, self._report),
            *(web.route(route.method, route.path, partial(self._forward, route.path)) for route in of_terms),
        ]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_reporting())
                await self._election.run(self._lead)
        finally:
            try:
                if self._node.stop_wanted.is_set():
                    await self._election.release()
                if self._node.is_removed:
                    with suppress(StokerError):  # then the lead forgets it, once it is silent
                        await self._table.visit(lambda database: remove_member(database, self._node.id))
            finally:
                self._table.close()

    async def _keep_reporting(self) -> None:
        """A failure is not told here, since the election meets and tells the same."""
        nodes = {node.id: node for node in self._post.fleet.nodes}
        digest = self._node.fleet_file.digest if self._node.fleet_file else ""

        def report(database: Connection) -> None:
            report_member(database, nodes[self._node.id], digest)
            if self._election.status().acting:
                forget_removed(database, [*nodes])

        while True:
            pause_s = _REPORT_AGAIN_S
            with suppress(StokerError):
                await self._table.visit(report)
                pause_s = REPORT_S
            await asyncio.sleep(pause_s)

    async def _lead(self, term: Term) -> None:
        node, post = self._node, dataclasses.replace(self._post, epoch=term.epoch)
        node.store.journal(
            node.id, f"leads the fleet{term.earlier and f' after {term.earlier}'}, in epoch {term.epoch}"
        )
        post.client.forget()
        duties = [duty_at(post) for duty_at in self._duties]
        try:
            self._serve([self._promotion_route(), *(route for duty in duties for route in duty.routes())])
            async with asyncio.TaskGroup() as tasks:
                for work in (post.client.follow(), self._operate(post, term), *(duty.run() for duty in duties)):
                    tasks.create_task(work)
        finally:
            self._handlers, node.lead_status, node.queue = {}, lambda: None, None
            for call in self._calls:
                call.reschedule(0)
            self._calls.clear()
            node.store.journal(node.id, f"no longer leads: {term.why_over}")

    async def _operate(self, post: Post, term: Term) -> None:
        """Trouble with the ledger is waited out, since keys and the queue may be none the worse for it."""
        pause_s, longest_pause_s = _REOPEN_S
        store = store_for(post.fleet, post.directory, term.epoch)
        while True:
            with seated(post, partial(open_ledger, store), term) as (lead, routes):
                self._serve(routes)
                self._node.announce()
                if lead:
                    await lead.run()
            highest = max((node.status.epoch for node in post.client.view().nodes if node.status), default=0)
            if highest > term.epoch:
                self._election.least_epoch = max(self._election.least_epoch, highest)
                self._election.resign(f"a node has seen epoch {highest}")
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, longest_pause_s)

    def _serve(self, routes: list[web.RouteDef]) -> None:
        self._handlers |= {route.path: route.handler for route in routes}

    async def _forward(self, path: str, request: web.Request) -> web.StreamResponse:
        status, handler = self._election.status(), self._handlers.get(path)
        if handler is None or not status.acting:
            return json_response({"error": f"{self._node.id} is not the lead"}, NOT_THE_LEAD)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    response = await handler(request)
                finally:
                    self._calls.discard(call)
                # A deposed lead's refusal would be taken as final, where the next lead may well do it.
                if response.status < 400 or self._election.status().acting:
                    return response
        return json_response({"error": f"{self._node.id} stopped leading meanwhile"}, _TERM_ENDED)

    def _promotion_route(self) -> web.RouteDef:
        return endpoint(PROMOTE_PATH, Promotion, self._promote)

    async def _promote(self, promotion: Promotion) -> None:
        client, successor = self._post.client, promotion.node
        if successor in (node.id for node in self._post.fleet.nodes):
            await client.link(successor).refresh()
        preview_promotion(dataclasses.replace(client.view(), lead_id=self._node.id), successor)
        if successor != self._node.id:
            self._node.store.journal(successor, f"promoted to lead{by(promotion.actor)}", promotion.actor)
            self._election.resign(f"it hands over to {successor}", successor, promotion.actor)

    async def _report(self, _: None) -> Leadership:
        return self._election.status()

    def _tell(self) -> None:
        """From here on this node refuses an earlier lead's orders, even if the new one has sent it none."""
        node, status = self._node, self._election.status()
        self._election.least_epoch = max(self._election.least_epoch, node.store.epoch)
        if status.epoch > node.store.epoch:
            with suppress(StokerError):  # the lead's first order tries again
                node.store.raise_epoch(status.epoch)
        if bool(status.store_error) != self._store_was_lost:
            self._store_was_lost = not self._store_was_lost
            node.store.journal(node.id, status.store_error or "reaches the store again")
        node.announce()
