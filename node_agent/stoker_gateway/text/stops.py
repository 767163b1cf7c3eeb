"""Finds stop strings in text that arrives in pieces, holding back whatever may be the start of one."""

from collections.abc import Sequence


class StopFilter:
    """Behaves as if text came one character at a time, so that how it was split cannot change the result.

    The stop string that ends first wins, and of those that end together, the longest.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self._matchers = [_Matcher(string) for string in stop if string]
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Return the text that can no longer be part of a stop string."""
        if self.stopped:
            return ""
        if not self._matchers:
            return text
        pending = self._held + text
        matches = [
            (len(self._held) + end, len(self._held) + end - len(matcher.string))
            for matcher in self._matchers
            if (end := matcher.advance(text)) is not None
        ]
        if matches:
            _, start = min(matches)
            self.stopped = True
            self._held = ""
            return pending[:start]
        safe_chars = len(pending) - max(matcher.matched_chars for matcher in self._matchers)
        self._held = pending[safe_chars:]
        return pending[:safe_chars]

    def flush(self) -> str:
        """Return the held text, once no more can come."""
        held, self._held = self._held, ""
        return held


class _Matcher:
    """Knuth-Morris-Pratt, so that near misses cost no rescanning."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.matched_chars = 0
        self._fallback = [0, 0]  # by matched length: the longest shorter match that the same text also makes
        for character in string[1:]:
            self._fallback.append(self._extend(self._fallback[-1], character))

    def advance(self, text: str) -> int | None:
        """Return the offset in `text` just past the first complete match, if there is one."""
        if self.matched_chars == 0 and self.string[0] not in text:
            return None
        for end, character in enumerate(text, start=1):
            self.matched_chars = self._extend(self.matched_chars, character)
            if self.matched_chars == len(self.string):
                return end
        return None

    def _extend(self, matched_chars: int, character: str) -> int:
        while matched_chars and self.string[matched_chars] != character:
            matched_chars = self._fallback[matched_chars]
        return matched_chars + (self.string[matched_chars] == character)
