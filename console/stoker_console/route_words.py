"""Why a request went where it did, in the words that the console and the command line share."""

from stoker_fleet.routes import Bid, Reason

BECAUSE = {
    Reason.ONLY: "no other worker could take it",
    Reason.CACHE: "it held more of the prompt, or in a faster tier",
    Reason.SESSION: "the request's session prefers it",
    Reason.LOAD: "it had less work in flight",
    Reason.SPREAD: "the workers were equal, and it was its turn",
    Reason.TURN: "it was its turn in the round-robin",
}


def describe_bid(bid: Bid) -> str:
    places = {
        "on its device": bid.device_tokens,
        "in its host RAM": bid.host_tokens,
        "on its disk": bid.disk_tokens,
        f"from {bid.peer}": bid.peer_tokens,
    }
    held = ", ".join(f"{tokens:,} {place}" for place, tokens in places.items() if tokens) or "none"
    return f"{bid.worker} would cost {bid.cost:,} tokens, {bid.load:,} of them in flight; cached: {held}"
