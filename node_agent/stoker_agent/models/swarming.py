"""From whom a node takes each file, and when it is the one to read the source. Plain data, with no sockets."""

import hashlib
from collections.abc import Mapping

from stoker_agent.models.peer_wire import Part, Stock
from stoker_agent.models.peers import Peer

Stocks = Mapping[Peer, Stock]  # of the peers that answer, and that have not failed this pull


def senders_of(sha256: str, node_id: str, zone: str, stocks: Stocks) -> list[Peer]:
    """A file enters a zone once: of the nodes there that want it, one goes abroad, and the rest wait for that one."""
    holders = [peer for peer, stock in stocks.items() if sha256 in stock.blobs]
    if near := [peer for peer in holders if peer.zone == zone]:
        return near
    wanting = [peer.id for peer, stock in stocks.items() if peer.zone == zone and stock.part is Part.FOLLOWING]
    importer = min([node_id, *wanting], key=lambda each: hashlib.sha256(f"{sha256} {each}".encode()).digest())
    return holders if importer == node_id else []


def next_part(node_id: str, part: Part, stocks: Stocks) -> Part:
    """For a node that lacks a file that no peer has. `stocks` were asked for while it showed `part`.

    It reads only after it has shown its claim and then found no other, so no two that hear each other both read.
    """
    claimants = [peer.id for peer, stock in stocks.items() if stock.part is Part.CLAIMING]
    if any(stock.part is Part.READING for stock in stocks.values()) or any(other < node_id for other in claimants):
        return Part.FOLLOWING
    return Part.READING if part is Part.CLAIMING and not claimants else Part.CLAIMING
