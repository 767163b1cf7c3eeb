"""A draft's KV goes through real hand-offs and tiers."""

import random

import pytest

from support.eagle import HEADS, write_tiny_head, write_tiny_target
from support.fleet import eventually, fleet_up
from support.oracle import oracle_for

PROMPT = random.Random(0).choices(range(256), k=150)
TIERS = ("--kv-device", "2MiB", "--kv-host", "4MiB", "--kv-disk", "32MiB")


@pytest.mark.full
@pytest.mark.parametrize("proposer", ["draft model", "eagle3"])
def test_drafts_fare_alike_whichever_tier_had_the_prompt(tmp_path, proposer):
    """A model that drafts for itself is always right, but only with the KV that the other worker wrote."""
    model = write_tiny_target(tmp_path / "model")
    draft = model if proposer == "draft model" else write_tiny_head(tmp_path / "head", model, **HEADS["kimi"])
    oracle, counts = oracle_for(model), []
    expected = oracle.text(oracle.greedy(tuple(PROMPT), 22, stop_at_end=False))

    def report(index):
        return fleet.ask_agent(f"node-{index}", "/v1/status")["workers"][0]["report"]

    def ask():
        answer = fleet.client.completions.create(
            model="model", prompt=PROMPT, max_tokens=22, temperature=0, extra_body={"ignore_eos": True}
        )
        assert answer.choices[0].text == expected
        eventually(lambda: report(1)["generated_tokens"] == 21 * (len(counts) + 1), "the decode worker's report")
        figures = report(1)["speculation"]
        assert figures["proposer"] == proposer and not figures.get("failed")
        counts.append((figures["drafted_tokens"], figures.get("accepted_tokens", 0)))
        return answer.usage.prompt_tokens_details.cached_tokens

    with fleet_up(tmp_path / "state", model, "--speculate", draft, "--speculate-tokens", 3, *TIERS) as fleet:
        assert ask() == 0
        for flushed, source in (("device", "host"), ("device host", "disk")):
            eventually(lambda: report(0)["kv"]["tiers"]["disk"]["used_bytes"], "the disk tier")
            for tier in flushed.split():
                assert fleet.run("cache", "flush", "--tier", tier, "--yes").returncode == 0
            assert ask() and report(0)["kv"]["tiers"][source]["hit_tokens"]
        assert report(1)["prefilled_tokens"] == 0
        fleet.wait_until_nothing_is_held()
    drafted, accepted = counts[0]
    assert counts == [(drafted * times, accepted * times) for times in (1, 2, 3)]
    assert accepted == drafted or proposer == "eagle3"
