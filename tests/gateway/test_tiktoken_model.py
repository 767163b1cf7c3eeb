"""Kimi's kind of vocabulary, against `tiktoken` itself."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from stoker_core.checkpoint.source import decode_text_files
from stoker_core.errors import StokerError
from stoker_gateway.text.codec import TextCodec
from stoker_gateway.text.tiktoken_model import SPLIT_PATTERN

WORDS = [
    "the",
    "There",
    "THEIR",
    "it's",
    "WE'LL",
    "camelCaseName",
    "你好",
    "世界",
    "汉字and",
    "naïve",
    "Ünïcödé",
    "12345",
    "3.14",
    "aaaa",
    "aaa",
    "🌅",
    "...",
    "->{}",
]
GAPS = [" ", " ", "  ", "", "\n", "\r\n", "\t", " \n\n "]
SPECIALS = {"[BOS]": 500, "[EOS]": 501, "<|im_end|>": 502, "<think>": 510}


def some_text(chance, words):
    return "".join(chance.choice(WORDS) + chance.choice(GAPS) for _ in range(words))


@pytest.fixture(scope="module")
def ranks():
    return bpe_train(some_text(random.Random(0), 400), 340, r" ?\S+|\s+", visualise=None)


def files_for(ranks, model_type="kimi_k25"):
    declared = {str(number): {"content": name, "special": name != "<think>"} for name, number in SPECIALS.items()}
    return {
        "tiktoken.model": "".join(f"{b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()),
        "tokenizer_config.json": json.dumps({"added_tokens_decoder": declared, "bos_token": "[BOS]"}),
        "config.json": json.dumps({"model_type": model_type, "eos_token_id": 501}),
    }


def test_text_gets_tiktokens_ids_and_comes_back(ranks):
    codec, chance = TextCodec(files_for(ranks)), random.Random(1)
    reference = tiktoken.Encoding("test", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=SPECIALS)
    for _ in range(300):
        text = some_text(chance, 12) + chance.choice(["", *SPECIALS]) + some_text(chance, 3)
        token_ids = codec.encode(text)
        assert token_ids == reference.encode(text, allowed_special="all")
        assert b"".join(map(codec.token_bytes, token_ids)) == text.encode()
    assert (codec.eos_token_ids, codec.special_token_ids) == ({501, 502}, {500, 501, 502})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text + "not base64!\n", "line 341 of tiktoken.model"),
        (lambda text: text[900:].partition("\n")[2], "incomplete"),
    ],
)
def test_a_damaged_vocabulary_is_named(ranks, damage, message):
    files = files_for(ranks)
    with pytest.raises(StokerError, match=message):
        TextCodec(files | {"tiktoken.model": damage(files["tiktoken.model"])})


def test_it_is_used_only_for_kimi_and_only_without_a_tokenizer_json(ranks):
    with pytest.raises(StokerError, match=r"no tokenizer\.json"):
        TextCodec(files_for(ranks, "llama"))
    assert list(decode_text_files({"tokenizer.json": b"{}", "tiktoken.model": b""}).files) == ["tokenizer.json"]
