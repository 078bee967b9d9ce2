"""`hookctl.django` in this process, and examples/shop in a subprocess."""

import asyncio
import json
import shutil
import sys
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import django
import psycopg
import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import connections, transaction
from django.test import override_settings
from django.utils.translation import gettext_lazy
from psycopg.conninfo import conninfo_to_dict

from hookctl import Hookctl, InvalidInput
from hookctl.django import aemit, emit
from hookctl.django.databases import get_address
from hookctl.outbox.table_schema import COLUMNS
from hookctl.store.db import location
from support.manual import ROOT, find_code_blocks

SQLITE = "django.db.backends.sqlite3"
POSTGRES = "django.db.backends.postgresql"
PASSWORD = "p@ss/w:rd ?#%41&=é'"


@pytest.fixture
def configure_databases():
    """Yield a function that sets DATABASES, which Django's `override_settings` cannot override."""
    if not settings.configured:
        settings.configure(INSTALLED_APPS=["hookctl.django"], LOGGING_CONFIG=None, TIME_ZONE="UTC")
        django.setup()

    def set_databases(**databases):
        for connection in connections.all(initialized_only=True):
            connection.close()
            del connections[connection.alias]
        connections.settings = connections.configure_settings(databases)

    yield set_databases
    set_databases()


def build_postgres_settings(url):
    parameters = conninfo_to_dict(url)
    return {
        "ENGINE": POSTGRES,
        "NAME": parameters.pop("dbname"),
        "PASSWORD": parameters.pop("password", PASSWORD),
        "OPTIONS": parameters,
    }


@pytest.fixture
def database(db, request, tmp_path):
    """Return Django settings for a database with the same backend as the store."""
    if location.is_postgres(db):
        return build_postgres_settings(request.getfixturevalue("new_postgres")())
    return {"ENGINE": SQLITE, "NAME": tmp_path / "my app?.db"}


@pytest.fixture
def outbox_rows(configure_databases, database, hooks, receiver):
    configure_databases(default=database)
    call_command("migrate", verbosity=0)
    hooks.endpoints.create(receiver.url)
    return apps.get_model("hookctl.OutboxEvent").objects


def test_committed_events_are_delivered_with_unchanged_data(outbox_rows, hooks, receiver, capsys):
    hooks.endpoints.create(receiver.url, account="acme")
    data = {"z": Decimal("1.10"), "id": uuid.uuid4(), "at": datetime.now(UTC), "on": date.today(), "nul": "\0é"}
    raw_json = b'{"z":1.10,"a":123456789012345678901234567890.5}'
    with transaction.atomic():
        emit("a.python", data | {"text": [gettext_lazy("Paid")]}, account="acme", resource="order_7", key="k")
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            emit("a.undone")
            raise ZeroDivisionError
        circular_list = []
        circular_list.append(circular_list)
        for invalid_data in (float("nan"), object(), datetime.now(), b"{", circular_list):
            with pytest.raises(InvalidInput):
                emit("a.bad", invalid_data)
        emit("a.exact", raw_json)
    hooks.emit("a.direct", data | {"text": ["Paid"]})

    call_command("deliver_webhooks", "--json", "--timeout", "60s")

    requests_by_type = {request.json["type"]: request for request in receiver.requests}
    assert (
        sorted(requests_by_type) == ["a.direct", "a.exact", "a.python"] and raw_json in requests_by_type["a.exact"].body
    )
    assert (
        requests_by_type["a.python"].body.partition(b'"data"')[2]
        == requests_by_type["a.direct"].body.partition(b'"data"')[2]
    )
    assert (requests_by_type["a.python"].json["account"], requests_by_type["a.python"].json["resource"]) == (
        "acme",
        "order_7",
    )
    assert [row.status for row in outbox_rows.all()] == ["processed"] * 2
    assert outbox_rows.get(event_type="a.exact").payload == raw_json.decode()
    output = capsys.readouterr()
    assert json.loads(output.out)["delivered"] == 3 and "w%3Ard" not in f"{output}{hooks.status()}"


