"""Speculation under the simulator, which ends by checking every token and that nothing is held."""

import asyncio
import random

import pytest

from stoker_core.protocol import Availability, Duty, Role, Sampling
from stoker_core.scheduling.cadence import Pipelined
from stoker_core.speculation.control import Speculation
from stoker_core.speculation.ngram import REMEMBERED_TENANTS, REMEMBERED_TOKENS, WINDOW_TOKENS, NgramLookup
from stoker_core.speculation.proposer import Ask
from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS
from stoker_core.speculation.tuner import PROBING_SHARE, Outcome, Tuner
from support.simulator import now_s, simulate
from support.toy_model import CHUNKED_FORMAT, KV_FORMAT, VOCAB_SIZE, expected_output


class Guesser:
    """It knows the toy model's answer, and spoils each token by chance."""

    name = "guesser"

    def __init__(self, world, right_chance):
        self._world, self.right_chance = world, right_chance

    def propose(self, asks):
        chance = self._world.chance
        answers = [expected_output(ask.token_ids, ask.count, (), self._world.kv_format) for ask in asks]
        return [[(each + (chance.random() >= self.right_chance)) % VOCAB_SIZE for each in own] for own in answers]


def speculation(proposer, order):
    return Speculation(proposer, order, VOCAB_SIZE, clock=now_s)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kv_format", [KV_FORMAT, CHUNKED_FORMAT], ids=["plain", "chunked"])
def test_a_storm_with_drafts_changes_no_token_and_caches_no_rejected_kv(seed, kv_format):
    async def scenario(world):
        chance = world.chance
        for role in (Role.PREFILL, Role.DECODE, Role.DECODE, Role.MIXED):
            settings = {"kv_blocks": chance.choice([40, 160]), "host_blocks": chance.choice([0, 300])}
            own = speculation(Guesser(world, 0.7), chance.choice([3, 7]))
            await world.add(role, cadence=Pipelined(chance.randint(1, 3)), speculation=own, **settings)
        world.flip_chance, shared = 0.03, world.prompt(60)
        for _ in range(50):
            earlier = chance.choice(world.calls) if world.calls else None
            is_turn = earlier and len(earlier.job.prompt) < 60
            history = earlier.job.prompt + earlier.token_ids if is_turn else shared[: chance.randrange(60)]
            stops, background = world.prompt(chance.randrange(2)), chance.random() < 0.2
            call = world.send(history + world.prompt(3), chance.randint(1, 40), stops, background=background)
            await asyncio.sleep(chance.expovariate(10))
            if chance.random() < 0.1:
                call.task.cancel()
            if chance.random() < 0.2:
                duty = Duty(chance.choice(list(Role)), chance.choice([Availability.OPEN, Availability.DRAINING]))
                chance.choice(world.workers[:3]).service.set_duty(duty)
                chance.choice(world.workers[:3]).service.speculation.order = chance.choice([0, 2, 15, AUTO])
        await world.finish()
        assert {call.outcome for call in world.calls} <= {"length", "stop", "cancelled"}
        reports = [worker.report for worker in world.workers]
        assert not any(each.kv.leaked_blocks or each.speculation.failed for each in reports)
        accepted = sum(each.speculation.accepted_tokens for each in reports)
        assert 30 < accepted < sum(each.speculation.drafted_tokens for each in reports)

    simulate(scenario, seed, max_wait_s=600, kv_format=kv_format)


def test_drafts_stay_within_a_steps_tokens_and_logit_rows_and_leave_the_background_out():
    async def scenario(world):
        plans = []
        world.before_step = lambda _, plan: plans.append(plan)
        worker = await world.add(Role.MIXED, kv_blocks=64, speculation=speculation(Guesser(world, 0.8), 15))
        for index in range(4):
            world.send(world.prompt(20), 40, background=index > 1)
        await world.finish()
        assert worker.report.speculation.accepted_tokens
        assert any(0 < plan.background_rows < len(plan.work) for plan in plans)
        for plan in plans:
            assert sum(len(work.token_ids) for work in plan.work) <= 12
            assert sum(work.samples + work.drafted for work in plan.work) <= 8
            if 0 < plan.background_rows < len(plan.work):
                assert not any(work.drafted for work in plan.work[-plan.background_rows :])

    simulate(scenario)


