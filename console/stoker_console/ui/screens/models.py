"""Each model's versions, and the nodes' stores."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import model_status, operations_of, split_of
from stoker_console.ui.forms import reload_form, scale_form
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.canary import is_in_canary
from stoker_console.ui.panels.models import models_body, spare_gpus
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_core.external import Ability
from stoker_fleet.abilities import is_external, model_refusal
from stoker_fleet.incident import IncidentKind
from stoker_fleet.operation import ModelStatus, Rollback
from stoker_fleet.split_view import split_with


class ModelsScreen(ListScreen[str]):
    TAB = "Models"
    ALIASES = ("rollout", "canary", "versions", "split")
    INCIDENT_KINDS = (IncidentKind.BAD_CANARY,)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("L", "change_weights", "reload", tooltip="reload the model with new weights", id="model.reload"),
        Binding("B", "change_back", "roll back", tooltip="roll it back to its previous ones", id="model.rollback"),
        Binding("S", "change_size", "scale", tooltip="start or retire its workers", id="model.scale"),
        Binding("M", "change_worker", "move here", tooltip="give it another model's worker", id="model.move"),
        Binding(
            "W", "change_split", "split", tooltip="send a share of its requests to another model", id="model.split"
        ),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[str](
            str, self._words, {"name": str, "workers": lambda model: -sum(split_of(self.desk.fleet.view, model))}
        )
        self._models: list[str] = []
        self._seeks_canary = True

    def reveal(self, subject: str) -> None:
        self.selected, self._seeks_canary = subject, False

    def on_screen_suspend(self) -> None:
        self._seeks_canary = not self.app.screen.is_modal

    def text_to_copy(self) -> str | None:
        """The id of its newest version."""
        status = self._status(self.selected or "")
        version = status.candidate or status.current
        return version.id if version else self.selected

    def row_keys(self) -> list[str]:
        if self._seeks_canary and self.is_active:  # whoever comes here during a canary has come for it
            canaries = (each.change.model for each in operations_of(self.desk.fleet.view) if is_in_canary(each))
            self.selected, self._seeks_canary = next(canaries, self.selected), False
        self._models = self._listing.arrange(self.desk.fleet.models)
        return self._models

    def body(self, index: int, width: int, height: int) -> list[Line]:
        marked = [at for at, model in enumerate(self._models) if self._listing.is_marked(model)]
        return models_body(self.desk.fleet, self._models, index, marked, width, height)

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        view, model = self.desk.fleet.view, self.selected or ""
        if action in ("change_weights", "change_back"):
            return not model_refusal(view, model, Ability.RELOAD)
        return action not in ("change_size", "change_worker") or not is_external(view, model)

    def action_change_weights(self) -> None:
        if self.selected:
            self.desk.controls.fill_in(reload_form(self.selected))

    def action_change_back(self) -> None:
        if self.selected:
            status = self._status(self.selected)
            candidate = status.candidate.id if status.candidate else None
            self.desk.controls.propose(Rollback(self.selected, away_from=candidate))

    def action_change_size(self) -> None:
        if self.selected:
            view = self.desk.source.view()
            self.desk.controls.fill_in(scale_form(self.selected, sum(split_of(view, self.selected)), spare_gpus(view)))

    def action_change_worker(self) -> None:
        if self.selected:
            self.desk.controls.move_to(self.selected)

    def action_change_split(self) -> None:
        if self.selected:
            self.desk.controls.change_split(self._split_name(self.selected))

    def _split_name(self, model: str) -> str:
        """On either side of a split, the key changes the split that is shown."""
        split = split_with(self.desk.fleet.view, model)
        return split.model if split else model

    def _status(self, model: str) -> ModelStatus:
        return model_status(self.desk.fleet.view, model)

    def _words(self, model: str) -> str:
        status = self._status(model)
        versions = filter(None, (status.candidate, status.current, status.previous))
        return " ".join([model, *(f"{version.id} {version.source}" for version in versions)])
