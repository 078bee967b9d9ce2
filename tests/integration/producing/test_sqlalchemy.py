"""The SQLAlchemy helper, with the real relay."""

import asyncio
import gc
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from hookctl import Hookctl
from hookctl.sqlalchemy import Outbox
from support.faults import is_postgres

RAW_JSON = b'{"z":1.10,"a":123456789012345678901234567890,"text":"\\u00e9 :name %s"}'


@pytest.fixture
def source(db, request, tmp_path):
    return request.getfixturevalue("new_postgres")() if is_postgres(db) else f"sqlite:///{tmp_path}/app.db"


def build_engine_url(source, sqlite="pysqlite", postgres="psycopg"):
    return sa.make_url(source).set(drivername=f"postgresql+{postgres}" if is_postgres(source) else f"sqlite+{sqlite}")


@pytest.fixture
def engine(source):
    engine = sa.create_engine(build_engine_url(source))
    yield engine
    engine.dispose()


@pytest.fixture
def outbox(engine):
    outbox = Outbox(sa.MetaData())
    outbox.table.metadata.create_all(engine)
    return outbox


def list_event_types(webhooks):
    return [event.type for event in webhooks.events()]


def test_committed_rows_are_delivered_as_written(hooks, receiver, source, engine, outbox):
    hooks.endpoints.create(receiver.url, account="acme")
    with Session(engine) as session:
        session.execute(outbox.insert("undone", account="acme"))
        session.rollback()
        session.execute(
            outbox.insert("order.created", RAW_JSON, account="acme", resource="o7", key="k", at="2020-01-02")
        )
        session.commit()
        hooks.deliver(outbox=source)
        assert session.scalars(sa.select(outbox.table.c.status)).all() == ["processed"]

    [request] = receiver.requests
    [event] = hooks.events.list()
    assert request.body.endswith(b'"resource":"o7","data":' + RAW_JSON + b"}")
    assert (event.type, event.key, event.timestamp) == ("order.created", "k", datetime(2020, 1, 2, tzinfo=UTC))


def test_async_session_inserts_outbox_rows(source, outbox, webhooks):
    async def run_checkout():
        engine = create_async_engine(build_engine_url(source, "aiosqlite", "asyncpg"))
        async with AsyncSession(engine) as session:
            await session.execute(outbox.insert("undone"))
            assert list_event_types(webhooks) == ["undone"]
            await session.rollback()
            await session.execute(outbox.insert("kept", RAW_JSON))
            await session.commit()
        await engine.dispose()

    asyncio.run(run_checkout())
    hooks = Hookctl()
    hooks.deliver(outbox=source)
    assert [bytes(hooks.events.show(event.id).data) for event in hooks.events.list()] == [RAW_JSON]
    assert list_event_types(webhooks) == ["kept"]  # listed once, although it is in both the outbox and the store


def test_fixture_lists_only_executed_inserts_that_are_not_rolled_back(engine, outbox, webhooks):
    with Session(engine) as session:
        outbox.insert("never.executed")
        session.execute(outbox.insert("first", {"n": 1}))
        Hookctl().emit("direct")
        with session.begin_nested() as savepoint:
            with session.begin_nested():
                session.execute(outbox.insert("nested"))
            assert list_event_types(webhooks) == ["first", "direct", "nested"]
            savepoint.rollback()
        session.execute(outbox.insert("last"))
        assert [(event.type, event.data) for event in webhooks.events()] == [
            ("first", {"n": 1}),
            ("direct", {}),
            ("last", {}),
        ]
    assert list_event_types(webhooks) == ["direct"]

    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(outbox.insert("autocommitted"))
    assert list_event_types(webhooks) == ["direct", "autocommitted"]


def test_fixture_excludes_events_of_garbage_collected_session(engine, outbox, webhooks):
    with Session(engine) as session, session.begin():
        session.execute(outbox.insert("kept"))
    Session(engine).execute(outbox.insert("dropped"))
    gc.collect()
    assert list_event_types(webhooks) == ["kept"]


@pytest.mark.postgres_only
def test_fixture_excludes_rolled_back_two_phase_transaction(engine, outbox, webhooks):
    with Session(engine, twophase=True) as session:
        session.execute(outbox.insert("undone"))
        session.rollback()
        assert list_event_types(webhooks) == []


@pytest.mark.postgres_only
def test_fixture_excludes_events_of_failed_commit(engine, outbox, webhooks):
    with pytest.raises(sa.exc.IntegrityError), engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (n int UNIQUE INITIALLY DEFERRED)")
        connection.exec_driver_sql("INSERT INTO orders VALUES (1), (1)")
        connection.execute(outbox.insert("order.created"))
    assert list_event_types(webhooks) == []


ALEMBIC_ENV_SCRIPT = """
from alembic import context

context.configure(**context.config.attributes, compare_server_default=True)
context.run_migrations()
"""


def test_alembic_autogenerates_complete_migration(hooks, source, engine, tmp_path):
    outbox = Outbox(sa.MetaData())
    migrations_directory = tmp_path / "migrations"
    config = Config(tmp_path / "alembic.ini")
    command.init(config, str(migrations_directory))
    (migrations_directory / "env.py").write_text(ALEMBIC_ENV_SCRIPT)
    config = Config(tmp_path / "alembic.ini", attributes={"target_metadata": outbox.table.metadata})
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as config.attributes["connection"]:
        command.revision(config, autogenerate=True)  # Generate on SQLite, which may differ from production.
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "head")
        command.check(config)
        config.attributes["connection"].execute(outbox.insert("order.created"))

    hooks.deliver(outbox=source)
    assert [event.type for event in hooks.events.list()] == ["order.created"]
    indexes = sa.inspect(engine).get_indexes("webhook_outbox")
    assert [index["name"] for index in indexes] == ["webhook_outbox_pending", "webhook_outbox_queued"]
    assert all(index["dialect_options"][f"{engine.name}_where"] is not None for index in indexes)
