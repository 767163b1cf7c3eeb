"""What stands in for the model: its tokens, its answers and its prefix cache."""

import hashlib
import json

BLOCK_TOKENS = 16
CONTEXT_TOKENS = 8192
ANSWER_TOKENS = 12  # after which it stops by itself
_TOKEN_CHARACTERS = 3


def prompt_tokens(body):
    prompt = body.get("prompt")
    if isinstance(prompt, list):
        return prompt
    if prompt is None:
        tools = "".join(f"<tool {tool['function']['name']}>" for tool in body.get("tools") or ())
        prompt = tools + "".join(f"<{turn['role']}>{_text(turn.get('content'))}" for turn in body["messages"])
    return [prompt[start : start + _TOKEN_CHARACTERS] for start in range(0, len(prompt), _TOKEN_CHARACTERS)]


def _text(content):
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def answer_words(weights, body, count=ANSWER_TOKENS):
    """One token each. They hold characters of several bytes, and one that only some parsers take for a line's end."""
    seed = hashlib.sha256(json.dumps([weights, prompt_tokens(body)]).encode()).hexdigest()
    marks = ("", "é", "火", "\u2028")
    return [f" {hashlib.sha256(f'{seed}{n}'.encode()).hexdigest()[:4]}{marks[n % 4]}" for n in range(count)]


def generate(weights, body, limit):
    """The pieces of an answer, a token each, and why it ended."""
    natural = limit if body.get("ignore_eos") else max(ANSWER_TOKENS, body.get("min_tokens", 0))
    words = answer_words(weights, body, min(limit, natural))
    if called_tool(body):
        pieces = ['{"words": "', *words[:2], '"}']
        return pieces[:limit], "tool_calls" if limit >= len(pieces) else "length"
    stops = body.get("stop") or []
    for index, word in enumerate(words):
        for stop in [stops] if isinstance(stops, str) else stops:
            if stop in word:
                return [*words[:index], word.partition(stop)[0]], "stop"
    return words, "length" if limit <= natural else "stop"


def called_tool(body):
    """It calls the first tool that it is offered, unless it has just had a result."""
    choice = body.get("tool_choice", "auto")
    if not body.get("tools") or choice == "none" or body["messages"][-1]["role"] == "tool":
        return None
    return (choice if isinstance(choice, dict) else body["tools"][0])["function"]["name"]


class PrefixCache:
    def __init__(self):
        self._blocks = set()

    def take(self, tokens, salt):
        """Store a prompt, and say how much of it was there. Its last token is always computed."""
        cached, key = 0, hash(salt)
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            key = hash((key, *tokens[end - BLOCK_TOKENS : end]))
            if key in self._blocks and end < len(tokens):
                cached = end
            self._blocks.add(key)
        return cached
