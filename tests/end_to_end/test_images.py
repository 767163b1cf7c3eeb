"""Pictures through the official client and real fleets, against `transformers` in float32."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

import openai
import PIL.Image
import PIL.ImageDraw
import pytest

from stoker_gateway.backend import ImageUrl
from support.fleet import eventually, fleet_up
from support.own_fleet import own_fleet
from support.pictures import file_of, openai_messages, scribble
from support.sighted import CHATS, SMOLVLM, Reading, SightedOracle, sighted_oracle, write_sighted
from support.streams import UNHURRIED, do


@pytest.fixture
def image_host(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def ask(fleet, parts, max_tokens=12, **options):
    options |= {"temperature": 0, "max_tokens": max_tokens, "logprobs": True}
    return fleet.client.chat.completions.create(model="model", messages=openai_messages(parts), **options)


def assert_as_transformers(oracle, parts, reply, max_tokens=12):
    """Returns the cached tokens."""
    prompt = oracle.look_at(parts)
    tokens, logprobs = oracle.continuation(prompt, max_tokens)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    assert reply.choices[0].message.content == oracle.text(tokens)
    assert [each.logprob for each in reply.choices[0].logprobs.content] == pytest.approx(logprobs, abs=2e-3)
    return reply.usage.prompt_tokens_details.cached_tokens


def test_kimi_hands_off_images_and_caches_only_the_same_one_on_each_tier(variants, tmp_path, image_host):
    folder = write_sighted(variants, "kimi")
    oracle, (first, twin, several, again) = sighted_oracle(folder), CHATS
    flags = ("--prefill", 1, "--decode", 1, "--kv-host", "8MiB", "--image-host", image_host)
    with fleet_up(tmp_path / "state", folder, *flags) as fleet:

        def cached(parts):
            return assert_as_transformers(oracle, parts, ask(fleet, parts))

        assert [cached(parts) for parts in (first, twin, several, again)] == [0, 0, 0, 48]
        prefill, decode = fleet.workers().values()
        assert decode["prefilled_tokens"] == 0 < decode["kv"]["received_bytes"]
        do(fleet, "cache", "flush", "--tier", "device")
        assert cached(["Look: ", scribble(250, 130, seed=9), "What is it?"]) == 0
        assert cached(twin) == 80 == fleet.workers()[prefill["id"]]["kv"]["tiers"]["host"]["hit_tokens"]

        (tmp_path / "twin.png").write_bytes(file_of(twin[1]))
        by_url = ["Look: ", ImageUrl(f"http://{image_host}/twin.png", ""), "What is it?"]
        assert assert_as_transformers(oracle, twin, ask(fleet, by_url)) == 80
        with pytest.raises(openai.BadRequestError, match="is damaged") as caught:
            ask(fleet, ["Look: ", file_of(first[1])[:200]], stream=True)
        assert (caught.value.code, caught.value.param) == ("invalid_image", "messages[0].content[1].image_url")
        fleet.wait_until_nothing_is_held()


@pytest.mark.full
def test_an_answer_about_images_survives_a_drain_and_a_kill_among_workers_of_several_ranks(variants, tmp_path):
    folder = write_sighted(variants, "kimi")
    oracle, codec = sighted_oracle(folder), Reading(folder).codec
    token_ids = {codec.token_bytes(each): each for each in range(257)}

    def act(verb, worker):
        fleet.ask_agent("node-0", "/v1/actions", {"verb": verb, "node": "node-0", "worker": worker})

    def read(stream, output, enough):
        for chunk in takewhile(lambda _: not enough.is_set(), stream):
            output += [token_ids[bytes(each.bytes)] for each in getattr(chunk.choices[0].logprobs, "content", ())]

    def disturbed(parts, source, target, disturb):
        """Reads on into what the target makes. Returns the prompt tokens that it computed."""
        act("cordon", target)
        eventually(lambda: fleet.workers()[target]["state"] == "cordoned")
        before, output, enough = fleet.workers(), [], threading.Event()
        with ask(fleet, parts, 3900, stream=True) as stream, ThreadPoolExecutor(1) as thread:
            reading = thread.submit(read, stream, output, enough)
            assert stream.response.headers["x-stoker-decode"] == source
            act("uncordon", target)
            disturb(before[source])
            eventually(lambda: fleet.workers()[target]["generated_tokens"] > before[target]["generated_tokens"])
            count = len(output)
            eventually(lambda: len(output) > count + 20)
            enough.set()
            reading.result()
        oracle.assert_greedy(oracle.look_at(parts), output)
        return fleet.workers()[target]["prefilled_tokens"] - before[target]["prefilled_tokens"]

    with own_fleet(tmp_path, [folder], [[{"tp": 2}, {"pp": 2}]], UNHURRIED) as fleet:
        fleet.wait_until_routed(2)
        assert disturbed(CHATS[2], "w00", "w01", lambda worker: act("drain", worker["id"])) == 0
        assert disturbed(CHATS[0], "w01", "w00", lambda worker: os.kill(worker["pid"], signal.SIGKILL)) > 80


@pytest.mark.full
def test_smolvlm_describes_a_picture_as_transformers_does(tmp_path):
    picture = PIL.Image.new("RGB", (800, 200), "white")  # four tiles and the overview
    PIL.ImageDraw.Draw(picture).ellipse((220, 20, 380, 180), "red")
    PIL.ImageDraw.Draw(picture).rectangle((430, 30, 570, 170), "blue")
    parts = [picture, "Describe this picture in one sentence."]
    with fleet_up(tmp_path, SMOLVLM, "--mixed", 1) as fleet:
        reply = ask(fleet, parts, 24)
    assert_as_transformers(SightedOracle(SMOLVLM), parts, reply, 24)
    print(reply.choices[0].message.content)
    assert "red" in reply.choices[0].message.content and "blue" in reply.choices[0].message.content
