"""vLLM's and SGLang's exchanges, from the `openai` client through a real gateway and adapters to strict stand-ins."""

import http.client
import json
import re
import signal
import subprocess
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import openai
import pytest
import tomli_w

from stoker_core.auth import bearer
from support.fleet import DEADLINE_S, Family, Fleet, eventually
from support.own_fleet import API_KEY, free_url
from support.stand_ins import Faults, Sglang, Vllm, answer_words, prompt_tokens
from support.stand_ins.model import ANSWER_TOKENS, BLOCK_TOKENS, CONTEXT_TOKENS

pytestmark = pytest.mark.full

NODE_HOST = "127.6.11.2"
SERVER_KEY = "the-key-of-the-servers"
PAIRS = {"nixl": "nixl", "mooncake": "mooncake", "rooms": "sglang"}  # each model's `hand_off`
MODELS = ["vllm", "sglang", *PAIRS]
TOOL = {"type": "function", "function": {"name": "stoke", "parameters": {"type": "object"}}}
every_model = pytest.mark.parametrize("model", MODELS)
every_pair = pytest.mark.parametrize("model", PAIRS)


def stand_in(model, role):
    options = {"model": f"/weights/{model}", "served_name": f"their-{model}", "role": role, "api_key": SERVER_KEY}
    options["host"] = NODE_HOST
    return Sglang(**options) if model in ("sglang", "rooms") else Vllm(connector=PAIRS.get(model), **options)


@pytest.fixture(scope="module")
def whole_fleet(tmp_path_factory):
    """`pools` has each model's servers: the one that reads the prompt first, and the one that answers last."""
    folder = tmp_path_factory.mktemp("hand-offs")
    for name, secret in (("token", "the-token-of-this-test"), ("keys", API_KEY), ("server-key", SERVER_KEY)):
        (folder / name).write_text(secret)
    with ExitStack() as stack:
        pools, models, workers = {}, [], []
        for model in MODELS:
            roles = ("prefill", "decode") if model in PAIRS else ("both",)
            pools[model] = [stack.enter_context(stand_in(model, role)) for role in roles]
            entry = {"name": model, "source": f"/weights/{model}", "engine": pools[model][0].engine}
            models.append(entry | ({"hand_off": PAIRS[model]} if model in PAIRS else {}))
            for server in pools[model]:
                worker = {"id": f"{model}-{server.role}", "model": model, "url": server.url}
                worker |= {"role": server.role.replace("both", "mixed"), "api_key_file": "server-key"}
                has_bootstrap = server.role == "prefill" and model != "nixl"
                workers.append(worker | ({"bootstrap_port": server.bootstrap_port} if has_bootstrap else {}))
        gateway = {"url": free_url("127.6.11.1"), "api_keys_file": "keys"}
        node = {"id": "node-0", "url": free_url(NODE_HOST), "gateway": gateway, "workers": workers}
        file = folder / "fleet.toml"
        file.write_text(tomli_w.dumps({"version": 1, "state_dir": ".", "models": models, "nodes": [node]}))
        family = stack.enter_context(Family())
        agent = family.start("agent", "--fleet", file, stderr=subprocess.DEVNULL)
        fleet = Fleet(file, family, gateway["url"], api_key=API_KEY)
        fleet.pools, fleet.servers = pools, [server for pool in pools.values() for server in pool]
        fleet.queued_tokens = dict.fromkeys(MODELS, (0, 0, 0))  # billed, but in no metric of a gateway
        fleet.wait_until_routed(len(workers))
        with fleet.client:
            yield fleet
        agent.send_signal(signal.SIGINT)
        assert agent.wait(DEADLINE_S) == 0
        assert family.members() == []


@pytest.fixture
def fleet(whole_fleet):
    """Every test must end with no departure, no leg open, and no load counted."""
    whole_fleet.wait_until_routed(len(whole_fleet.servers))
    yield whole_fleet
    try:
        wait_until_closed(whole_fleet.servers)
        load = "stoker_requests_active", "stoker_tokens_in_flight"
        eventually(lambda: gateway_counts(whole_fleet, None, *load) == (0, 0), "the gateway to let go of its requests")
        assert [departure for server in whole_fleet.servers for departure in server.departures] == []
    finally:
        for server in whole_fleet.servers:
            server.faults, server.reasoning_tokens, server.reports_cached = Faults(), 0, True
            server.departures.clear()
            server.legs.clear()


def wait_until_closed(servers):
    eventually(lambda: not any(server.open_legs for server in servers), "every leg to be closed")


def question(chat=True):
    """Of several cache blocks, none of which any server has seen."""
    text = f"{uuid.uuid4().hex} " + "Who feeds the fire? " * 12
    return {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}


