"""The process of each rank but the first. It ends as soon as rank 0 has gone, whatever it is doing."""

import logging
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec

from stoker_core.auth import TOKEN_VARIABLE
from stoker_core.challenge import challenge_bytes, proof
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.launch import LISTENER_FD_VARIABLE, RankSpec, record_failure, set_up_child
from stoker_core.network import fill
from stoker_core.report import Progress
from stoker_core.scheduling.plan import Plan
from stoker_engine.ranks.messages import (
    BEAT_S,
    LINES,
    Beat,
    Begin,
    Copy,
    Done,
    Hello,
    Line,
    framed,
    receive,
    receive_task,
)

if TYPE_CHECKING:
    from stoker_engine.startup import Engine

_CONNECT_S = 10.0
_UNACKNOWLEDGED_MS = 4000  # of beats, before rank 0's host counts as gone


class _Follower:
    def __init__(self, spec: RankSpec, token: str) -> None:
        self._spec = spec
        self._lines = {line: _connect(spec, token, line) for line in LINES}
        self._beat = Beat()
        self._engine: Engine | None = None

    def run(self) -> NoReturn:
        self._start(self._step)
        with suppress(OSError):
            beats, timeout_s = self._lines["beats"], 0.0
            while not select.select([beats], [], [], timeout_s)[0]:  # rank 0 says nothing here, but may hang up
                if self._engine and not self._beat.failure:
                    self._beat.pulse, self._beat.figures = self._engine.runner.pulse, self._engine.figures()
                beats.sendall(framed(self._beat))
                timeout_s = BEAT_S if self._beat.figures else BEAT_S / 10
        logging.shutdown()
        os._exit(0)

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except ConnectionError:
                pass  # the beats notice too
            except Exception as error:  # it stays, since its leaving would make its peers fail and share the blame
                self._beat.blameless = not isinstance(error, StokerError)
                self._beat.failure = record_failure(error)

        threading.Thread(target=guarded, name=work.__name__.lstrip("_"), daemon=True).start()

    def _show(self, progress: Progress) -> None:
        self._beat.progress = progress

    def _step(self) -> None:
        spec, steps = self._spec, self._lines["steps"]
        checkpoint = open_checkpoint(spec.worker.source, self._show)
        if checkpoint.version != spec.version:
            raise StokerError(f"{spec.worker.source} holds version {checkpoint.version}, and rank 0 has {spec.version}")
        self._show(Progress("starting"))
        from stoker_engine.ranks.links import Meeting  # torch takes seconds to import, and the beats must begin
        from stoker_engine.startup import start_engine

        self._beat.prepared = True
        meeting = Meeting(spec.rank, spec.local_rank, spec.leader[0], receive(steps, Begin).meeting_port)
        self._engine = start_engine(spec.worker, checkpoint, self._show, meeting=meeting)
        runner = self._engine.runner
        self._start(self._copy)
        while True:
            task = receive_task(steps)
            result, drafts = (runner.execute(task), []) if isinstance(task, Plan) else ({}, runner.propose(task))
            steps.sendall(framed(Done(result, drafts, runner.fuse.failure)))

    def _copy(self) -> None:
        assert self._engine
        copies, store = self._lines["copies"], self._engine.runner.store
        while True:
            copy = receive(copies, Copy)
            data = memoryview(bytearray(store.format.bytes_of(copy.blocks)))
            if copy.writes:
                fill(copies, data)
                store.write_blocks(copy.blocks, [data])
                copies.sendall(b"\0")
            else:
                store.read_blocks(copy.blocks, [data])
                copies.sendall(data)


def _connect(spec: RankSpec, token: str, line: Line) -> socket.socket:
    connection = socket.create_connection(spec.leader, _CONNECT_S)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if line == "beats" and hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
    fill(connection, memoryview(challenge := bytearray(challenge_bytes())))
    connection.sendall(framed(Hello(proof(token, challenge), spec.rank, line)))
    return connection


def main() -> None:
    set_up_child()
    spec = msgspec.json.decode(sys.argv[1], type=RankSpec)
    if listener_fd := os.environ.pop(LISTENER_FD_VARIABLE, None):  # an agent gives each of its children one
        os.close(int(listener_fd))
    try:
        follower = _Follower(spec, os.environ.pop(TOKEN_VARIABLE))
    except OSError as error:
        record_failure(StokerError(f"cannot reach rank 0 at {spec.leader[0]} port {spec.leader[1]}: {error}"))
        sys.exit(1)
    follower.run()


if __name__ == "__main__":
    main()
