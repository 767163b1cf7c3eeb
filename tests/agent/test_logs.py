"""Log files as processes really leave them, read by an agent and merged by a client."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_agent.endpoint import endpoint
from stoker_agent.logs import file as log_file
from stoker_agent.logs.records import LONGEST_LINE_CHARS, LONGEST_RECORD_CHARS, parse_records
from stoker_agent.logs.shelf import MOST_PAGE_CHARS, read_logs
from stoker_core.errors import StokerError
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.client import log_client
from stoker_fleet.client.fleet_client import FleetClient, fleet_session
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry
from stoker_fleet.logs import LOGS_PATH, LogQuery

START = 1_700_000_000


def stamped(second, text, level="INFO"):
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(START + second))},000Z {level} stoker_core.x: {text}\n"


def append(path, *parts):
    with path.open("ab") as file:
        file.write(b"".join(part if isinstance(part, bytes) else part.encode() for part in parts))


def read(directory, after=None, **query):
    return read_logs(directory, "node-0", {"decode-0"}, LogQuery(after=after.cursor if after else {}, **query))


def texts(page):
    return [line.text for line in page.lines]


def test_a_real_processs_traceback_and_stack_dump_are_each_one_record(tmp_path):
    program = """
import faulthandler, logging, sys
from stoker_core.launch import configure_logging
configure_logging()
log = logging.getLogger("stoker_core.serving")
try:
    1 / 0
except ZeroDivisionError:
    log.exception("the step failed")