def answer_to(model, asked, count=ANSWER_TOKENS):
    return "".join(answer_words(f"/weights/{model}", asked, count))


def whole_blocks(asked):
    return (len(prompt_tokens(asked)) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


def create(fleet, model, asked, stream=False, **options):
    route = fleet.client.chat.completions if "messages" in asked else fleet.client.completions
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    return route.create(model=model, **asked, **options)


def text_of(choice):
    if hasattr(choice, "text"):
        return choice.text
    return (choice.delta if hasattr(choice, "delta") else choice.message).content or ""


def ask(fleet, model, asked, stream=False, **options):
    """The text, why it ended, and its prompt, cached and output tokens."""
    answer = create(fleet, model, asked, stream, **options)
    parts = list(answer) if stream else [answer]
    assert {part.model for part in parts} == {model}
    choices, usage = [choice for part in parts for choice in part.choices], parts[-1].usage
    counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    return "".join(map(text_of, choices)), choices[-1].finish_reason, counts


def gateway_counts(fleet, model, *names):
    """The sum of the series that each pattern begins. `Fleet.metric` would take most of these tests' time."""
    with urllib.request.urlopen(urllib.request.Request(f"{fleet.url}/metrics", headers=bearer(API_KEY))) as response:
        lines = [line for line in response.read().decode().splitlines() if not model or f'model="{model}"' in line]
    return tuple(sum(float(line.split()[-1]) for line in lines if re.match(name, line)) for name in names)


def counted(fleet, model):
    return gateway_counts(fleet, model, *(f"stoker_{kind}_tokens_total" for kind in ("prompt", "cached", "output")))


def outcomes(fleet, model):
    names = (f'stoker_requests_total.*outcome="{name}"' for name in ("completed", "failed", "cancelled"))
    return gateway_counts(fleet, model, *names)


def billed(fleet, model):
    total = fleet.ask_agent("node-0", "/v1/read/usage", {"model": model})["total"]
    return total["input_tokens"], total["cached_tokens"], total["output_tokens"]


def plus(*rows):
    return tuple(map(sum, zip(*rows, strict=True)))


@every_model
@pytest.mark.parametrize("chat", [True, False], ids=["chat", "completion"])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_an_answer_is_the_decode_side_s_and_its_cached_tokens_are_the_prefill_side_s(fleet, model, chat, stream):
    asked, before = question(chat), counted(fleet, model)
    length = len(prompt_tokens(asked))
    cold, warm = (length, 0, ANSWER_TOKENS), (length, whole_blocks(asked), 5)
    assert ask(fleet, model, asked, stream) == (answer_to(model, asked), "stop", cold)
    assert ask(fleet, model, asked, stream, max_tokens=5) == (answer_to(model, asked, 5), "length", warm)
    assert counted(fleet, model) == plus(before, cold, warm)
    assert [len(server.legs) for server in fleet.pools[model]] == [2] * len(fleet.pools[model])


def test_an_older_nixl_decode_server_s_count_is_not_believed(fleet, monkeypatch):
    prefill, decode = fleet.pools["nixl"]
    monkeypatch.setattr(prefill, "passes_cached", False)
    asked = question()
    assert [ask(fleet, "nixl", asked, True)[2][1] for _ in range(2)] == [0, whole_blocks(asked)]
    assert decode.legs[0].cached_tokens == len(prompt_tokens(asked)) - 1


@pytest.mark.parametrize("model", ["nixl", "mooncake"])
def test_a_prefill_server_that_reports_no_count_is_not_stood_in_for_by_the_transfer(fleet, model, monkeypatch):
    prefill, _ = fleet.pools[model]
    monkeypatch.setattr(prefill, "passes_cached", False)
    prefill.reports_cached = False
    assert ask(fleet, model, question())[2][1] == 0


@every_model
def test_a_tool_is_called_and_its_result_is_taken(fleet, model):
    asked = question() | {"tools": [TOOL]}
    arguments = {"words": answer_to(model, asked, 2)}
    with fleet.client.chat.completions.stream(model=model, **asked) as stream:
        streamed = stream.get_final_completion()
    for answer in (streamed, create(fleet, model, asked, tool_choice="required")):
        [call] = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("stoke", arguments)
        assert answer.choices[0].finish_reason == "tool_calls"
    asked["messages"] += [
        answer.choices[0].message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "Lit"},
    ]
    assert ask(fleet, model, asked)[0] == answer_to(model, asked)


@every_model
def test_reasoning_arrives_under_one_name(fleet, model):
    fleet.pools[model][-1].reasoning_tokens = 4
    asked = question()
    message = create(fleet, model, asked).choices[0].message
    assert message.reasoning_content == answer_to(model, asked, 4)
    assert message.reasoning_content + message.content == answer_to(model, asked)


