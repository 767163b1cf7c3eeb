"""Why a request went where it did, in the words that the console and the command line share."""

from msgspec.structs import asdict

from stoker_core.words import counted
from stoker_fleet.routes import Bid, Misses, Reason, RouteRecord

BECAUSE = {
    Reason.ONLY: "no other worker could take it",
    Reason.CACHE: "it held more of the prompt, or in a faster tier",
    Reason.SESSION: "the request's session prefers it",
    Reason.LOAD: "it had less work in flight",
    Reason.SPREAD: "the workers were equal, and it was its turn",
    Reason.TURN: "it was its turn in the round-robin",
}
BRIEFLY = {
    Reason.ONLY: "only choice",
    Reason.CACHE: "best cache",
    Reason.SESSION: "its session",
    Reason.LOAD: "least load",
    Reason.SPREAD: "a tie",
    Reason.TURN: "its turn",
}


def describe_route(record: RouteRecord) -> list[str]:
    chosen, computed = record.chosen, describe_misses(record.misses)
    handed = f", and handed to {record.decode}" if record.decode != chosen.worker else ""
    cached = f"Cached: {record.cached_tokens:,} of {counted(record.prompt_tokens, 'prompt token')}"
    return [
        f"Sent to {chosen.worker} because {BECAUSE[record.reason]}{handed}",
        f"{cached}; computed: {computed}" if computed else cached,
        f"Chosen: {describe_bid(chosen)}",
        *([f"Next best: {describe_bid(record.runner_up)}"] if record.runner_up else []),
    ]


def describe_misses(misses: Misses) -> str:
    return ", ".join(f"{tokens:,} {cause.replace('_', ' ')}" for cause, tokens in asdict(misses).items() if tokens)


def describe_bid(bid: Bid) -> str:
    places = {
        "on its device": bid.device_tokens,
        "in its host RAM": bid.host_tokens,
        "on its disk": bid.disk_tokens,
        f"from {bid.peer}": bid.peer_tokens,
    }
    held = ", ".join(f"{tokens:,} {place}" for place, tokens in places.items() if tokens) or "none"
    return f"{bid.worker} would cost {counted(bid.cost, 'token')}, {bid.load:,} of them in flight; cached: {held}"
