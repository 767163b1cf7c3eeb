"""Who is paged and when, and what of it outlives a restart or a change of lead."""

import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from stoker_agent.incidents.archive import FILE_NAME, Archive, Case
from stoker_agent.incidents.casebook import MAX_KEPT, Casebook
from stoker_agent.incidents.standby import Copy, Standby
from stoker_core.errors import StokerError
from stoker_fleet.incident import MAX_NOTES, IncidentKind, IncidentsQuery, Severity, Triage, TriageVerb
from support.fleet_views import NOW, incident

STALL = incident("first", scope="decode-0", severity=Severity.WARNING)


class Desk:
    def __init__(self, folder, delivers=True):
        self.pages, self.journal, self.archive, self._delivers = [], [], Archive(folder), delivers
        self.book = Casebook(self.archive, self._page, lambda *line: self.journal.append(line), NOW)

    def _page(self, paged, on_delivered):
        self.pages.append((paged.id, "resolve" if paged.closed_at else paged.severity))
        if self._delivers:
            on_delivered()

    def close_all(self, at=NOW):
        self.book.record([replace(each, closed_at=at) for each in self.book.open_incidents], at)


@pytest.fixture
def desk_at(tmp_path):
    desks = []

    def open_desk(name="", **options):
        (tmp_path / name).mkdir(exist_ok=True)
        desks.append(Desk(tmp_path / name, **options))
        return desks[-1]

    yield open_desk
    for desk in desks:
        desk.archive.close()


def test_an_incident_pages_when_it_opens_worsens_and_ends(desk_at):
    desk = desk_at()
    for state in (STALL, replace(STALL, summary="reworded"), replace(STALL, severity=Severity.CRITICAL)):
        desk.book.record([state], NOW)
    desk.close_all()
    assert desk.pages == [("first", "warning"), ("first", "critical"), ("first", "resolve")]


def test_a_silence_covers_the_next_of_its_kind_which_pages_when_it_ends(desk_at):
    desk = desk_at()
    desk.book.record([STALL], NOW)
    desk.book.triage(Triage(TriageVerb.SILENCE, "first", 600, actor="ana@ops"), NOW)
    desk.close_all()
    desk.book.record([replace(STALL, id="second"), replace(STALL, id="other", scope="decode-1")], NOW + 60)
    assert desk.pages == [("first", "warning"), ("first", "resolve"), ("other", "warning")]
    desk.book.record([], NOW + 600)
    assert desk.pages[3:] == [("second", "warning")]
    assert desk.journal == [("decode-0", "incident first silenced for 10 min by ana@ops", "ana@ops")]


@pytest.mark.parametrize("delivered", [True, False])
def test_a_restart_keeps_what_people_said_and_loses_no_page(desk_at, delivered):
    before = desk_at(delivers=delivered)
    before.book.record([STALL], NOW)
    before.book.triage(Triage(TriageVerb.ACKNOWLEDGE, "first", actor="ana@ops"), NOW)
    before.book.triage(Triage(TriageVerb.NOTE, "first", text="'); DROP TABLE incidents;--"), NOW)
    after = desk_at()
    after.book.record([], NOW + 5)
    assert after.book.open_incidents == before.book.open_incidents
    assert after.pages == ([] if delivered else [("first", "warning")])


def test_an_end_that_was_never_delivered_is_sent_after_a_restart(desk_at):
    desk_at().book.record([STALL], NOW)
    desk_at(delivers=False).close_all()
    assert desk_at().pages == [("first", "resolve")]
    assert desk_at().pages == []


def test_triage_that_cannot_be_done_says_why(desk_at):
    book = desk_at().book
    book.record([STALL], NOW)
    for _ in range(MAX_NOTES):
        book.triage(Triage(TriageVerb.NOTE, "first", text="more"), NOW)
    for triage, words in (
        (Triage(TriageVerb.NOTE, "first", text="more"), "already has 20 notes"),
        (Triage(TriageVerb.NOTE, "first", text=" "), "needs some text"),
        (Triage(TriageVerb.ACKNOWLEDGE, "nope"), "no incident 'nope'"),
    ):
        with pytest.raises(StokerError, match=words):
            book.triage(triage, NOW)


def test_the_oldest_closed_ones_are_forgotten_and_never_an_open_one(desk_at):
    desk = desk_at()
    desk.book.record([STALL], NOW)
    desk.book.record([incident(f"i-{n}", opened_at=NOW + n, closed_at=NOW + n) for n in range(MAX_KEPT + 5)], NOW)
    kept = {each.id for each in desk_at().book.find(IncidentsQuery(1000))}
    assert kept == {"first", *(f"i-{n}" for n in range(6, MAX_KEPT + 5))}


def test_a_damaged_file_is_set_aside_and_paging_goes_on(desk_at, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    desk = desk_at()
    desk.book.record([STALL], NOW)
    assert desk.pages and (tmp_path / "incidents.damaged").exists() and desk_at().book.open_incidents == [STALL]


def test_a_newer_stokers_file_is_left_alone(desk_at, tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 99")
    desk = desk_at()
    desk.book.record([STALL], NOW)
    assert desk.pages and "newer" in desk.archive.trouble and not (tmp_path / "incidents.damaged").exists()


@pytest.mark.parametrize("found_anew", [False, True])
def test_a_new_lead_takes_over_an_incident_with_its_notes_and_ends_its_page(desk_at, tmp_path, found_anew):
    old, new = desk_at("old"), desk_at("new")
    old.book.record([STALL], NOW)
    old.book.triage(Triage(TriageVerb.NOTE, "first", text="looking"), NOW)
    Standby(tmp_path).keep(Copy("node-0", "r", old.book.lasting(NOW)))
    new.book.record([replace(STALL, id="twin")] * found_anew, NOW)
    for _ in range(2):  # every other agent offers its copy
        new.book.adopt(Standby(tmp_path).copy.cases[0], "node-1", NOW + 9)
    (kept,) = new.book.open_incidents
    assert [note.text for note in kept.notes] == ["looking"]
    new.close_all()
    assert [what for name, what in new.pages if name == "first"] == ["resolve"]


@pytest.mark.parametrize("content", ["{", '{"format": 99, "lead": "node-0"}'])
def test_a_copy_that_cannot_be_read_is_ignored(tmp_path, content):
    (tmp_path / "lead-incidents.json").write_text(content)
    standby = Standby(tmp_path)
    assert standby.copy == Copy()
    standby.keep(Copy("node-0", "r", [Case(STALL)]))
    assert Standby(tmp_path).copy.cases == [Case(STALL)]


def test_a_silence_does_not_cover_what_is_worse(desk_at):
    desk, hot = desk_at(), replace(STALL, kind=IncidentKind.GPU_FAULT, workers=["w-1"])

    def silence_then(**changes):
        desk.book.triage(Triage(TriageVerb.SILENCE, "first"), NOW)
        desk.book.record([replace(desk.book.open_incidents[0], **changes)], NOW)

    desk.book.record([hot], NOW)
    silence_then(severity=Severity.CRITICAL)
    silence_then(workers=["w-1", "w-2"])
    silence_then(workers=["w-2"])
    desk.close_all()
    desk.book.record([replace(hot, id="next", workers=["w-7"])], NOW)
    assert [what for _, what in desk.pages] == ["warning", "critical", "critical", "resolve", "warning"]
