"""A real model, through the official client, against `transformers` in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import SMOLLM
from support.fleet import fleet_up
from support.oracle import oracle_for

MAX_TOKENS = 24
BLOCK_SIZE = 16
BLOCK_BYTES = BLOCK_SIZE * 30 * 2 * 3 * 64 * 4
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Translate into Chinese, with emoji: good morning 你好 🌅",
    "Summarise this log. " + "The disk filled up at night and the database stopped taking writes. " * 24,
    "Say yes.",
]
FLEETS = {
    "disaggregated over tcp": ("--prefill", 1, "--decode", 1, "--transport", "tcp"),
    "mixed": ("--mixed", 1),
    "disaggregated over mooncake": ("--prefill", 1, "--decode", 1, "--transport", "mooncake"),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.full] * ("mooncake" in name)) for name in FLEETS]
)
def fleet(request, tmp_path_factory):
    with fleet_up(tmp_path_factory.mktemp("fleet"), SMOLLM, *FLEETS[request.param]) as fleet:
        fleet.disaggregated = request.param != "mixed"
        fleet.transport = "mooncake" if "mooncake" in request.param else "tcp"
        yield fleet
        fleet.wait_until_nothing_is_held()


def conversation(tag, question):
    return [{"role": "system", "content": f"{tag}. Answer briefly."}, {"role": "user", "content": question}]


def chat(fleet, messages, **options):
    options = {"temperature": 0, "max_tokens": MAX_TOKENS} | options
    return fleet.client.chat.completions.create(model="model", messages=messages, **options)


def assert_same_text(messages, completion):
    oracle = oracle_for(SMOLLM)
    prompt = oracle.chat_ids(messages)
    expected = oracle.greedy(tuple(prompt), MAX_TOKENS)
    choice, usage = completion.choices[0], completion.usage
    assert choice.message.content == oracle.text(expected)
    assert choice.finish_reason == ("stop" if expected[-1] == oracle.tokenizer.eos_token_id else "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(expected))


def cached_tokens(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def test_alone_cold_then_cached(fleet):
    messages = conversation("Alone", QUESTIONS[3])
    before = fleet.workers()
    raw = fleet.client.chat.completions.with_raw_response.create(
        model="model", messages=messages, temperature=0, max_tokens=MAX_TOKENS
    )
    cold, warm = raw.parse(), chat(fleet, messages)
    after = fleet.workers()
    assert_same_text(messages, cold)
    assert_same_text(messages, warm)
    prompt_tokens = cold.usage.prompt_tokens
    assert (cached_tokens(cold), cached_tokens(warm)) == (0, (prompt_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE)

    prefill, decode = raw.headers["x-stoker-prefill"], raw.headers["x-stoker-decode"]
    assert (prefill, decode) == ("worker-0", "worker-1" if fleet.disaggregated else "worker-0")
    computed = after[prefill]["prefilled_tokens"] - before[prefill]["prefilled_tokens"]
    assert computed == 2 * prompt_tokens - cached_tokens(warm)
    if fleet.disaggregated:
        assert prompt_tokens % BLOCK_SIZE, "so that the warm request lacks exactly its last, partial block"
        pulled_bytes = after[decode]["kv"]["received_bytes"] - before[decode]["kv"]["received_bytes"]
        assert pulled_bytes == (prompt_tokens // BLOCK_SIZE + 2) * BLOCK_BYTES
        assert after[decode]["prefilled_tokens"] == 0
    assert {worker["transport"] for worker in after.values()} == {fleet.transport}


def test_batched_cold_then_cached(fleet):
    batch = [conversation(f"Batch {index}", question) for index, question in enumerate(QUESTIONS)]
    with ThreadPoolExecutor(len(batch)) as pool:
        cold = list(pool.map(lambda messages: chat(fleet, messages), batch))
        warm = list(pool.map(lambda messages: chat(fleet, messages), batch))
    for messages, first, second in zip(batch, cold, warm, strict=True):
        assert_same_text(messages, first)
        assert_same_text(messages, second)
        assert cached_tokens(first) == 0 < cached_tokens(second) < second.usage.prompt_tokens
    if fleet.disaggregated:
        decode = fleet.workers()["worker-1"]
        assert (decode["prefilled_tokens"], decode["kv"]["failed_transfers"]) == (0, 0)


def test_streamed_plain_and_metrics_agree(fleet):
    messages = conversation("Streamed", QUESTIONS[2])
    names = [f"stoker_{kind}_tokens_total" for kind in ("prompt", "cached", "output")]
    before = [fleet.metric(name) for name in names]
    usages = [chat(fleet, messages).usage, (plain := chat(fleet, messages)).usage]
    *chunks, last = chat(fleet, messages, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    assert last.usage == plain.usage
    assert_same_text(messages, plain)
    figures = [
        (u.prompt_tokens, u.prompt_tokens_details.cached_tokens, u.completion_tokens) for u in [*usages, last.usage]
    ]
    assert [fleet.metric(name) - old for name, old in zip(names, before, strict=True)] == list(
        map(sum, zip(*figures, strict=True))
    )


def test_completions_with_a_stop_string_logprobs_and_ignore_eos(fleet):
    oracle, prompt = oracle_for(SMOLLM), "The first five prime numbers are 2, 3,"
    prompt_ids = oracle.tokenizer(prompt).input_ids
    expected = oracle.greedy(tuple(prompt_ids), 12)
    options = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 12}
    whole = fleet.client.completions.create(**options, logprobs=2).choices[0]
    assert whole.text == oracle.text(expected)
    reference = oracle.logits(prompt_ids, expected).log_softmax(1)[range(12), expected].tolist()
    assert whole.logprobs.token_logprobs == pytest.approx(reference, abs=1e-3)

    stop = whole.text[4:9]
    chunks = [chunk.choices[0] for chunk in fleet.client.completions.create(**options, stop=stop, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (
        whole.text.partition(stop)[0],
        "stop",
    )

    messages = conversation("Short", "What is the capital of France?")
    assert chat(fleet, messages, max_tokens=40).choices[0].finish_reason == "stop"
    assert chat(fleet, messages, max_tokens=40, extra_body={"ignore_eos": True}).usage.completion_tokens == 40


def test_a_seed_repeats_and_another_differs(fleet):
    messages = conversation("Seeded", "Invent a name for a dragon, and describe it.")
    texts = [
        chat(fleet, messages, temperature=1, top_p=0.95, seed=seed).choices[0].message.content for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
