"""What a cache with no limit would serve: the ceiling on a hit rate."""

from collections.abc import Iterable

from stoker_console.load.trace_file import HASH_BLOCK_TOKENS, TraceRequest

KV_BLOCK_TOKENS = 16


class UnlimitedCache:
    """It holds every prompt that it is given. A block counts as the same only after the same blocks."""

    def __init__(self, block_tokens: int = HASH_BLOCK_TOKENS) -> None:
        self._block_tokens = block_tokens  # that one hash id stands for
        self._nodes: dict[tuple[int, int], int] = {}  # by the node before it, and the hash id
        self._held_tokens: list[int] = []  # by node, since a prompt may end within a block

    def shared_tokens(self, request: TraceRequest) -> int:
        """The length of the longest prefix that it holds."""
        shared, node = 0, -1
        for hash_id in request.hash_ids:
            if (node := self._nodes.get((node, hash_id), -1)) < 0:
                break
            shared += self._held_tokens[node]
        return min(shared, request.prompt_tokens)

    def cached_tokens(self, request: TraceRequest) -> int:
        """As a worker counts them: in whole KV blocks, and never the last token, whose logits are needed."""
        tokens = max(0, min(self.shared_tokens(request), request.prompt_tokens - 1))
        return tokens - tokens % KV_BLOCK_TOKENS

    def add(self, request: TraceRequest) -> None:
        node = -1
        for index, hash_id in enumerate(request.hash_ids):
            node = self._nodes.setdefault((node, hash_id), len(self._held_tokens))
            tokens = min(self._block_tokens, request.prompt_tokens - index * self._block_tokens)
            if node == len(self._held_tokens):
                self._held_tokens.append(tokens)
            else:
                self._held_tokens[node] = max(self._held_tokens[node], tokens)


def ceiling_share(requests: Iterable[TraceRequest], block_tokens: int = HASH_BLOCK_TOKENS) -> float:
    """Of all prompt tokens, if each request finds everything that those before it computed."""
    cache = UnlimitedCache(block_tokens)
    cached = total = 0
    for request in requests:
        cached += cache.cached_tokens(request)
        total += request.prompt_tokens
        cache.add(request)
    return cached / total if total else 0.0