@every_model
def test_sampling_settings_reach_the_server_that_answers(fleet, model):
    settings = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "presence_penalty": 0.5, "frequency_penalty": -0.5}
    extra = {"top_k": 5, "repetition_penalty": 1.1, "ignore_eos": True}
    asked = question()
    answer = create(fleet, model, asked, max_tokens=20, logprobs=True, top_logprobs=1, extra_body=extra, **settings)
    assert (settings | extra).items() <= fleet.pools[model][-1].legs[0].body.items()
    assert "".join(entry.token for entry in answer.choices[0].logprobs.content) == answer_to(model, asked, 20)

    ids = {"prompt": [5, 6, 7]}
    answer = create(fleet, model, ids, max_tokens=3, logprobs=1, seed=-1, extra_body={"top_k": 0})
    assert "".join(answer.choices[0].logprobs.tokens) == answer_to(model, ids, 3)


@every_model
def test_an_answer_may_end_at_its_first_token(fleet, model):
    """Mooncake's prefill server drops the KV of a leg that ends on a stop string."""
    asked = question()
    assert ask(fleet, model, asked, stop=answer_to(model, asked, 1))[:2] == ("", "stop")
    assert ask(fleet, model, asked, max_tokens=1)[:2] == (answer_to(model, asked, 1), "length")


@every_model
def test_a_client_s_own_hand_off_fields_reach_no_server(fleet, model):
    mark = "from-the-client"
    extra = {"kv_transfer_params": {"do_remote_prefill": True, "remote_engine_id": mark}, "bootstrap_host": mark}
    extra |= {"bootstrap_port": 1, "bootstrap_room": 1, "routed_dp_rank": 1, "vllm_xargs": {"kv_transfer_params": mark}}
    for asked in (question(), question(chat=False)):
        headers = {"X-data-parallel-rank": "9", "X-Mark": mark}
        assert ask(fleet, model, asked, extra_body=extra, extra_headers=headers)[0] == answer_to(model, asked)
    seen = json.dumps([[leg.body, leg.headers] for server in fleet.pools[model] for leg in server.legs])
    assert mark not in seen and API_KEY not in seen


@every_model
def test_many_at_once_each_get_their_own_answer(fleet, model):
    fleet.pools[model][-1].faults.token_s = 0.005
    questions = [question(chat=bool(number % 2)) for number in range(12)]
    same_id = {"X-Request-Id": "the-same-for-all"}
    with ThreadPoolExecutor(len(questions)) as threads:
        texts = list(threads.map(lambda asked: ask(fleet, model, asked, True, extra_headers=same_id)[0], questions))
    assert texts == [answer_to(model, asked) for asked in questions]


@pytest.mark.parametrize(("model", "size"), [("nixl", 7), ("rooms", 5)])
def test_a_stream_may_be_split_anywhere(fleet, model, size):
    for server in fleet.pools[model]:
        server.faults.split_bytes = size
    asked = question()
    expected = answer_to(model, asked, 4), "length", (len(prompt_tokens(asked)), 0, 4)
    assert ask(fleet, model, asked, True, max_tokens=4) == expected


@every_model
def test_a_prompt_that_the_server_finds_too_long_is_the_client_s_error(fleet, model):
    with pytest.raises(openai.BadRequestError, match="context"):
        create(fleet, model, {"prompt": "abc" * CONTEXT_TOKENS})


@pytest.mark.parametrize("model", ["vllm", "mooncake", "rooms"])
@pytest.mark.parametrize("fault", ["cut_after", "end_after", "error_after", "abort_after"])
def test_a_stream_cut_short_is_an_error_and_counts_what_was_sent(fleet, model, fault):
    asked, text = question(), ""
    tokens, ended = counted(fleet, model), outcomes(fleet, model)
    last = fleet.pools[model][-1]
    last.faults.hang_after = 3
    with pytest.raises(openai.APIError) as caught:
        for chunk in create(fleet, model, asked, True):
            assert chunk.choices[0].finish_reason is None
            text += text_of(chunk.choices[0])
            if text == answer_to(model, asked, 3):
                last.faults = Faults(**{fault: 3})
    assert not isinstance(caught.value, openai.APIConnectionError)
    assert text == answer_to(model, asked, 3)
    eventually(lambda: outcomes(fleet, model) != ended)
    assert outcomes(fleet, model) == plus(ended, (0, 1, 0))
    assert counted(fleet, model) == plus(tokens, (len(prompt_tokens(asked)), 0, 3))


