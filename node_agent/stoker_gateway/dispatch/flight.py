"""A request in a gateway's hands: what was asked, what has been sent, and how many workers it has lost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.protocol import TRIAL_TOKENS, Finish, Logprobs, Output, Peer, Sampling, Submit, Ticket
from stoker_gateway.backend import GenerationRequest, Placement
from stoker_gateway.routing.index import PromptKeys
from stoker_gateway.routing.load import RESERVED_OUTPUT_TOKENS, Demand, WorkerLoad
from stoker_gateway.routing.route import Route
from stoker_gateway.tracing.trace import Trace

# One lost worker says nothing about any of its requests, and trying them all alone would hold up a healthy one.
_LOSSES_TO_BE_SUSPECT = 2
_TOKENS_TO_BE_CLEARED = 8


@dataclass(frozen=True)
class Job:
    id: str
    model: str
    version: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_token_ids: frozenset[int] = frozenset()
    session: bytes | None = None
    open_ended: bool = False  # the client set no limit, so the answer may end where its worker's pool does
    public_id: str = ""  # as the client knows it, if that is not `id`
    trace: Trace = field(default_factory=Trace, compare=False, repr=False)
    keys: PromptKeys | None = field(default=None, compare=False, repr=False)  # if the prompt is hashed already
    grammar: str = ""
    background: bool = False
    waits: bool = True
    admitted: bool = False  # as in `Demand`

    @staticmethod
    def of(request: GenerationRequest, version: str, prompt: PromptKeys, max_tokens: int) -> "Job":
        """With what any engine needs."""
        return Job(
            id=request.id,
            model=request.model,
            version=version,
            prompt=prompt.token_ids,
            keys=prompt,
            max_tokens=max_tokens,
            sampling=request.sampling,
            session=request.session.encode(errors="replace") if request.session else None,
            open_ended=request.max_tokens is None,
            public_id=request.public_id,
            trace=request.trace,
            background=request.background,
            waits=request.waits,
            admitted=request.choice > 0,
        )


class Tokens(NamedTuple):
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None  # never HANDED_OFF
    cached_tokens: int
    placement: Placement

    def one_by_one(self) -> Iterator["Tokens"]:
        for count, token_id in enumerate(self.token_ids, 1):
            logprobs = self.logprobs and self.logprobs[count - 1 : count]
            finish = self.finish if count == len(self.token_ids) else None
            yield Tokens([token_id], logprobs, finish, self.cached_tokens, self.placement)


@dataclass
class Flight:
    """A job and the tokens it has been sent, which is all that another worker needs to go on."""

    job: Job
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    legs: int = 0
    avoid: frozenset[WorkerLoad] = frozenset()  # workers that refused it
    losses: int = 0  # of workers, with few tokens between them
    _crashes: int = 0  # those losses that no operator asked for
    _sent_at_loss: int = 0
    _prompt: PromptKeys = field(init=False)

    def __post_init__(self) -> None:
        self._prompt = self.job.keys or PromptKeys(self.job.prompt)

    @property
    def on_trial(self) -> bool:
        """It may be what crashes workers, so it runs alone until it has shown otherwise."""
        return self._crashes >= _LOSSES_TO_BE_SUSPECT and len(self.output) < self._sent_at_loss + TRIAL_TOKENS

    def lose_worker(self, *, planned: bool) -> None:
        if len(self.output) >= self._sent_at_loss + _TOKENS_TO_BE_CLEARED:
            self.losses = self._crashes = 0
        self.losses += 1
        self._crashes += not planned
        self._sent_at_loss = len(self.output)

    def submit(
        self, route: Route, *, hand_off: bool = False, ticket: Ticket | None = None, peer: Peer | None = None
    ) -> Submit:
        job = self.job
        self.legs += 1
        return Submit(
            request_id=f"{job.id}/{self.legs}",
            token_ids=job.prompt + self.output,
            prompt_length=len(job.prompt),
            max_tokens=min(job.max_tokens, route.decode.offer.kv_tokens - len(job.prompt)),
            sampling=job.sampling,
            stop_token_ids=job.stop_token_ids,
            hand_off=hand_off,
            ticket=ticket,
            alone=self.on_trial,
            peer=peer,
            tenant=self._prompt.tenant,
            images=self._prompt.images,
            grammar=job.grammar,
            background=job.background,
        )

    def accept(self, output: Output, placement: Placement) -> Tokens:
        if not self.output:  # only the worker that computed the prompt knows what it was spared
            self.cached_tokens = output.cached_tokens
        self.output += output.token_ids
        finish = None if output.finish is Finish.HANDED_OFF else output.finish
        return Tokens(output.token_ids, output.logprobs, finish, self.cached_tokens, placement)

    def demand(self) -> Demand:
        job, sent = self.job, len(self.output)
        known_tokens, output_tokens = len(job.prompt) + sent, job.max_tokens - sent
        if job.open_ended:
            output_tokens = min(output_tokens, max(1, RESERVED_OUTPUT_TOKENS - sent))
        return Demand(
            model=job.model,
            version=job.version,
            known_tokens=known_tokens,
            output_tokens=output_tokens,
            prompt=self._prompt,
            session=job.session,
            avoid=self.avoid,
            resumed=self.legs > 0,
            one_worker=self.on_trial or job.background,
            answering=sent > 0,
            background=job.background,
            waits=job.waits,
            admitted=job.admitted,
        )
