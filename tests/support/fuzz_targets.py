"""Each parser of ours, as a check that raises unless an input is taken whole or refused with the parser's own error."""

import asyncio
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from aiohttp import WSMessage, WSMsgType

from stoker_agent.placement import gateway_spec, worker_specs
from stoker_console.load.trace_file import TraceError, load_trace
from stoker_core.channel import Channel
from stoker_core.protocol import FromWorker, Move, Output, Outputs, Role, Sampling, Submit, Ticket, ToWorker
from stoker_core.scheduling.limits import Limits
from stoker_core.tiers.tier import Link
from stoker_engine.disk import format as disk
from stoker_fleet.fleet_file.files import FleetFileError, as_plain_data, load_fleet
from stoker_gateway.backend import Chat, RequestError, joined_calls
from stoker_gateway.chat.grammar import answer_grammar, needs_grammar
from stoker_gateway.chat.parser import CallParser
from stoker_gateway.openai_api.errors import error_response
from stoker_gateway.openai_api.parsing import parse_chat, parse_completion
from stoker_gateway.workers_ai.parsing import parse_input
from support.tool_models import ARGUMENTS, CALL, CALL_END, FAMILIES, SECTION, SECTION_END, TOOLS, asking, codec_of

EXAMPLE_FLEET = Path(__file__).parents[2] / "assets" / "fleet.example.toml"


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]
    codec: str | None = None


@cache
def _folder():
    return tempfile.TemporaryDirectory()


def _as_file(data):
    (path := Path(_folder().name) / "input").write_bytes(data)
    return path


def _family_for(data):
    return list(FAMILIES)[len(data) % len(FAMILIES)]


def check_request(data):
    """As far as the tokens and the grammar that a worker would get."""
    codec = codec_of(_family_for(data))
    for parse in (parse_chat, parse_completion, lambda body, *rest: parse_input(body, "m", *rest)):
        try:
            request = parse(data, "id", None).generation
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(request.sampling), type=Sampling) == request.sampling
            if isinstance(chat := request.prompt, Chat) and not chat.images:
                codec.encode(chat)
                if needs_grammar(chat.tools, request.schema):
                    answer_grammar(codec.dialect, chat.tools, request.schema, None).encode()
        except RequestError as error:
            assert 400 <= error_response(error).status < 500


