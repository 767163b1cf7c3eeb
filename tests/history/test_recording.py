"""What an agent keeps, within what bounds, and what it does when its disk fails it."""

import asyncio
import os
import random
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from stoker_agent.recorder.fleet_changes import forget_addresses, journal_fleet_changes
from stoker_agent.recorder.recorder import Recorder
from stoker_agent.store import open_store
from stoker_core.errors import StokerError
from stoker_fleet.config import ByteCount, HistoryEntry, WebhookEntry, WorkerEntry
from stoker_fleet.history.archive import Seek, Stretch
from stoker_fleet.history.frames import DamagedError, RecordedNode, decode
from stoker_fleet.history.secrecy import Scrubber
from stoker_fleet.history.traffic_rows import by_second, row_of, total_of
from stoker_fleet.timeline import RecorderStatus
from stoker_fleet.traffic import TrafficSample
from stoker_fleet.view import Targets
from support import fleet_views as views
from support.recordings import THREE, Studio, sample, stall

LEAD = ["node-0"]


def frame_times(studio):
    return [at for (at,) in studio.tapes["node-0"].reel().rows("SELECT at FROM frames ORDER BY at")]


def test_age_thins_all_but_an_incident_and_loses_no_request(tmp_path):
    studio = Studio(tmp_path, interval_s=10)
    studio.incidents = [stall(THREE + 1200, THREE + 1260)]
    studio.record(THREE, THREE + 2410, by=LEAD)
    reel, whole = studio.tapes["node-0"].reel(), Stretch(THREE, THREE + 2410)
    expected = TrafficSample.merged([sample(second) for second in range(THREE, THREE + 2410)])

    for later, spacing_s, span_s in ((THREE + 2 * 3600, 50, 10), (THREE + 14 * 3600, 300, 60)):
        studio.record(later, later + 180, by=LEAD)
        times, rows = [at for at in frame_times(studio) if at <= THREE + 2410], reel.traffic(whole)
        assert [at for at in times if at < THREE + 900] == list(range(THREE, THREE + 900, spacing_s))
        assert set(range(THREE + 900, THREE + 1801, 10)) <= set(times)
        assert times[-1] == THREE + 2410  # so the gap after it begins where it did
        assert {row.span_s for row in rows if row.second < THREE + 840} == {span_s}
        assert {row.span_s for row in rows if THREE + 900 <= row.second <= THREE + 1800} == {1}
        assert replace(total_of(rows), second=0) == replace(expected, second=0)


@pytest.mark.parametrize("seed", range(20))
def test_merged_seconds_spread_out_again_to_the_same_totals(seed):
    draw = random.Random(seed)
    span_s = draw.choice([10, 60])
    total = TrafficSample.merged([sample(draw.randrange(10**6)) for _ in range(draw.randrange(1, 200))])
    seconds = by_second([row_of("node-0", replace(total, second=600), span_s)], 0, 1000)["node-0"]
    assert [each.second for each in seconds] == list(range(600, 600 + span_s))
    assert replace(TrafficSample.merged(seconds), second=0) == replace(total, second=0)
    assert max(each.completed for each in seconds) - min(each.completed for each in seconds) <= 1


def test_what_is_older_than_keep_hours_goes(tmp_path):
    studio = Studio(tmp_path, history={"keep_hours": 1})
    studio.journal(THREE, "node-0", "node-0", "long ago")
    studio.record(THREE, THREE + 20, by=LEAD)
    studio.record(THREE + 3700, THREE + 3704, by=LEAD)
    reel = studio.tapes["node-0"].reel()
    assert reel.extent() == (THREE + 3700, THREE + 3704)
    assert reel.chronicle(Stretch()).entries == reel.traffic(Stretch(0, THREE + 3600)) == []


def test_the_files_never_outgrow_max_size_and_shrink_when_it_is_lowered(tmp_path):
    draw, at = random.Random(1), THREE
    for max_bytes in (8 * 2**20, 4 * 2**20):
        studio, sizes = Studio(tmp_path, history={"max_size": max_bytes}), []
        for at in range(at + 2, at + 200, 2):  # noqa: B020 (the second recording goes on from the first)
            studio.warning = draw.randbytes(60_000).hex()
            studio.record(at, at, by=LEAD)
            sizes.append(sum(file.stat().st_size for file in (tmp_path / "nodes" / "node-0").iterdir()))
        assert max_bytes / 2 < max(sizes) <= max_bytes
        times = frame_times(studio)
        assert times == list(range(int(times[0]), at + 1, 2)) and times[0] > THREE + 2
        studio.close()


