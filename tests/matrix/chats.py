"""The chats that every row asks, and how their answers are read and compared."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import fmean

import jsonschema
import pytest

from support.oracle import LOGIT_MARGIN, oracle_for
from support.pictures import openai_messages, scribble
from support.sighted import sighted_oracle

FREE_TOKENS = 100
_WORD = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 12}}, "required": ["word"]}
SCHEMA = {"type": "array", "items": _WORD | {"additionalProperties": False}, "minItems": 4, "maxItems": 4}
_HELD_FOR_S = 600


@dataclass(frozen=True)
class Chat:
    seed: int
    temperature: float
    alphabet: str  # a bias keeps a random model to it, so that no answer ends early

    def parts(self, row):
        """No two prompts share a block. Kimi's have the same tokens, so only their pixels can tell them apart."""
        if row.input == "image":
            opening = "" if row.cache == "latent" else str(self.seed)  # SmolVLM's markers alone would fill a block
            return [opening, scribble(200, 60, self.seed), "What is in this picture, and what is not?"]
        return ["".join(random.Random(self.seed).choices(string.ascii_lowercase, k=80 + 11 * self.seed))]

    def body(self, row):
        parts = self.parts(row)
        body = {
            "messages": openai_messages(parts) if row.input == "image" else [{"role": "user", "content": parts[0]}],
            "temperature": self.temperature,
            "seed": self.seed,
            "logit_bias": {str(ord(letter) - ord("!")): 100 for letter in self.alphabet},
            "max_tokens": FREE_TOKENS,
        }
        if row.grammar == "schema":
            schema = {"name": "words", "schema": SCHEMA}
            body |= {"max_tokens": 1000, "response_format": {"type": "json_schema", "json_schema": schema}}
        return body


CHATS = [
    Chat(0, 0.0, string.ascii_letters),
    Chat(1, 2.0, string.ascii_letters + string.digits),  # mostly noise, which a random draft shares and so guesses
    Chat(2, 1.0, "ab"),  # it repeats itself, for a lookup
]


@dataclass
class Answer:
    """It grows as its stream is read."""

    chat: Chat
    request_id: str = ""
    text: str = ""
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None
    usage: dict = field(default_factory=dict)

    @property
    def cached_tokens(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    def read(self, fleet, body):
        """Parsed here: the official client takes more CPU for a chunk than the fleet does."""
        options = {"logprobs": True, "stream": True, "stream_options": {"include_usage": True}, "timeout": _HELD_FOR_S}
        with fleet.client.chat.completions.create(model="model", **options, **body) as stream:
            self.request_id = stream.response.headers["x-request-id"]
            for line in stream.response.iter_lines():
                if line.startswith("data: {"):
                    self._add(json.loads(line.removeprefix("data: ")))

    def _add(self, chunk):
        assert "error" not in chunk, chunk
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            self.text += choice["delta"].get("content") or ""
            self.finish = choice.get("finish_reason") or self.finish
            for entry in (choice.get("logprobs") or {}).get("content") or ():
                self.tokens.append(entry["token"])
                self.logprobs.append(entry["logprob"])


class Streams:
    """All of the chats at once."""

    def __init__(self, fleet, row, **changes):
        self.answers = [Answer(chat) for chat in CHATS]
        pool = ThreadPoolExecutor(len(CHATS))
        self._reading = [pool.submit(each.read, fleet, each.chat.body(row) | changes) for each in self.answers]
        pool.shutdown(wait=False)

    def assert_live(self):
        for reading in self._reading:
            assert not reading.done(), reading.result() or "a stream has ended too soon"

    def finish(self):
        for reading in self._reading:
            reading.result()
        return self.answers


def assert_alike(row, model, answers, expected):
    """`expected` are a single worker's."""
    for answer, single in zip(answers, expected, strict=True):
        assert answer.usage["prompt_tokens"] == single.usage["prompt_tokens"]
        assert answer.usage["completion_tokens"] == len(answer.tokens)
        if row.grammar == "schema":
            jsonschema.validate(json.loads(answer.text), SCHEMA)
            assert answer.finish == "stop"
        else:
            assert (answer.finish, len(answer.text)) == ("length", FREE_TOKENS)
        if row.kv_dtype == "float32":
            assert (answer.text, answer.tokens) == (single.text, single.tokens)
            assert answer.logprobs == pytest.approx(single.logprobs, abs=LOGIT_MARGIN)
    own_error, single_error = (fmean(_mean_error(row, model, one) for one in each) for each in (answers, expected))
    if row.kv_dtype == "float32":
        assert own_error < LOGIT_MARGIN
    else:  # another order of sums rounds some of its KV the other way, so the texts may part
        assert LOGIT_MARGIN < own_error < 1.5 * single_error


def _mean_error(row, model, answer):
    """Of its log-probabilities, from those that `transformers` gives the same tokens in float32."""
    if row.input == "image":
        prompt = (oracle := sighted_oracle(model)).look_at(answer.chat.parts(row))
    else:
        prompt = (oracle := oracle_for(model)).chat_ids(answer.chat.body(row)["messages"])
    output = oracle.tokenizer.encode("".join(answer.tokens))
    exact = oracle.logits(prompt, output).log_softmax(dim=1)[range(len(output)), output].tolist()
    return fmean(abs(own - right) for own, right in zip(answer.logprobs, exact, strict=True))
