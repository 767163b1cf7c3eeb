"""`stoker watch` on real llama-servers, one of which has no metrics page."""

import re

import openai
import pytest

from support.fleet import eventually, stoker
from support.llama_server import LlamaServer, write_tiny_llama
from support.watching import id_of, watching

pytestmark = pytest.mark.full


@pytest.fixture
def servers(tmp_path):
    model = write_tiny_llama(tmp_path).gguf
    with LlamaServer(model) as measured, LlamaServer(model, metrics=False) as bare:
        yield measured, bare


def generate(server, tokens):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        client.completions.create(model="any", prompt="hello", max_tokens=tokens)


def test_once_shows_each_server_and_sends_it_no_request(servers, tmp_path):
    done = stoker("watch", "--once", *(server.url for server in servers), "--state-dir", tmp_path / "state")
    assert done.returncode == 0, done.stderr
    for server in servers:
        assert re.search(rf"{id_of(server)} .* llama\.cpp .* ready .*n/a", done.stdout), done.stdout
    assert servers[0].metric("n_decode_total") == 0


def test_a_killed_server_opens_an_incident_and_its_new_counters_are_added_to_the_old(servers, tmp_path):
    measured, bare = servers
    with watching(tmp_path / "state", measured.url, bare.url) as fleet:

        def generated_tokens(server):
            return fleet.workers()[id_of(server)]["generated_tokens"]

        before = generated_tokens(measured)
        generate(measured, 50)
        generate(bare, 50)
        eventually(lambda: generated_tokens(measured) == before + 50, "the tokens to be counted")
        assert generated_tokens(bare) is None

        measured.kill()
        (incident,) = eventually(lambda: fleet.status()["incidents"], "an incident")
        assert (incident["kind"], incident["subject"]) == ("server_down", id_of(measured))
        assert measured.url in incident["remedy"]["text"]

        measured.start()
        eventually(lambda: fleet.workers()[id_of(measured)]["state"] == "ready", "the server to be picked up")
        generate(measured, 7)
        eventually(lambda: generated_tokens(measured) == before + 57, "the new counter to be added")
    assert measured.process.poll() is None and bare.process.poll() is None
