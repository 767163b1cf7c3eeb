"""The Incidents screen, by key presses."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_console.triage_inputs import LONGEST_SILENCE_S, parse_silence
from stoker_console.ui.app import SCREENS
from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.log_feed import LogFeed
from stoker_console.ui.panels.incident_board import Board, board_lines
from stoker_console.ui.screens.incidents import EVIDENCE_TABS
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.incident import IncidentKind, Triage, TriageVerb
from stoker_fleet.incident_text import in_order, preview_triage
from support import fleet_views as views
from support.paging_views import closed, incidents, on_screen, records, stalled, told, with_incidents

NASTY = "[/bold]\x1b[2J\x1b]0;x\x07界\u202e\n" * 40


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen_busy_and_empty(size):
    async with on_screen("Incidents", incidents(), older=[closed()], lines=records(), size=size) as operator:
        await operator.sees("a1b5")
        await operator.until(lambda screen: "Reading" not in screen)
        operator.assert_screen_is("incidents")
    async with on_screen("Incidents", size=size) as operator:
        await operator.sees("No incidents")
        operator.assert_screen_is("incidents_empty")
        operator.serve(views.degraded_fleet())
        await operator.sees("No incident is known")


async def test_from_the_first_screen_to_the_fix_in_three_keys():
    spare = views.node("node-2", [views.worker("decode-1")])
    view = views.fleet(*views.busy_fleet().nodes, spare)
    async with on_screen(None, incidents(), view=view) as operator:
        await operator.burst("\n", sees="A step hangs")
        await operator.burst("A", sees="Yes, restart")
        assert operator.source.actions == []
        await told(operator, "y", "Asked")
        assert [(each.verb, each.worker) for each in operator.source.actions] == [(Verb.RESTART, "decode-0")]


async def test_the_selection_stays_on_its_incident_when_others_open_and_it_closes():
    async with on_screen("Incidents", incidents()) as operator:
        await operator.burst("j", sees="╭ m3q9")
        gpu = replace(incidents()[1], closed_at=views.NOW)
        operator.serve(with_incidents(views.busy_fleet(), [stalled(), stalled(id="new1"), gpu]))
        await operator.sees("new1")
        assert "╭ m3q9" in operator.screen()
        await told(operator, "K", "Already closed: m3q9")


async def test_triage_takes_a_confirmation_and_a_refused_note_is_kept():
    async with on_screen("Incidents", incidents()) as operator:
        desk = operator.source.incidents
        await operator.burst("S", sees="Silence k7f2")
        await operator.burst("30\n", sees="is not a time with its unit")
        await operator.burst("m\n", sees="stoker incidents silence k7f2 --for 30m")
        assert desk.triaged == []
        await told(operator, "y", "Silenced k7f2")
        desk.refusal = StokerError("the lead is down")
        await operator.burst("N", sees="A note on k7f2")
        await operator.burst("hot\n", sees="It will read: hot")
        await told(operator, "y", "the lead is down")
        desk.refusal = None
        await operator.burst("N", sees="A note on k7f2")
        await operator.burst("\n", sees="It will read: hot")
        await told(operator, "y", "Added a note")
        await operator.burst(" j K", sees="stoker incidents ack k7f2 m3q9")
        await told(operator, "y", "Acknowledged")
        assert desk.triaged == [
            Triage(TriageVerb.SILENCE, "k7f2", 1800),
            Triage(TriageVerb.NOTE, "k7f2", text="hot"),
            Triage(TriageVerb.ACKNOWLEDGE, "k7f2"),
            Triage(TriageVerb.ACKNOWLEDGE, "m3q9"),
        ]


async def test_keys_reach_the_ticket_the_subject_and_its_evidence():
    async with on_screen("Incidents", incidents(), lines=records()) as operator:
        await operator.burst("T", sees="wake whoever is on call")
        await told(operator, "y", "took it")
        await told(operator, "jc", "Copied")
        for fact in ("Fleet: local", "Subject: node-0", "- Xid 79 from GPU-5c1e", "DC-4411", "stoker drain node-0"):
            assert fact in operator.app.clipboard
        await operator.burst("D", sees="stoker drain node-0")
        await operator.burst("\x1b", sees="╭ m3q9")
        await told(operator, "jR", "No one worker or node")
        await operator.burst("gd", sees="started process 4243")
        await operator.burst("\x1b", sees="╭ k7f2")
        await operator.burst("l", sees="Logs · decode-0")
        assert (operator.source.actions, operator.source.incidents.test_pages) == ([], 1)


async def test_read_only_offers_no_change_and_hostile_text_stays_text():
    nasty = views.with_every_text(incidents()[0], NASTY)
    async with on_screen("Incidents", [nasty], readonly=True) as operator:
        await told(operator, "AKSNRTc", "Copied")
        assert not operator.app.screen.is_modal and "previews the fix" not in operator.screen()
        assert "[/bold]" in operator.screen() and not {"\x1b", "\u202e"} & {*operator.screen(), *operator.app.clipboard}
        await operator.burst("d", sees="esc closes")


@pytest.mark.parametrize(("width", "height"), [(60, 9), (80, 19), (80, 21), (120, 36), (140, 12), (200, 47)])
def test_the_board_fills_its_room_exactly_and_keeps_the_fix(width, height):
    wordy = stalled(
        evidence=["much " * 60] * 40, cause=NASTY, impact="界" * 500, workers=[f"w-{n}" for n in range(900)]
    )
    listed = [replace(wordy, id=f"i{number}") for number in range(500)]
    board = Board(
        FleetFigures(views.large_fleet(24)), listed, listed, 250, {"i250"}, True, NASTY, lambda _: LogFeed(None, None)
    )
    lines = board_lines(board, width, height)
    assert (len(lines), set(map(width_of, lines))) == (height, {width})
    drawn = "".join(part.text for line in lines for part in line)
    assert "Restart decode-0" in drawn and "251 of 500" in drawn


def test_every_kind_has_a_screen_for_its_evidence():
    assert set(EVIDENCE_TABS) == set(IncidentKind) and set(EVIDENCE_TABS.values()) <= {each.TAB for each in SCREENS}


def test_a_silent_agents_word_does_not_reopen_an_incident():
    old, ended = closed("old", 9000), closed("k7f2")
    assert in_order([old, ended], [stalled(), incidents()[1]]) == [incidents()[1], ended, old]


@settings(max_examples=50, derandomize=True)
@given(
    st.integers(0, LONGEST_SILENCE_S), st.text(max_size=12) | st.from_regex(r"[0-9.]{1,4} ?[a-z]{1,3}", fullmatch=True)
)
def test_a_previews_command_asks_for_the_same_silence_and_no_typing_crashes(seconds, typed):
    command = preview_triage([stalled()], Triage(TriageVerb.SILENCE, "", seconds)).command
    assert parse_silence(shlex.split(command)[-1]) == seconds
    assert parse_silence("1 h 30 MIN") == 5400
    try:
        assert 0 <= parse_silence(typed) <= LONGEST_SILENCE_S
    except ValueError as error:
        assert "not a time" in str(error) or "longer than" in str(error)