def test_a_frame_that_cannot_fit_is_refused_with_the_setting_named(tmp_path):
    studio = Studio(tmp_path, history={"max_size": "4MiB"})
    studio.warning = random.Random(1).randbytes(10**6).hex()
    with pytest.raises(StokerError, match=r"history.max_size \(4 MiB\) is too small"):
        studio.record(THREE, THREE, by=LEAD)


def test_a_frame_of_another_release_loses_only_what_cannot_be_read():
    status = views.degraded_fleet().nodes[0].status
    data = msgspec.to_builtins(RecordedNode("node-0", "url", replace(status, traffic=[])))
    data["status"]["a_later_field"] = 1
    data["status"]["workers"][0]["state"] = "hibernating"
    data["status"]["workers"][1]["report"]["running"] = {"now": "a table"}
    del data["status"]["spare_devices"]
    read = decode(msgspec.json.encode(data), RecordedNode).status
    assert read.workers[0] == replace(status.workers[1], report=replace(status.workers[1].report, running=0))
    assert read.workers[1:] == status.workers[2:] and read.gateway == status.gateway
    with pytest.raises(DamagedError):
        decode(b'{"status": 3}', RecordedNode)


@pytest.fixture
def agent(tmp_path):
    """The real `Recorder` of a lead, whose view moves on by two seconds for each frame."""
    studio = Studio(tmp_path)
    folder, clock = tmp_path / "nodes" / "node-0", iter(range(THREE + 2, THREE + 10**6, 2))
    with open_store(folder) as store:
        node = SimpleNamespace(id="node-0", store=store, recorder=RecorderStatus())
        client = SimpleNamespace(view=lambda: studio.view(next(clock), THREE))
        recorder = Recorder(
            SimpleNamespace(fleet=studio.config, node=node, directory=folder, client=client, leads=True)
        )

        def on_tape(call):
            return asyncio.wrap_future(recorder._thread.submit(call, recorder._tape))

        def journal():
            return [event.text for event in store.events]

        yield SimpleNamespace(
            record=recorder.record, node=node, studio=studio, on_tape=on_tape, journal=journal, file=recorder._tape.path
        )
        recorder._thread.submit(recorder._tape.close)
        recorder._thread.shutdown()


async def test_a_full_disk_is_told_once_and_recording_catches_up_when_there_is_room(agent):
    await agent.record()
    await agent.on_tape(lambda tape: tape.reel().rows("PRAGMA max_page_count = 1"))  # SQLite's own "disk is full"
    agent.studio.warning = os.urandom(20_000).hex()
    agent.studio.journal(THREE + 3, "node-1", "decode-0", "while the disk was full")
    for _ in range(3):
        await agent.record()
    assert agent.node.recorder == RecorderStatus(THREE + 2, f"the disk that holds {agent.file} is full")
    await agent.on_tape(lambda tape: tape.reel().rows("PRAGMA max_page_count = 1000000"))
    await agent.record()

    assert agent.node.recorder == RecorderStatus(THREE + 2)
    assert agent.journal() == [
        f"history is not being recorded: the disk that holds {agent.file} is full",
        "history is recorded again",
    ]
    chronicle = await agent.on_tape(lambda tape: tape.reel().chronicle(Stretch()))
    assert chronicle.runs == [(THREE + 2, THREE + 2), (THREE + 10, THREE + 10)]
    assert [entry.text for entry in chronicle.entries] == ["while the disk was full"]
    assert len(await agent.on_tape(lambda tape: tape.reel().traffic(Stretch()))) == 10


@pytest.mark.parametrize("start", [0, 4096])
async def test_a_damaged_file_is_moved_aside_and_a_new_one_begins(agent, start):
    await agent.record()
    await agent.on_tape(lambda tape: tape.close())
    damaged = agent.file.read_bytes()[:start].ljust(agent.file.stat().st_size, b"\xff")
    agent.file.write_bytes(damaged)
    await agent.record()
    assert "was damaged" in agent.node.recorder.error
    assert agent.file.with_name("history.db.damaged").read_bytes() == damaged
    await agent.record()
    assert agent.node.recorder == RecorderStatus(THREE + 6)


