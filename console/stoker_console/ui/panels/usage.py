"""Usage, cost and keys, for the Usage screen and for the command line."""

from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

from stoker_console.formatting import count, count_of, money, percent
from stoker_console.ui.drawing.bars import HOLLOW, SOLID
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, Captions, box, list_row
from stoker_console.ui.drawing.lines import Line, clip, figure, joined, restyled, space, text, width_of, window
from stoker_console.ui.drawing.palette import AMBER, BAD, BLUE, GOOD, MUTED, STRONG, TEXT, WARNING, accent
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.usage import Account
from stoker_core.words import noun_for
from stoker_fleet.api_keys import ApiKey, limit_words
from stoker_fleet.history.times import utc_time
from stoker_fleet.usage_report import Grouping, RunningCost, UsageReport, UsageRow

SUMMARY_ROWS = 2 + FRAME_ROWS
_SHORTEST_LABEL_COLUMNS = 10
_LEAST_BAR_COLUMNS = 32
_BAR = (("cached", HOLLOW, GOOD), ("computed", SOLID, accent(AMBER)), ("output", "●", accent(BLUE)))


class _Column(NamedTuple):
    heading: str
    rank: int  # on a narrow screen, the highest give way first
    cell: Callable[[UsageRow], Line]
    is_figure: bool = True


def _cost(row: UsageRow) -> Line:
    if not row.tokens:
        return text(money(0), MUTED)
    return text(money(row.cost) + ("+" if row.cost is not None and row.unpriced_tokens else ""), STRONG)


_FIGURES = (
    _Column("REQS", 0, lambda row: text(count(row.requests))),
    _Column("INPUT", 0, lambda row: text(count(row.input_tokens))),
    _Column("CACHED", 3, lambda row: text(count(row.cached_tokens))),
    _Column("OUTPUT", 0, lambda row: text(count(row.output_tokens))),
    _Column("HITS", 0, lambda row: text(percent(row.hit_rate))),
    _Column("AFFIN", 0, lambda row: text(percent(row.affinity_rate))),
    _Column("QUEUED", 5, lambda row: text(count(row.queued_requests), MUTED)),
    _Column("LIMITED", 4, lambda row: text(count(row.limited_requests), WARNING if row.limited_requests else MUTED)),
    _Column("COST", 0, _cost),
    _Column("SAVED", 1, lambda row: text(money(row.saved if row.tokens else 0), GOOD if row.saved else MUTED)),
)


def usage_table(
    rows: Sequence[UsageRow], total: UsageRow | None, by: Collection[Grouping], width: int, revoked: Container[str] = ()
) -> list[Line]:
    """The headings, a line for each row, and one for `total` if it adds anything."""
    labels = _label_columns(by, revoked)
    columns = [*labels, *_FIGURES]
    cells = [[column.cell(row) for column in columns] for row in rows]
    if total and len(rows) > 1:
        blanks: list[Line] = [[] for _ in labels[1:]]
        cells.append([text("total", STRONG), *blanks, *(column.cell(total) for column in _FIGURES)])

    def least_width(at: int) -> int:
        needed = max([len(columns[at].heading), *(width_of(row[at]) for row in cells)])
        return needed if columns[at].is_figure else min(needed, _SHORTEST_LABEL_COLUMNS)

    widths = list(map(least_width, range(len(columns))))

    def spare(rank: int) -> int:
        return width + 2 - sum(each + 2 for each, column in zip(widths, columns, strict=True) if column.rank <= rank)

    rank = max((column.rank for column in columns if spare(column.rank) >= 0), default=0)
    shown, room = [at for at, column in enumerate(columns) if column.rank <= rank], spare(rank)
    for at in (at for at in shown if not columns[at].is_figure):  # so that a long label never cuts a figure
        wanted = max([widths[at], *(width_of(row[at]) for row in cells)])
        more = max(0, min(room, wanted - widths[at]))
        widths[at], room = widths[at] + more, room - more
    figures = [place for place, at in enumerate(shown) if columns[at].is_figure]
    lines = [[clip(row[at], widths[at]) for at in shown] for row in cells]
    return table([columns[at].heading for at in shown], lines, width, figures)


def _label_columns(by: Collection[Grouping], revoked: Container[str]) -> list[_Column]:
    def key(row: UsageRow) -> Line:
        if row.key in revoked:
            return text(f"{row.key}", MUTED) + text("×", BAD)
        return text(row.key) if row.key else text("no key", MUTED)

    def start(row: UsageRow) -> Line:
        return text(utc_time(row.start or 0)[: len("2026-01-31 03:00" if Grouping.HOUR in by else "2026-01-31")])

    columns = [
        ({Grouping.DAY, Grouping.HOUR}, _Column("UTC", 0, start, False)),
        ({Grouping.KEY}, _Column("KEY", 0, key, False)),
        ({Grouping.KEY, Grouping.TENANT}, _Column("TENANT", 0, lambda row: text(row.tenant or ""), False)),
        ({Grouping.KEY}, _Column("NAME", 2, lambda row: text(row.key_name or "", MUTED), False)),
        ({Grouping.MODEL}, _Column("MODEL", 0, lambda row: text(row.model or ""), False)),
    ]
    return [column for needs, column in columns if not needs.isdisjoint(by)]


def unpriced_note(total: UsageRow) -> list[Line]:
    note = f"Models that have no `price` in the fleet file took {count_of(total.unpriced_tokens, 'token')}."
    return [text(note, MUTED)] if total.unpriced_tokens else []


