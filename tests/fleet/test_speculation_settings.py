"""Speculation in the fleet file and in `stoker up`'s flags, and the length that a node remembers."""

import pytest
from msgspec import UNSET

from stoker_agent.placement import worker_specs
from stoker_agent.store import open_store
from stoker_agent.workers.drafts import Drafts
from stoker_core.errors import StokerError
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet, save_fleet
from support.checkpoints import write_tiny_checkpoint
from support.fleet import stoker

FILE = """version = 1
[[models]]
source = "acme/chat"
name = "chat"
{model}
[[models]]
source = "acme/code"
name = "code"
[[nodes]]
id = "n"
url = "http://127.0.0.1:7100"
[[nodes.workers]]
id = "w"
model = "chat"
{rest}
"""


@pytest.fixture
def load(tmp_path):
    def load(model, rest=""):
        (tmp_path / "fleet.toml").write_text(FILE.format(model=model, rest=rest))
        return load_fleet(tmp_path / "fleet.toml")

    return load


@pytest.mark.parametrize(
    ("typed", "proposer", "tokens"),
    [
        ('speculate = " N-gram. "\nSpeculate-Tokens = "AUTO"', "ngram", "auto"),
        ('speculate = "acme/Head"\nspeculate_tokens = 0', "acme/Head", 0),
        ('speculate = "./head"\nspeculate_tokens = "4"', "{folder}/head", 4),
    ],
)
def test_the_keys_as_people_type_them(load, tmp_path, typed, proposer, tokens):
    fleet = load(typed)
    assert (fleet.models[0].speculate, fleet.models[0].speculate_tokens) == (proposer.format(folder=tmp_path), tokens)
    save_fleet(fleet, tmp_path / "saved.toml", "saved")
    assert load_fleet(tmp_path / "saved.toml") == fleet


@pytest.mark.parametrize(
    ("model", "rest", "cause"),
    [
        ("speculate_tokens = 4", "", "needs speculate"),
        ('speculate = "ngram"\nspeculate_tokens = 16', "", "from 0 to 15"),
        ("speculate = true", "", '"ngram", or'),
        ("", 'speculate = "ngram"', r"belongs under \[\[models"),
        ('speculate = "ngram"', "overlap = true", "overlap"),
        ('speculate = "acme/head"', "[simulation]", "not simulated"),
    ],
)
def test_what_cannot_work_is_refused_by_name(load, model, rest, cause):
    with pytest.raises(FleetFileError, match=cause):
        load(model, rest)


def test_a_chosen_length_holds_until_the_file_gives_another_and_goes_by_the_model(load, tmp_path):
    def length_under(tokens):
        with open_store(tmp_path / "node") as store:
            return Drafts(load(f'speculate = "ngram"\nspeculate_tokens = {tokens}'), store).length("chat")

    fleet = load('speculate = "ngram"\nspeculate_tokens = 4')
    (spec,) = worker_specs(fleet, fleet.nodes[0], 2)
    with open_store(tmp_path / "node") as store:
        drafts = Drafts(fleet, store)
        drafts.set_length("chat", 0)
        chat, code = (drafts.applied(spec, model, lambda _: None) for model in ("chat", "code"))
        assert (chat.speculate, chat.speculate_tokens, code.speculate) == ("ngram", 0, UNSET)
        with pytest.raises(StokerError, match="code has no proposer"):
            drafts.set_length("code", 2)
    assert [length_under(4), length_under(6), length_under(4)] == [0, 6, 4]


def test_up_refuses_a_draft_with_another_vocabulary_before_it_starts_anything(tmp_path, tiny_model):
    draft = write_tiny_checkpoint(tmp_path / "draft", vocab_size=272)
    result = stoker("up", "--model", tiny_model, "--speculate", draft, "--port", 0, "--state-dir", tmp_path / "state")
    assert result.returncode == 1 and "272" in result.stderr and "264" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr and not (tmp_path / "state" / "nodes").exists()