log.info("ready")
print("a library says this", file=sys.stderr, flush=True)
faulthandler.dump_traceback()
log.info("going on")
raise KeyError("last")
"""
    with (tmp_path / "decode-0.log").open("ab") as file:
        subprocess.run([sys.executable, "-c", program], stderr=file, env=os.environ | {"TZ": "Asia/Tokyo"})
    lines = read(tmp_path).lines
    assert [(line.level, line.text.split("\n")[0][:16]) for line in lines] == [
        ("ERROR", "the step failed"),
        ("INFO", "ready"),
        ("", "a library says t"),
        ("WARNING", "Current thread 0"),
        ("INFO", "going on"),
        ("ERROR", "Traceback (most "),
    ]
    assert lines[0].text.endswith("ZeroDivisionError: division by zero") and lines[0].logger == "stoker_core.serving"
    assert "in <module>" in lines[3].text and lines[5].text.endswith("KeyError: 'last'")
    assert {round((line.at - time.time()) / 3600) for line in lines} == {0}  # in UTC, whatever the zone


def test_mooncakes_lines_progress_bars_and_damage_are_read(tmp_path):
    glog = "E20231114 22:13:20.000001  4242 tcp_transport.cpp:71] connect failed\n"
    append(
        tmp_path / "a.log",
        glog,
        stamped(-90_000, "ok"),
        b" 1%\r50%\r100% \xff\xfe\r\n",
        "9999-99-99 99:99:99,000Z INFO a: b\n",
    )
    found = {line.text: line.level for line in read(tmp_path).lines}
    assert found == {
        "connect failed": "ERROR",
        "ok": "INFO",
        "100% \ufffd\ufffd": "",
        "9999-99-99 99:99:99,000Z INFO a: b": "",
    }


def test_huge_lines_records_and_pages_are_bounded(tmp_path):
    append(
        tmp_path / "a.log", stamped(0, "x" * 3_000_000), stamped(1, "deep\n" + "  frame\n" * 50_000 + "Cause", "ERROR")
    )
    long, deep = texts(read(tmp_path))
    assert len(long) <= LONGEST_LINE_CHARS and long.endswith("more characters]")
    assert len(deep) <= LONGEST_RECORD_CHARS and deep.endswith("Cause")
    assert f"[{50_000 - deep.count('  frame'):,} lines left out]" in deep
    append(tmp_path / "b.log", *(stamped(2, "y" * 1500) for _ in range(1000)))
    page = read(tmp_path, target="b", count=1000)
    assert sum(map(len, texts(page))) <= MOST_PAGE_CHARS and f"left out {1000 - len(page.lines)} " in page.skipped[0]


def test_a_search_reaches_into_the_older_file_and_says_where_it_stopped(tmp_path, monkeypatch):
    append(tmp_path / "a.log.1", stamped(0, "the Needle"), *(stamped(1, "hay") for _ in range(3000)))
    append(tmp_path / "a.log", stamped(2, "a.needle too"))
    assert texts(read(tmp_path, contains="NEEDLE")) == ["the Needle", "a.needle too"]
    assert texts(read(tmp_path, contains="e.needle")) == []
    monkeypatch.setattr(log_file, "MOST_READ_BYTES", 2**16)
    page = read(tmp_path, contains="needle")
    assert texts(page) == ["a.needle too"] and "only its last" in page.skipped[0]


def test_a_workers_log_comes_with_what_the_agent_said_of_it(tmp_path):
    append(
        tmp_path / "agent.log",
        stamped(0, "decode-0: started"),
        stamped(1, "decode-01: started"),
        stamped(3, "lost decode-0."),
    )
    append(tmp_path / "decode-0.log", stamped(2, "ready"))
    append(tmp_path / "gateway.log", stamped(4, "listening"))
    assert texts(read(tmp_path, target="decode-0")) == ["decode-0: started", "ready", "lost decode-0."]
    assert len(read(tmp_path, target="node-0").lines) == 5


def test_no_query_reaches_a_file_that_is_not_a_log_of_this_node(tmp_path):
    (node := tmp_path / "node").mkdir()
    append(tmp_path / "other.log", stamped(0, "secret"))
    append(node / "token", "secret\n")
    os.mkfifo(node / "pipe.log")
    for target in ("../other", str(tmp_path / "other"), "token", "pipe", "\0"):
        assert read(node, target=target).cursor == {}
    assert read_logs(node, "n", (), LogQuery(after={"n": '{"../other":[0,0]}'})).lines == []
    for cursor in ("", "[]", '{"a":[-1,0]}'):
        with pytest.raises(StokerError, match="cursor"):
            read_logs(node, "n", (), LogQuery(after={"n": cursor}))


def test_half_a_line_waits_for_its_end_but_not_for_ever(tmp_path):
    path = tmp_path / "a.log"
    append(path, stamped(0, "one"), stamped(1, "two")[:-2])
    os.utime(path, (0, time.time() + 3600))
    assert texts(page := read(tmp_path)) == ["one"]
    append(path, "o\nlast wor")
    os.utime(path, (0, time.time() - 3600))
    assert texts(read(tmp_path, page)) == ["two", "last wor"]


def test_lost_lines_are_owned_up_to(tmp_path, monkeypatch):
    append(path := tmp_path / "a.log", stamped(0, "one"))
    page = read(tmp_path)
    path.write_text(stamped(1, "two") + stamped(2, "three"))
    page = read(tmp_path, page)
    assert texts(page) == ["two", "three"] and "emptied" in page.skipped[0]
    monkeypatch.setattr(log_file, "MOST_READ_BYTES", 1000)
    append(path, *(stamped(3, "flood") for _ in range(100)))
    page = read(tmp_path, page)
    assert set(texts(page)) == {"flood"} and "too fast" in page.skipped[0]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 4)), max_size=8))
def test_following_gives_each_record_once_through_any_trimming(tmp_path_factory, rounds):
    directory, written, seen = tmp_path_factory.mktemp("logs"), [], []
    path = directory / "a.log"

    def write(amount):
        for _ in range(amount):
            written.append(f"record {len(written)}")
            append(path, stamped(len(written), written[-1]))

    path.touch()
    page = read(directory)
    for before, trimmed, after in rounds:
        write(before)
        if trimmed:  # as the supervisor does
            shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)
        write(after)
        page = read(directory, page)
        seen += texts(page)
    assert seen == written


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.binary(max_size=30) | st.sampled_from([b"\n", b"\r", b"Thread 0x", stamped(0, "a").encode()])),
    st.booleans(),
)
def test_any_bytes_parse(parts, from_a_record):
    for line in parse_records(b"".join(parts), "n", "s", START + 1, from_a_record):
        assert line.at in (START, START + 1) and len(line.text.encode()) <= 3 * sum(map(len, parts))


class Shelves:
    def __init__(self, root):
        self.root, self.frozen, self.queries, self.thaw = root, set(), [], asyncio.Event()

    def write(self, node, second, text):
        append(self.root / f"node-{node}" / f"w-{node}.log", stamped(second, text))

    def route(self, node):
        async def answer(query):
            self.queries.append((node, query))
            if node in self.frozen:
                await self.thaw.wait()
            return read_logs(self.root / node, node, (), query)

        return endpoint(f"/{node}{LOGS_PATH}", LogQuery, answer)


@asynccontextmanager
async def agents(root, size):
    """One server stands for them all."""
    shelves, app, nodes = Shelves(root), web.Application(), []
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", 0))
        for number in range(size):
            (root / (node := f"node-{number}")).mkdir()
            app.add_routes([shelves.route(node)])
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{node}"
            nodes.append(NodeEntry(node, url, workers=(WorkerEntry(f"w-{number}"),)))
        await stack.enter_async_context(serving(app, listener, grace_s=0.01))
        session = await stack.enter_async_context(fleet_session("t" * 16))
        yield FleetClient(FleetConfig(version=1, models=(), nodes=tuple(nodes)), session).logs, shelves
        shelves.thaw.set()


async def test_the_last_lines_of_125_nodes_are_exact_though_few_are_asked_for_all(tmp_path, monkeypatch):
    monkeypatch.setattr(log_client, "PATIENCE_S", 60)
    async with agents(tmp_path, 125) as (logs, shelves):
        everything = [(second, second % 125) for second in range(0, 1000, 2)] + [(s, 7) for s in range(601, 1000, 2)]
        for second, node in sorted(everything):
            shelves.write(node, second, str(second))
        assert texts(await logs.read(LogQuery(count=300))) == [str(second) for second in range(700, 1000)]
        assert [node for node, query in shelves.queries if query.count == 300] == ["node-7"]
        shelves.queries.clear()
        assert {line.source for line in (await logs.read(LogQuery("w-9"))).lines} == {"w-9"}
        assert [node for node, _ in shelves.queries] == ["node-9"]


async def test_a_frozen_agent_is_named_and_its_lines_come_later(tmp_path, monkeypatch):
    async with agents(tmp_path, 2) as (logs, shelves):
        page = await logs.read(query := LogQuery())
        shelves.write(0, 1, "from the frozen one")
        shelves.write(1, 2, "from the other")
        shelves.frozen.add("node-0")
        monkeypatch.setattr(log_client, "PATIENCE_S", 0.01)
        page = await logs.read(replace(query, after=page.cursor))
        assert (texts(page), page.gaps) == (["from the other"], ["node-0 is slow to answer"])
        shelves.frozen.clear()
        while (page := await logs.read(replace(query, after=page.cursor))).gaps:
            assert page.lines == []
        assert texts(page) == ["from the frozen one"]
        with pytest.raises(StokerError, match=r"no node has a log of 'w-00'; did you mean w-0"):
            monkeypatch.setattr(log_client, "PATIENCE_S", 60)
            await logs.read(LogQuery("w-00"))
