import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders

from stoker_gateway.text.codec import TextCodec
from stoker_gateway.text.stops import StopFilter
from stoker_gateway.text.stream import TextStream
from support.text_models import sentencepiece_files, sentencepiece_tokenizer, smollm_files

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
WIDE_TEXT = "naïve 中文 👩‍👩‍👧 \ufffd 한국어🙂"


class Model:
    def __init__(self, files):
        self.codec = TextCodec(files)
        self.reference = Tokenizer.from_str(files["tokenizer.json"])
        self.vocab_size = self.reference.get_vocab_size()
        self.prompt = self.codec.encode("the")
        self.byte_ids = {}
        for token_id in range(min(self.vocab_size, 300)):
            if len(data := self.codec.token_bytes(token_id)) == 1:
                self.byte_ids.setdefault(data[0], token_id)

    def spell(self, data):
        return [self.byte_ids[byte] for byte in data]

    def pieces(self, token_ids, stop=(), prompt=None):
        stream = TextStream(self.codec, self.prompt if prompt is None else prompt, stop)
        return [*map(stream.push, token_ids), stream.flush()]

    def whole_decode(self, token_ids):
        return self.reference.decode(self.prompt + token_ids).removeprefix("the")


@pytest.fixture(scope="module")
def byte_level():
    return Model(smollm_files())


@pytest.fixture(scope="module")
def sentencepiece():
    return Model(sentencepiece_files())


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def model(request):
    return request.getfixturevalue(request.param)


def test_a_character_split_at_every_byte_is_sent_whole_with_its_last_byte(model):
    expected = [piece for character in WIDE_TEXT for piece in [""] * (len(character.encode()) - 1) + [character]]
    assert model.pieces(model.spell(WIDE_TEXT.encode())) == [*expected, ""]


@pytest.mark.parametrize("character", ["é", "中", "🙂"])
def test_a_character_cut_off_at_the_end_reads_as_in_a_whole_decode(model, character):
    for byte_count in range(1, len(character.encode())):
        token_ids = model.prompt + model.spell(character.encode()[:byte_count])
        assert "".join(model.pieces(token_ids)) == model.whole_decode(token_ids)


@quick
@given(text=st.text(st.sampled_from(WIDE_TEXT + "the cat\n") | st.characters(codec="utf-8")))
def test_streamed_text_equals_a_whole_decode(model, text):
    token_ids = model.codec.encode(text)
    assert "".join(model.pieces(token_ids)) == model.whole_decode(token_ids)


@quick
@given(data=st.data())
def test_any_byte_level_tokens_stream_as_valid_utf8_equal_to_a_whole_decode(byte_level, data):
    token_ids = data.draw(st.lists(st.integers(0, 260) | st.integers(0, byte_level.vocab_size + 50)))
    assert b"".join(piece.encode() for piece in byte_level.pieces(token_ids)).decode() == (
        byte_level.whole_decode(token_ids)
    )


def test_a_bad_fallback_byte_spares_the_characters_around_it(sentencepiece):
    token_ids = sentencepiece.spell("中".encode() + b"\xff" + "文".encode() + b"\xe4\xb8")
    assert "".join(sentencepiece.pieces(token_ids)) == "中\ufffd文\ufffd\ufffd"


@pytest.mark.parametrize("byte", [0x80, 0xE4])
def test_endless_invalid_bytes_are_sent_on_and_do_not_pile_up(model, byte):
    pieces = model.pieces(model.spell([byte] * 20_000))
    assert set(pieces[1:-1]) == {"\ufffd"}
    assert "".join(pieces) == "\ufffd" * 20_000


def test_special_and_padding_tokens_are_skipped_even_inside_a_character(model):
    first, *rest = model.spell("中".encode())
    assert "".join(model.pieces([1, first, 2, model.vocab_size + 7, *rest])) == "中"


def test_a_sentencepiece_space_is_kept_after_a_prompt_and_dropped_at_the_start_of_the_text(sentencepiece):
    token_ids = sentencepiece.codec.encode("cat the")
    assert "".join(sentencepiece.pieces(token_ids)) == " cat the"
    assert "".join(sentencepiece.pieces(token_ids, prompt=[1])) == "cat the"


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace(), decoders.Metaspace(prepend_scheme="never")])
def test_other_decoders_stream_as_they_decode(decoder):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.decoder = decoder
    model = Model({"tokenizer.json": tokenizer.to_str()})
    token_ids = tokenizer.encode("the cat ate").ids
    assert "".join(model.pieces(token_ids, prompt=[1])) == tokenizer.decode(token_ids)


def cut_at_first_stop(text, stop):
    for end in range(len(text) + 1):
        if ending_here := [string for string in stop if text[:end].endswith(string)]:
            return text[: end - max(map(len, ending_here))], True
    return text, False


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("one END two", ["END"], "one "),
        ("EN ENEND", ["END"], "EN EN"),
        ("aaaab", ["aab"], "aa"),
        ("abababc", ["ababc"], "ab"),
        ("xabcd", ["abcd", "bc"], "xa"),
        ("xabc", ["bc", "abc"], "x"),
        ("near EN", ["END"], "near EN"),
        ("ab", ["", "ab"], ""),
    ],
)
def test_a_stop_split_at_every_offset_ends_the_text_in_the_same_place(text, stop, expected):
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        stops = StopFilter(stop)
        sent = "".join(map(stops.push, [text[:first], text[first:second], text[second:]])) + stops.flush()
        assert (sent, stops.stopped) == (expected, expected != text)


@quick
@given(
    pieces=st.lists(st.text("ab中", max_size=4)),
    stop=st.lists(st.text("ab中", min_size=1, max_size=6), min_size=1, max_size=3),
)
def test_exactly_the_possible_start_of_a_stop_is_held_back(pieces, stop):
    stops, seen, sent = StopFilter(stop), "", ""
    for piece in pieces:
        seen += piece
        sent += stops.push(piece)
        expected, stopped = cut_at_first_stop(seen, stop)
        if not stopped:
            starts = (at for at in range(len(seen) + 1) if any(string.startswith(seen[at:]) for string in stop))
            expected = seen[: next(starts)]
        assert (sent, stops.stopped) == (expected, stopped)
    assert sent + stops.flush() == cut_at_first_stop(seen, stop)[0]


@quick
@given(text=st.text("at 中🙂"), stop=st.lists(st.text("at 中🙂", min_size=1, max_size=3), max_size=3))
def test_stops_do_not_depend_on_how_text_is_split_into_tokens(byte_level, text, stop):
    for token_ids in (byte_level.codec.encode(text), byte_level.spell(text.encode())):
        assert "".join(byte_level.pieces(token_ids, stop)) == cut_at_first_stop(text, stop)[0]


def test_a_stop_in_the_prompt_does_not_count_and_one_in_the_output_ends_the_stream(model):
    stream = TextStream(model.codec, model.prompt, ["the"])
    assert [stream.push(token_id) for token_id in model.spell(b"a th")] == ["a", " ", "", ""]
    assert not stream.stopped
    assert [stream.push(token_id) for token_id in model.spell(b"ea\xe4")] == ["", "", ""]
    assert (stream.stopped, stream.flush()) == (True, "")
