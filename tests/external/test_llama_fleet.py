"""One fleet of real llama-servers, adopted and launched, beside our own engine on the same weights."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from stoker_core.auth import bearer
from support.fleet import DEADLINE_S, eventually, is_running
from support.llama_server import CONTEXT_TOKENS, LlamaServer, llama_command, write_tiny_llama
from support.own_fleet import API_KEY, own_fleet
from support.streams import do

pytestmark = pytest.mark.full

EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")  # so that no cache hit flips a token
GREEDY = {"max_tokens": 24, "temperature": 0}
ADOPTED, LAUNCHED, OURS = "model", "launched", "ours"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny = write_tiny_llama(folder)
    with LlamaServer(tiny.gguf, *EXACT) as a, LlamaServer(tiny.gguf, *EXACT) as b:
        workers = [
            {"id": "a", "model": ADOPTED, "url": a.url},
            {"id": "b", "model": ADOPTED, "url": b.url},
            {"id": "child", "model": LAUNCHED, "command": llama_command("{source}", "{port}", *EXACT)},
            {"id": "own", "model": OURS, "device": "cpu", "threads": 1, "kv_device": "4MiB", "kv_dtype": "float32"},
        ]
        others = [
            {"name": LAUNCHED, "source": str(tiny.gguf), "engine": "llama.cpp"},
            {"name": OURS, "source": str(tiny.folder)},
        ]
        with own_fleet(folder, [tiny.gguf], [workers], model_settings={"engine": "auto"}, other_models=others) as fleet:
            fleet.servers = {"a": a, "b": b}
            fleet.wait_until_routed(4)
            yield fleet


def direct(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=DEADLINE_S)


def said(text):
    return [{"role": "user", "content": text}]


def direct_text(server, text):
    with direct(server) as client:
        return client.chat.completions.create(model="any", messages=said(text), **GREEDY).choices[0].message.content


def chat(fleet, text, model=ADOPTED, session=None, key=API_KEY):
    """Who answered, with what, and its usage."""
    calls = fleet.client.with_options(api_key=key).chat.completions.with_raw_response
    headers = {"x-session-affinity": session} if session else {}
    response = calls.create(model=model, messages=said(text), extra_headers=headers, **GREEDY)
    answer = response.parse()
    assert answer.model == model
    return response.headers["x-stoker-decode"], answer.choices[0].message.content, answer.usage


def long_stream(fleet, model, max_tokens=CONTEXT_TOKENS - 100):
    """It has begun when this returns."""
    stream = fleet.client.completions.create(model=model, prompt="go", max_tokens=max_tokens, stream=True)
    return stream.response.headers["x-stoker-decode"], stream


def wait_for_state(fleet, worker_id, state):
    eventually(lambda: fleet.workers()[worker_id]["state"] == state, f"{worker_id} to be {state}")


def wait_until_answered_by(fleet, worker_id):
    def answered():
        with ThreadPoolExecutor(4) as pool:
            return worker_id in pool.map(lambda _: chat(fleet, os.urandom(16).hex())[0], range(4))

    eventually(answered, f"{worker_id} to take a request")


def act(fleet, verb, worker_id):
    fleet.ask_agent("node-0", "/v1/actions", {"verb": verb, "node": "node-0", "worker": worker_id})


def test_a_client_gets_through_the_gateway_what_the_server_gives_directly(fleet):
    def chatted(client):
        options = {"model": ADOPTED, "messages": said("Grüße"), "logprobs": True, "top_logprobs": 2, **GREEDY}
        whole = client.chat.completions.create(**options)
        chunks = list(client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
        (choice,) = whole.choices
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == choice.message.content
        assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
        tops = [[top.token for top in token.top_logprobs] for token in choice.logprobs.content]
        return choice.message.content, choice.finish_reason, tops, whole.usage.prompt_tokens, whole.usage.total_tokens

    def completed(client, prompt, **options):
        answer = client.completions.create(model=ADOPTED, prompt=prompt, **GREEDY | options)
        return answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.prompt_tokens

    with direct(fleet.servers["a"]) as server:
        assert chatted(fleet.client) == chatted(server)
        text, _, _ = completed(server, "abc")
        assert len(text) == GREEDY["max_tokens"]
        for prompt, options in (("abc", {}), ([5, 6, 7, 8], {}), ("abc", {"stop": [text[8:11]]})):
            assert completed(fleet.client, prompt, **options) == completed(server, prompt, **options)
        # Its own defaults cut the distribution short, and OpenAI's do not.
        sampled, uncut = {"temperature": 1.5, "seed": 7}, {"top_k": 0, "top_p": 1, "min_p": 0}
        assert completed(fleet.client, "abc", **sampled) == completed(server, "abc", **sampled, extra_body=uncut)

    for prompt, code in (("a" * CONTEXT_TOKENS, "context_length_exceeded"), ([9999], "refused_by_server")):
        with pytest.raises(openai.BadRequestError) as refusal:
            completed(fleet.client, prompt)
        assert refusal.value.code == code


@pytest.mark.parametrize("with_header", [True, False])
def test_conversations_stay_with_the_server_that_has_them_cached(fleet, with_header):
    def converse(topic):
        text, turns = topic * 400, []
        for _ in range(3):
            worker_id, answer, usage = chat(fleet, text, session=topic if with_header else None)
            turns.append((worker_id, len(text), usage.prompt_tokens_details.cached_tokens))
            text += answer
        return turns

    for first, *later in map(converse, "ABC" if with_header else "DEF"):
        assert first[2] < 16
        assert [worker_id for worker_id, _, _ in later] == [first[0]] * 2
        assert all(cached_tokens >= first[1] for _, _, cached_tokens in later)


def test_a_key_is_billed_what_the_servers_counted_for_calls_and_a_batch(fleet):
    def post(body, queued):
        url = f"{fleet.url}/client/v4/accounts/acme/ai/run/{ADOPTED}?queueRequest={queued}"
        request = urllib.request.Request(url, json.dumps(body).encode(), bearer(key["secret"]))
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
            return json.load(response)["result"]

    def is_accepted():
        try:
            return fleet.client.with_options(api_key=key["secret"]).models.list()
        except openai.AuthenticationError:
            return False

    def counted(name):
        return sum(server.metric(name) for server in fleet.servers.values())

    def bill():
        total = fleet.ask_agent("node-0", "/v1/read/usage", {"key": key["id"]})["total"]
        return total["requests"] == 2 + len(texts) and total

    texts = [f"item {number}" for number in range(6)]
    expected = [direct_text(fleet.servers["a"], text) for text in texts]
    with pytest.raises(openai.AuthenticationError):
        chat(fleet, "hello", key="no-such-key")
    key = json.loads(do(fleet, "keys", "create", "acme", "--json"))
    eventually(is_accepted, "the key")
    computed, generated = counted("prompt_tokens_total"), counted("tokens_predicted_total")

    usages = [chat(fleet, "G" * 200, key=key["secret"])[2] for _ in range(2)]
    batch = post({"requests": [{"messages": said(text), **GREEDY} for text in texts]}, queued=True)
    responses = eventually(lambda: post({"request_id": batch["request_id"]}, queued=False).get("responses"))
    assert [each["result"]["response"] for each in responses] == expected
    assert usages[1].prompt_tokens_details.cached_tokens == usages[1].prompt_tokens - 1

    total = eventually(bill, "the bill")
    assert total["output_tokens"] == counted("tokens_predicted_total") - generated == 8 * GREEDY["max_tokens"]
    assert total["input_tokens"] - total["cached_tokens"] == counted("prompt_tokens_total") - computed


def test_a_drain_lets_a_stream_end_and_sends_the_rest_elsewhere(fleet):
    worker_id, stream = long_stream(fleet, ADOPTED, max_tokens=1500)
    with stream:
        with fleet.servers[worker_id].frozen():  # so that the stream cannot end first
            act(fleet, "drain", worker_id)
            wait_for_state(fleet, worker_id, "draining")
        events = [line.removeprefix("data: ") for line in stream.response.iter_lines() if line.startswith("data: ")]
    assert events.pop() == "[DONE]"
    assert sum(len(json.loads(event)["choices"][0]["text"]) for event in events) == 1500
    wait_for_state(fleet, worker_id, "cordoned")
    assert worker_id not in {chat(fleet, "go" * number)[0] for number in range(1, 7)}
    do(fleet, "uncordon", worker_id)
    wait_until_answered_by(fleet, worker_id)


def test_a_cordoned_server_keeps_its_stream_until_the_client_hangs_up(fleet):
    worker_id, stream = long_stream(fleet, ADOPTED)
    server, steps = fleet.servers[worker_id], fleet.servers[worker_id].metric("n_decode_total")
    with stream:
        act(fleet, "cordon", worker_id)
        wait_for_state(fleet, worker_id, "cordoned")
        assert chat(fleet, "go")[0] != worker_id
        assert server.metric("requests_processing") == 1
    eventually(lambda: server.metric("requests_processing") == 0, "the server to drop the request")
    assert server.metric("n_decode_total") - steps < CONTEXT_TOKENS - 1000
    act(fleet, "uncordon", worker_id)
    wait_until_answered_by(fleet, worker_id)


def test_an_adopted_server_that_is_killed_is_down_until_its_owner_starts_it(fleet):
    expected = direct_text(fleet.servers["a"], "hello")
    worker_id, stream = long_stream(fleet, ADOPTED)
    fleet.servers[worker_id].kill()
    with stream, pytest.raises(openai.APIError, match=worker_id):
        list(stream)
    assert {chat(fleet, "hello", session=str(number))[1] for number in range(6)} == {expected}
    wait_for_state(fleet, worker_id, "down")
    refused = fleet.run("restart", worker_id, "--yes")
    assert refused.returncode != 0 and "adopted" in refused.stderr

    fleet.servers[worker_id].start()
    wait_for_state(fleet, worker_id, "ready")
    wait_until_answered_by(fleet, worker_id)


def test_a_request_leaves_a_frozen_server_which_comes_back_when_it_thaws(fleet):
    worker_id, expected, _ = chat(fleet, "H" * 300, session="cold")
    with fleet.servers[worker_id].frozen():
        other_id, text, _ = chat(fleet, "H" * 300, session="cold")
        assert other_id != worker_id and text == expected
        wait_for_state(fleet, worker_id, "stalled")
    wait_for_state(fleet, worker_id, "ready")
    wait_until_answered_by(fleet, worker_id)


def test_a_launched_server_is_started_again_after_a_kill_and_on_command(fleet):
    def new_pid(old):
        def found():
            worker = fleet.workers()["child"]
            return worker["state"] == "ready" and (pid := worker["external"]["pid"]) != old and pid

        return eventually(found, "a new server")

    expected, first = direct_text(fleet.servers["a"], "hello"), new_pid(None)
    os.kill(first, signal.SIGKILL)
    second = new_pid(first)
    assert chat(fleet, "hello", LAUNCHED)[:2] == ("child", expected)
    do(fleet, "restart", "child")
    new_pid(second)
    assert not is_running(second)
    assert chat(fleet, "hello", LAUNCHED)[:2] == ("child", expected)


def test_a_reload_relaunches_on_new_weights_and_a_bad_file_is_rolled_back(fleet, tmp_path):
    new = write_tiny_llama(tmp_path, seed=1)
    with LlamaServer(new.gguf, *EXACT) as server:
        expected = direct_text(server, "hello")
    assert chat(fleet, "hello", LAUNCHED)[1] != expected
    do(fleet, "reload", new.gguf, "--name", LAUNCHED)
    assert chat(fleet, "hello", LAUNCHED)[1] == expected

    (tmp_path / "cut.gguf").write_bytes(new.gguf.read_bytes()[:1000])
    assert fleet.run("reload", tmp_path / "cut.gguf", "--name", LAUNCHED, "--yes").returncode == 1
    assert chat(fleet, "hello", LAUNCHED)[1] == expected


def test_a_split_shares_a_name_with_our_engine_which_says_the_same(fleet):
    def answers():
        return [chat(fleet, "hello", session=f"user-{number}") for number in range(20)]

    def compared():
        (split,) = json.loads(fleet.run("split", "--json").stdout)["splits"]
        return min(split["old"]["completed"], split["new"]["completed"]) and split

    expected = direct_text(fleet.servers["a"], "hello")
    do(fleet, "split", ADOPTED, "--to", OURS, "50%")
    eventually(lambda: any(worker_id == "own" for worker_id, _, _ in answers()), "the gateway to follow the split")
    first, again = answers(), answers()
    went_over = [worker_id == "own" for worker_id, _, _ in first]
    assert 3 <= sum(went_over) <= 17 and went_over == [worker_id == "own" for worker_id, _, _ in again]
    assert {text for _, text, _ in first} == {expected}
    assert len({(usage.prompt_tokens, usage.completion_tokens) for _, _, usage in first}) == 1

    split = eventually(compared, "both sides' figures")
    assert [(split[side]["engine"], split[side]["failed"]) for side in ("old", "new")] == [
        ("llama.cpp", 0),
        ("stoker", 0),
    ]
    eventually(lambda: not fleet.metric("stoker_tokens_in_flight") and not fleet.metric("stoker_requests_active"))
