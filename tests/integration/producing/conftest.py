import queue
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from hookctl import Hookctl
from hookctl.web.serving import run_api_server

MINIMAL_TABLE_SQL = """CREATE TABLE webhook_outbox (
    id {id}, event_type VARCHAR(255), aggregate_id VARCHAR(255), payload {payload},
    status VARCHAR(50) DEFAULT 'pending', created_at TIMESTAMP, processed_at TIMESTAMP)"""


class ApplicationDatabase:
    """An application's database, which contains an outbox table."""

    def __init__(self, source):
        self.source = source
        self.dialect = "postgresql" if "://" in source else "sqlite"

    @contextmanager
    def connect(self):
        """Yield a connection in a transaction, and commit it when the block exits."""
        if self.dialect == "sqlite":
            with closing(sqlite3.connect(self.source, timeout=60)) as connection, connection:
                yield connection
        else:
            import psycopg

            with psycopg.connect(self.source) as connection:
                yield connection

    def execute_script(self, script):
        with self.connect() as connection:
            (connection.executescript if self.dialect == "sqlite" else connection.execute)(script)

    def create_default_table(self):
        self.execute_script(Hookctl().outbox_schema(self.dialect))

    def create_minimal_table(self, payload="JSONB"):
        id_type = "INTEGER PRIMARY KEY" if self.dialect == "sqlite" else "SERIAL PRIMARY KEY"
        self.execute_script(MINIMAL_TABLE_SQL.format(id=id_type, payload=payload))

    def insert_rows(self, *rows, connection=None):
        with ExitStack() as stack:
            connection = connection or stack.enter_context(self.connect())
            for overrides in rows:
                row = {"event_type": "order.paid", "payload": "{}"} | overrides
                placeholders = ", ".join(["?" if self.dialect == "sqlite" else "%s"] * len(row))
                connection.execute(
                    f"INSERT INTO webhook_outbox ({', '.join(row)}) VALUES ({placeholders})", [*row.values()]
                )

    def read_column(self, name="status"):
        with self.connect() as connection:
            return [value for (value,) in connection.execute(f"SELECT {name} FROM webhook_outbox ORDER BY id")]


@pytest.fixture(params=["from-sqlite", "from-postgres"])
def application(request, tmp_path):
    is_postgres = request.param == "from-postgres"
    return ApplicationDatabase(request.getfixturevalue("new_postgres")() if is_postgres else str(tmp_path / "app.db"))


@pytest.fixture
def sqlite_application(tmp_path):
    return ApplicationDatabase(str(tmp_path / "app.db"))


@pytest.fixture
def postgres_application(new_postgres):
    return ApplicationDatabase(new_postgres())


@pytest.fixture
def start_api(db):
    """Yield a function that starts the API server on a thread and returns a factory of authenticated clients."""
    with ExitStack() as stack:

        def start_server(
            networks=("private",), store=db, log=lambda log_events: None, store_config=None, **serve_options
        ):
            hooks = stack.enter_context(Hookctl(store, store_config=store_config))
            startup_events = queue.SimpleQueue()
            stop = threading.Event()

            def route_log_events(log_events):
                (startup_events.put if log_events[0].name in ("serve.ready", "serve.no_token") else log)(log_events)

            executor = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(stop.set)
            options = {"sender": None, "report": route_log_events, "stop": stop} | serve_options
            server_future = executor.submit(run_api_server, hooks, "127.0.0.1", 0, networks, **options)
            server_future.add_done_callback(lambda _: startup_events.put(None))
            url = (startup_events.get() or server_future.result())[0].details["url"]

            def create_client(account=None, **options):
                token = hooks.tokens.create(account=account, all_accounts=account is None, **options).token
                headers = {"authorization": f"Bearer {token}"}
                return stack.enter_context(
                    httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60, verify=False)
                )

            return create_client

        yield start_server


@pytest.fixture
def create_api_client(start_api):
    return start_api()


@pytest.fixture
def api(create_api_client):
    """Return an API client whose token covers all accounts."""
    return create_api_client()
