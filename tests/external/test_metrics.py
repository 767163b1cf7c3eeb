"""From an engine's metrics page to our figures, and from those to its health."""

import random

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from stoker_agent.external.engines.base import Growth, Levels
from stoker_agent.external.health import FROZEN_AFTER_S, UNSEEN_WORK_S, Pulse
from stoker_agent.external.ledger import Ledger, known_figures
from stoker_agent.external.metrics import Odometer, parse_page
from stoker_agent.external.recognition import DRIVERS
from stoker_core.external import Figure
from stoker_core.protocol import Engine
from stoker_fleet.traffic import TrafficSample


class Reader:
    def __init__(self, engine):
        self.driver, self.odometer, self.ledger, self.second = DRIVERS[engine], Odometer(), Ledger(), 0

    def read(self, *lines, was_gone=False):
        """A line that starts with a colon gets the engine's prefix."""
        text = "\n".join(self.driver.prefix + line if line.startswith(":") else line for line in lines)
        page = parse_page(text.encode(errors="replace"), self.driver.prefix, self.driver.metric_names)
        self.levels = self.driver.levels(page)
        self.growth = self.driver.growth(self.odometer.advance(page, was_gone))
        self.second += 1
        self.ledger.enter(self.growth, self.levels, self.second)
        return self

    @property
    def traffic(self):
        return TrafficSample.merged(self.ledger.traffic_since(0))


def test_vllms_engines_add_up_and_a_name_is_not_added_to_its_older_spelling():
    def page(count):
        for engine in "01":
            yield f':num_requests_running{{engine="{engine}"}} 3'
            yield f':cache_config_info{{engine="{engine}",block_size="16",num_gpu_blocks="100"}} 1'
            for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
                yield f':{name}{{engine="{engine}"}} 0.{engine}'
            for name in ("prompt_tokens", "prefix_cache_hits", "gpu_prefix_cache_hits"):
                yield f':{name}_total{{engine="{engine}"}} {count * (10 if name == "prompt_tokens" else 4)}'
            for reason in ("stop", "length", "abort", "error"):
                yield f':request_success_total{{engine="{engine}",finished_reason="{reason}"}} {count}'
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds"):
                yield f':{name}_bucket{{engine="{engine}",le="0.1"}} {count}'

    reader = Reader(Engine.VLLM).read(*page(1000)).read(*page(1001))
    assert reader.levels == Levels(running=6, kv_share=0.05, kv_tokens=3200)
    traffic = reader.traffic
    assert (traffic.prompt_tokens, traffic.cached_tokens, traffic.inter_token.total) == (20, 8, 2)
    assert (traffic.completed, traffic.cancelled, traffic.failed) == (4, 2, 2)

    older = Reader(Engine.VLLM).read(":gpu_cache_usage_perc 0.5", ':time_per_output_token_seconds_bucket{le="1"} 0')
    assert known_figures(older.levels, older.growth) == {Figure.KV_USE, Figure.INTER_TOKEN}


def test_sglangs_shards_and_priorities_repeat_a_gauge_but_its_replicas_and_counters_add_up():
    gauges = [
        f':num_running_reqs{{dp_rank="{replica}",tp_rank="{2 * replica + shard}",priority="{priority}"}} {value}'
        for replica in (0, 1)
        for shard in (0, 1)
        for priority, value in (("", 5), ("1", 2), ("2", 3))
    ]
    counters = [f':generation_tokens_total{{priority="{priority}"}} 7' for priority in ("", "1")]
    queues = (":num_queue_reqs 1", ":num_decode_transfer_queue_reqs 2")
    reader = Reader(Engine.SGLANG).read(*gauges).read(*gauges, *counters, *queues)
    assert (reader.levels.running, reader.levels.queued, reader.ledger.generated_tokens) == (10, 3, 14)


@pytest.mark.parametrize(
    ("values", "counted", "starts"),
    [
        ((100, 110, 4, 9), 19, 2),
        ((100, "NaN", 110), 10, 1),
        (("NaN", 100, 110), 10, 1),
        ((100, None, "+Inf", -1, "1e400", "x", 110), 10, 1),
        ((None, 100), 100, 1),
    ],
)
def test_a_counter_is_followed_through_resets_and_gaps(values, counted, starts):
    reader = Reader(Engine.LLAMA_CPP)
    for value in values:
        reader.read(":requests_processing 0", "" if value is None else f":tokens_predicted_total {value}")
    assert (reader.ledger.generated_tokens, reader.odometer.starts) == (counted, starts)


