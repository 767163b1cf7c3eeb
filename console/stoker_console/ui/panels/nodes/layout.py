"""How the nodes screen shares out its rows and columns."""

from collections.abc import Container, Sequence

from stoker_console.ui.drawing.lines import Line, beside
from stoker_console.ui.figures.nodes import gpus_of
from stoker_console.ui.panels.nodes.inside import gpus_box, journal_box, workers_box
from stoker_console.ui.panels.nodes.node_list import LIST_FRAME_ROWS, nodes_box
from stoker_fleet.view import FleetView, NodeView

_SIDE_BY_SIDE_FROM_COLUMNS = 150
_FEWEST_LISTED = 3
_SHORTEST_BOX_ROWS = LIST_FRAME_ROWS + 1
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
    if not gpus_of(node):
        lines += workers_box(node, width, inside_rows)
        return lines + (journal_box(node, width, height - inside_rows) if height > inside_rows else [])
    return lines + gpus_box(node, view.at, width, inside_rows) + _foot(node, width, height - inside_rows)


def _foot(node: NodeView, width: int, height: int) -> list[Line]:
    if height <= 0:
        return []
    workers_rows = LIST_FRAME_ROWS + max(1, len(node.workers))
    if height >= workers_rows + 2 * _SHORTEST_BOX_ROWS:
        return workers_box(node, width, workers_rows) + journal_box(node, width, height - workers_rows)
    if width >= _SIDE_BY_SIDE_FROM_COLUMNS:
        return beside(workers_box(node, width // 2, height), journal_box(node, width - width // 2, height))
    return workers_box(node, width, height) if height >= workers_rows else journal_box(node, width, height)
