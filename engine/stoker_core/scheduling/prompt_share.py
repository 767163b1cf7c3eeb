"""How prompts divide a step, so that a huge one neither blocks short ones nor starves behind them."""

from collections.abc import Collection

from stoker_core.scheduling.sequence import Sequence


def share_out(prompts: Collection[Sequence], token_budget: int) -> dict[Sequence, int]:
    """Half goes to the oldest, and the rest to whoever is closest to finishing."""
    if not prompts or not token_budget:
        return {}
    oldest = min(prompts, key=lambda prompt: prompt.arrival)
    shares = {oldest: min(oldest.pending, (token_budget + 1) // 2)}
    token_budget -= shares[oldest]
    for prompt in sorted(prompts, key=lambda prompt: (prompt.pending, prompt.arrival)):
        if more := min(prompt.pending - shares.get(prompt, 0), token_budget):
            shares[prompt] = shares.get(prompt, 0) + more
            token_budget -= more
    return shares


def is_due(waiting: Sequence, uncached_tokens: int, prompts: Collection[Sequence], token_budget: int) -> bool:
    """Whether it would get a share now. One that would not is better off waiting: its prefix may get cached."""
    if all(waiting.arrival < prompt.arrival for prompt in prompts):
        return token_budget > 0
    return sum(prompt.pending for prompt in prompts if prompt.pending <= uncached_tokens) < token_budget
