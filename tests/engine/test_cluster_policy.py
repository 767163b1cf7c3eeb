"""The cluster tier's parts that need no store."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_engine.cluster import breaker, known
from stoker_engine.cluster.breaker import Breaker
from stoker_engine.cluster.calls import Layout, Usage
from stoker_engine.cluster.known import KnownBlocks, RefreshQueue, tails_first
from stoker_engine.cluster.usage import parse_usage

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_the_breaker_trips_only_on_failures_close_together():
    guard = Breaker()
    guard.close(0)
    assert [guard.trips(at_s) for at_s in (1, 2, 40, 41, 42)] == [False, False, False, False, True]
    guard.open("it failed", 42)
    assert guard.reason == "it failed"
    guard.close(43)
    assert guard.reason is None
    assert not guard.trips(44)


def test_the_breakers_pause_doubles_to_a_bound_and_only_a_steady_spell_resets_it():
    guard = Breaker()
    assert [guard.open("down", at_s) for at_s in range(100, 700, 100)] == [0.25, 0.5, 1, 2, 4, 4]
    guard.close(700)
    assert guard.open("down again at once", 701) == breaker.LONGEST_PAUSE_S
    guard.close(710)
    assert guard.open("down much later", 710 + breaker.WINDOW_S) == breaker.FIRST_PAUSE_S


def test_beliefs_are_bounded_and_expire_unless_confirmed():
    blocks = KnownBlocks(max_blocks=3)
    blocks.confirm_run([b"a", b"b", b"c", b"d"], 0)
    assert b"a" not in blocks
    blocks.confirm_run([b"c"], 10)
    assert blocks.chain_to(b"d") == [b"b", b"c", b"d"]
    blocks.expire(known.BELIEVED_FOR_S + 1)
    assert (len(blocks), b"c" in blocks) == (1, True)


@seeded
@given(st.lists(st.integers(0, 1000), max_size=60))
def test_a_refresh_reaches_every_written_block_and_each_head_after_its_tails(picks):
    blocks, parents = KnownBlocks(), {}
    queue = RefreshQueue(blocks)
    for index, pick in enumerate(picks):
        name = b"%d" % index
        parents[name] = [None, *parents][pick % (index + 1)]
        blocks.confirm(name, parents[name], 0)
        queue.note_written(name, parents[name])
    order = tails_first(queue.take())
    assert sorted(order) == sorted(parents)
    assert all(order.index(name) < order.index(parent) for name, parent in parents.items() if parent)
    assert queue.take() == []


def test_refreshes_are_bounded():
    queue = RefreshQueue(KnownBlocks())
    long_chain = [b"%d" % index for index in range(2 * known.MAX_REFRESH_BLOCKS)]
    queue.note_used(long_chain)
    assert queue.take() == [long_chain[: known.MAX_REFRESH_BLOCKS]]
    for name in long_chain:
        queue.note_used([name])
    assert len(queue.take()) == known.MAX_WAITING_CHAINS


@seeded
@given(st.integers(1, 2**26))
def test_cells_never_overlap(block_bytes):
    layout = Layout(block_bytes)
    cells = [*layout.write_cells, *(cell for slot in layout.read_slots for cell in slot)]
    assert cells == list(range(len(cells)))
    assert layout.offset(1) >= layout.value_bytes
    assert layout.offset(cells[-1]) + layout.value_bytes <= layout.size_bytes


@pytest.mark.parametrize(("file_capacity", "capacity_bytes"), [(50, 150), (2**63 - 1, 100)])
def test_usage_adds_memory_and_ssd(file_capacity, capacity_bytes):
    metrics = (
        "# TYPE master_allocated_bytes gauge\nmaster_allocated_bytes 10\nmaster_total_capacity_bytes 100\n"
        'segment_allocated_bytes{segment="a"} 10\nmaster_allocated_file_size_bytes 5\n'
        f"master_total_file_capacity_bytes {file_capacity}\nmaster_evicted_key_count 7\n"
    )
    assert parse_usage(metrics) == Usage(15, capacity_bytes, 7)


@seeded
@given(st.text() | st.sampled_from(["NaN", "+Inf", "-1", "1e400", "1 2 3", "{", ""]))
def test_usage_from_anything_else_is_unknown_or_sane(text):
    assert parse_usage(text) is None
    usage = parse_usage(f"master_total_capacity_bytes {text}")
    assert usage is None or 0 <= usage.used_bytes <= usage.capacity_bytes
