import codecs
import random
from itertools import pairwise

import pytest

from stoker_core.sse import MAX_EVENT_BYTES, Event, EventParser

TEXTS = ["", " ", "a", "data: x", ":", '{"a": 1}', "é漢🙂", "\u2028\x85\x0b\x0c", "[DONE]"]


def random_stream(chance):
    """Its bytes, and each event with the offset from which it must have been returned."""
    ending = chance.choice([b"\n", b"\r\n", b"\r"])
    stream, events = chance.choice([b"", codecs.BOM_UTF8]), []
    for _ in range(chance.randint(0, 6)):
        name = chance.choice([b"", b"", b"error"])
        data = [chance.choice(TEXTS).encode() for _ in range(chance.randint(0, 3))]
        lines = [b"data:" + (b" " if text.startswith(b" ") else chance.choice([b"", b" "])) + text for text in data]
        for other in [b"event: " + name] * bool(name) + chance.sample([b": ping", b"id: 7", b"retry: 1", b"x"], 2):
            lines.insert(chance.randint(0, len(lines)), other)
        stream += ending.join(lines) + ending
        if data:
            events.append((len(stream) + 1, Event(name, b"\n".join(data))))
        stream += ending * chance.randint(1, 2)
    return stream, events


def test_a_stream_split_and_cut_anywhere_gives_exactly_its_whole_events():
    for seed in range(3000):
        chance = random.Random(seed)
        stream, events = random_stream(chance)
        length = chance.choice([len(stream), chance.randint(0, len(stream))])
        cuts = sorted(chance.choices(range(length + 1), k=chance.choice([0, 3, 2 * length])))
        parser = EventParser()
        parsed = [event for start, end in pairwise([0, *cuts, length]) for event in parser.feed(stream[start:end])]
        assert parsed == [event for offset, event in events if offset <= length], f"seed {seed}"


@pytest.mark.parametrize("piece", [b"x" * 4096, b"data: " + b"x" * 4096 + b"\n"], ids=["line", "event"])
def test_what_never_ends_is_refused(piece):
    parser = EventParser()
    with pytest.raises(ValueError, match="an event is over"):
        for _ in range(MAX_EVENT_BYTES // 4096 + 1):
            parser.feed(piece)