def _request_seeds():
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, "b"]}}}, "required": ["a"]}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "hi", "name": "n"},
        {"role": "assistant", "content": None, "reasoning_content": "so", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "cold"},
    ]
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": 1, "logit_bias": {"5": -1}, "stop": ["a"], "n": 1}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    bodies = [
        {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"thinking": True}, "max_tokens": 5},
        {"messages": messages[1:2], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
        {"prompt": "hi", "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}},
        {"messages": [image], "stream": True, "stream_options": {"include_usage": True}, "logprobs": True, **sampling},
        {"prompt": [1, 2], "logprobs": 2, "min_tokens": 1, "repetition_penalty": 1.1, **sampling},
    ]
    return [json.dumps({"model": "m"} | body).encode() for body in bodies]


def check_fleet_file(data):
    """As far as what an agent would start."""
    try:
        fleet = load_fleet(_as_file(data))
    except FleetFileError as error:
        str(error).encode()
        return
    as_plain_data(fleet)
    for node in fleet.nodes:
        msgspec.json.encode([worker_specs(fleet, node, 8), gateway_spec(fleet, node)], enc_hook=int)


FULL_FLEET = b"""version = 1
lead = "b"
gpu_hour_price = 2.5
targets = {ttft_ms = 500}
autopilot = {mode = "act", cooldown_s = 5}
history = {keep_hours = 2, max_size = "8MiB"}
queue = {max_size = "1 GB", webhook_url = "http://127.0.0.1:9/q", webhook_key_file = "k"}
cluster_cache = {master = "127.0.0.1:50051", master_node = "a", memory = "1GiB", ssd = "2GiB"}
webhooks = [{format = "plain", url = "http://127.0.0.1:9/w"}]
models = [{source = "o/m", aliases = ["x"], speculate = "ngram", speculate_tokens = 3, price = {input = 1, output = 2}}]
[[nodes]]
id = "a"
url = "http://127.0.0.1:7001"
zone = "one"
kv_disk = "1GiB"
kv_disk_dirs = ["d"]
gateway = {url = "http://[::1]:8000", image_hosts = ["*.example.org:443"], max_wait_s = 1}
workers = [{id = "w", tp = 2, spans = ["b"], threads = 2, kv_host = 0, block_size = 8, reserved_for = "t"}]
[[nodes]]
id = "b"
url = "http://127.0.0.1:7002"
zone = "one"
workers = [{id = "v", role = "decode", device = "cuda:0,1", pp = 2, kv_device = "64MiB", kv_dtype = "float8"}]
"""
SECURED_FLEET = b"""version = 2
store = "postgresql://stoker@db.example:5432/stoker?sslmode=require"
store_password_file = "password"
trusted_networks = ["10.0.0.0/24", "fd00::/8"]
weights_per_s = "100MB"
tls = {ca_file = "ca.pem", cert_file = "host.pem", key_file = "host.key"}
models = [{source = "o/m"}]
nodes = [{id = "a", url = "https://10.0.0.1:7100", gateway = {url = "https://0.0.0.0:8000", require_key = true}}]
"""


def check_trace(data):
    with suppress(TraceError):
        times_s = [request.at_s for request in load_trace(_as_file(data)).requests]
        assert times_s[0] == 0 and times_s == sorted(times_s)


TRACES = [
    b'{"timestamp": 5, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}\n' * 2,
    b'{"timestamp": 0, "input_length": 6, "output_length": 1}',
    b'TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,"1,044"\n'
    b"2024-05-10 00:00:00+00:00,1e2,3\n",
]
LINKS = [Link(bytes([number]) * disk.NAME_BYTES, None if number == 1 else b"\1" * disk.NAME_BYTES) for number in (1, 2)]
DISK_INDEX = disk.encode_header(4096) + b"".join(disk.encode_entry(link, memoryview(b"block")) for link in LINKS)


def _disk_entries(data):
    entries = data[disk.HEADER_BYTES :]
    return {disk.decode_entry(entries, slot) for slot in range(len(entries) // disk.ENTRY_BYTES + 1)}


def check_disk_index(data):
    """Damage gives a miss, and never another block."""
    assert disk.decode_header(data) in (None, 4096) and disk.decode_claim(data) is None
    assert _disk_entries(data) <= _disk_entries(DISK_INDEX)


class _OneFrame:
    send_bytes = None

    def __init__(self, data):
        self._data = data

    async def __aiter__(self):
        yield WSMessage(WSMsgType.BINARY, self._data, None)


LIMITS = Limits(256, 64, 4, dict.fromkeys(Role, 8))
DECODERS = [msgspec.msgpack.Decoder(ToWorker), msgspec.msgpack.Decoder(FromWorker)]


def check_message(data):
    """Between a gateway and a worker."""

    def admit(message):
        if isinstance(message, Submit) and not LIMITS.check(message, 64, 0):
            assert all(0 <= token_id < 256 for token_id in message.token_ids) and message.max_tokens > 0

    async def hear():
        for decoder in DECODERS:
            await Channel(_OneFrame(data)).run(decoder, admit)

    asyncio.run(hear())


def _message_seeds():
    sampling, ticket = Sampling(0.5, 0.9, 3, 7, 1, 1, 1.1, 2, ((5, 1.0),), 1), Ticket("127.0.0.1", 1, "lease", 2)
    submit = Submit("id", [1, 2, 3], 2, 9, sampling, frozenset({4}), "tenant", ticket=ticket, grammar="start: /a/")
    return [msgspec.msgpack.encode(each) for each in (submit, Move("id"), Outputs([Output("id", [1])]))]


@cache
def _chat():
    return asking().prompt


def _calls_in(family, pieces):
    parser = CallParser(codec_of(family).dialect, _chat())
    outputs = [parser.feed(piece, ended=place == len(pieces)) for place, piece in enumerate(pieces, 1)]
    calls = joined_calls([piece for _, pieces in outputs for piece in pieces])
    found = "".join(text for text, _ in outputs), [(call.name, call.arguments) for call in calls]
    return msgspec.json.encode(found), parser.reply.malformed


def check_tool_calls(data):
    """However a stream is cut, it adds up to the whole."""
    written = data.decode(errors="replace")
    pieces = [written[first : first + 7] for first in range(0, len(written), 7)]
    for family in FAMILIES:
        assert _calls_in(family, [*pieces, ""]) == _calls_in(family, [written])


_CALL = '{"name": "weather", "arguments": {"city": "O\\u00e9", "more": [{"x": null}, 1.5]}}'
WRITTEN_CALLS = [
    f"So.<tool_call>\n{_CALL}\n</tool_call>",
    f"<|tool_call|>[{_CALL}, {_CALL}]",
    f"<|python_tag|>{_CALL.replace('arguments', 'parameters')}; {_CALL}",
    f'{SECTION}{CALL}functions.add:0{ARGUMENTS}{{"a": 1}}{CALL_END}{SECTION_END}',
    "<|python_start|>[weather(city='Oslo', more=({'x': None}, -1.5, b'a', {1})), add(a=1, exact=true)]<|python_end|>",
    "[weather(city='\\N{DASH}\\x41'), add(a=0x10)]",
]

TARGETS = {
    "requests": Target(check_request, _request_seeds(), "json"),
    "fleet-file": Target(check_fleet_file, [FULL_FLEET, SECURED_FLEET, EXAMPLE_FLEET.read_bytes()], "toml"),
    "traces": Target(check_trace, TRACES, "json"),
    "disk-index": Target(check_disk_index, [DISK_INDEX]),
    "messages": Target(check_message, _message_seeds(), "msgpack"),
    "tool-calls": Target(check_tool_calls, [each.encode() for each in WRITTEN_CALLS]),
}
