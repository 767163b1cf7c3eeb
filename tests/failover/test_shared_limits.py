"""Gateways that count each other's use of a key, through nothing but their agents' statuses."""

from types import SimpleNamespace

import msgspec
import pytest

from stoker_fleet.api_keys import KeyTerms
from stoker_fleet.state import GatewayReport, GatewayStatus, State
from stoker_gateway.backend import RequestError
from stoker_gateway.tenants.limits import LimitedBackend
from stoker_gateway.tenants.sharing import MAX_SHARED_KEYS, SHARE_EVERY_S, Sharing

REQUEST = SimpleNamespace(key="k", background=False, choice=0, prompt=[1] * 6)


class Gateway:
    def __init__(self, node_id, terms, clock, started_at=1.0):
        self.id, self.sharing, self.started_at = node_id, Sharing(node_id), started_at
        self.limited = LimitedBackend(self, {"k": terms}.get, lambda _: None, lambda: clock.now_s, self.sharing.spend)

    async def generate(self, _):
        yield SimpleNamespace(usage=SimpleNamespace(prompt_tokens=6, completion_tokens=4))

    async def admits(self):
        try:
            return bool([delta async for delta in self.limited.generate(REQUEST)])
        except RequestError:
            return False

    @property
    def gateway(self):
        report = msgspec.json.encode(GatewayReport(spendings=self.sharing.spendings))
        report = msgspec.json.decode(report, type=GatewayReport)
        return GatewayStatus("url", State.READY, started_at=self.started_at, report=report)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 120}, {"tokens_per_minute": 1200}])
@pytest.mark.parametrize("busy", [1, 3])
async def test_a_key_gets_its_limit_once_however_it_is_spread(limit, busy):
    clock, admitted = SimpleNamespace(now_s=0.0), 0
    gateways = [Gateway(name, KeyTerms("acme", **limit), clock) for name in "abc"]
    while clock.now_s < 180:
        admitted += sum([await each.admits() for each in gateways[:busy] for _ in range(3)])
        for each in gateways:
            each.sharing.exchange(gateways, each.limited.charge)
        clock.now_s += SHARE_EVERY_S
    assert admitted == pytest.approx(120 + 3 * 120, abs=10)  # the first minute's worth, and three of refills


def test_a_spending_counts_once_a_restart_begins_anew_and_many_keys_take_turns():
    clock, charged, listener = SimpleNamespace(now_s=0.0), [], Sharing("a")
    for started_at in (1.0, 2.0):
        other = Gateway("b", None, clock, started_at)
        for number in range(MAX_SHARED_KEYS + 5):
            other.sharing.spend(f"{started_at}-{number}", "requests", 1)
        for _ in range(20):
            other.sharing.exchange([], None)
            listener.exchange([other], lambda key, *_: charged.append(key))
        assert other.sharing.spendings == []
    assert len(charged) == len(set(charged)) == 2 * (MAX_SHARED_KEYS + 5)
