"""How workers that could all take a request are ranked, and what made the first one win."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from stoker_core.protocol import Role
from stoker_fleet.routes import Reason
from stoker_gateway.routing.quotes import Quote


class Policy(Protocol):
    @property
    def name(self) -> str: ...

    def rank(self, quotes: Sequence[Quote]) -> list[Quote]:
        """Best first."""

    def reason(self, first: Quote, second: Quote) -> Reason: ...


class Cheapest:
    """Equals take turns."""

    name = "cache"

    def rank(self, quotes: Sequence[Quote]) -> list[Quote]:
        return sorted(quotes, key=lambda q: (q.cost, q.worker.offer.role is Role.MIXED, q.worker.last_turn))

    def reason(self, first: Quote, second: Quote) -> Reason:
        leads = {Reason.CACHE: second.work - first.work, Reason.SESSION: first.credit - second.credit}
        leads[Reason.LOAD] = second.cost - first.cost - sum(leads.values())
        return Reason.SPREAD if first.cost == second.cost else max(leads, key=leads.__getitem__)


class RoundRobin:
    """The baseline to measure against. Workers still pull what their peers hold."""

    name = "round_robin"

    def rank(self, quotes: Sequence[Quote]) -> list[Quote]:
        return sorted(quotes, key=lambda quote: quote.worker.last_turn)

    def reason(self, first: Quote, second: Quote) -> Reason:
        return Reason.TURN


POLICIES: dict[str, Policy] = {policy.name: policy for policy in (Cheapest(), RoundRobin())}


class Choice(NamedTuple):
    quote: Quote
    runner_up: Quote | None
    reason: Reason


def choose(policy: Policy, ranked: Sequence[Quote]) -> Choice:
    if len(ranked) == 1:
        return Choice(ranked[0], None, Reason.ONLY)
    return Choice(ranked[0], ranked[1], policy.reason(ranked[0], ranked[1]))
