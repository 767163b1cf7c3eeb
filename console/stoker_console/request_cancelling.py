"""Cancelling requests, as the console and the command line both preview it and do it."""

import shlex
from collections.abc import Sequence

from stoker_console.formatting import duration
from stoker_core.errors import StokerError
from stoker_core.words import counted
from stoker_fleet.client.agents import each, listed
from stoker_fleet.preview import Preview
from stoker_fleet.sources import RequestSource
from stoker_fleet.tracing import RequestRecord

_MOST_LISTED = 5


def preview_cancel(records: Sequence[RequestRecord]) -> Preview:
    first, more = records[0], len(records) - _MOST_LISTED
    effects = [*map(_describe, records[:_MOST_LISTED]), *([f"and {more} more"] if more > 0 else [])]
    return Preview(
        f"Cancel request {first.id}" if len(records) == 1 else f"Cancel {len(records)} requests",
        [*effects, "The work stops and its KV is freed. The client gets error 499, request_cancelled"],
        None,
        shlex.join(["stoker", "requests", "--cancel", *(record.key for record in records)]),
    )


async def cancel_requests(source: RequestSource, records: Sequence[RequestRecord]) -> None:
    done, failures = await each(map(source.cancel, records))
    if failures:
        raise StokerError((f"only {len(done)} of {len(records)} were cancelled: " if done else "") + listed(failures))


def _describe(record: RequestRecord) -> str:
    place = f"in {record.spans[-1].phase} on {record.spans[-1].worker or 'the gateway'}" if record.spans else "running"
    progress = f"{duration(record.elapsed_s)} old, {counted(record.output_tokens, 'token')} sent"
    return f"{record.key[:8]} of {record.tenant}: {place}, {progress}"
