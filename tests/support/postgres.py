"""A real PostgreSQL server, from the system's package."""

import atexit
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import psycopg
import psycopg.sql

_DEADLINE_S = 60


def _program(name):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    assert found or shutil.which(name), "these tests need PostgreSQL's server: apt-get install postgresql"
    return found[-1] if found else shutil.which(name)


class Postgres:
    """With a `password`, it asks the user `stoker` for it. `prefix` runs it elsewhere, as in a network namespace."""

    def __init__(self, host="127.0.0.1", port=None, password=None, prefix=()):
        self.host, self.port, self._prefix = host, port or _free_port(host), list(prefix)
        self._password, self._process, self._numbers, self._frozen = password, None, itertools.count(), []

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="stoker-pg-"))  # pytest's folders are closed to other users
        self._as_owner = []
        if os.geteuid() == 0:  # which the server refuses to be
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_owner = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
        options = ["-D", "data", "-U", "stoker", "-E", "UTF8", "--locale=C", "-A", "trust", "--no-sync"]
        subprocess.run(
            [*self._as_owner, _program("initdb"), *options], cwd=self.folder, check=True, stdout=subprocess.DEVNULL
        )
        method = "scram-sha-256" if self._password else "trust"
        (self.folder / "data" / "pg_hba.conf").write_text(f"local all all trust\nhost all all all {method}\n")
        self.start()
        if self._password:
            self._administer(f"ALTER USER stoker PASSWORD {psycopg.sql.quote(self._password)}")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def new_database(self):
        """Gives its URL."""
        name = f"fleet{next(self._numbers)}"
        self._administer(f"CREATE DATABASE {name}")
        return f"postgresql://stoker@{self.host}:{self.port}/{name}"

    def start(self):
        # Without fsync, a commit still outlives the server's processes; no power is cut here.
        options = ["-D", "data", "-h", self.host, "-p", str(self.port), "-k", self.folder, "-F", "-B", "16MB"]
        with (self.folder / "log").open("a") as log:
            command = [*self._prefix, *self._as_owner, _program("postgres"), *options]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + _DEADLINE_S
        while True:
            with suppress(psycopg.OperationalError):
                return self._administer("SELECT 1")
            assert self._process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.05)

    def stop(self):
        """As a crash would, so it recovers from its log when it starts."""
        self.thaw()
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
        self._process.wait(_DEADLINE_S)

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        """Its sockets stay open, and nothing answers on them."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        self._frozen = [*server.children(), server]
        for process in self._frozen:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def _administer(self, statement):
        place = {"host": str(self.folder), "port": self.port, "user": "stoker", "dbname": "postgres"}
        with psycopg.connect(**place, autocommit=True, connect_timeout=_DEADLINE_S) as connection:
            connection.execute(statement)


def _free_port(host):
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


@cache
def shared_server():
    """One for each test process, for tests that leave it running."""
    server = Postgres().__enter__()
    atexit.register(server.__exit__)
    return server
