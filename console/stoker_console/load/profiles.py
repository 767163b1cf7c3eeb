"""The text and lengths of the traffic profiles. All chance comes from the generator that is passed in."""

import random
from collections.abc import Generator
from dataclasses import dataclass
from enum import StrEnum

from stoker_console.load.schedule import Message, Request

# Send it each answer to get the next turn; given None, it makes an answer up.
Conversation = Generator[Request, str | None, None]

_SYSTEM_PROMPT = """\
You are an operations agent for a small web shop. You investigate alerts with the tools below and report to the \
engineer on call. Keep each answer to two or three sentences, name the service that you mean, and say what you would \
check next. Never restart or scale anything without saying why.

Tools:
- read_log(service): the last lines of a service's log.
- read_metric(service, name): one metric over the last five minutes.
- list_deploys(service): recent deploys, newest first."""
_SERVICES = ("checkout", "search", "payments", "inventory", "accounts", "images", "shipping", "reviews")
_SYMPTOMS = ("is slow", "returns errors", "uses too much memory", "restarts in a loop", "drops connections")
_LOG_LINES = (
    "timeout after {} ms waiting for the database",
    "connection pool exhausted, {} requests queued",
    "cache miss rate rose to {} per second",
    "retrying upstream call, attempt {}",
    "garbage collection paused the process for {} ms",
    "disk write took {} ms",
)
_QUESTIONS = ("What does this tell you?", "What is the likely cause?", "What would you check next?", "Is it urgent?")
# Common enough to be one token each in most vocabularies, so lengths hold with no tokenizer at hand.
_VOCABULARY = """\
the a and of to in on with for from by at after before over under city river road house market school garden field \
team report plan price order work time day year water light paper table door north south old new small large early \
late good long open close make take find keep move build show bring hold turn start change"""
_WORDS = _VOCABULARY.split()

_AGENT_TURNS = (4, 8)
_AGENT_LOG_LINES = (2, 4)
_AGENT_ANSWER_TOKENS = (24, 64)
_DOCUMENT_WORDS = (750, 1250)
_SUMMARY_TOKENS = (16, 48)
_BRIEF_WORDS = (16, 48)
_STORY_TOKENS = (192, 320)


class Profile(StrEnum):
    AGENT = "agent"
    SUMMARIZE = "summarize"
    WRITE = "write"
    SHIFT = "shift"

    @property
    def phases(self) -> tuple["Profile", ...]:
        return (Profile.SUMMARIZE, Profile.WRITE) if self is Profile.SHIFT else (self,)


@dataclass(frozen=True)
class Scale:
    """Factors on a profile's lengths."""

    input: float = 1.0
    output: float = 1.0


def converse(phase: Profile, chance: random.Random, scale: Scale) -> Conversation:
    """`phase` is one of a profile's `phases`."""
    return {Profile.AGENT: _agent, Profile.SUMMARIZE: _summarize, Profile.WRITE: _write}[phase](chance, scale)


def next_turn(conversation: Conversation, answer: str | None = None) -> Request | None:
    try:
        return conversation.send(answer)
    except StopIteration:
        return None


def _agent(chance: random.Random, scale: Scale) -> Conversation:
    service, ticket = chance.choice(_SERVICES), chance.randrange(10**5, 10**6)
    session = f"alert-{chance.getrandbits(64):016x}"
    system = f"{_SYSTEM_PROMPT}\n\n" * (int(scale.input) + 1)
    messages = [Message("system", system[: max(1, int(len(_SYSTEM_PROMPT) * scale.input))])]
    text = f"Alert {ticket}: the {service} service {chance.choice(_SYMPTOMS)}. Where do you start?"
    for _ in range(chance.randint(*_AGENT_TURNS)):
        messages.append(Message("user", text))
        answer_tokens = _length(chance, _AGENT_ANSWER_TOKENS, scale.output)
        answer = yield Request(tuple(messages), answer_tokens, session)
        messages.append(Message("assistant", _words(chance, answer_tokens) if answer is None else answer))
        templates = chance.choices(_LOG_LINES, k=_length(chance, _AGENT_LOG_LINES, scale.input))
        lines = [template.format(chance.randrange(2, 900)) for template in templates]
        text = "\n".join([f"read_log({service}) returned:", *lines, chance.choice(_QUESTIONS)])


def _summarize(chance: random.Random, scale: Scale) -> Conversation:
    document = _words(chance, _length(chance, _DOCUMENT_WORDS, scale.input))
    message = Message("user", f"{document}\n\nSummarize the notes above.")
    yield Request((message,), _length(chance, _SUMMARY_TOKENS, scale.output))


def _write(chance: random.Random, scale: Scale) -> Conversation:
    brief = _words(chance, _length(chance, _BRIEF_WORDS, scale.input))
    message = Message("user", f"{brief}\n\nWrite a long story with these words.")
    yield Request((message,), _length(chance, _STORY_TOKENS, scale.output))


def _length(chance: random.Random, bounds: tuple[int, int], factor: float) -> int:
    return max(1, round(chance.randint(*bounds) * factor))


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))
