"""Outboxes in existing application databases: column types, multiple servers and application locks."""

import sqlite3
import threading
import uuid
from contextlib import closing

import pytest

from hookctl import InvalidInput
from support.postgres import PostgresServer, find_binaries

pytestmark = pytest.mark.sqlite_only


@pytest.fixture(autouse=True)
def endpoint(hooks, receiver):
    return hooks.endpoints.create(receiver.url)


@pytest.mark.parametrize("id_type", ["uuid", "text", "char(36)"])
def test_outbox_supports_any_id_type_enum_status_and_short_error_column(hooks, postgres_application, receiver, id_type):
    application = postgres_application
    application.execute_script(
        f"""CREATE TYPE state AS ENUM ('pending', 'queued', 'processed', 'failed');
            CREATE TABLE webhook_outbox (id {id_type} PRIMARY KEY, event_type text, aggregate_id uuid, payload text,
                status state DEFAULT 'pending', created_at timestamptz(3), processed_at timestamp, error varchar(9))"""
    )
    application.insert_rows({"id": str(uuid.UUID(int=1))}, {"id": str(uuid.UUID(int=2)), "payload": None})

    hooks.deliver(outbox=application.source)

    assert application.read_column() == ["processed", "failed"] and len(receiver.requests) == 1
    assert application.read_column("error") == [None, "the paylo"]


def test_configuration_error_is_rejected_without_failing_rows(hooks, postgres_application):
    application = postgres_application
    application.create_minimal_table(payload="bytea")
    application.insert_rows({"payload": b"{}"})

    for options, cause in (
        ({}, "column payload"),
        ({"outbox_account": "hookctl"}, "reserved for alerts"),
        ({"outbox": "mysql://localhost/app"}, "the outbox must be"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            hooks.deliver(**{"outbox": application.source} | options)
    assert application.read_column() == ["pending"]


def test_identically_configured_servers_have_separate_results(hooks, sqlite_application, receiver, require_dependency):
    pytest.importorskip("psycopg")
    require_dependency(find_binaries(), "PostgreSQL's binaries")
    receiver.set_responses(lambda request: request.json["data"])
    with PostgresServer() as first_server, PostgresServer() as second_server:
        retrying_application, failing_application = (
            type(sqlite_application)(server.url) for server in (first_server, second_server)
        )
        for application, status_code in ((retrying_application, "500"), (failing_application, "404")):
            application.create_default_table()
            application.insert_rows({"payload": status_code})
            hooks.deliver(outbox=application.source)

        assert (retrying_application.read_column(), failing_application.read_column()) == (["queued"], ["failed"])
        assert hooks.deliveries.cancel(all=True) and hooks.prune("0s").deliveries == 0  # the queued row references it


def test_relay_waits_for_reader_in_rollback_journal_mode(hooks, sqlite_application):
    sqlite_application.create_default_table()
    sqlite_application.insert_rows({})
    with closing(sqlite3.connect(sqlite_application.source, check_same_thread=False)) as reader:
        reader.executescript("BEGIN; SELECT * FROM webhook_outbox")
        (rollback_timer := threading.Timer(0.3, reader.rollback)).start()
        try:
            hooks.deliver(outbox=sqlite_application.source)
        finally:
            rollback_timer.join()

    assert sqlite_application.read_column() == ["processed"]