@every_pair
@pytest.mark.parametrize(
    ("failing", "fault"),
    [(0, "refuse"), (0, "cut_after"), (0, "end_after"), (0, "abort_after"), (1, "refuse"), (1, "error_after")],
)
def test_when_one_leg_fails_the_other_is_closed_and_is_not_counted(fleet, model, failing, fault):
    """A vLLM server of either role can then answer by itself. One of SGLang's cannot."""
    asked, tokens, ended = question(), counted(fleet, model), outcomes(fleet, model)
    fleet.pools[model][failing].faults = Faults(**{fault: 500 if fault == "refuse" else 0})
    if model == "rooms":
        with pytest.raises(openai.InternalServerError):
            create(fleet, model, asked)
        expected = tokens, plus(ended, (0, 1, 0))
    else:
        text, _, counts = ask(fleet, model, asked)
        whole = fleet.pools[model][1 - failing].legs[-1]
        assert "kv_transfer_params" not in whole.body and text == answer_to(model, asked)
        assert counts == (whole.prompt_tokens, whole.cached_tokens, ANSWER_TOKENS)
        expected = plus(tokens, counts), plus(ended, (1, 0, 0))
    wait_until_closed(fleet.pools[model])
    assert (counted(fleet, model), outcomes(fleet, model)) == expected


@every_model
def test_a_client_that_leaves_in_mid_answer_closes_its_leg(fleet, model):
    last, ended = fleet.pools[model][-1], outcomes(fleet, model)
    last.faults.hang_after = 2
    with create(fleet, model, question(), True) as stream:
        next(chunk for chunk in stream if text_of(chunk.choices[0]))
    wait_until_closed(fleet.pools[model])
    assert [leg.ending for leg in last.legs] == ["closed"]
    eventually(lambda: outcomes(fleet, model) == plus(ended, (0, 0, 1)))


@every_pair
def test_a_client_that_leaves_during_prefill_closes_both_legs(fleet, model):
    servers, tokens = fleet.pools[model], counted(fleet, model)
    servers[0].faults.hang_after = 0
    expected = [["closed"], [] if model == "nixl" else ["closed"]]
    connection = http.client.HTTPConnection(fleet.url.removeprefix("http://"))
    with closing(connection):
        connection.request("POST", "/v1/chat/completions", json.dumps({"model": model, **question()}), bearer(API_KEY))
        eventually(lambda: [len(server.legs) for server in servers] == list(map(len, expected)), "the legs to arrive")
    wait_until_closed(servers)
    assert [[leg.ending for leg in server.legs] for server in servers] == expected
    assert counted(fleet, model) == tokens


@every_pair
def test_a_prefill_server_that_restarts_is_used_again(fleet, model):
    """However quickly: Mooncake's then has a new engine id."""
    prefill, decode = fleet.pools[model]
    ask(fleet, model, question())
    prefill.stop()
    prefill.start()

    def handed_over():
        asked = question()
        prefill.legs.clear()
        decode.legs.clear()
        with suppress(openai.InternalServerError):
            assert ask(fleet, model, asked)[0] == answer_to(model, asked)
        return [[leg.ending for leg in server.legs] for server in (prefill, decode)] == [["length"], ["stop"]]

    eventually(handed_over, "a hand-off from the new server")


@every_model
def test_a_queued_batch_runs(fleet, model):
    def post(body):
        url = f"{fleet.url}/client/v4/accounts/any/ai/run/{model}?queueRequest=true"
        request = urllib.request.Request(url, json.dumps(body).encode(), bearer(API_KEY))
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
            return json.load(response)["result"]

    questions = [question() for _ in range(3)]
    batch = {"request_id": post({"requests": questions})["request_id"]}
    responses = eventually(lambda: post(batch).get("responses"), "the batch to end")
    assert [one["result"]["response"] for one in responses] == [answer_to(model, asked) for asked in questions]
    fleet.queued_tokens[model] = sum(len(prompt_tokens(asked)) for asked in questions), 0, 3 * ANSWER_TOKENS


def test_the_bill_agrees_with_the_metrics(fleet):
    """For this test's requests, and for all that went before, failed ones too."""
    for model in MODELS:
        asked = question()
        assert [ask(fleet, model, asked)[2][1] for _ in range(2)] == [0, whole_blocks(asked)]
    expected = {model: plus(counted(fleet, model), fleet.queued_tokens[model]) for model in MODELS}
    eventually(lambda: {model: billed(fleet, model) for model in MODELS} == expected, f"a bill of {expected}")
    rows = json.loads(fleet.run("usage", "--json", "--by", "model").stdout)["usage"]
    assert {row["model"]: (row["input_tokens"], row["cached_tokens"], row["output_tokens"]) for row in rows} == expected
