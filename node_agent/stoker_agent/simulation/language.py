"""The simulated model's tokenizer and chat template, and the sentences that it makes up."""

import json
from functools import cache
from itertools import product
from string import ascii_lowercase

from stoker_core.grammar.compiler import Compiler
from stoker_core.protocol import TextFiles

_SPACE = "Ġ"  # as a byte-level vocabulary writes it
_TURN_START, _TURN_END = "<|turn|>", "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "<|turn|>assistant{{ '\\n' }}"  # Jinja drops a template's last newline
)
_LONGEST_PIECE = 24  # characters; matching takes quadratic time within one

# The parts of a sentence, in order. No word is in two of them, so the last token says which part comes next.
_SENTENCE = (
    "The A Every Each One This That Another",
    "simulated quiet patient busy careful tired eager steady clever distant",
    "worker engineer sailor gardener baker driver teacher stoker keeper painter",
    "carries finds keeps moves builds shows brings holds turns opens watches counts",
    "the a every some that",
    "old new small large long heavy bright narrow warm empty",
    "river road house market garden field report plan table door paper light engine bridge",
)
_FULL_STOP = "."
# With the words above, these are one token each. Other English comes to about three letters a token.
_COMMON_WORDS = """\
about above after again alert all also an and answer any are as assistant at be because been before but by call can
cause change check city close could database day did do does down early end error first for from get give good had has
have he her here him his hold how if in into is it its just keep know last late like list log look make many me memory
more most move much my name never next no north not notes now of on one only open or order other our out over people
price read requests returned said say school see service she should show so south start story system take team tell than
their them then there these they think this three time to turn two under up use user very waiting want was water way we
well were what when where which who why will with without words work would write year you your find build bring"""


def _byte_tokens() -> list[str]:
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


@cache
def vocabulary() -> dict[str, int]:
    vowels = "aeiouy"
    words = [*" ".join(_SENTENCE).split(), *_COMMON_WORDS.split()]
    words += [word.capitalize() for word in words]
    words += map("".join, product(ascii_lowercase, repeat=2))
    words += ("".join(letters) for letters in product(ascii_lowercase, repeat=3) if set(letters) & set(vowels))
    numbers = [f"{number:02}" for number in range(100)]
    tokens = [_TURN_END, _TURN_START, *_byte_tokens(), *numbers, *words, *(_SPACE + word for word in words)]
    return {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}


@cache
def text_files() -> TextFiles:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    cut = {"type": "Split", "pattern": {"Regex": f".{{1,{_LONGEST_PIECE}}}"}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary()[token], "content": token, "special": True, **flags}
            for token in (_TURN_END, _TURN_START)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [byte_level, cut]},
        "decoder": byte_level,
        # With no prefix this is plain longest-match, which needs no merges. Every byte is a token, so none is lost.
        "model": {
            "type": "WordPiece",
            "unk_token": "?",
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _LONGEST_PIECE,
            "vocab": vocabulary(),
        },
    }
    settings = {"eos_token": _TURN_END, "chat_template": _TEMPLATE}
    return TextFiles({"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": json.dumps(settings)})


@cache
def compiler() -> Compiler:
    """One for all of a process's workers."""
    return Compiler(text_files().files, len(vocabulary()))


class Grammar:
    """Which tokens may follow which."""

    def __init__(self) -> None:
        ids = vocabulary()
        parts = [[ids[_SPACE + word] for word in part.split()] for part in _SENTENCE] + [[ids[_FULL_STOP]]]
        self.end_of_turn = ids[_TURN_END]
        self.full_stop = ids[_FULL_STOP]
        self.closers = [ids[mark] for mark in '"}],']
        self.bytes = [ids[token] for token in _byte_tokens()]
        self.marks = self.bytes[ord("!") : ord("~") + 1]
        self._first_words = [ids[word] for word in _SENTENCE[0].split()]
        self._followers = {token: parts[(index + 1) % len(parts)] for index, part in enumerate(parts) for token in part}
        self._followers |= dict.fromkeys(self._first_words, parts[1])

    def after(self, token_id: int) -> list[int]:
        return self._followers.get(token_id, self._first_words)
