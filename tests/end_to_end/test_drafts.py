"""Each proposer in a real fleet: through hand-offs and every tier, and while the fleet changes."""

import random

import pytest

from support.attentive_head import write_attentive_head
from support.eagle import write_tiny_target
from support.fleet import eventually, fleet_up
from support.streams import PROMPTS, answer, continuous_streams, do, reference_text

pytestmark = pytest.mark.full

PROMPT = random.Random(0).choices(range(256), k=150)
TIERS = ("--kv-device", "8MiB", "--kv-host", "4MiB", "--kv-disk", "32MiB", "--kv-cluster", "32MiB")
ASKED = {"model": "model", "prompt": PROMPT, "max_tokens": 60, "extra_body": {"ignore_eos": True}}


def report(fleet, index):
    return fleet.ask_agent(f"node-{index}", "/v1/status")["workers"][0]["report"]


def drafts_fare_alike_whichever_tier_had_the_prompt(fleet, proposer):
    """Sampled, since a random head is then often right, by the shared noise, and which guesses are hangs on its KV."""
    texts, counts = [], []

    def ask():
        reply = fleet.client.completions.create(seed=1, temperature=1, **ASKED)
        texts.append(reply.choices[0].text)
        eventually(lambda: report(fleet, 1)["generated_tokens"] == 59 * len(texts), "the decode worker's report")
        figures = report(fleet, 1)["speculation"]
        assert figures["proposer"] == proposer and not figures.get("failed")
        counts.append([*figures["drafted_by_position"], *figures["accepted_by_position"]])
        return reply.usage.prompt_tokens_details.cached_tokens

    def tiers(index):
        return report(fleet, index)["kv"]["tiers"]

    eventually(
        lambda: all(tiers(n)["cluster"]["capacity_bytes"] and not tiers(n)["cluster"]["warning"] for n in (0, 1))
    )
    assert ask() == 0
    order = ["device", "host", "disk", "cluster"]
    for depth, source in enumerate(order[1:], 1):
        eventually(lambda: tiers(0)["disk"]["used_bytes"] and tiers(0)["cluster"]["used_bytes"], "the lower tiers")
        for tier in order[:depth]:
            do(fleet, "cache", "flush", "--tier", tier)
        assert ask()
        eventually(lambda: tiers(0)[source]["hit_tokens"], f"a hit in the {source} tier")  # noqa: B023
    assert report(fleet, 1)["prefilled_tokens"] == 0 and len(set(texts)) == 1
    assert counts == [[count * times for count in counts[0]] for times in (1, 2, 3, 4)]
    drafted, accepted = sum(counts[0][:3]), sum(counts[0][3:])
    assert accepted == drafted if proposer == "draft model" else 10 < accepted < drafted


def a_stop_string_inside_a_draft_ends_the_text_and_its_logprobs(fleet):
    """The stream repeats itself in part, so that a lookup is right too."""
    asked = ASKED | {"seed": 2, "temperature": 1, "logprobs": 1, "logit_bias": {"70": 7, "71": 7}}

    def answers(stops):
        choices = [fleet.client.completions.create(stop=stop, **asked).choices[0] for stop in stops]
        return [(each.text, each.finish_reason, each.logprobs.tokens) for each in choices], [
            logprob for each in choices for logprob in each.logprobs.token_logprobs
        ]

    do(fleet, "speculation", "off")
    whole = answers([None])[0][0][0]
    stops = [whole[place : place + 4] for place in range(20, 26)]
    expected, logprobs = answers(stops)
    do(fleet, "speculation", 3)
    before = report(fleet, 1)["speculation"].get("accepted_tokens", 0)
    assert answers(stops) == (expected, pytest.approx(logprobs, abs=1e-3))
    assert {reason for _, reason, _ in expected} == {"stop"}
    eventually(lambda: report(fleet, 1)["speculation"].get("accepted_tokens", 0) > before, "accepted drafts")


def streams_outlast_a_role_change_a_drain_and_a_reload(fleet, model, retrained, proposer):
    with continuous_streams(fleet, model):
        do(fleet, "role", "worker-0", "mixed")
        do(fleet, "drain", "worker-1")
        do(fleet, "uncordon", "worker-1")
    do(fleet, "reload", retrained)
    assert answer(fleet, PROMPTS[1]) == reference_text(retrained, PROMPTS[1])
    eventually(lambda: any(report(fleet, n)["speculation"].get("drafted_tokens") for n in (0, 1)), "new drafts")
    assert [report(fleet, n)["speculation"]["proposer"] for n in (0, 1)] == [proposer] * 2


@pytest.mark.parametrize("proposer", ["ngram", "draft model", "eagle3"])
def test_a_proposer_goes_with_tiers_stop_strings_and_changes_to_the_fleet(tmp_path, proposer):
    """One fleet for all, since its start takes longest."""
    model = write_tiny_target(tmp_path / "model", num_hidden_layers=4)
    head = write_attentive_head(tmp_path / "head", model, "kimi")
    source = {"ngram": "ngram", "draft model": model, "eagle3": head}[proposer]
    flags = ("--speculate", source, "--speculate-tokens", 3, "--max-wait", 120)
    with fleet_up(tmp_path / "state", model, *flags, *(TIERS if proposer != "ngram" else ())) as fleet:
        if proposer != "ngram":  # which has no KV
            drafts_fare_alike_whichever_tier_had_the_prompt(fleet, proposer)
        assert answer(fleet, PROMPTS[0]) == reference_text(model, PROMPTS[0])
        a_stop_string_inside_a_draft_ends_the_text_and_its_logprobs(fleet)
        if proposer != "draft model":  # test_speculation.py has that
            retrained = write_tiny_target(tmp_path / "retrained", num_hidden_layers=4, seed=1)
            streams_outlast_a_role_change_a_drain_and_a_reload(fleet, model, retrained, proposer)
        fleet.wait_until_nothing_is_held()
