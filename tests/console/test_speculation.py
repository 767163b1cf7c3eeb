"""The Speculation screen, by key presses."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.panels.speculation import speculation_body
from stoker_core.protocol import Role
from stoker_core.speculation.settings import SpeculationReport
from stoker_fleet.history.frames import Frame, nodes_of, pack_view, unpack
from stoker_fleet.speculation import drafting_of, speculating
from support import fleet_views as views
from support.keyboard import console

FAILURE = "the proposer failed: RuntimeError: out of memory"
BUSY = SpeculationReport("eagle3", "auto", 3500, 2060, 1000, (1000, 1000, 900, 600), (800, 600, 450, 210), 4, 3.0, 2.0)
SLOW = SpeculationReport("eagle3", "auto", 1500, 300, 3000, (1000, 500), (200, 100), 1, 1.2, 0.9)
FAILED = SpeculationReport("eagle3", "auto", off_reason=FAILURE, failed=True)


def drafting_fleet(*reports):
    def worker(number, speculation):
        plain = views.worker(f"decode-{number}", warnings=[FAILURE] * speculation.failed)
        return replace(plain, report=replace(plain.report, speculation=speculation))

    workers = [views.worker("prefill-0", Role.PREFILL), *(worker(*each) for each in enumerate(reports))]
    return views.fleet(views.node(workers=workers, gateway=views.gateway()))


@asynccontextmanager
async def on_screen(view, size=(80, 24), **options):
    async with console(view, size, **options) as operator:
        operator.lengths = []

        async def set_draft_length(model, tokens):
            operator.lengths.append((model, tokens))

        operator.source.set_draft_length = set_draft_length
        await operator.burst(":speculation\n", sees="╭ Speculation")
        yield operator


def test_a_models_figures_pool_its_workers():
    pooled = drafting_of(drafting_fleet(BUSY, SLOW, FAILED), views.MODEL)
    assert (pooled.drafted_tokens, pooled.accepted_tokens, pooled.orders) == (5000, 2360, ["auto"])
    assert pooled.acceptance_by_position == pytest.approx([1000 / 2000, 700 / 1500, 0.5, 0.35])
    assert (pooled.tokens_per_step, pooled.net_gain) == pytest.approx((1.65, 1.175))


def test_the_figures_are_recorded():
    (node,) = nodes_of(unpack(pack_view(drafting_fleet(BUSY, FAILED))[0], Frame))
    assert [worker.report.speculation for worker in node.status.workers] == [None, BUSY, FAILED]


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen_empty_and_busy(size):
    async with on_screen(drafting_fleet(), size) as operator:
        operator.assert_screen_is("speculation_empty")
        operator.serve(drafting_fleet(BUSY, SLOW, FAILED))
        await operator.sees("5,000 drafted")
        assert FAILURE in operator.screen()
        operator.assert_screen_is("speculation")


async def test_a_length_is_checked_and_previewed_and_off_is_an_answer():
    async with on_screen(drafting_fleet(BUSY)) as operator:
        await operator.burst("L16\n", sees="is not auto, off or")
        await operator.burst("\x7f\x7f0\n", sees="stoker speculation off")
        assert operator.lengths == []
        await operator.burst("y", sees="")
        await operator.until(lambda _: operator.lengths == [(views.MODEL, 0)])


async def test_read_only_mode_cannot_set_it():
    async with on_screen(drafting_fleet(BUSY, SLOW), readonly=True) as operator:
        await operator.burst("Lj", sees="►decode-1")
        assert "draft length" not in operator.screen().lower()


@pytest.mark.parametrize(("width", "height"), [(80, 9), (80, 20), (131, 40)])
def test_hostile_text_and_the_longest_draft_stay_inside_the_frames(width, height):
    longest = replace(BUSY, drafted_by_position=(9,) * 15, accepted_by_position=(9,) * 15, off_reason="x")
    view = drafting_fleet(views.with_every_text(longest, "[/bold]\x1b[2J\x1b]0;x\x07界\u202e\t" * 300))
    lines = speculation_body(view, speculating(view), 0, [0], width, height)
    assert {width_of(line) for line in lines} == {width} and len(lines) == height
    assert not any("\x1b" in part.text for line in lines for part in line)
