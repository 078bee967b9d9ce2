"""The minimum PostgreSQL version, and restores on Neon."""

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from hookctl import Hookctl, StoreError
from support.faults import fetch_rows


@pytest.fixture
def set_server_version(monkeypatch):
    return lambda version: monkeypatch.setattr(psycopg.ConnectionInfo, "server_version", version)


@pytest.mark.postgres_only
def test_store_is_rejected_before_version_14(db, hooks, set_server_version):
    set_server_version(13_0022)
    with pytest.raises(StoreError, match="PostgreSQL 13, and hookctl needs 14") as caught:
        hooks.emit("order.placed")
    assert caught.value.code == "unsupported_version"
    assert fetch_rows(db, "SELECT 1 FROM pg_namespace WHERE nspname = 'hookctl'") == []

    set_server_version(14_0000)
    assert hooks.emit("order.placed").sequence == 1


@pytest.mark.parametrize("options", [[], ["--watch"]])
def test_outbox_is_rejected_before_version_14(cli, new_postgres, set_server_version, options):
    outbox_url = new_postgres()
    set_server_version(13_0022)

    assert "PostgreSQL 13, and hookctl needs 14" in cli("deliver", "--outbox", outbox_url, *options, code=1).stderr


@pytest.mark.parametrize("address", ["mysql://localhost/app", "host=localhost dbname=app"])
def test_error_for_an_invalid_outbox_address_names_the_outbox(cli, address):
    assert "the outbox must be a file path" in cli("deliver", "--outbox", address, code=1).stderr


@pytest.mark.postgres_only
def test_new_neon_timeline_advances_sequences_once(db):
    def emit_on_timeline(timeline_id):
        with psycopg.connect(db) as connection:
            connection.execute(
                f"ALTER DATABASE {conninfo_to_dict(db)['dbname']} SET neon.timeline_id = '{timeline_id}'"
            )
        with Hookctl(db) as hooks:
            return hooks.emit("order.placed").sequence

    assert [emit_on_timeline("a" * 32), emit_on_timeline("a" * 32)] == [1, 2]
    advanced_sequence = emit_on_timeline("b" * 32)

    assert advanced_sequence > 1_000_000_000
    assert emit_on_timeline("b" * 32) == advanced_sequence + 1
