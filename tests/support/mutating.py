"""Damages an input: its bytes, or, where it can be read, one of its values."""

import copy
import json
import re
import tomllib

import msgspec
import tomli_w

ODD_VALUES = [
    None, True, False, 0, -1, 1, 2**31, 2**63, -(2**63), 2**64 - 1, 0.5, 1e-320, 1e308, "", " ", "0", "a" * 300,
    "é中😀", "\0", "\x1b[2J", "{{ 1 }}", "../..", "~nobody-here", "http://[", "https://h:99999", "1e999", "nan", "²",
    "٣", [], [[]], [None], [-1], {}, {"": {}}, {"type": []}, {"$ref": "#"},
]  # fmt: skip
ODD_BYTES = [
    b"\0", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"\r", b"\n", b'"', b"'", b"\\", b"\\ud800", b"[" * 1100,
    b'{"a":' * 1100, b"(" * 300, b"-" * 3000, b"9" * 5000, b"1e999", b"NaN", b"inf", b"\x91" * 1100,
    b"\xdd\xff\xff\xff\xff", b"\xa1\xff",
]  # fmt: skip
CODECS = {
    "json": (json.loads, lambda value: json.dumps(value).encode()),
    "toml": (lambda data: tomllib.loads(data.decode()), lambda value: tomli_w.dumps(value).encode()),
    "msgpack": (msgspec.msgpack.decode, msgspec.msgpack.encode),
}


def mutate(chance, data, others, codec=None):
    """`others` are inputs to borrow from."""
    if codec and chance.random() < 0.75:
        decode, encode = CODECS[codec]
        try:
            return encode(_with_changed_value(chance, decode(data), decode(chance.choice(others))))
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError, AttributeError):
            pass  # it is damaged already, or the format has no such value
    words = re.findall(rb"\w+|\W", chance.choice(others))
    first, start = chance.randrange(len(words)), chance.randint(0, len(data))
    borrowed = b"".join(words[first : first + chance.choice([1, 1, 3, 12])])
    inserted = chance.choice([b"", chance.randbytes(1), chance.choice(ODD_BYTES), borrowed, borrowed])
    return data[:start] + inserted + data[start + chance.choice([0, 0, 1, 4, 20, len(data)]) :]


def _with_changed_value(chance, value, other):
    (parent, key), (donor, donor_key) = chance.choice(_places(value)), chance.choice(_places(other))
    match chance.randrange(6):
        case 0:
            del parent[key]
        case 1:
            parent[key] = donor[donor_key]
        case 2 if isinstance(parent, dict):
            parent[str(donor_key)] = donor[donor_key]
        case 2:
            parent.append(copy.deepcopy(parent[key]))
        case _:
            parent[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return value


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *_places(value[key])]]