def test_one_restart_counts_once_however_it_shows():
    overtaken = Reader(Engine.VLLM).read("process_start_time_seconds 1", ":generation_tokens_total 5")
    overtaken.read("process_start_time_seconds 2", ":generation_tokens_total 8")
    assert (overtaken.ledger.generated_tokens, overtaken.odometer.starts) == (8, 2)

    late = Reader(Engine.SGLANG).read(":generation_tokens_total 50", ":realtime_tokens_total 50")
    late.read(":realtime_tokens_total 1").read(":generation_tokens_total 2", ":realtime_tokens_total 2")
    assert (late.ledger.generated_tokens, late.odometer.starts) == (2, 2)

    blank = Reader(Engine.SGLANG).read(":generation_tokens_total 50").read(":token_usage 0", was_gone=True)
    assert (blank.read(":generation_tokens_total 60").ledger.generated_tokens, blank.odometer.starts) == (60, 2)

    cut_off = Reader(Engine.SGLANG).read(":generation_tokens_total 50")
    cut_off.read(":generation_tokens_total 60", was_gone=True)
    assert (cut_off.ledger.generated_tokens, cut_off.odometer.starts) == (10, 1)


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_counted_twice_when_engines_restart_alone_and_rows_go_missing(seed):
    chance, reader = random.Random(seed), Reader(Engine.VLLM)
    counts, made = [0, 0, 0], 0
    for _ in range(200):
        before = reader.ledger.generated_tokens
        rows = [f':generation_tokens_total{{engine="{engine}"}} {count}' for engine, count in enumerate(counts)]
        reader.read(*(row for row in rows if chance.random() < 0.9))
        assert before <= reader.ledger.generated_tokens <= made
        engine, tokens = chance.randrange(3), chance.randrange(100)
        counts[engine] = tokens + (0 if chance.random() < 0.05 else counts[engine])
        made += tokens
    assert reader.ledger.generated_tokens > 0.8 * made


def test_percentiles_survive_the_servers_buckets_at_one_request_a_second():
    registry, chance, reader = CollectorRegistry(), random.Random(0), Reader(Engine.VLLM)
    ttft = Histogram("vllm:time_to_first_token_seconds", "", registry=registry, buckets=(0.1, 1, 2.5))
    reader.read(generate_latest(registry).decode())
    for seconds in [*(chance.uniform(1, 2.5) for _ in range(199)), 99]:
        ttft.observe(seconds)
        reader.read(generate_latest(registry).decode())
    assert reader.traffic.ttft.total == 200
    for percent, seconds in ((10, 1.15), (50, 1.75), (90, 2.35), (100, 2.5)):
        assert reader.traffic.ttft.percentile_s(percent) == pytest.approx(seconds, rel=0.1)


def test_a_hit_that_is_counted_before_its_prompt_waits_for_it():
    ledger = Ledger()
    ledger.enter(Growth(prompt_tokens=0, cached_tokens=80), Levels(running=1), 1)
    ledger.enter(Growth(prompt_tokens=100, cached_tokens=0), Levels(running=1), 2)
    assert ledger.traffic_since(0) == [TrafficSample(2, prompt_tokens=100, cached_tokens=80)]


@pytest.mark.parametrize("engine", Engine)
def test_a_damaged_page_raises_nothing_and_lowers_no_count(engine):
    chance, reader, registry = random.Random(1), Reader(engine), CollectorRegistry()
    Counter(f"{reader.driver.prefix}:prompt_tokens", "", ["model_name"], registry=registry).labels('a "b"\n').inc(7)
    labels = 'le="0.5",engine="0",block_size="16",num_gpu_blocks="9"'
    lines = [f":{name}{{{labels}}} 12" for name in sorted(reader.driver.metric_names)]
    lines += generate_latest(registry).decode().splitlines()
    scraps = (*'{}"\\,= #\0²٣', "NaN", "-", "1e308", "1e-320", "9" * 400, "Inf", "")
    for _ in range(100):
        before = reader.ledger.prompt_tokens
        cuts = [chance.randrange(len(line) + 1) for line in lines]
        pairs = zip(lines, cuts, strict=True)
        reader.read(*(line[:at] + chance.choice(scraps) + line[at + chance.randrange(3) :] for line, at in pairs))
        assert before <= reader.ledger.prompt_tokens >= reader.ledger.cached_tokens


def wait(pulse, seconds, patience_s, answers=True):
    for _ in range(int(seconds)):
        pulse.tick(1, patience_s)
        if answers:
            pulse.answered()
    return pulse.stalled_s


def test_a_stall_is_work_in_hand_that_stands_still_or_a_server_that_is_silent():
    pulse = Pulse()
    assert wait(pulse, 1000, None) is None
    assert wait(pulse, 300, UNSEEN_WORK_S) is None  # a decode leg waits for its prompt
    assert wait(pulse, 29, 30) is None  # and that wait does not count once it runs
    assert wait(pulse, 1, 30) == 30
    pulse.moved()
    assert pulse.stalled_s is None
    assert wait(pulse, FROZEN_AFTER_S, None, answers=False) == FROZEN_AFTER_S
