"""One model's traffic, and what each split of its workers would do with it."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import Split, ready_split_of
from stoker_console.ui.panels.forecast import Choice, list_choices
from stoker_console.ui.panels.rebalance import Outlook, rebalance_body
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_core.errors import StokerError
from stoker_fleet.operation import Rebalance

_FORECAST_EVERY_S = 3.0


class PoolsScreen(ListScreen[Split]):
    TAB = "Pools"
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

    def on_mount(self) -> None:
        self.set_interval(_FORECAST_EVERY_S, self._ask)

    def on_screen_resume(self) -> None:
        self._ask()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self.desk.fleet.models) > 1 if action == "next_model" else super().check_action(action, parameters)

    def row_keys(self) -> list[Split]:
        choices = self._choices()
        if not any(choice.split == self.selected for choice in choices):
            self.selected = next((choice.split for choice in choices if choice.current), None)
        return [choice.split for choice in choices]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return rebalance_body(self.desk.fleet, self._outlook(), self._choices(), index, width, height)

    def action_change_split(self) -> None:
        if self.selected:
            self.desk.controls.propose(Rebalance(self._outlook().model, self.selected.prefill, self.selected.decode))

    def action_next_model(self) -> None:
        models = self.desk.fleet.models
        self._model, self.selected = models[(models.index(self._outlook().model) + 1) % len(models)], None
        self._ask()
        self.draw()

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
