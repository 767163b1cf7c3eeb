"""The lead: takes requests for fleet-wide changes from operators and from the autopilot."""

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

from stoker_agent.host.machine import Journal
from stoker_agent.lead.crew import Crew
from stoker_agent.lead.draft_fit import serving_draft
from stoker_agent.lead.election import Term
from stoker_agent.lead.external_rules import check_change
from stoker_agent.lead.ledger import Ledger
from stoker_agent.lead.operations import Operations
from stoker_agent.lead.pilot import Pilot
from stoker_agent.lead.plans import Shrinkage
from stoker_agent.lead.proposal import Proposal
from stoker_agent.lead.propose_pools import propose_rebalance, propose_scale
from stoker_agent.lead.propose_weights import propose_move, propose_reload, propose_rollback, propose_withdrawal
from stoker_agent.lead.replacing import Replacer
from stoker_agent.lead.upkeep import keep_up
from stoker_core.errors import StokerError
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.control import HistoryQuery, ShapesQuery
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import (
    AUTOPILOT,
    AutopilotMode,
    AutopilotSwitch,
    Cancellation,
    Change,
    LeadStatus,
    ModelStatus,
    Move,
    Operation,
    Rebalance,
    Reload,
    Rollback,
    Scale,
    Submission,
)
from stoker_fleet.preview import Preview
from stoker_fleet.traffic import RequestShape
from stoker_fleet.view import FleetView

_UPKEEP_S = 1.0
_FIRST_LOOK_S = 2.0


