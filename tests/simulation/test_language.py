"""The simulated model's tokenizer, as a gateway loads it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_agent.simulation.language import Grammar, text_files, vocabulary
from stoker_console.load.profiles import Profile, Scale, converse, next_turn
from stoker_gateway.backend import Chat
from stoker_gateway.text.codec import TextCodec


@pytest.fixture(scope="module")
def codec():
    return TextCodec(text_files().files)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(text=st.text() | st.text("ab \n\r1", min_size=100))
def test_no_text_is_lost(codec, text):
    token_ids = codec.encode(text)
    assert b"".join(map(codec.token_bytes, token_ids)).decode() == text
    assert all(token_id < len(vocabulary()) for token_id in token_ids)


@pytest.mark.parametrize("phase", [Profile.SUMMARIZE, Profile.WRITE])
def test_a_word_of_the_load_profiles_is_one_token(codec, phase):
    (message,) = next_turn(converse(phase, random.Random(0), Scale())).messages
    assert 0 <= len(codec.encode(message.content)) - len(message.content.split()) <= 8


def test_other_english_has_tokens_of_a_usual_length(codec):
    text = "\n".join(
        message.content for message in next_turn(converse(Profile.AGENT, random.Random(0), Scale())).messages
    )
    assert 2.7 < len(text) / len(codec.encode(text)) < 5


def test_an_answer_sent_back_in_a_chat_keeps_its_tokens_so_its_cache_is_reused(codec):
    question = {"role": "user", "content": "Hello?"}
    token_ids, chance, grammar = codec.encode(Chat([question])), random.Random(0), Grammar()
    prompt_length = len(token_ids)
    for _ in range(200):
        token_ids.append(chance.choice(grammar.after(token_ids[-1])))
    answer = b"".join(map(codec.token_bytes, token_ids[prompt_length:])).decode()
    next_prompt = codec.encode(Chat([question, {"role": "assistant", "content": answer}, question]))
    assert next_prompt[: len(token_ids)] == token_ids
    assert codec.eos_token_ids == {grammar.end_of_turn}
