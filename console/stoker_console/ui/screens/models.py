"""Each model's versions, and the nodes' stores."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import split_of
from stoker_console.ui.forms import reload_form, scale_form
from stoker_console.ui.panels.models import models_body, spare_gpus
from stoker_console.ui.screens.base import ListScreen
from stoker_fleet.operation import Rollback


class ModelsScreen(ListScreen[str]):
    TAB = "Models"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("L", "change_weights", "reload", tooltip="reload the model with new weights", id="model.reload"),
        Binding("B", "change_back", "roll back", tooltip="roll it back to its previous ones", id="model.rollback"),
        Binding("S", "change_size", "scale", tooltip="start or retire its workers", id="model.scale"),
        Binding("M", "change_worker", "move here", tooltip="give it another model's worker", id="model.move"),
    ]

    def row_keys(self) -> list[str]:
        return self.desk.fleet.models

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return models_body(self.desk.fleet, index, width, height)

    def action_change_weights(self) -> None:
        if self.selected:
            self.desk.controls.fill_in(reload_form(self.selected))

    def action_change_back(self) -> None:
        if self.selected:
            self.desk.controls.propose(Rollback(self.selected))

    def action_change_size(self) -> None:
        if self.selected:
            view = self.desk.source.view()
            self.desk.controls.fill_in(scale_form(self.selected, sum(split_of(view, self.selected)), spare_gpus(view)))

    def action_change_worker(self) -> None:
        if self.selected:
            self.desk.controls.move_to(self.selected)