class Lead:
    def __init__(
        self,
        client: FleetClient,
        ledger: Ledger,
        on_change: Callable[[], None],
        journal: Journal,
        term: Term | None = None,
    ) -> None:
        """With no `term`, it leads because the fleet file says so."""
        self._term = term
        self._config = client.config
        self._crew = Crew(client, term)
        self._ledger = ledger
        self._on_change = on_change
        self._journal = journal
        self._operations = Operations(self._crew, ledger, on_change, journal)
        self._replacer = Replacer(self._crew, self._operations, ledger, journal)
        self._pilot = Pilot(client.config, self)
        self._started = asyncio.Event()
        self._error: str | None = None

    async def run(self) -> None:
        """Until cancelled, or until it can lead no longer. Its node goes on either way, and keeps the view current."""
        try:
            await (self._take_over(self._term) if self._term else self._take_next_epoch())
            async with asyncio.TaskGroup() as tasks:
                piloting = tasks.create_task(self._pilot.run())
                self._operations.resume()
                self._started.set()
                while self._highest_epoch() <= self._crew.epoch:
                    await keep_up(self._crew, self._operations)
                    self._replacer.look()
                    self._operations.save_again()
                    with suppress(StokerError):  # it is tried again in the next round
                        self._ledger.catch_up()
                    await asyncio.sleep(_UPKEEP_S)
                piloting.cancel()
            self._error = "a later lead has taken over; check that every node has the same fleet file"
        except StokerError as error:
            self._error = str(error)
        finally:
            self._error = self._error or "its agent is stopping"
            self._started.set()
            await self._operations.suspend()
        self._journal(self._crew.lead_id, f"no longer leads: {self._error}", None)

    async def _take_next_epoch(self) -> None:
        await self._crew.client.refresh()
        if self._highest_epoch() > self._ledger.settings.epoch:
            self._operations.abandon("another node has led the fleet since")
        self._crew.epoch = 1 + max(self._ledger.settings.epoch, self._highest_epoch())
        self._ledger.change_settings(epoch=self._crew.epoch)

    async def _take_over(self, term: Term) -> None:
        """The ledger is the last lead's own, so its operations go on. That node may never answer again."""
        links = [self._crew.client.link(node.id) for node in self._config.nodes if node.id != term.earlier]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(link.refresh() for link in links)), _FIRST_LOOK_S)
        if self._highest_epoch() > term.epoch:
            raise StokerError("a node has followed a later lead")
        self._crew.epoch = term.epoch
        self._ledger.change_settings(epoch=term.epoch)

    def status(self) -> LeadStatus:
        models = [self._model_status(model.name) for model in self._config.models]
        return LeadStatus(self.mode, models, self._operations.recent(), self._error)

    async def forecast(self, model: str) -> Forecast:
        await self._check(model)
        return await self._pilot.forecast(model)

    async def preview(self, change: Change) -> Preview:
        preview = (await self._propose(change, "")).preview
        if isinstance(change, Rebalance):
            return dataclasses.replace(preview, forecast=await self._pilot.forecast(change.model, change))
        return preview

    async def submit(self, submission: Submission) -> Operation:
        change, actor = submission.change, submission.actor
        proposal = await self._propose(change, actor)
        if proposal.preview.name_to_type not in (None, submission.confirm):
            raise StokerError(f"{proposal.preview.warning}; confirm that by giving its name")
        operation = self._operations.begin(change, proposal, actor)
        if isinstance(change, Scale) and operation.steps:
            ceilings = {model: most for model, most in self._ledger.settings.ceilings.items() if model != change.model}
            if isinstance(proposal.plan, Shrinkage):
                ceilings[change.model] = change.workers
            with suppress(StokerError):
                self._ledger.change_settings(ceilings=ceilings)
        return operation

    async def cancel(self, cancellation: Cancellation, operation_id: str) -> None:
        await self._check()
        self._operations.cancel(int(operation_id), cancellation.actor)

    async def switch_autopilot(self, switch: AutopilotSwitch) -> None:
        await self._check()
        refuse_if_watching(self._config.watch_only)
        self._ledger.change_settings(autopilot=(self._config.autopilot.mode, switch.mode))
        self._journal(AUTOPILOT, f"set to {switch.mode} by {switch.actor}", switch.actor)
        self._on_change()

    async def history(self, query: HistoryQuery) -> list[Operation]:
        live = {operation.id: operation for operation in self._operations.recent()}
        return [live.get(stored.id, stored) for stored in self._ledger.history(query.count, query.before_id)]

    # The rest is the autopilot's `Helm`.

    @property
    def mode(self) -> AutopilotMode:
        """An operator's choice holds until the fleet file names another mode."""
        configured, chosen = self._config.autopilot.mode, self._ledger.settings.autopilot
        return chosen[1] if chosen and chosen[0] is configured else configured

    def view(self) -> FleetView:
        return self._crew.view()

    async def shapes(self, model: str, since: float) -> list[RequestShape]:
        async def of(node_id: str) -> list[RequestShape]:
            with suppress(StokerError):
                link = self._crew.client.link(node_id)
                return await link.ask("/v1/shapes", ShapesQuery(model, since), list[RequestShape])
            return []

        nodes = [node.id for node in self.view().nodes if node.status and node.status.gateway and not node.stale]
        return sorted(
            (each for part in await asyncio.gather(*map(of, nodes)) for each in part), key=lambda each: each.at
        )

    def operations(self) -> list[Operation]:
        return self._operations.recent()

    def worker_ceiling(self, model: str) -> int | None:
        return self._ledger.settings.ceilings.get(model)

    async def begin(self, change: Rebalance | Scale, reason: str) -> None:
        self._operations.begin(change, await self._propose(change, AUTOPILOT), AUTOPILOT, reason)

    async def _propose(self, change: Change, actor: str) -> Proposal:
        await self._check(change.model)
        crew = self._crew
        check_change(crew, change)
        if isinstance(change, Rollback) and (under_way := self._operations.rollout(change.model)):
            return propose_withdrawal(crew, change, *under_way)
        self._operations.check_free([change.model])
        match change:
            case Rebalance():
                roles = self._pilot.choose_roles(change, by_autopilot=actor == AUTOPILOT)
                proposal = propose_rebalance(crew, change, roles)
            case Scale():
                drafted = await serving_draft(crew, change.model)
                proposal = propose_scale(crew, change, actor, self._operations.seats, drafted)
            case Reload():
                proposal = await propose_reload(crew, change)
            case Rollback():
                proposal = propose_rollback(crew, change, await serving_draft(crew, change.model))
            case Move():
                proposal = await propose_move(crew, change)
            case _:
                assert_never(change)
        await self._check()
        self._operations.check_free(proposal.models)
        return proposal

    async def _check(self, model: str | None = None) -> None:
        await self._started.wait()
        if self._error:
            raise StokerError(f"{self._crew.lead_id} runs no operations: {self._error}")
        names = [entry.name for entry in self._config.models]
        if model is not None and model not in names:
            raise StokerError(f"the fleet has no model {model!r}; it has {', '.join(names)}")

    def _highest_epoch(self) -> int:
        return max((status.epoch for status in self._crew.statuses()), default=0)

    def _model_status(self, model: str) -> ModelStatus:
        advice, note = self._pilot.advice(model)
        if release := self._crew.release(model):
            return ModelStatus(model, release.current, release.previous, release.candidate, advice, note)
        return ModelStatus(model, self._crew.version(model), advice=advice, autopilot_note=note)
