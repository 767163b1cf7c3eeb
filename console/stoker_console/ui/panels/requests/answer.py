"""An operator's own prompt and its answer."""

from dataclasses import dataclass

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, hanging, space, text, wrapped
from stoker_console.ui.drawing.palette import BAD, BRAND, GOOD, MUTED, STRONG, WARNING
from stoker_console.ui.panels.requests.marks import PHASE_STYLES
from stoker_core.words import counted
from stoker_fleet.tracing import Phase
from stoker_fleet.trial import Trial

_PIECE_CHARS = 1500  # under what `wrapped` takes at once
_PROMPT_ROWS = 2


@dataclass
class Attempt:
    trial: Trial
    request_id: str = ""
    answer: str = ""
    ending: str | None = None  # a finish reason, "stopped" or "failed"
    error: str | None = None


def answer_lines(attempt: Attempt, width: int) -> list[Line]:
    inner = width - FRAME_COLUMNS
    lines = hanging(text("› ", BRAND), attempt.trial.prompt, inner, MUTED)[:_PROMPT_ROWS]
    for paragraph in attempt.answer.strip("\n").split("\n"):
        indent = space(min(len(paragraph) - len(paragraph.lstrip(" ")), inner // 2))
        pieces = [paragraph[at : at + _PIECE_CHARS] for at in range(0, len(paragraph), _PIECE_CHARS)]
        lines += [indent + row for piece in pieces for row in wrapped(piece, inner - len(indent[0].text))] or [[]]
    return lines + (hanging(text("× ", BAD), attempt.error, inner, BAD) if attempt.error else [])


def answer_box(attempt: Attempt, lines: list[Line], rows_up: int, size: tuple[int, int], simulated: bool) -> list[Line]:
    """Its end shows, unless the operator has scrolled `rows_up`."""
    width, height = size
    first = max(0, len(lines) - (height - FRAME_ROWS) - rows_up)
    title = text("Answer ", STRONG) + clip(text(f"from {attempt.trial.model}", MUTED), width // 2)
    note = text("simulated: no model ran, so the words mean nothing", WARNING) if simulated else []
    above = text(f"↑ {first} more", MUTED) if first else []
    return box(lines[first:], width, height, (title, _state(attempt)), (note, above))


def _state(attempt: Attempt) -> Line:
    if attempt.ending is None:
        return text("◐ answering" if attempt.answer else "◐ waiting", PHASE_STYLES[Phase.TRANSFER])
    return {
        "failed": text("× failed", BAD),
        "stopped": text("○ stopped", MUTED),
        "length": text(f"✓ cut at {counted(attempt.trial.max_tokens, 'token')}", GOOD),
    }.get(attempt.ending, text("✓ complete", GOOD))
