"""Compiles grammars for one model's vocabulary."""

import hashlib
import threading
from collections.abc import Mapping

from llguidance import LLMatcher, LLTokenizer

from stoker_core.errors import StokerError
from stoker_core.grammar.guide import Guide
from stoker_core.grammar.schema import PARSER_LIMITS, SchemaError, cause_of
from stoker_core.grammar.vocabulary import grammar_tokenizer
from stoker_core.protocol import MAX_GRAMMAR_CHARACTERS, Submit
from stoker_core.recent import Recent

_CACHED_GRAMMARS = 128
_CACHED_CHARACTERS = 4 * MAX_GRAMMAR_CHARACTERS
# The model spells even fixed text its own way. Otherwise a worker would need the gateway's whole tokenizer.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class Compiler:
    """It costs nothing until the first grammar, which waits for the vocabulary to be indexed. Safe between threads."""

    def __init__(self, text_files: Mapping[str, str], vocab_size: int) -> None:
        self._text_files, self._vocab_size = text_files, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._copying = threading.Lock()  # a matcher may be used by one thread at a time
        self._compiled: Recent[LLMatcher] = Recent(_CACHED_CHARACTERS, _CACHED_GRAMMARS)

    def guide(self, request: Submit) -> Guide:
        """Blocks. Raises `SchemaError`."""
        grammar = request.grammar
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise SchemaError(f"it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        key = hashlib.blake2b(grammar.encode()).digest()
        if (compiled := self._compiled.get(key)) is None:
            self._compiled.put(key, compiled := self._compile(grammar), len(grammar))
        with self._copying:
            matcher = compiled.deep_copy()
        return Guide(matcher, request, self._vocab_size, self._indexed().decode_bytes)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._indexed(), _OPTIONS + grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and fails if nothing can begin an answer
        if matcher.is_error():
            raise SchemaError(cause_of(matcher.get_error()))
        return matcher

    def _indexed(self) -> LLTokenizer:
        with self._indexing:
            if self._tokenizer is None:
                try:
                    self._tokenizer = grammar_tokenizer(self._text_files, self._vocab_size)
                except (StokerError, LookupError, TypeError, ValueError) as error:
                    raise SchemaError(f"this model's vocabulary cannot be read: {error}") from error
            return self._tokenizer
