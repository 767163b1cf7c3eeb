"""Models that reason between `<think>` and `</think>` before they answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

OPEN, CLOSE = "<think>", "</think>"
SWITCHES = ("thinking", "enable_thinking")  # the template variables of Kimi and of Qwen
_TAIL_TOKENS = 3  # a template writes at most some newlines after the tag


@dataclass(frozen=True)
class Thinking:
    open_id: int
    close_id: int
    begun: bool = False  # by the prompt

    @staticmethod
    def of_model(template: str, added_tokens: Mapping[str, int]) -> "Thinking | None":
        if "think" in template and OPEN in added_tokens and CLOSE in added_tokens:
            return Thinking(added_tokens[OPEN], added_tokens[CLOSE])
        return None

    def after(self, prompt: Sequence[int]) -> "Thinking | None":
        """None if the prompt has ended the reasoning already."""
        tags = [token_id for token_id in prompt[-_TAIL_TOKENS:] if token_id in (self.open_id, self.close_id)]
        return None if tags[-1:] == [self.close_id] else replace(self, begun=bool(tags))


def without_thinking(prompt: str) -> str:
    """Some templates open the reasoning whatever they are told."""
    return f"{prompt}\n{CLOSE}\n\n" if prompt[-32:].rstrip().endswith(OPEN) else prompt
