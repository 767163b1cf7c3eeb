"""What each key has used and what that cost; creates and revokes keys."""

from collections.abc import Hashable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.formatting import duration
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import MUTED, STRONG, WARNING
from stoker_console.ui.figures.usage import Account, Identity, accounts_of
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.requests.table import empty_box
from stoker_console.ui.panels.usage import SUMMARY_ROWS, account_box, accounts_box, summary_box
from stoker_console.ui.polled import Polled
from stoker_console.ui.screens.base import NEEDS_A_GATEWAY, Desk, ListScreen
from stoker_fleet.api_keys import ApiKey, KeyList
from stoker_fleet.usage_report import Grouping, UsageQuery, UsageReport

_RANGES_S = {"24 hours": 86_400, "7 days": 7 * 86_400, "30 days": 30 * 86_400, "hour": 3600}
_GROUPINGS = (Grouping.KEY, Grouping.TENANT, Grouping.MODEL)
_LEAST_PAUSE_S = 2.0
_ROWS_A_SECOND = 500  # more of them are asked for less often
_LEAST_DETAIL_ROWS = 6
_LEAST_LIST_ROWS = 5
_SORTS = {
    "requests": lambda each: -each.total.requests,
    "tokens": lambda each: -each.total.tokens,
    "misses": lambda each: each.total.cached_tokens - each.total.input_tokens,
    "saved": lambda each: -(each.total.saved or 0),
    "limited": lambda each: -each.total.limited_requests,
    "tenant": lambda each: each.total.tenant or "",
}


class UsageScreen(ListScreen[Identity]):
    TAB = "Usage"
    ALIASES = ("keys", "cost", "tenants")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("t", "next_range", "time", tooltip="24 hours, 7 days, 30 days or an hour", id="usage.range"),
        Binding("n", "regroup", "group", tooltip="by key, tenant or model", id="usage.regroup"),
        Binding("N", "change_by_new_key", "new key", tooltip="create an API key", id="usage.create"),
        Binding("X", "change_by_revoking", "revoke", tooltip="revoke the selected key", id="usage.revoke"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[Account](lambda each: each.identity, lambda each: each.words, _SORTS)
        self._polled = Polled[tuple[UsageReport, KeyList]](self)
        self._range, self._by = next(iter(_RANGES_S)), Grouping.KEY
        self._changes = 0  # made here; each calls for a fresh answer
        self._built_from: tuple[object, Grouping | None] = None, None
        self._accounts: list[Account] = []
        self._shown: list[Account] = []
        self._revealed: str | None = None

    def reveal(self, subject: str) -> None:
        """A key's id, or a tenant."""
        self._revealed = subject

    def text_to_copy(self) -> str | None:
        return next((label for label in reversed(self.selected or ()) if label), None)

    def selected_identity(self) -> Hashable | None:
        """No action takes several rows, so none can be marked."""
        return None

    def draw(self) -> None:
        every_s = max(_LEAST_PAUSE_S, len(self._accounts) // _ROWS_A_SECOND)
        self._polled.keep_fresh((self._range, self._changes), partial(self._fetch, _RANGES_S[self._range]), every_s)
        answer = self._polled.value
        if answer is not self._built_from[0] or self._by is not self._built_from[1]:
            self._built_from, self._accounts = (answer, self._by), accounts_of(*answer, self._by) if answer else []
        self._shown = self._listing.arrange(self._accounts)
        if self._revealed and answer:
            wanted, self._revealed = self._revealed, None
            self.selected = next((each.identity for each in self._shown if wanted in each.identity), self.selected)
        super().draw()

    def row_keys(self) -> list[Identity]:
        return [each.identity for each in self._shown]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        title = text(f"Usage, last {self._range}", STRONG)
        if self.desk.fleet.view.watch_only:
            return empty_box(["Usage is not known", NEEDS_A_GATEWAY], width, height, (title, []))
        if self._polled.value is None:
            return empty_box(self._why_empty(), width, height, (title, []))
        lines = summary_box(self._polled.value[0], width, (title, self._caveat()))
        height -= SUMMARY_ROWS
        if not self._shown:
            return lines + empty_box(self._why_empty(), width, height, (text(f"By {self._by}", STRONG), []))
        detail_rows = max(_LEAST_DETAIL_ROWS, height // 3) if height >= _LEAST_DETAIL_ROWS + _LEAST_LIST_ROWS else 0
        lines += accounts_box(self._shown, self._by, index, (width, height - detail_rows))
        return lines + (account_box(self._shown[index], self._by, width, detail_rows) if detail_rows else [])

    def action_next_range(self) -> None:
        ranges = list(_RANGES_S)
        self._range = ranges[(ranges.index(self._range) + 1) % len(ranges)]
        self.redraw()

    def action_regroup(self) -> None:
        self._by, self.selected = _GROUPINGS[(_GROUPINGS.index(self._by) + 1) % len(_GROUPINGS)], None
        self.redraw()

    def action_change_by_new_key(self) -> None:
        self.desk.controls.create_key(self._show_changed)

    def action_change_by_revoking(self) -> None:
        key = next((each.key for each in self._shown if each.identity == self.selected), None)
        if key is None:
            self.desk.controls.tell("Select a key that was made here or by `stoker keys`", "warning")
        elif key.revoked_at:
            self.desk.controls.tell(f"{key.id} is revoked already", "warning")
        else:
            self.desk.controls.revoke_key(key, self._show_changed)

    def _show_changed(self, key: ApiKey) -> None:
        self._changes, self._by, self._revealed = self._changes + 1, Grouping.KEY, key.id
        self.redraw()

    async def _fetch(self, range_s: int) -> tuple[UsageReport, KeyList]:
        source = self.desk.source
        return await source.accounts.usage(UsageQuery(source.view().at - range_s)), await source.accounts.keys()

    def _caveat(self) -> Line:
        if self._polled.error:
            return text(f"the lead does not answer: {duration(max(self._polled.age_s, 1))} old", WARNING)
        return text("simulated tokens and GPUs", MUTED) if self.desk.fleet.simulated else []

    def _why_empty(self) -> list[str]:
        if self.desk.session.replay:
            return ["Usage is not part of a replay", "`stoker usage --since TIME --until TIME` has that of the past."]
        if self._polled.value is None:
            return ["Usage is not known", self._polled.error] if self._polled.error else ["Asking the lead…"]
        if self._accounts:
            return ["Nothing matches the filter"]
        return [f"Nothing was used in the last {self._range}", "Tokens are counted for each API key and model."]
