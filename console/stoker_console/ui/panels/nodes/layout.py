"""How the nodes screen shares out its rows and columns."""

from collections.abc import Container, Sequence

from stoker_console.ui.drawing.lines import Line, beside
from stoker_console.ui.figures.nodes import gpus_of
from stoker_console.ui.panels.nodes.inside import gpus_box, journal_box, workers_box
from stoker_console.ui.panels.nodes.node_list import LIST_FRAME_ROWS, nodes_box
from stoker_console.ui.panels.nodes.trend import trend_boxes
from stoker_fleet.view import FleetView, NodeView

_SIDE_BY_SIDE_FROM_COLUMNS = 150
_FEWEST_LISTED = 3
_SHORTEST_BOX_ROWS = LIST_FRAME_ROWS + 1
_SHORTEST_CHART_ROWS, _TALLEST_CHART_ROWS = 5, 18
_USUAL_FOOT_ROWS = LIST_FRAME_ROWS + 8


def nodes_body(
    view: FleetView, nodes: Sequence[NodeView], selected: int, marks: Container[object], width: int, height: int
) -> list[Line]:
    """Rows are shared out by the whole fleet, so that the list stays put as the selection moves."""
    if not nodes or height < 2 * _SHORTEST_BOX_ROWS:
        return nodes_box(view, nodes, selected, marks, width, max(height, _SHORTEST_BOX_ROWS))
    inside_rows = LIST_FRAME_ROWS + max(len(gpus_of(node) or node.workers) or 1 for node in view.nodes)
    spare_rows = height - inside_rows
    if spare_rows >= 2 * _USUAL_FOOT_ROWS:
        spare_rows -= _USUAL_FOOT_ROWS
    list_rows = min(LIST_FRAME_ROWS + len(view.nodes), max(spare_rows, LIST_FRAME_ROWS + _FEWEST_LISTED))
    list_rows = min(list_rows, height - _SHORTEST_BOX_ROWS)
    lines = nodes_box(view, nodes, selected, marks, width, list_rows)
    node, height = nodes[selected], height - list_rows
    if height - inside_rows < _SHORTEST_BOX_ROWS:
        inside_rows = height
    inside = gpus_box(node, view.at, width, inside_rows) if gpus_of(node) else workers_box(node, width, inside_rows)
    return lines + inside + _foot(node, width, height - inside_rows)


def _foot(node: NodeView, width: int, height: int) -> list[Line]:
    """Whichever fit of the charts, the journal, and the workers if the GPUs took their place."""
    if height <= 0:
        return []
    lines = []
    workers_rows = LIST_FRAME_ROWS + max(1, len(node.workers))
    beside_journal = bool(gpus_of(node)) and width >= _SIDE_BY_SIDE_FROM_COLUMNS
    chart_rows = min(height - (workers_rows if beside_journal else _SHORTEST_CHART_ROWS), height * 3 // 5)
    if chart_rows >= _SHORTEST_CHART_ROWS:
        lines = trend_boxes(node, width, min(chart_rows, _TALLEST_CHART_ROWS))
    height -= len(lines)
    if beside_journal:
        return lines + beside(workers_box(node, width // 2, height), journal_box(node, width - width // 2, height))
    return lines + journal_box(node, width, height)
