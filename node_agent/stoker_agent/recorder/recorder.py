"""The flight recorder. The lead records the whole fleet, and every other agent its own node."""

import asyncio
import logging
import sqlite3
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aiohttp import web
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.recorder.fleet_changes import journal_fleet_changes
from stoker_agent.recorder.takes import Takes
from stoker_agent.recorder.tape import Tape
from stoker_agent.recorder.thinning import frame_interval_s
from stoker_core.errors import StokerError
from stoker_fleet.event import Event
from stoker_fleet.history.archive import MOMENT_PATH, TIMELINE_PATH, TRAFFIC_PATH, Moment, Seek, Stretch
from stoker_fleet.history.past import HISTORY_FILE
from stoker_fleet.history.reel import Reel
from stoker_fleet.history.secrecy import Scrubber, secrets_of
from stoker_fleet.timeline import RecorderStatus
from stoker_fleet.view import FleetView, NodeView

log = logging.getLogger(__name__)

_SLOW_WRITE_S = 15.0
_CLOSEST_FRAMES_S = 0.2
_MOST_WAITING_READS = 32
_MOST_CAUGHT_UP_EVENTS = 2000
_SECRETS_FRESH_S = 60.0
_QUIET_S = 600.0  # a disk that keeps filling and clearing is journalled once in this time

Answer = TypeVar("Answer")


class Recorder:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._node = post.node
        self._interval_s = frame_interval_s(sum(len(node.workers) for node in post.fleet.nodes))
        self._tape = Tape(post.directory / HISTORY_FILE, post.fleet.history)
        self._takes = Takes(self._interval_s)
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._scrubber = Scrubber(secrets_of(post.fleet))
        self._secrets_read_s = time.monotonic()
        self._waiting_reads = 0
        self._recorded_at = time.time()
        self._writing = False
        self._journalled: tuple[str, float] | None = None  # the last failure, and when
        self._owes_all_clear = False
        journal_fleet_changes(post.fleet, self._node.id, self._node.store, self._scrubber)

    def routes(self) -> list[web.RouteDef]:
        return [
            endpoint(MOMENT_PATH, Seek, self._seek),
            endpoint(TIMELINE_PATH, Stretch, partial(self._read, Reel.chronicle)),
            endpoint(TRAFFIC_PATH, Stretch, partial(self._read, Reel.traffic)),
        ]

    async def run(self) -> None:
        # A large fleet's agents are a little apart, since simulated ones share a process.
        offset_s = zlib.crc32(self._node.id.encode()) % 100 / 100 if self._interval_s > 2 else 0.0
        try:
            while True:
                await asyncio.sleep(self._interval_s - (time.time() - offset_s) % self._interval_s + 0.005)
                await self.record()
        finally:
            self._thread.submit(self._tape.close)
            self._thread.shutdown(wait=False)

    async def record(self) -> None:
        """One frame. A failure is told, and never raised."""
        if self._writing:
            return
        self._writing, self._recorded_at = True, time.time()
        try:
            view, earlier = self._view(), self._earlier_events()
            if all(node.status is None and node.error is None for node in view.nodes):
                return  # the lead has yet to hear of anyone
            writing = asyncio.wrap_future(self._thread.submit(self._write, view, earlier))
            if not (await asyncio.wait([writing], timeout=_SLOW_WRITE_S))[0]:
                self._fail(f"the disk that holds {self._tape.path} does not answer")
            self._node.recorder = RecorderStatus(await writing)
        except StokerError as error:
            self._fail(str(error))
        except Exception as error:
            log.exception("the flight recorder failed")
            self._fail(f"{type(error).__name__}: {error}")
        else:
            if self._owes_all_clear:
                self._owes_all_clear = False
                self._node.store.journal(self._node.id, "history is recorded again")
        finally:
            self._writing = False

    def _view(self) -> FleetView:
        if self._post.leads:
            return self._post.client.view()
        fleet, status = self._post.fleet, self._node.status()
        node = NodeView(status.id, self._post.client.link(status.id).url, status, 0.0, None, tuple(status.workers))
        return FleetView(fleet.name, status.at, fleet.targets, (node,), self._post.lead_id)

    def _earlier_events(self) -> list[tuple[str, Event]]:
        """Of its own journal: what a burst, or a time without a recorder, has pushed out of the node's status."""
        node, last_id = self._node, self._takes.last_event_id(self._node.id)
        if node.store.events and node.store.events[0].id > last_id + 1 and not node.recorder.error:
            oldest_at = time.time() - self._post.fleet.history.keep_hours * 3600
            with suppress(sqlite3.Error):
                saved = node.store.saved_events(last_id, _MOST_CAUGHT_UP_EVENTS)
                return [(node.id, event) for event in saved if event.at > oldest_at]
        return []

    def _fail(self, error: str) -> None:
        node, now_s = self._node, time.monotonic()
        node.recorder = RecorderStatus(node.recorder.first_at, error)
        last_error, last_s = self._journalled or ("", 0.0)
        if error != last_error or (not self._owes_all_clear and now_s - last_s > _QUIET_S):
            self._journalled, self._owes_all_clear = (error, now_s), True
            node.store.journal(node.id, f"history is not being recorded: {error}")

    async def _seek(self, seek: Seek) -> object:
        """An export that ends now must show what was done a moment ago."""
        if seek.for_export and self._recorded_at + _CLOSEST_FRAMES_S < min(seek.at, time.time()):
            await self.record()
        return await self._read(self._moment, seek)

    async def _read(self, read: Callable[[Reel, Answer], object], question: Answer) -> object:
        def on_thread() -> object:
            try:
                return read(self._tape.reel(), question)
            except sqlite3.Error as error:
                self._takes.forget()
                raise _ReadError(self._tape.explained(error)) from error

        if self._waiting_reads >= _MOST_WAITING_READS:
            raise StokerError(f"the recorder of {self._node.id} is busy: {self._node.recorder.error or 'try again'}")
        self._waiting_reads += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(on_thread))
        except _ReadError as error:
            self._fail(str(error))
            raise
        except RuntimeError as error:
            raise StokerError(f"the agent of {self._node.id} is stopping") from error
        finally:
            self._waiting_reads -= 1

    # The rest runs on the recorder's thread.

    def _write(self, view: FleetView, earlier: list[tuple[str, Event]]) -> float | None:
        if time.monotonic() - self._secrets_read_s > _SECRETS_FRESH_S:
            self._scrubber, self._secrets_read_s = Scrubber(secrets_of(self._post.fleet)), time.monotonic()
        try:
            first_at = self._tape.write(self._takes.take(view, self._scrubber, earlier))
        except StokerError:
            self._takes.forget()  # the next file may be a new one
            raise
        self._takes.written(view)
        return first_at

    def _moment(self, reel: Reel, seek: Seek) -> Moment:
        """Only this host may know some of the secrets."""
        moment = reel.moment(seek)
        return replace(moment, frame=self._scrubber.packed(moment.frame)) if seek.for_export and moment.at else moment


class _ReadError(StokerError):
    """The file is at fault, and not the question."""
