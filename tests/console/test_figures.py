import pytest

from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.chart import Bar, chart
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.traffic import TimeScale, Traffic
from stoker_console.ui.panels.details import details_page
from stoker_console.ui.panels.traffic import against_target
from stoker_core.protocol import Role
from support import fleet_views as views
from support.fleet_views import NOW, busy_fleet, degraded_fleet, fleet, gateway, node, sample, worker


def output_rate(*nodes):
    window = Traffic(fleet(*nodes)).window
    return window.per_s(window.total.output_tokens)


def steady(first, last):
    return [sample(second, output_tokens=60) for second in range(first, last + 1)]


def test_time_before_the_gateway_started_does_not_dilute_a_rate():
    assert output_rate(node(gateway=gateway(NOW - 5), traffic=steady(NOW - 5, NOW - 1))) == 60


def test_idle_seconds_count_and_the_current_second_does_not():
    assert output_rate(node(gateway=gateway(), traffic=steady(NOW - 30, NOW))) == 30


def test_nothing_measured_is_unknown():
    assert output_rate(node()) is None
    assert output_rate(node(gateway=gateway(NOW))) is None


def test_a_silent_gateway_is_stale_not_idle():
    silent = node(gateway=gateway(), traffic=steady(NOW - 200, NOW - 41), age_s=40.0)
    traffic = Traffic(fleet(silent))
    assert (output_rate(silent), traffic.stale_for_s, traffic.active) == (60, 40, None)


def test_percentiles_merge_across_gateways():
    fast = node("a", gateway=gateway(), traffic=[sample(NOW - 1, ttft_s=[0.1] * 95)])
    slow = node("b", gateway=gateway(), traffic=[sample(NOW - 1, ttft_s=[5.0] * 5)])
    ttft = Traffic(fleet(fast, slow)).window.total.ttft
    assert [ttft.percentile_s(90), ttft.percentile_s(99)] == pytest.approx([0.1, 5.0], rel=0.05)


def test_seconds_without_a_latency_are_gaps():
    traffic = Traffic(fleet(node(gateway=gateway(), traffic=[sample(NOW - 2, ttft_s=[0.5])])))
    p90s = [period.total.ttft.percentile_s(90) for period in traffic.history(TimeScale(3, 1, 1))]
    assert p90s == [None, pytest.approx(0.5, rel=0.05), None]


def test_a_gap_a_zero_and_a_small_value_look_different():
    [line] = chart([Bar(None), Bar(0), Bar(0.001), Bar(1)], 1, 1.0, palette.BLUE, None)
    assert "".join(segment.text for segment in line) == "·_▁█"


def test_latency_is_coloured_against_its_target():
    styles = [against_target(latency_s, 1.0) for latency_s in (0.5, 0.9, 1.1, None)]
    assert styles == [palette.GOOD, palette.WARNING, palette.BAD, palette.TEXT]


def test_a_pool_leaves_stale_workers_out_of_its_sums():
    decode = FleetFigures(degraded_fleet()).pools[Role.DECODE]
    assert (decode.size, decode.ready, decode.running, decode.busy_share) == (2, 1, 2, 0.99)


def test_a_shared_host_and_a_shared_warning_are_listed_once():
    assert len(FleetFigures(busy_fleet()).hosts) == 1
    view = fleet(node(workers=[worker("a", warnings=["slow"]), worker("b", warnings=["slow"])]))
    assert [(each.subject, each.text) for each in FleetFigures(view).warnings] == [("a +1", "slow")]


def test_drawing_a_stalled_workers_details_adds_no_warning_to_its_report():
    view = views.fleet(views.node(workers=[views.worker(stacks_file="/state/stacks.txt")]))
    (worker,) = FleetFigures(view).workers
    assert details_page(worker, 100) == details_page(worker, 100) and view.workers[0].report.warnings == []
