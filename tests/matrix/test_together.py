"""Each row is a real fleet, whose answers must be an undisturbed single worker's, and whose features must all act.

The prompts are put in the row's tier and asked again. Their worker is held in mid-answer, disturbed, and let go.
"""

import os
import shutil
import signal
from pathlib import Path

import openai
import pytest

from matrix.chats import CHATS, Streams, assert_alike
from matrix.models import write_model, write_proposer
from matrix.rows import FACTORS
from stoker_fleet.client.request_client import REQUESTS_PATH
from support.fleet import eventually, fleet_up, is_running
from support.streams import do

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

BLOCK_TOKENS = 16
TOKENS_BEFORE_DISTURBANCE = 18
FIRST, SECOND = "worker-0", "worker-1"
LAYOUTS = {"single": {}, "tp2": {"tp": 2}, "pp2": {"pp": 2}, "ep2": {"tp": 2, "ep": 2}}
PROPOSERS = {"ngram": "ngram", "draft": "draft model", "eagle": "eagle3"}
TIER_SIZES = {"device": "8MiB", "host": "32MiB", "disk": "64MiB", "cluster": "16MiB"}
MOVES = {"role": "joined the prefill pool", "drain": "is draining"}


@pytest.fixture(scope="module")
def single_worker(tmp_path_factory):
    """The answers of one worker with one rank, no proposer and no lower tier."""
    known = {}

    def answers(row, model):
        if (model, row.kv_dtype, row.grammar) not in known:
            flags = ("--mixed", 1, "--kv-dtype", row.kv_dtype, "--kv-device", "16MiB", "--kv-host", 0)
            with fleet_up(tmp_path_factory.mktemp("single"), model, *flags) as fleet:
                for grammar in FACTORS["grammar"]:
                    known[model, row.kv_dtype, grammar] = Streams(fleet, row._replace(grammar=grammar)).finish()
        return known[model, row.kv_dtype, row.grammar]

    return answers


def test_features_together(row, single_worker, variants, tmp_path):
    model = write_model(variants, row)
    last_model = write_model(variants, row, seed=1) if row.disturbance == "reload" else model
    expected, expected_after = single_worker(row, model), single_worker(row, last_model)
    (gates := tmp_path / "gates").mkdir()
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/gated_engine"), "STOKER_TEST_GATES": str(gates)}
    with fleet_up(tmp_path / "state", model, *flags_of(row, model, tmp_path), env=env) as fleet:
        started = fleet.workers()
        decoder = started[FIRST if row.transport == "mixed" else SECOND]
        has_spare = row.transport == "mixed" and SECOND in started
        if has_spare:  # so that the first gets every stream
            act(fleet, "cordon", SECOND)
            fleet.wait_until_routed(1)
        leave_prompts_only_in_the_tier(fleet, row)
        streams = hold_in_mid_answer(fleet, row, decoder, gate := gates / str(decoder["pid"]))
        held = fleet.workers()
        if has_spare:
            act(fleet, "uncordon", SECOND)
            fleet.wait_until_routed(2)
        streams.assert_live()
        disturb(fleet, row, decoder, last_model)
        shutil.rmtree(gate)

        answers = streams.finish()
        assert_alike(row, model, answers, expected)
        assert_prompts_came_from_the_tier(row, answers, held[FIRST])
        (finisher,) = {assert_path(fleet, row, answer, decoder["id"]) for answer in answers}
        if row.disturbance != "reload":
            assert_drafted(row, fleet.workers()[finisher])
        if row.disturbance != "calm":
            recover(fleet, row, decoder, started)
            assert_alike(row, last_model, later := Streams(fleet, row).finish(), expected_after)
        if row.disturbance == "reload":
            assert not any(answer.cached_tokens for answer in later)
            assert_drafted(row, fleet.workers()[finisher])
        if row.cache == "chunked":
            assert_refuses_images(fleet, row)
        assert (gates / "mooncake").exists() == (row.transport == "mooncake")
        assert_sound(fleet, row, decoder["id"])


def tiers_of(row):
    """From the device down to its own."""
    return FACTORS["tier"][: FACTORS["tier"].index(row.tier) + 1]


def flags_of(row, model, folder):
    options = {"kv-dtype": row.kv_dtype, "step-tokens": 40, "max-wait": 120, "kv-host": 0} | LAYOUTS[row.layout]
    options |= {f"kv-{tier}": TIER_SIZES[tier] for tier in tiers_of(row)}
    if row.transport == "mixed":
        options["mixed"] = 1 if row.disturbance in ("calm", "reload") else 2
    else:
        options |= {"prefill": 1, "decode": 1, "transport": row.transport}
    if row.proposer != "plain":
        options |= {"speculate": write_proposer(folder / "draft", row, model), "speculate-tokens": 3}
    return [part for name, value in options.items() for part in (f"--{name}", value)]


def node_of(worker_id):
    return worker_id.replace("worker", "node")


def act(fleet, verb, worker_id):
    fleet.ask_agent(node_of(worker_id), "/v1/actions", {"verb": verb, "node": node_of(worker_id), "worker": worker_id})


def set_role(fleet, worker_id, role):
    fleet.ask_agent(node_of(worker_id), f"/v1/workers/{worker_id}/role", {"role": role})
    eventually(lambda: fleet.ask_agent(node_of(worker_id), "/v1/status")["workers"][0]["report"]["role"] == role)


def pids_of(worker):
    return [rank["pid"] for rank in worker["ranks"]] or [worker["pid"]]