def test_aemit_writes_on_the_connection_of_the_calling_request(outbox_rows, receiver):
    @async_to_sync
    async def run_view(event_type, data):
        return await aemit(event_type, data, resource=7, key=event_type)

    row = run_view("order.stored", {"status": gettext_lazy("Paid")})
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        run_view("order.rolled_back", {})
        raise ZeroDivisionError
    with pytest.raises(InvalidInput):
        run_view("order.invalid", object())
    call_command("deliver_webhooks", "--json", "--timeout", "60s")

    assert list(outbox_rows.all()) == [row]
    assert [(request.json["resource"], request.json["data"]) for request in receiver.requests] == [
        ("7", {"status": "Paid"})
    ]


def test_migration_creates_default_outbox_table_and_is_reversible(outbox_rows):
    call_command("makemigrations", "--check", "--dry-run")
    call_command("check", "--database", "default", "--fail-level", "WARNING")
    connection = connections["default"]
    with connection.cursor() as cursor:
        for _ in range(2):
            cursor.execute("INSERT INTO webhook_outbox (event_type, payload) VALUES ('a.b', '{}')")
        columns = connection.introspection.get_table_description(cursor, "webhook_outbox")
        indexes = connection.introspection.get_constraints(cursor, "webhook_outbox")

    assert {column.name: column.null_ok for column in columns} == {column.name: column.nullable for column in COLUMNS}
    assert {"webhook_outbox_pending", "webhook_outbox_queued"} <= set(indexes)
    first, second = outbox_rows.filter(status="pending", created_at__gt=datetime.now(UTC) - timedelta(minutes=9))
    assert first.event_key != second.event_key
    call_command("migrate", "hookctl", "zero", verbosity=0)
    with pytest.raises(CommandError, match="migrate --database default"):
        call_command("deliver_webhooks")


def test_timestamp_is_utc_when_use_tz_is_false(outbox_rows, receiver):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        connections["default"].close()
        emit("a.b", at="2026-03-01T12:00:00Z")
        assert outbox_rows.get().created_at == datetime(2026, 3, 1, 21)
        call_command("deliver_webhooks", drain=True)
    assert receiver.requests[0].json["timestamp"] == "2026-03-01T12:00:00.000Z"


@pytest.mark.sqlite_only
def test_router_selects_database_unless_alias_is_passed(outbox_rows, configure_databases, database, receiver, tmp_path):
    class Router:
        def db_for_write(self, model, **hints):
            return "events"

    configure_databases(default=database, events={"ENGINE": SQLITE, "NAME": f"file:{tmp_path}/events.db?mode=rwc"})
    with override_settings(DATABASE_ROUTERS=[Router()]):
        call_command("migrate", database="events", verbosity=0)
        emit("a.named", using="default")
        emit("a.routed")
        call_command("deliver_webhooks")
        assert [request.json["type"] for request in receiver.requests] == ["a.routed"]
        call_command("deliver_webhooks", database="default")
    assert [request.json["type"] for request in receiver.requests] == ["a.routed", "a.named"]


@pytest.mark.postgres_only
def test_worker_uses_role_and_schema_from_settings(outbox_rows, configure_databases, database, receiver):
    with connections["default"].cursor() as cursor:
        cursor.execute("CREATE SCHEMA shop AUTHORIZATION pg_database_owner")
    options = {"options": "-c search_path=shop", "assume_role": "pg_database_owner", "server_side_binding": True}
    configure_databases(default=database | {"OPTIONS": database["OPTIONS"] | options})
    call_command("migrate", verbosity=0)
    emit("a.b", {"n": 1})

    call_command("deliver_webhooks")

    assert [request.json["data"] for request in receiver.requests] == [{"n": 1}]
    with psycopg.connect(get_address(connections["default"])) as worker:
        assert worker.execute("SELECT current_user").fetchone() == ("pg_database_owner",)


