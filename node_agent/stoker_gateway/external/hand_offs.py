"""How each engine's prefill server hands a request to its decode server."""

import secrets
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from stoker_core.network import http_url
from stoker_core.protocol import ExternalOffer, HandOff
from stoker_gateway.external.bodies import Body
from stoker_gateway.external.chunks import Chunk, ServerError
from stoker_gateway.external.legs import Legs, Reply
from stoker_gateway.routing.load import WorkerLoad
from stoker_gateway.routing.route import Route


class Begun(NamedTuple):
    reply: Reply  # that has the answer
    cached_tokens: int | None = None  # if that reply's own count would be wrong


async def begin(legs: Legs, route: Route, body: Body) -> Begun:
    hand_off = server_of(route.prefill).hand_off
    if route.split and hand_off:
        return await _HAND_OFFS[hand_off](legs, route, body)
    return Begun(legs.call(route.decode, body))


def server_of(worker: WorkerLoad) -> ExternalOffer:
    assert worker.offer.external
    return worker.offer.external


async def _nixl(legs: Legs, route: Route, body: Body) -> Begun:
    """One after the other: the first answer says where the KV is."""
    unknown = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    wish = {"do_remote_decode": True, "do_remote_prefill": False, **unknown}
    prefilled = await legs.whole(legs.call(route.prefill, _prompt_only(route, body, wish)))
    if not prefilled.kv_transfer_params:
        return Begun(legs.call(route.decode, body))
    reply = legs.call(route.decode, body | {"kv_transfer_params": prefilled.kv_transfer_params})
    return Begun(reply, _cached_tokens(prefilled))


async def _mooncake(legs: Legs, route: Route, body: Body) -> Begun:
    """Both at once. They find each other by the transfer's id."""
    server = server_of(route.prefill)
    if not server.engine_ids:
        raise _no_bootstrap(route)
    rank, transfer = _rank_for(route, len(server.engine_ids)), {"transfer_id": f"xfer-{legs.request_id}"}
    to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **transfer}
    to_decode = {"do_remote_decode": False, "do_remote_prefill": True, **transfer}
    to_decode |= {"remote_bootstrap_addr": http_url(*_bootstrap(route)), "remote_engine_id": server.engine_ids[rank]}
    # It keeps the KV only if its answer ends by its length.
    unstoppable = {name: value for name, value in body.items() if name != "stop"} | {"ignore_eos": True}
    headers = {"X-data-parallel-rank": str(rank)}
    prefill = legs.call(route.prefill, _prompt_only(route, unstoppable, to_prefill), headers)
    reply = legs.call(route.decode, body | {"kv_transfer_params": to_decode})
    prefilled = await legs.whole(prefill)
    if prefilled.choice.finish_reason != "length":
        raise ServerError("kept no KV to hand over", worker_id=route.prefill.id)
    return Begun(reply, _cached_tokens(prefilled))


async def _sglang(legs: Legs, route: Route, body: Body) -> Begun:
    """The same body to both at once. The cached count travels with the KV."""
    host, port = _bootstrap(route)
    room = {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}
    body = body | room | {"bootstrap_room": secrets.randbits(63)}
    legs.call(route.prefill, body | {"model": server_of(route.prefill).served_name})
    return Begun(legs.call(route.decode, body))


_HAND_OFFS: dict[HandOff, Callable[[Legs, Route, Body], Awaitable[Begun]]] = {
    HandOff.NIXL: _nixl,
    HandOff.MOONCAKE: _mooncake,
    HandOff.SGLANG: _sglang,
}


def _prompt_only(route: Route, body: Body, transfer: Body) -> Body:
    kept = {name: value for name, value in body.items() if name not in ("stream_options", "min_tokens")}
    fields = {"stream": False, "max_tokens": 1, "kv_transfer_params": transfer}
    return kept | fields | {"model": server_of(route.prefill).served_name}


def _cached_tokens(prefilled: Chunk) -> int:
    return prefilled.usage.cached_tokens if prefilled.usage else 0


def _rank_for(route: Route, ranks: int) -> int:
    """Each data-parallel rank has its own cache, so a session keeps to one."""
    session = route.demand.session
    return sum(session) % ranks if session else secrets.randbelow(ranks)


def _bootstrap(route: Route) -> tuple[str, int]:
    if address := server_of(route.prefill).bootstrap:
        return address
    raise _no_bootstrap(route)


def _no_bootstrap(route: Route) -> ServerError:
    return ServerError("has no bootstrap server that answers", worker_id=route.prefill.id)