async def test_a_deleted_file_is_begun_again(agent):
    await agent.record()
    agent.file.unlink()
    await agent.record()
    assert agent.node.recorder == RecorderStatus(THREE + 4)
    assert (await agent.on_tape(lambda tape: tape.reel().moment(Seek(THREE + 4)))).at == THREE + 4


async def test_a_newer_format_is_left_untouched(agent):
    with closing(sqlite3.connect(agent.file)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = agent.file.read_bytes()
    await agent.record()
    assert agent.node.recorder.error == f"{agent.file} has format 2, from a newer Stoker; this one reads 1"
    assert agent.file.read_bytes() == before


def test_the_journal_keeps_actors_in_a_file_that_had_none(tmp_path):
    with open_store(tmp_path) as store:
        store.journal("w", "started")
    with closing(sqlite3.connect(tmp_path / "node.db")) as connection:
        connection.executescript("DROP TABLE actors; DROP TABLE settings;")
    with open_store(tmp_path) as store:
        store.journal("w", "drain asked for by ana", "ana")
    with open_store(tmp_path) as store:
        assert [(event.id, event.actor) for event in store.events] == [(1, None), (2, "ana")]


def test_the_journal_has_neither_a_servers_environment_nor_its_key(tmp_path):
    fleet = Studio(tmp_path).config
    with open_store(tmp_path / "node") as store:
        for key, environment in (("k1", {"LICENCE": "old-seat"}), ("k2", {"LICENCE": "new-seat", "MORE": "seat"})):
            server = WorkerEntry("w", command=("serve", "--api-key", key), environment=environment)
            fleet = replace(fleet, nodes=(replace(fleet.nodes[0], workers=(server,)),))
            journal_fleet_changes(fleet, "node-0", store, Scrubber([]))
    lines = [re.sub(r"\[hidden\] \w{4}", "*", event.text.partition("workers[w].")[2]) for event in store.events]
    assert lines == [
        "command changed from serve, --api-key, * to serve, --api-key, *",
        "environment[LICENCE] changed from * to *",
        "environment[MORE] was added",
    ]


def test_changes_to_the_fleet_file_are_journalled_without_their_secrets(tmp_path):
    before = replace(Studio(tmp_path).config, webhooks=(WebhookEntry(url="https://example.com/old-secret"),))
    after = replace(
        before,
        targets=Targets(ttft_ms=800.0),
        history=HistoryEntry(max_size=ByteCount(2**30)),
        webhooks=(WebhookEntry(url="https://example.com/new-secret"),),
        nodes=(replace(before.nodes[0], workers=(WorkerEntry("w-9"),)), replace(before.nodes[1], workers=())),
    )

    def journal_of(node_id):
        for fleet in (before, before, after, after):
            with open_store(tmp_path / node_id) as store:
                journal_fleet_changes(fleet, node_id, store, Scrubber([]))
        assert {event.actor for event in store.events} == {"fleet file"}
        return [event.text.removeprefix("fleet file: ") for event in store.events]

    lines = journal_of("node-0")
    assert lines[1].startswith("webhooks[0].url changed from [hidden] ") and "secret" not in lines[1]
    assert [lines[0], *lines[2:]] == [
        "targets.ttft_ms changed from unset to 800",
        "history.max_size changed from unset to 1GiB",
        "nodes[node-1].workers[decode-0] was removed",
        "nodes[node-0].workers[w-9] was added",
    ]
    assert journal_of("node-1") == lines[:-1]


def test_a_local_fleets_new_ports_are_no_change_to_its_file(tmp_path):
    before = Studio(tmp_path).config
    nodes = tuple(replace(node, url=f"http://127.0.0.1:{9000 + index}") for index, node in enumerate(before.nodes))
    for fleet in (before, replace(before, nodes=nodes, targets=Targets(ttft_ms=800.0))):
        with open_store(tmp_path / "node") as store:
            forget_addresses(store)
            journal_fleet_changes(fleet, "node-0", store, Scrubber([]))
    assert [event.text for event in store.events] == ["fleet file: targets.ttft_ms changed from unset to 800"]
