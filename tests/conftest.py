"""Any test that uses a store runs on both databases, unless it is marked for one."""

import importlib.util
import os
import signal
import zlib
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from hookctl import Hookctl
from hookctl.core.roles import Actor
from hookctl.store.db import schema
from support import schema_snapshot
from support.clock import Clock
from support.commands import Cli, Process
from support.listener import Listener
from support.postgres import PostgresServer, create_temporary_database, find_binaries
from support.receiver import Receiver

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, which child processes would inherit. Handlers are not.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SLOW_FIXTURES = {"spawn", "new_postgres", "postgres_server_url", "browser"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Mark the tests that start processes, which `make test-fast` skips, and interleave the test files."""
    # In directory order, the tests that wait for timeouts run together and leave the CPUs idle.
    items.sort(key=lambda item: zlib.crc32(item.nodeid.partition("::")[0].encode()))
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        uses_postgres = any(isinstance(value, str) and value == "postgres" for value in parameters)
        if uses_postgres or _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_generate_tests(metafunc):
    if "db" in metafunc.fixturenames:
        kinds = ["sqlite", "postgres"]
        marked_kinds = [kind for kind in kinds if metafunc.definition.get_closest_marker(f"{kind}_only")]
        metafunc.parametrize("db", marked_kinds or kinds, indirect=True)


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HOOKCTL_", "OTEL_")) and "_TEST_" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOOKCTL_DB", str(tmp_path / "hooks.db"))


@pytest.fixture(autouse=True)
def _use_schema_snapshot(request, monkeypatch):
    if request.path.parent.name != "migration":
        monkeypatch.setattr(schema, "apply_migration", schema_snapshot.apply_migration)


def require_dependency(dependency, description):
    """Return `dependency` if truthy, else skip the test. With HOOKCTL_TEST_STRICT (set in CI), fail instead."""
    if not dependency:
        (pytest.fail if os.environ.get("HOOKCTL_TEST_STRICT") else pytest.skip)(f"needs {description}")
    return dependency


@pytest.fixture(scope="session", name="require_dependency")
def get_dependency_checker():
    return require_dependency


@pytest.fixture(scope="session")
def postgres_server_url():
    require_dependency(importlib.util.find_spec("psycopg"), "psycopg")
    if url := os.environ.get("HOOKCTL_TEST_POSTGRES"):
        yield url
    else:
        require_dependency(find_binaries(), "PostgreSQL: install it, or set HOOKCTL_TEST_POSTGRES to a server's URL")
        with PostgresServer() as server:
            yield server.url


@pytest.fixture
def new_postgres(postgres_server_url):
    """Yield a function that creates an empty database and returns its URL."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(create_temporary_database(postgres_server_url))


@pytest.fixture
def db(request, tmp_path, monkeypatch):
    """Return the location of a store that does not exist yet, and export it as HOOKCTL_DB."""
    location = request.getfixturevalue("new_postgres")() if request.param == "postgres" else str(tmp_path / "hooks.db")
    monkeypatch.setenv("HOOKCTL_DB", location)
    return location


@pytest.fixture
def hooks(db):
    """Yield a client that, like the CLI, may send to a literal loopback URL."""
    with Hookctl(db) as client:
        yield client.within(Actor(trust_local=True))


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def timed_hooks(db, clock):
    """Yield a client of the same store that uses `clock` and no jitter."""
    with Hookctl(db, clock=clock, random=lambda: 0.5) as client:
        yield client.within(Actor(trust_local=True))


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def listen():
    """Return a function that starts a listener. The store is SQLite unless the test also uses `db` or `hooks`."""
    listeners = []
    clients = []

    def start_listener(hooks=None, **options):
        clients.append(hooks or Hookctl())
        listeners.append(Listener(clients[-1], **options))
        return listeners[-1]

    yield start_listener
    for resource in [*listeners, *clients]:
        resource.close()


@pytest.fixture
def cli():
    """Return an in-process CLI runner. It uses SQLite unless the test also requests `db`."""
    return Cli()


@pytest.fixture
def spawn(tmp_path):
    """Yield a function that starts a `hookctl` process, which is killed at teardown."""
    processes = []

    def start_process(*args, **options):
        processes.append(Process(args, tmp_path / f"process-{len(processes)}", **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
