"""How much a worker takes on, and the check that a request is within that."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker_core.images import Patching, images_problem
from stoker_core.protocol import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Refusal, Refused, Role, Sampling, Submit

# A step holds up every stream in it and cannot be interrupted, so workers with streams take smaller prompt chunks.
_STEP_TOKENS = {
    "cpu": {Role.PREFILL: 256, Role.MIXED: 128, Role.DECODE: 128},
    "cuda": {Role.PREFILL: 8192, Role.MIXED: 2048, Role.DECODE: 1024},
}
_MAX_RUNNING = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    context_tokens: int
    max_running: int
    step_tokens: Mapping[Role, int]
    max_queued: int = 1024  # in each lane
    patching: Patching | None = None  # None if the model takes no images

    @classmethod
    def for_device(
        cls, device_type: str, vocab_size: int, context_tokens: int, step_tokens: int | None, stages: int = 1
    ) -> "Limits":
        """Each stage of a pipeline works on a batch of its own."""
        if step_tokens is None:
            return cls(vocab_size, context_tokens, stages * _MAX_RUNNING[device_type], _STEP_TOKENS[device_type])
        # Streams beyond a step's budget would be admitted only to stand still.
        max_running = stages * min(_MAX_RUNNING[device_type], step_tokens)
        return cls(vocab_size, context_tokens, max_running, dict.fromkeys(Role, step_tokens))

    def check(self, request: Submit, kv_tokens: int, queued: int) -> Refused | None:
        if problem := self._invalid(request):
            return Refused(request.request_id, Refusal.INVALID, problem)
        total = request.prompt_length + request.max_tokens
        if total > self.context_tokens:
            message = f"{total} tokens exceed the context of {self.context_tokens}"
            return Refused(request.request_id, Refusal.TOO_LONG, message)
        cached_here = len(request.token_ids) if request.hand_off else total
        if cached_here > kv_tokens:
            message = f"{cached_here} tokens exceed the KV pool of {kv_tokens}"
            return Refused(request.request_id, Refusal.TOO_LONG, message)
        if queued >= self.max_queued:
            return Refused(request.request_id, Refusal.BUSY, f"{queued} requests are queued")
        return None

    def _invalid(self, request: Submit) -> str | None:
        token_ids = request.token_ids
        if not 0 < request.prompt_length <= len(token_ids) < request.prompt_length + request.max_tokens:
            return "prompt_length and max_tokens leave nothing to generate"
        if min(token_ids) < 0 or max(token_ids) >= self.vocab_size:
            return f"token_ids must be below {self.vocab_size}"
        if request.ticket and not 0 < request.ticket.token_count < len(token_ids):
            return "the ticket must cover some tokens, and not the last"
        if problem := images_problem(request.images, request.prompt_length, self.patching):
            return problem
        return self._cannot_steer(request) if _is_drawable(request.sampling) else "a sampling setting is out of range"

    def _cannot_steer(self, request: Submit) -> str | None:
        sampling, vocabulary = request.sampling, range(self.vocab_size)
        if len(sampling.logit_bias) > MAX_LOGIT_BIASES:
            return f"logit_bias may name at most {MAX_LOGIT_BIASES} tokens"
        if not all(token_id in vocabulary for token_id, _ in sampling.logit_bias):
            return f"the token ids of logit_bias must be below {self.vocab_size}"
        if sampling.min_tokens and sum(each in vocabulary for each in request.stop_token_ids) == self.vocab_size:
            return "min_tokens cannot be reached, since every token is a stop token"
        return None


def _is_drawable(sampling: Sampling) -> bool:
    """Wider than any API allows: it only keeps one request from failing a step that others share."""
    return (
        0 <= sampling.temperature <= 1e6
        and 0 <= sampling.top_p <= 1
        and sampling.top_k >= 0
        and 0 < sampling.repetition_penalty <= 1e6
        and abs(sampling.presence_penalty) <= 1e6
        and abs(sampling.frequency_penalty) <= 1e6
        and 0 <= (sampling.logprobs or 0) <= MAX_TOP_LOGPROBS
        and all(abs(bias) <= 1e6 for _, bias in sampling.logit_bias)
        and sampling.min_tokens >= 0
    )
