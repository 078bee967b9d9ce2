"""Throwaway PostgreSQL servers, from the installed binaries."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from support.network import find_free_port, wait_until

USER = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # the servers refuse to run as root
_NON_DURABLE_SETTINGS = "fsync = off\nfull_page_writes = off\nwal_init_zero = off\nshared_buffers = 32MB\n"


def find_binaries():
    """Return the directory of initdb and pg_ctl, or None. Debian does not put them on PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def create_server_directory(name):
    directory = Path(tempfile.mkdtemp(prefix=f"hookctl-{name}-"))
    if USER:
        shutil.chown(directory, USER)
    return directory


class PostgresServer:
    def __init__(self, *, durable=False, host="127.0.0.1"):
        """Create a cluster. Without `durable`, fsync is off: data survives a server crash, but not an OS crash."""
        self.port = find_free_port()
        self.url = f"postgresql://postgres@{host}:{self.port}/postgres"
        self.directory = create_server_directory("postgres")
        self._create_data_directory()
        with (self.directory / "data/postgresql.conf").open("a") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '{host}'\nunix_socket_directories = ''\n")
            settings.write("max_connections = 200\n" + ("" if durable else _NON_DURABLE_SETTINGS))

    def start(self):
        self._run_program("pg_ctl", "--wait", "--log", str(self.directory / "log"), "start")

    def stop_immediately(self):
        self._run_program("pg_ctl", "--wait", "--mode=immediate", "stop", check=False)

    def fetch_value(self, sql, *args):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql, args or None)
            return cursor.description and cursor.fetchone()[0]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        if (self.directory / "data/postmaster.pid").exists():
            self.stop_immediately()
        shutil.rmtree(self.directory)

    def _create_data_directory(self):
        self._run_program("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync")

    def _run_program(self, program, *args, check=True):
        command = [str(find_binaries() / program), "-D", str(self.directory / "data"), *args]
        subprocess.run(command, user=USER, cwd=self.directory, check=check, stdout=subprocess.DEVNULL, timeout=90)


class Replica(PostgresServer):
    """An asynchronous streaming replica."""

    def __init__(self, primary):
        self.primary = primary
        super().__init__()

    def wait_for_replay(self):
        position = self.primary.fetch_value("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: self.fetch_value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", position))

    def stop_replication(self):
        """Replay the primary's commits so far, and then stop replication."""
        self.wait_for_replay()
        self.fetch_value("ALTER SYSTEM SET primary_conninfo = ''")
        self.fetch_value("SELECT pg_reload_conf()")
        wait_until(lambda: not self.primary.fetch_value("SELECT count(*) FROM pg_stat_replication"))

    def promote_to_primary(self):
        self._run_program("pg_ctl", "--wait", "promote")

    def _create_data_directory(self):
        self._run_program(
            "pg_basebackup", "--dbname", self.primary.url, "--write-recovery-conf", "-c", "fast", "--no-sync"
        )


def build_multi_host_url(*servers):
    return f"postgresql://postgres@{','.join(f'127.0.0.1:{server.port}' for server in servers)}/postgres"


@contextmanager
def create_temporary_database(server_url):
    import psycopg

    name = f"hookctl_test_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        with psycopg.connect(server_url, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
