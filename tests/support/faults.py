"""Fault injection for a store: a write lock, a full disk, a clock offset and a dropped connection."""

import os
import re
import selectors
import socket
import sqlite3
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

# For processes under a file size limit: Python would cache truncated bytecode, and fail to import it later.
NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}

# Imports FILE, and kills itself SECONDS after writing EVENTS events. Arguments: FILE EVENTS SECONDS.
KILLED_IMPORT_SCRIPT = """
import os, sys, threading, hookctl
def progress(stage, done, total):
    if stage == "Emitting" and done >= int(sys.argv[2]):
        if not float(sys.argv[3]):
            os.kill(os.getpid(), 9)
        threading.Timer(float(sys.argv[3]), os.kill, [os.getpid(), 9]).start()
try:
    print(hookctl.Hookctl().emit_file(sys.argv[1], progress=progress).emitted, flush=True)
except hookctl.HookctlError as error:
    sys.exit(str(error))
"""

_NOTIFICATION = re.compile(rb"A\0\0\0.{5}hookctl\0", re.DOTALL)  # a type, a length, a process id and the channel


def is_postgres(db):
    return db.startswith(("postgresql://", "postgres://"))


@contextmanager
def hold_write_lock(db):
    """Hold the write lock of `db`. Reads still succeed."""
    if is_postgres(db):
        import psycopg

        with psycopg.connect(db) as connection:
            # In the order that hookctl takes them.
            connection.execute("LOCK hookctl.workers, hookctl.accounts, hookctl.endpoints IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(db, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def hold_account_lock(hooks, account):
    """Hold the lock of `account` with an uncommitted emit on another thread."""
    lock_acquired = threading.Event()
    release = threading.Event()

    def hold_lock():
        with hooks.atomic():
            hooks.emit("a.held", account=account)
            lock_acquired.set()
            release.wait(30)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_lock)
        assert lock_acquired.wait(30)
        try:
            yield
        finally:
            release.set()


def fetch_rows(db, sql):
    """Run `sql` on `db` without hookctl, and return the rows."""
    if is_postgres(db):
        import psycopg

        with psycopg.connect(db, options="-c search_path=hookctl") as connection:
            return connection.execute(sql).fetchall()
    with closing(sqlite3.connect(db, timeout=60)) as connection:
        return connection.execute(sql).fetchall()


@contextmanager
def simulate_full_disk(*pids, max_file_bytes=4096):
    """Limit the size of the files that the processes `pids` can write. Linux only."""
    import resource

    def set_limit(size):
        for pid in pids:
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    set_limit(max_file_bytes)
    try:
        yield
    finally:
        set_limit(resource.RLIM_INFINITY)


class WallClock:
    """An adjustable wall clock for Python processes that are started with `env`."""

    _PATCH = """import mmap, struct, time
with open({path!r}, "rb") as file:
    offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
real, real_ns = time.time, time.time_ns
time.time = lambda: real() + struct.unpack("q", offset)[0]
time.time_ns = lambda: real_ns() + struct.unpack("q", offset)[0] * 10**9
"""

    def __init__(self, directory):
        self._file = Path(directory) / "offset"
        self._file.write_bytes(bytes(8))
        (Path(directory) / "sitecustomize.py").write_text(self._PATCH.format(path=str(self._file)))
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}

    def set_offset(self, seconds):
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", seconds))


class Relay:
    """A TCP relay in front of PostgreSQL, which can delay, cut, redirect and tamper with what passes."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.set_target(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        user = parts.netloc.rpartition("@")
        netloc = f"{user[0]}{user[1]}127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=netloc, query="sslmode=disable").geturl()
        self.is_refusing = False
        self.rewrite = lambda data: data
        self.commit_dropped = threading.Event()
        self.notified = threading.Event()  # a client's LISTEN has been answered with a notification
        self.delay = 0.0  # added to each round trip
        self.round_trips = 0
        self._commit_fault = None
        self._sockets = set()

    def set_target(self, url):
        """Route new connections to `url`. Open connections keep their target, as after a DNS change."""
        parts = urlsplit(url)
        self._server_address = (parts.hostname, parts.port or 5432)

    def lose_commit(self, after, *, committed):
        """Drop the next connection whose transaction contains `after`: after COMMIT if `committed`, else before."""
        self.commit_dropped.clear()
        self._commit_fault = (after, committed)

    def drop_connections(self):
        for peer_socket in list(self._sockets):
            with suppress(OSError):
                peer_socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *error):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def _accept_connections(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve_connection, args=[client], daemon=True).start()

    def _serve_connection(self, client):
        with client, suppress(OSError), socket.create_connection(self._server_address) as server:
            self._sockets.add(client)
            with selectors.DefaultSelector() as selector:
                for peer_socket in (client, server):
                    peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(peer_socket, selectors.EVENT_READ)
                self._forward_data(selector, client, server)
        self._sockets.discard(client)

    def _forward_data(self, selector, client, server):
        is_triggered = False
        has_response = True
        while not self.is_refusing:
            source = selector.select()[0][0].fileobj
            if not (data := source.recv(1 << 16)):
                return
            if source is server:
                if _NOTIFICATION.search(data):
                    self.notified.set()
                client.sendall(data)
                has_response = True
                continue
            if has_response:  # Pipelined data accumulates during the delay.
                self.round_trips = self.round_trips + 1
                has_response = False
                time.sleep(self.delay)
            commit_fault = self._commit_fault
            is_triggered = commit_fault and (is_triggered or commit_fault[0] in data)
            if is_triggered and b"COMMIT\0" in data:
                self._commit_fault = None
                if commit_fault[1]:
                    server.sendall(data)
                    while server not in (ready := [key.fileobj for key, _ in selector.select()]) and ready:
                        server.sendall(client.recv(1 << 16))  # in a pipeline, Sync follows
                self.commit_dropped.set()
                return
            server.sendall(self.rewrite(data))
