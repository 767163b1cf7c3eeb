import json
import random
import re
from datetime import UTC, datetime, timedelta, timezone

import pytest

from stoker_console.load import trace_file
from stoker_console.load.trace_file import TraceError, TraceRequest, load_trace, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROW = "2024-02-03 10:00:00+00:00,10,2\n"
LINE = '{"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}\n'


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "trace"

    return write


def random_requests(chance, with_ids):
    requests = []
    for at_ms in [0, *sorted(chance.sample(range(1, 10**8), chance.randrange(12)))]:
        tokens = chance.randrange(5000)
        hash_ids = tuple(chance.randrange(-(2**63), 2**64) for _ in range(0, tokens, 512)) if with_ids else ()
        requests.append(TraceRequest(at_ms / 1000, tokens, chance.randrange(3000), hash_ids))
    return requests


def any_case(chance, name):
    return chance.choice([str, str.lower, str.upper])(name)


def mooncake_lines(chance, requests):
    start_ms = chance.choice([0, 1_700_000_000_000])
    for request in chance.sample(requests, len(requests)):
        values = (start_ms + round(request.at_s * 1000), *request[1:], "é")
        fields = list(zip(("timestamp", "input_length", "output_length", "hash_ids", "note"), values, strict=True))
        yield json.dumps({any_case(chance, name): value for name, value in chance.sample(fields, 5)})


def azure_lines(chance, requests):
    delimiter, order = chance.choice(",;\t|"), chance.sample(range(4), 4)
    names = ("TIMESTAMP", "ContextTokens", "GeneratedTokens", "Note")
    yield from chance.choice([[], ["Requests in February"]])
    yield delimiter.join(any_case(chance, names[column]) for column in order)
    for request in chance.sample(requests, len(requests)):
        moment = datetime(2024, 2, 28, 23, tzinfo=UTC) + timedelta(seconds=request.at_s)
        times = [f"{moment:%Y-%m-%d %H:%M:%S.%f}0", str(moment), f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"]
        times.append(moment.astimezone(timezone(timedelta(hours=-7))).isoformat())
        number = chance.choice(["{}", " {} ", "{}.0", '"{:,}"', "{:.18e}"]).format
        cells = (chance.choice(times), number(request.prompt_tokens), number(request.output_tokens), '"é, ;"')
        yield delimiter.join(cells[column] for column in order)


def saved(chance, lines):
    ending = chance.choice(["\n", "\r\n", "\r"])
    text = "".join(ending * chance.randrange(2) + line + ending for line in lines)[
        : chance.choice([None, -len(ending)])
    ]
    encoding = chance.choice(["utf-8", "utf-8", "utf-16-le", "utf-16-be"])
    return ("\ufeff" * (encoding != "utf-8" or chance.randrange(2)) + text).encode(encoding)


FORMATS = pytest.mark.parametrize(("name", "lines_of"), [("mooncake", mooncake_lines), ("azure", azure_lines)])


@FORMATS
def test_however_it_was_saved_a_trace_reads_the_same(name, lines_of, file):
    for seed in range(200):
        chance = random.Random(seed)
        requests = random_requests(chance, name == "mooncake")
        trace = load_trace(file(saved(chance, lines_of(chance, requests))))
        assert (trace.format, trace.requests, trace.unread_from_line) == (name, requests, None), seed


@FORMATS
def test_a_damaged_file_is_read_or_refused_with_a_line_number(name, lines_of, file):
    refused = 0
    for seed in range(400):
        chance = random.Random(seed)
        content = bytearray(saved(chance, lines_of(chance, random_requests(chance, name == "mooncake"))))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content))
            content[at : at + chance.randrange(4)] = chance.choice([chance.randbytes(2), b'"', b"-", b"e9", b"\0"])
        try:
            requests = read_trace(file(bytes(content)))
        except TraceError as error:
            assert re.search(r", line [1-9]\d*: \w", str(error)), seed
            refused += 1
        else:
            assert requests[0].at_s == 0 and requests == sorted(requests, key=lambda request: request.at_s), seed
            assert all(0 <= tokens <= trace_file.MAX_TOKENS for request in requests for tokens in request[1:3]), seed
    assert 0 < refused < 400


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "line 1: the file holds no request"),
        ("\nhello\nworld\n", "line 2: expected a JSON object"),
        (LINE + "\n" + LINE[:30], "line 3: each line must be one whole JSON object"),
        (LINE + "[1]", "line 2: each line must be one JSON object"),
        (LINE + "[" * 100_000, "line 2: each line must be"),
        (LINE + " " * 2**20 + LINE, "line 2: it is over 1048576 characters"),
        (LINE.replace("600", "-1"), "line 1: .*>= 0.*input_length"),
        (LINE.replace("600", "1e9"), "line 1: .*<= 10000000.*input_length"),
        (LINE.replace(": 0", ': "nan"'), "line 1: .*timestamp"),
        (LINE.replace("600", "100"), "line 1: an input_length of 100 needs 1 hash_ids"),
        (LINE.replace("600", "5000"), "line 1: an input_length of 5000 needs 10 hash_ids"),
        (HEADER, "line 1: no request follows"),
        ("TIMESTAMP,ContextTokens\n", "line 1: .* one column GeneratedTokens, and has 0"),
        (HEADER + ROW + "\n" + ROW.replace(",2", ""), "line 4: the header has 3 fields, and this line has 2"),
        (HEADER + ROW.replace(",10", ",1,000"), "line 2: the header has 3 fields, and this line has 4"),
        (HEADER + ROW.replace(",10", ",1.000"), "line 2: ContextTokens must be a whole number .* not '1.000'"),
        (HEADER + "03/02/2024 10:00:00,1,2", "line 2: TIMESTAMP must be a time"),
        (HEADER + ROW.replace("-03", "-30"), "line 2: TIMESTAMP must be a time"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_line_is_named(content, said, file):
    with pytest.raises(TraceError, match=said):
        read_trace(file(content))


def test_files_may_be_joined_and_equal_times_keep_their_order(file):
    content = f"\ufeff{HEADER}{ROW},,\n\ufeff{HEADER}{ROW.replace(',10', ',0')}"
    assert read_trace(file(content)) == [TraceRequest(0, 10, 2), TraceRequest(0, 0, 2)]


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_REQUESTS", 3), ("MAX_HASH_IDS", 6), ("MAX_LINES", 3), ("MAX_CHARACTERS", 3 * len(LINE))]
)
def test_reading_stops_at_each_limit_and_says_where(limit, value, file, monkeypatch):
    monkeypatch.setattr(trace_file, limit, value)
    assert len(read_trace(file(LINE * 3))) == 3
    trace = load_trace(file(LINE * 3 + "never parsed\n"))
    assert (len(trace.requests), trace.unread_from_line) == (3, 4)
    with pytest.raises(TraceError, match="line 4: the trace is too long"):
        read_trace(file(LINE * 4))
