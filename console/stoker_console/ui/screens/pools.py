"""One model's traffic, and what each split of its workers would do with it."""

import math
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import Split, ready_split_of
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.forecast import Choice, list_choices
from stoker_console.ui.panels.rebalance import Outlook, rebalance_body
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_core.errors import StokerError
from stoker_core.external import Ability
from stoker_fleet.abilities import model_refusal
from stoker_fleet.incident import IncidentKind
from stoker_fleet.operation import Rebalance
from stoker_fleet.previews.direct import advised_command

_FORECAST_EVERY_S = 3.0


class PoolsScreen(ListScreen[Split]):
    TAB = "Pools"
    ALIASES = ("rebalance", "splits", "autopilot")
    INCIDENT_KINDS = (IncidentKind.TRAFFIC_SHIFT, IncidentKind.KV_PRESSURE)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "change_split", "rebalance", tooltip="rebalance to the selected split", id="pools.rebalance"),
        Binding("a", "change_autopilot", "autopilot", id="autopilot.switch"),
        Binding("m", "next_model", "next model", tooltip="show the next model", id="pools.model"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._model = ""
        self._outlooks: dict[str, Outlook] = {}
        self._asking: set[str] = set()
        self._shown: list[Choice] = []
        self.listing = self._listing = Listing[Choice](
            lambda choice: choice.split,
            lambda choice: f"{choice.split} {'now' * choice.current} {'best' * choice.best}",
            {
                "TTFT": lambda choice: choice.predicted.ttft_p90_s if choice.predicted else math.inf,
                "inter-token": lambda choice: choice.predicted.inter_token_p90_s if choice.predicted else math.inf,
            },
        )

    def reveal(self, subject: str) -> None:
        """A model, or the model of a worker."""
        model = next((worker.model for worker in self.desk.fleet.view.workers if worker.id == subject), subject)
        if model != self._outlook().model and model in self.desk.fleet.models:
            self._model, self.selected = model, None

    def text_to_copy(self) -> str | None:
        """The command that rebalances to the selected split."""
        change = self._change()
        return advised_command(change, len(self.desk.fleet.models) > 1) if change else None

    def on_mount(self) -> None:
        self.set_interval(_FORECAST_EVERY_S, self._ask)

    def on_screen_resume(self) -> None:
        self._ask()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self.desk.fleet.models) > 1 if action == "next_model" else super().check_action(action, parameters)

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "change_split" or not model_refusal(self.desk.fleet.view, self._outlook().model, Ability.ROLE)

    def row_keys(self) -> list[Split]:
        choices = self._shown = self._listing.arrange(self._choices())
        if not any(choice.split == self.selected for choice in choices):
            self.selected = next((choice.split for choice in choices if choice.current), None)
        return [choice.split for choice in choices]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        marked = [at for at, choice in enumerate(self._shown) if self._listing.is_marked(choice)]
        return rebalance_body(self.desk.fleet, self._outlook(), self._shown, index, marked, width, height)

    def action_change_split(self) -> None:
        if change := self._change():
            self.desk.controls.propose(change)

    def action_next_model(self) -> None:
        models = self.desk.fleet.models
        self._model, self.selected = models[(models.index(self._outlook().model) + 1) % len(models)], None
        self._ask()
        self.draw()

    def _change(self) -> Rebalance | None:
        split = self.selected
        return Rebalance(self._outlook().model, split.prefill, split.decode) if split else None

    def _outlook(self) -> Outlook:
        models = self.desk.fleet.models
        model = self._model if self._model in models else next(iter(models), "")
        return self._outlooks.get(model) or Outlook(model)

    def _choices(self) -> list[Choice]:
        outlook = self._outlook()
        return list_choices(outlook.forecast, ready_split_of(self.desk.fleet.view, outlook.model))

    def _ask(self) -> None:
        model = self._outlook().model
        if model and self.is_active and model not in self._asking and self.desk.session.frozen_for_s is None:
            self._asking.add(model)
            self.run_worker(self._forecast(model))

    async def _forecast(self, model: str) -> None:
        try:
            self._outlooks[model] = Outlook(model, await self.desk.source.forecast(model))
        except StokerError as error:
            self._outlooks[model] = Outlook(model, error=str(error))
        finally:
            self._asking.discard(model)
        self.draw()