def test_the_report_counts_what_happened_and_accepted_tokens_are_cached():
    async def scenario(world):
        worker = await world.add(Role.MIXED, speculation=speculation(Guesser(world, 1), 3))
        call = await world.ask(world.prompt(4), 41)
        report = worker.report.speculation
        assert (worker.report.steps, report.stream_steps, report.tokens_per_step) == (11, 10, 4)
        assert report.accepted_by_position == report.drafted_by_position == (10, 10, 10)
        await world.ask(call.job.prompt + call.token_ids, 1)
        assert worker.report.prefilled_tokens == 4 + 1

    simulate(scenario)


def test_guesses_past_a_stop_token_do_not_count_as_won():
    async def scenario(world):
        worker = await world.add(Role.MIXED, speculation=speculation(Guesser(world, 1), 6))
        prompt = world.prompt(4)
        answer = expected_output(prompt, 3, (), world.kv_format)
        call = world.send(prompt, 40, answer[-1:])
        await world.finish()
        report = worker.report.speculation
        assert call.token_ids == answer
        assert (report.stream_steps, report.drafted_tokens, report.accepted_tokens) == (1, 6, 1)
        assert report.tokens_per_step == 2

    simulate(scenario)


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: [[VOCAB_SIZE]], lambda: [[-1]], lambda: [[1.5]], list])
def test_a_proposer_that_fails_is_switched_off_and_requests_go_on(answer):
    async def scenario(world):
        calls, proposer = [], Guesser(world, 1)
        proposer.propose = lambda asks: calls.append(asks) or answer()
        worker = await world.add(Role.MIXED, speculation=speculation(proposer, 3))
        assert (await world.ask(world.prompt(5), 20)).outcome == "length"
        report = worker.report
        assert (len(calls), report.speculation.failed, report.speculation.length) == (1, True, 0)
        assert "the proposer failed" in report.warnings[0]

    simulate(scenario)


def timed_run(order, right_chances, token_s):
    """Virtual seconds for each request of one stream, and the report after it."""
    seen = []

    async def scenario(world):
        proposer = Guesser(world, 0)
        worker = await world.add(Role.MIXED, kv_blocks=128, speculation=speculation(proposer, order))
        worker.executor.token_s = token_s
        for proposer.right_chance in right_chances:
            call = await world.ask(world.prompt(4), 300)
            seen.append((call.ended_s - call.started_s, worker.report.speculation))

    simulate(scenario)
    return seen


def test_auto_follows_acceptance_up_down_to_zero_and_up_again():
    ((off_s, _),) = timed_run(0, [0], 0.002)
    (good_s, good), _, (bad_s, bad), (_, again) = timed_run(AUTO, [0.95, 0, 0, 1], 0.002)
    assert good.length >= 4 and good.net_gain == pytest.approx(off_s / good_s, rel=0.25) and good_s < off_s / 2
    assert (bad.length, bad.off_reason) == (0, "drafts would cost more than they win") and bad_s < 1.05 * off_s
    assert again.length >= 4


def test_auto_drafts_nothing_where_a_drafted_token_costs_as_much_as_a_step():
    ((off_s, _),), ((auto_s, report),) = timed_run(0, [0.6], 0.2), timed_run(AUTO, [0.6], 0.2)
    assert report.length == 0 and auto_s < 1.05 * off_s


def test_a_lookup_drafts_only_what_followed_one_of_the_longest_matches():
    chance, drafts = random.Random(0), 0
    for _ in range(100):
        lookup, token_ids = NgramLookup(), []
        symbols = chance.sample([0, 1, 255, 256, 0xD7FF, 0xD800, 200_000], chance.randint(1, 3))
        for _ in range(40):
            token_ids.append(chance.choice(symbols))
            (draft,) = lookup.propose([Ask(0, "same id", token_ids, 5, Sampling())])
            matches = [
                (size, end)
                for size in (1, 2, 3, 5, 8)
                for end in range(size, len(token_ids))
                if token_ids[end - size : end] == token_ids[-size:]
            ]
            sequels = [(token_ids + draft)[end:][: len(draft)] for size, end in matches if size == max(matches)[0]]
            assert len(draft) <= 5 and (not draft or draft in sequels)
            drafts += bool(draft)
    assert drafts > 1000