@pytest.mark.parametrize("host", ["/run/my sockets/a:b", "::1", "one,two"])
def test_settings_round_trip_through_libpq_and_password_is_masked(configure_databases, host):
    parameters = {"NAME": "a/b?", "USER": "me@x", "PASSWORD": PASSWORD, "HOST": host, "PORT": 6432}
    configure_databases(
        default=parameters
        | {"ENGINE": POSTGRES, "OPTIONS": {"sslmode": "verify-full", "pool": True, "isolation_level": 1}}
    )

    location.require_postgres(url := location.resolve_location(get_address(connections["default"])))

    expected = {"dbname": "a/b?", "user": "me@x", "password": PASSWORD, "host": host, "port": "6432"}
    assert conninfo_to_dict(url) == expected | {"sslmode": "verify-full"}
    assert location.mask_location(url).startswith("postgresql://me%40x:***@/")


def test_in_memory_and_unsupported_databases_are_rejected(configure_databases):
    configure_databases(default={"ENGINE": SQLITE, "NAME": ":memory:"}, other={"ENGINE": "django.db.backends.dummy"})
    with pytest.raises(CommandError, match="in memory"):
        call_command("deliver_webhooks")
    with pytest.raises(CommandError, match="needs SQLite or PostgreSQL, and the database 'other'"):
        call_command("deliver_webhooks", database="other")
    with pytest.raises(ImproperlyConfigured, match="needs SQLite or PostgreSQL"):
        emit("a.b", using="other")


def test_manual_example_runs(outbox_rows):
    exec(find_code_blocks("docs/producing.md", "py", "## Django")[0], {})
    assert outbox_rows.get().account == "acme"


class TestExampleShop:
    @pytest.fixture
    def shop_directory(self, tmp_path):
        return shutil.copytree(ROOT / "examples/shop", tmp_path / "shop", ignore=shutil.ignore_patterns("*.db"))

    def test_shop_test_suite_passes_on_postgres(self, shop_directory, spawn, new_postgres):
        parameters = conninfo_to_dict(new_postgres())
        env = {"PGDATABASE": parameters.pop("dbname")} | {
            f"PG{name.upper()}": value for name, value in parameters.items()
        }
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}  # other plugins are slow to load
        program = [sys.executable, "-m", "pytest", "-p", "pytest_django.plugin", "-p", "hookctl.testing"]

        process = spawn(program=program, cwd=shop_directory, env=env)

        assert process.wait(90) == 0 and "4 passed" in process.out, process.out + process.err

    def test_workers_deliver_order_and_stop_on_sigterm(self, shop_directory, spawn, cli, receiver):
        options = {"program": [sys.executable, "manage.py"], "cwd": shop_directory, "env": {"PGDATABASE": ""}}
        script = """from django.core.management import call_command
from orders.models import create_order
call_command("makemigrations", "--check")
call_command("migrate")
create_order(User.objects.create_user("ada"), Item.objects.get(name="teapot"), 2)"""
        spawn("shell", "-c", script, **options).wait_for_exit()
        cli("endpoints", "create", receiver.url, "--account", "customer_1")

        worker = spawn("deliver_webhooks", "--watch", "--workers", 2, **options)

        worker.wait_for_output("delivered")
        worker.stop()
        assert [request.json["data"]["total"] for request in receiver.requests] == ["49.80"]


def test_fixture_lists_uncommitted_rows_in_order_from_async_code(outbox_rows, webhooks):
    async def list_event_types():
        return [event.type for event in webhooks.events()]

    with transaction.atomic():
        emit("first")
        Hookctl().emit("direct")
        with transaction.atomic():
            emit("undone")
            assert asyncio.run(list_event_types()) == ["first", "direct", "undone"]
            transaction.set_rollback(True)
        emit("last")
        assert asyncio.run(list_event_types()) == ["first", "direct", "last"]
    connections.close_all()
    assert asyncio.run(list_event_types()) == ["first", "direct", "last"]
    assert connections["default"].connection is None
