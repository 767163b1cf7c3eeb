"""Who holds the device's KV, and what is wrong with a tier."""

from collections.abc import Sequence

from stoker_console.formatting import UNKNOWN, duration, percent, size
from stoker_console.ui.drawing.bars import HOLLOW, SOLID
from stoker_console.ui.drawing.lines import Line, clip, figure, hanging, joined, text, widest_that_fits, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.cache import CacheFigures
from stoker_console.ui.figures.cache_health import disk_words, lease_words, top_writer, writer_words
from stoker_console.ui.panels.cache.marks import LEASED, OWNERLESS, fill_styles
from stoker_console.ui.panels.marks import figure_mark
from stoker_core.cache_report import TierName

_PAGE_DISKS = 12
_NAME_COLUMNS = 24


def ownership_line(cache: CacheFigures, width: int) -> Line:
    if (held := cache.ownership) is None:
        return []
    active, leased, reusable = fill_styles(TierName.DEVICE)
    parts = [
        (SOLID, active, held.active_bytes, "active"),
        (LEASED, leased, held.awaiting_transfer_bytes, "awaiting transfer"),
        (HOLLOW, reusable, held.reusable_bytes, "reusable"),
        (OWNERLESS, BAD if held.ownerless_bytes else MUTED, held.ownerless_bytes, "ownerless"),
    ]

    def line(*, in_bytes: bool) -> Line:
        figures = []
        for glyph, style, amount, label in parts:
            amount_style = BAD + STRONG if style is BAD else TEXT if amount else MUTED
            words = size(amount) if in_bytes else percent(amount / held.capacity_bytes)
            figures.append(text(f"{glyph} ", style) + figure(words, label, amount_style))
        return joined(figures, 200, "  ")

    return clip(widest_that_fits([line(in_bytes=True), line(in_bytes=False)], width), width)


def lease_mark(cache: CacheFigures) -> Line:
    """While no lease is in trouble."""
    if cache.ownership is None or cache.leaking:
        return []
    oldest = next(iter(cache.leases), None)
    return text("oldest lease ", MUTED) + text(duration(oldest.lease.age_s)) if oldest else text("no leases", MUTED)


def tier_badge(cache: CacheFigures, name: TierName) -> Line:
    if name is not TierName.DISK or not cache.disks:
        return []
    if full := sum(disk.full for disk in cache.disks):
        where = f" on {full}/{len(cache.disks)}" if len(cache.disks) > 1 else ""
        return text(" FULL ", BAD + BADGE) + text(f" bypassed{where}", BAD)
    return text("◐ rejoining", WARNING) if cache.disks[0].rejoining else []


def trouble_lines(cache: CacheFigures, name: TierName, width: int) -> list[Line]:
    """At most two, and none while the tier is well."""
    if name is TierName.DEVICE and cache.leaking:
        expired = next((each for each in cache.leases if each.lease.expired), None)
        names = [each.status.id for each in cache.leaking]
        names.sort(key=lambda name: expired is None or name != expired.worker)
        why = f"oldest lease {lease_words(expired.lease)}" if expired else "blocks that no request or lease holds"
        return [clip(_subjects(names) + text(why, BAD), width)]
    if name is not TierName.DISK or not (full := [disk for disk in cache.disks if disk.full]):
        return []
    line = _subjects([disk.node for disk in full]) + text(" · ".join(disk_words(full[0])), BAD)
    writer = top_writer(cache.fleet.view)
    words = writer_words(writer) if writer else f"the tenant writing most: {UNKNOWN}"
    both = line + text(" · ", BAD) + text(words, WARNING)
    return [both] if width_of(both) <= width else [clip(line, width), clip(text(f"  {words}", WARNING), width)]


def health_sections(cache: CacheFigures, width: int) -> list[Line]:
    """For the details. What is wrong comes first."""
    sections = [_leases(cache, width), _disks(cache, width)]
    if cache.disks and cache.disks[0].full and not cache.leaking:
        sections.reverse()
    return [line for section in sections if section for line in (*section, [])]


def _subjects(names: Sequence[str]) -> Line:
    more = f" +{len(names) - 1}" if len(names) > 1 else ""
    return text("▲ ", BAD) + clip(text(names[0], BAD + STRONG), _NAME_COLUMNS) + text(f"{more}: ", BAD)


def _leases(cache: CacheFigures, width: int) -> list[Line]:
    if cache.ownership is None:
        return []
    rows = [
        [
            text(each.lease.id),
            text(each.worker),
            text(duration(each.lease.age_s), STRONG),
            text(f"{each.lease.blocks:,}"),
            text("expired", BAD) if each.lease.expired else text("live"),
            text("gone", BAD) if each.lease.owner_gone else text("there"),
        ]
        for each in cache.leases
    ]
    headings = ["OLDEST LEASES", "WORKER", "AGE", "BLOCKS", "STATE", "PEER"]
    return [ownership_line(cache, width), *(table(headings, rows, width, (2, 3)) if rows else [])]


def _disks(cache: CacheFigures, width: int) -> list[Line]:
    if not cache.disks:
        return []
    rows = [
        [
            text(disk.node),
            text("full, bypassed", BAD)
            if disk.full
            else text("rejoining", WARNING)
            if disk.rejoining
            else text("in use"),
            figure_mark(size(disk.volume_free_bytes)),
            *(text(f"{n:,}", WARNING if n else TEXT) for n in (disk.write_errors, disk.checksum_failures)),
        ]
        for disk in cache.disks[:_PAGE_DISKS]
    ]
    lines = table(["DISK TIER", "STATE", "VOLUME FREE", "WRITE ERRORS", "CHECKSUM FAILURES"], rows, width, (2, 3, 4))
    if more := len(cache.disks) - len(rows):
        lines.append(text(f"and {more:,} more, with more room", MUTED))
    writer = top_writer(cache.fleet.view)
    return lines + (hanging([], f"Fleet-wide, {writer_words(writer)}", width, MUTED) if writer else [])