def answer_with(lookup, prompt, answer, tenant="", slot=0):
    """Gives the draft after the answer's first token."""
    token_ids = prompt + answer[:1]
    (draft,) = lookup.propose([Ask(slot, "", token_ids, 15, Sampling(), tenant, len(prompt))])
    token_ids += answer[1:]
    return draft


def test_a_lookup_drafts_the_frame_that_a_tenants_answers_share_and_never_another_tenants():
    lookup, cue, frame = NgramLookup(), [90, 91, 92], [1, 2, 3, 4, 5, 6]
    drafts = [answer_with(lookup, [100 + each, *cue], [*frame, 200 + each, 7, 8], "one") for each in range(4)]
    assert drafts[0] == [] and drafts[2:] == [frame[1:]] * 2
    assert answer_with(lookup, [110, *cue], frame, "another") == []
    assert answer_with(lookup, [111, *cue], frame, "") == []
    assert answer_with(lookup, [112, *cue], frame, "one") == frame[1:]


def test_a_lookup_forgets_old_answers_and_idle_tenants():
    def recalls_after(later_answers):
        lookup = NgramLookup()
        for tenant, answer in [("", [1, 2, 3])] * 2 + later_answers:
            answer_with(lookup, [90, 91], answer, tenant)
        return answer_with(lookup, [90, 91], [1]) == [2]

    assert recalls_after([("", [5] * REMEMBERED_TOKENS)] * 3), "one long answer takes only its share"
    assert not recalls_after([("", [5] * 1000)] * (REMEMBERED_TOKENS // 1000 + 1))
    assert recalls_after([(str(each), [5]) for each in range(REMEMBERED_TENANTS - 1)])
    assert not recalls_after([(str(each), [5]) for each in range(REMEMBERED_TENANTS)])


def test_a_lookup_reads_only_the_window_of_a_long_prompt():
    token_ids, lookup = [None] * 9 + list(range(WINDOW_TOKENS - 2)) + [0, 1], NgramLookup()  # None cannot be read
    assert lookup.propose([Ask(0, "long", token_ids, 5, Sampling())]) == [[2]]
    token_ids += [7, 8, 9]
    assert lookup.propose([Ask(0, "long", token_ids, 5, Sampling())]) == [[10, 11]]


def tuned_gain(drafts, token_cost, proposing_cost=0.0, slow_steps=0):
    """Tokens for each plain step's time. `drafts` are how long each would be, and how much of that is right."""
    tuner, tokens, seconds = Tuner(), 0, 0.0
    for step, (offered, right) in enumerate(drafts):
        asked = tuner.next_length(1, MAX_DRAFT_TOKENS)
        drafted, accepted = min(asked, offered), min(asked, right)
        outcomes, proposing_s = [Outcome(asked, drafted, accepted)] if asked else [], asked * proposing_cost
        step_s = 1 + drafted * token_cost + proposing_s
        tuner.add_outcomes(outcomes)
        tuner.add_timing(1, outcomes, step_s * (1.5 if step < slow_steps else 1), proposing_s)
        tokens, seconds = tokens + 1 + accepted, seconds + step_s
    return tokens / seconds


def test_auto_finds_the_few_long_drafts_that_are_right_among_short_ones_that_are_wrong():
    drafts = [(0, 0), (1, 0), (2, 0), (0, 0), (1, 1), (0, 0), (4, 4), (0, 0), (8, 8)] * 40
    unlimited = sum(1 + right for _, right in drafts) / sum(1 + 0.25 * offered for offered, _ in drafts)
    assert tuned_gain([(2, 0)] * 20 + drafts, 0.25) > 0.9 * unlimited > 1.5


@pytest.mark.parametrize(("token_cost", "proposing_cost"), [(0.02, 0), (0.3, 0), (1, 0), (0.05, 0.1), (0.3, 1)])
def test_drafts_that_are_never_right_cost_only_the_share_that_probing_has(token_cost, proposing_cost):
    assert 1 - 2 * PROBING_SHARE < tuned_gain([(15, 0)] * 1000, token_cost, proposing_cost) < 1


def test_a_host_that_gets_faster_does_not_make_drafts_look_free():
    assert tuned_gain([(1, 0), (1, 0), (1, 0), (1, 0), (1, 1)] * 200, 0.4, slow_steps=30) > 0.95