def leave_prompts_only_in_the_tier(fleet, row):
    def tiers():
        return fleet.workers()[FIRST]["kv"]["tiers"]

    def on_disk_bytes():
        return sum(path.stat().st_blocks * 512 for path in fleet.file.parent.glob("nodes/node-0/kv/**/*"))

    eventually(lambda: all(tiers()[tier]["capacity_bytes"] for tier in tiers_of(row)), "the tiers to open")
    assert not any(answer.cached_tokens for answer in Streams(fleet, row, max_tokens=1).finish())
    size_bytes = tiers()["device"]["written_bytes"]
    eventually(lambda: all(tiers()[tier]["written_bytes"] >= size_bytes for tier in tiers_of(row)), "the copies")
    if row.tier == "disk":  # or its write buffer would answer
        eventually(lambda: on_disk_bytes() >= size_bytes, "the files")
    for tier in tiers_of(row)[:-1]:
        fleet.ask_agent("node-0", "/v1/cache", {"change": {"verb": "flush", "tier": tier}})


def hold_in_mid_answer(fleet, row, decoder, gate):
    def all_have_arrived():
        streams.assert_live()
        worker = fleet.workers()[decoder["id"]]
        return worker["running"] + worker["queued"] == len(CHATS)

    def are_under_way():
        streams.assert_live()
        if min(len(answer.tokens) for answer in streams.answers) >= TOKENS_BEFORE_DISTURBANCE:
            return True
        (gate / "step").touch()
        return False

    gate.mkdir()
    streams = Streams(fleet, row)
    eventually(all_have_arrived, "every request to reach its worker")
    eventually(are_under_way, "every stream to be under way")
    return streams


def disturb(fleet, row, decoder, next_model):
    if row.disturbance == "role":
        if row.transport != "mixed":
            set_role(fleet, FIRST, "decode")
        set_role(fleet, decoder["id"], "prefill")
    elif row.disturbance == "drain":
        act(fleet, "drain", decoder["id"])
        fleet.wait_until_routed(1)
    elif row.disturbance == "crash":
        os.kill(pids_of(decoder)[-1], signal.SIGKILL)
        eventually(lambda: not is_running(decoder["pid"]), "the other ranks to end")
    elif row.disturbance == "reload":
        do(fleet, "reload", next_model, "--no-wait")
        eventually(lambda: all(each["replacement"] for each in fleet.workers().values()), "the new processes")
        eventually(lambda: not fleet.status()["operations"], "the reload")
        assert is_running(decoder["pid"]) and fleet.workers()[decoder["id"]]["version"] != decoder["version"]


def recover(fleet, row, decoder, started):
    if row.disturbance == "drain":
        act(fleet, "uncordon", decoder["id"])
    elif row.disturbance == "reload":
        old = [pid for worker in started.values() for pid in pids_of(worker)]
        eventually(lambda: not any(map(is_running, old)), "the old processes to end")
    fleet.wait_until_routed(len(started))


def assert_prompts_came_from_the_tier(row, answers, worker):
    reusable = [(answer.usage["prompt_tokens"] - 1) // BLOCK_TOKENS * BLOCK_TOKENS for answer in answers]
    assert [answer.cached_tokens for answer in answers] == reusable
    hits = {name: tier["hit_tokens"] for name, tier in worker["kv"]["tiers"].items() if tier["hit_tokens"]}
    assert hits == {row.tier: sum(reusable)}


def assert_path(fleet, row, answer, decoder_id):
    """By the gateway's trace. Returns the worker that finished the answer."""
    (record,) = fleet.ask_agent("node-0", REQUESTS_PATH, {"request_id": answer.request_id})
    spans, other_id = (
        [span for span in record["spans"] if span["phase"] != "queue"],
        ({FIRST, SECOND} - {decoder_id}).pop(),
    )
    path = [("prefill", FIRST), *([("transfer", SECOND)] if row.transport != "mixed" else []), ("decode", decoder_id)]
    if row.disturbance in MOVES:
        path += [("transfer", other_id), ("decode", other_id)]
    elif row.disturbance == "crash":
        path += [("prefill", other_id), ("decode", other_id)]
    assert [(span["phase"], span["worker"]) for span in spans] == path, record["spans"]
    assert all(span["moved_bytes"] for span in spans if span["phase"] == "transfer")
    if row.disturbance in MOVES:
        assert spans[-2]["note"] == f"moved because {decoder_id} {MOVES[row.disturbance]}"
    return spans[-1]["worker"]


def assert_drafted(row, worker):
    figures = worker["speculation"]
    if row.proposer == "plain":
        assert not figures["drafted_tokens"]
    else:
        assert (figures["proposer"], figures["failed"]) == (PROPOSERS[row.proposer], False)
        assert 0 < figures["accepted_tokens"] < figures["drafted_tokens"]


def assert_refuses_images(fleet, row):
    with pytest.raises(openai.BadRequestError, match="takes only text") as refused:
        fleet.client.chat.completions.create(model="model", **CHATS[0].body(row._replace(input="image")))
    assert refused.value.code == "images_not_supported"


def assert_sound(fleet, row, decoder_id):
    fleet.wait_until_nothing_is_held()
    status = fleet.status()
    for worker in status["workers"]:
        kv, was_killed = worker["kv"], row.disturbance == "crash" and worker["id"] == decoder_id
        assert (worker["state"], worker["restarts"]) == ("ready", int(was_killed))
        assert {name: degree for name, degree in (worker["layout"] or {}).items() if degree > 1} == LAYOUTS[row.layout]
        assert (kv["leaked_blocks"], kv["leases"], kv["failed_transfers"], kv["peers"]["failed_reads"]) == (0, 0, 0, 0)
        assert not any(tier["failed_reads"] or tier["write_errors"] for tier in kv["tiers"].values())
    assert not status["warnings"]