def running_cost_lines(report: UsageReport, width: int, by_model: bool) -> list[Line]:
    def line(label: str, cost: RunningCost) -> Line:
        hours = text(f"{label} ", MUTED) + figure(count(cost.gpu_hours) if cost.gpu_hours >= 0.05 else "<0.1", "GPU-h")
        if cost.cost is None:
            return joined([hours, text("set gpu_hour_price for their cost", MUTED) if cost.gpu_hours else []], width)
        parts = [
            hours + text(" cost ", MUTED) + text(money(cost.cost)),
            figure(money(cost.per_million_tokens), "per M tokens", STRONG),
            figure(money(cost.per_million_output_tokens), "per M output"),
        ]
        return joined(parts, width)

    models = report.models if by_model and len(report.models) > 1 else []
    return [line("Fleet:", report.fleet), *(line(f"  {cost.model}:", cost) for cost in models)]


def summary_box(report: UsageReport, width: int, top: Captions) -> list[Line]:
    total, inner = report.total, width - FRAME_COLUMNS
    billed = [_cost(total) + text(" billed", MUTED), figure(money(total.saved), "saved by caching", GOOD)]
    parts = [
        *(billed if total.cost is not None else [text("no price is set", MUTED)] if total.tokens else []),
        figure(percent(total.hit_rate), "hits"),
        figure(count(total.tokens), noun_for(total.tokens, "token")),
        figure(count(total.requests), noun_for(total.requests, "request")),
    ]
    return box([joined(parts, inner), *running_cost_lines(report, inner, by_model=False)], width, SUMMARY_ROWS, top)


def accounts_box(accounts: Sequence[Account], by: Grouping, selected: int, size: tuple[int, int]) -> list[Line]:
    width, height = size
    shown = window(len(accounts), selected, height - FRAME_ROWS - 1)
    visible = [accounts[at] for at in shown]
    revoked = {each.key.id for each in visible if each.key and each.key.revoked_at}
    headings, *rows = usage_table([each.total for each in visible], None, {by}, width - FRAME_COLUMNS, revoked)
    if (bar_width := width - FRAME_COLUMNS - width_of(headings) - 3) >= _LEAST_BAR_COLUMNS:
        most = max(each.total.tokens for each in accounts)
        headings += space(3) + joined([figure(glyph, name, style) for name, glyph, style in _BAR], bar_width)
        rows = [row + space(3) + _bar(each.total, most, bar_width) for row, each in zip(rows, visible, strict=True)]
    legend = text("AFFIN: sent x-session-affinity", MUTED) + (text("  × revoked", MUTED) if revoked else [])
    position = text(f"{selected + 1} of {len(accounts)}", MUTED)
    drawn = box([headings], width, height, (text(f"By {by}", STRONG), []), (legend, position))
    for at, row in zip(shown, rows, strict=True):
        drawn[2 + at - shown.start] = list_row(row, width, at == selected)
    return drawn


def _bar(row: UsageRow, most_tokens: int, width: int) -> Line:
    edges = [round(width * n / max(most_tokens, 1)) for n in (0, row.cached_tokens, row.input_tokens, row.tokens)]
    parts = (text(glyph * (edges[at + 1] - edges[at]), style) for at, (_, glyph, style) in enumerate(_BAR))
    return [segment for part in parts for segment in part]


def account_box(account: Account, by: Grouping, width: int, height: int) -> list[Line]:
    """The selected row: its key, and what it is made of."""
    total, key, inner = account.total, account.key, width - FRAME_COLUMNS
    limited = figure(count(total.limited_requests), "refused", WARNING) if total.limited_requests else []
    about = [joined([_standing(key), text(limit_words(key.terms)), limited, _origin(key)], inner)] if key else []
    groups = {Grouping.MODEL} if by is Grouping.KEY else {Grouping.KEY}
    if by is Grouping.TENANT and len({part.model for part in account.parts}) > 1:
        groups.add(Grouping.MODEL)
    room = height - FRAME_ROWS - len(about) - 1
    parts = usage_table(account.parts[:room], None, groups, inner) if account.parts else [text("Nothing used", MUTED)]
    more = text(f"{len(account.parts) - room} more", MUTED) if len(account.parts) > room else []
    title = " · ".join(filter(None, (total.key, total.tenant, total.key_name, total.model)))
    return box([*about, *parts], width, height, (text(title, STRONG), []), ([], more))


def keys_table(keys: Sequence[ApiKey], width: int) -> list[Line]:
    def row(key: ApiKey) -> list[Line]:
        terms = key.terms
        limits = [text(f"{n:,}" if n else "none") for n in (terms.requests_per_minute, terms.tokens_per_minute)]
        made = [text(utc_time(key.created_at)), text(key.created_by)]
        cells = [text(key.id), text(terms.tenant), text(terms.name), *limits, *made]
        return [*(restyled(cell, MUTED if key.revoked_at else TEXT) for cell in cells), _standing(key)]

    headings = ("KEY", "TENANT", "NAME", "REQS/MIN", "TOKENS/MIN", "CREATED (UTC)", "BY", "STATE")
    return table(headings, list(map(row, keys)), width, right=(3, 4))


def _standing(key: ApiKey) -> Line:
    if key.revoked_at:
        return text(f"revoked {utc_time(key.revoked_at)[:-3]} by {key.revoked_by}", BAD)
    return text("in force", GOOD)


def _origin(key: ApiKey) -> Line:
    return text(f"created {utc_time(key.created_at)[:-3]} by {key.created_by}", MUTED)
