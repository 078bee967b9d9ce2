import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from hookctl import InvalidInput, StoreUnavailable
from hookctl.outbox.relay import OutboxRelay
from hookctl.outbox.rows import OutboxTable
from hookctl.store import outbox_links
from hookctl.store.db.database import Database
from hookctl.store.queue import ingestion
from support.network import wait_for_value, wait_until


@pytest.fixture(autouse=True)
def endpoint(hooks, receiver):
    return hooks.endpoints.create(receiver.url)


@contextmanager
def run_relay_worker(hooks, application):
    stop = threading.Event()
    log_events = []
    with ThreadPoolExecutor(1) as executor:
        worker = executor.submit(
            hooks.deliver, watch=True, outbox=application.source, stop=stop, report=log_events.extend
        )
        try:
            yield lambda: [getattr(log_event, "name", None) for log_event in log_events]
        finally:
            stop.set()
    worker.result()


def build_numbered_rows(numbers):
    return [{"payload": json.dumps({"n": n})} for n in numbers]


def get_received_numbers(receiver):
    return sorted(request.json["data"]["n"] for request in receiver.requests)


@pytest.mark.parametrize("table", ["minimal", "default"])
def test_row_is_relayed_delivered_and_marked_processed(cli, application, receiver, table):
    getattr(application, f"create_{table}_table")()
    application.insert_rows({"aggregate_id": "order_7", "payload": '{"total": 19.90, "note": "żółć"}'})
    with pytest.raises(ZeroDivisionError), application.connect() as connection:
        application.insert_rows({"event_type": "rolled.back"}, connection=connection)
        raise ZeroDivisionError

    cli("deliver", "--outbox", application.source)

    [request] = receiver.requests
    assert (request.json["type"], request.json["resource"]) == ("order.paid", "order_7")
    assert b'"total":19.90' in request.body and request.json["data"]["note"] == "żółć"
    assert application.read_column() == ["processed"] and application.read_column("processed_at") != [None]


def test_row_is_queued_until_all_deliveries_succeed_and_failed_if_one_fails(hooks, application, receiver):
    application.create_default_table()
    hooks.endpoints.create(f"{receiver.origin}/picky")
    receiver.set_responses(lambda request: request.json["data"] if request.path == "/picky" else 200)
    application.insert_rows(*({"payload": code} for code in ("200", "404", "500", "503")))

    hooks.deliver(outbox=application.source)
    assert application.read_column() == ["processed", "failed", "queued", "queued"]
    assert "404 Not Found" in application.read_column("error")[1]

    hooks.deliveries.cancel(status_code=503)
    assert hooks.prune("0s", include_dead=True).deliveries == 4  # the deliveries of the two finished rows
    receiver.set_responses(200)
    hooks.deliveries.retry(all=True)
    hooks.deliver(outbox=application.source)
    assert application.read_column() == ["processed", "failed", "processed", "failed"]


@pytest.mark.sqlite_only
def test_invalid_row_fails_independently_with_error_message(hooks, application, receiver):
    application.create_minimal_table(payload="TEXT")
    application.execute_script(
        "ALTER TABLE webhook_outbox ADD COLUMN error TEXT; ALTER TABLE webhook_outbox ADD event_key TEXT"
    )
    large_payload = json.dumps({"n": 3, "pad": "x" * 100_000})
    rows = {
        "": {"payload": '{"n": 1}', "event_key": "k"},
        "not valid JSON": {"payload": "{oops"},
        "payload is NULL": {"payload": None},
        "type is empty": {"event_type": ""},
        "other content": {"payload": '{"n": 2}', "event_key": "k"},
        "limit of 4 MiB": {"payload": json.dumps("x" * 5_000_000)},
    }
    application.insert_rows(*rows.values(), {"payload": large_payload})

    hooks.deliver(outbox=application.source)

    assert application.read_column() == ["processed", *["failed"] * 5, "processed"]
    assert all(reason in (error or "") for reason, error in zip(rows, application.read_column("error"), strict=False))
    assert get_received_numbers(receiver) == [1, 3]


@pytest.mark.sqlite_only
def test_row_without_account_uses_outbox_account(hooks, application):
    application.create_default_table()
    application.insert_rows({"account": "acme"}, {})

    hooks.deliver(outbox=application.source, outbox_account="other")

    assert [event.account for event in hooks.events.list()] == ["other", "acme"]


@pytest.mark.sqlite_only
def test_rows_that_commit_out_of_order_are_each_emitted_once(hooks, postgres_application, receiver):
    postgres_application.create_minimal_table()
    with run_relay_worker(hooks, postgres_application):
        with postgres_application.connect() as open_transaction:
            postgres_application.insert_rows(*build_numbered_rows([4]), connection=open_transaction)
            postgres_application.insert_rows(*build_numbered_rows([5]))
            receiver.wait_for(1)
        wait_for_value(postgres_application.read_column, ["processed"] * 2)

    assert get_received_numbers(receiver) == [4, 5]


@pytest.mark.sqlite_only
def test_reused_row_ids_create_new_events(hooks, application, receiver):
    application.create_minimal_table()
    for n in range(3):
        application.execute_script("DELETE FROM webhook_outbox")
        application.insert_rows({"id": 1, **build_numbered_rows([n])[0]})
        hooks.deliver(outbox=application.source)
        assert application.read_column() == ["processed"]

    assert get_received_numbers(receiver) == [0, 1, 2]


@pytest.mark.sqlite_only
def test_row_that_reuses_id_during_relay_is_still_sent(hooks, application, receiver, monkeypatch):
    application.create_minimal_table()
    application.insert_rows({"id": 1, **build_numbered_rows([1])[0]})
    mark_queued = OutboxTable.mark_queued

    def replace_row_then_mark_queued(table, errors):
        monkeypatch.setattr(OutboxTable, "mark_queued", mark_queued)
        application.execute_script("DELETE FROM webhook_outbox")
        application.insert_rows({"id": 1, **build_numbered_rows([2])[0]})
        return mark_queued(table, errors)

    monkeypatch.setattr(OutboxTable, "mark_queued", replace_row_then_mark_queued)
    hooks.deliver(outbox=application.source)

    assert get_received_numbers(receiver) == [1, 2]


@pytest.mark.sqlite_only
def test_result_is_kept_when_another_relay_reads_it_before_row_is_queued(db, hooks, application, monkeypatch):
    application.create_default_table()
    mark_queued = OutboxTable.mark_queued

    def write_back_then_mark_queued(table, errors):
        other_relay.run_teardown()
        return mark_queued(table, errors)

    with closing(Database(db)) as store:
        other_relay = OutboxRelay(store, application.source, "webhook_outbox", "default", print, watch=True)
        other_relay.run_setup(threading.Event())
        application.insert_rows({"account": "with-no-endpoint"})
        monkeypatch.setattr(OutboxTable, "mark_queued", write_back_then_mark_queued)
        hooks.deliver(outbox=application.source)

    assert application.read_column() == ["processed"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "step",
    [
        (ingestion, "_update_accounts_and_endpoints"),
        (outbox_links, "emit_and_link"),
        (OutboxTable, "mark_queued"),
        (OutboxTable, "mark_processed"),
    ],
    ids=str,
)
def test_relay_interrupted_after_any_step_creates_one_event_per_row(
    hooks, sqlite_application, receiver, monkeypatch, step
):
    sqlite_application.create_minimal_table()
    sqlite_application.insert_rows(*build_numbered_rows(range(3)))
    original = getattr(*step)

    def call_then_exit(*args):
        original(*args)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(*step, call_then_exit)
        hooks.deliver(outbox=sqlite_application.source)
    log_events = []
    hooks.deliver(outbox=sqlite_application.source, report=log_events.extend)

    assert get_received_numbers(receiver) == [0, 1, 2] and sqlite_application.read_column() == ["processed"] * 3
    assert "outbox.repeated" not in [getattr(log_event, "name", None) for log_event in log_events]


@pytest.mark.sqlite_only
def test_row_reset_to_pending_is_logged_and_not_resent(hooks, sqlite_application, receiver):
    sqlite_application.create_default_table()
    sqlite_application.insert_rows({})
    hooks.deliver(outbox=sqlite_application.source)
    sqlite_application.execute_script("UPDATE webhook_outbox SET status = 'pending'")
    log_events = []

    hooks.deliver(outbox=sqlite_application.source, report=log_events.extend)

    assert len(receiver.requests) == 1 and sqlite_application.read_column() == ["processed"]
    assert "outbox.repeated" in [getattr(log_event, "name", None) for log_event in log_events]


def test_randomly_killed_relays_create_exactly_one_event_per_row(hooks, application, receiver, spawn):
    application.create_minimal_table()
    rng = random.Random(7)

    def start_relay():
        return spawn("deliver", "--watch", "--outbox", application.source)

    hooks.endpoints.disable(hooks.endpoints.list()[0].id)  # so that no delivery waits for a killed worker's lease
    relays = [start_relay(), start_relay()]
    for round_index in range(3):
        relays[round_index % 2].wait_for_output("Delivering")
        application.insert_rows(*build_numbered_rows(range(round_index * 150, round_index * 150 + 150)))
        time.sleep(rng.uniform(0.01, 0.08))
        relays[round_index % 2].kill()
        relays[round_index % 2] = start_relay()
    hooks.endpoints.enable(hooks.endpoints.list()[0].id)

    wait_for_value(application.read_column, ["processed"] * 450)
    assert get_received_numbers(receiver) == list(range(450)) and len(hooks.events.list(limit=0)) == 450


@pytest.mark.sqlite_only
def test_unavailable_outbox_is_retried_while_delivery_continues(hooks, application, receiver):
    application.create_default_table()
    with run_relay_worker(hooks, application) as list_log_event_names:
        wait_until(lambda: "worker.started" in list_log_event_names())
        application.execute_script("ALTER TABLE webhook_outbox RENAME TO elsewhere")
        wait_until(lambda: "outbox.unavailable" in list_log_event_names())
        hooks.emit("direct", {"n": 1})
        receiver.wait_for(1)
        # Simulate a restore from backup during the outage: the store has no event for this queued row.
        application.execute_script("INSERT INTO elsewhere (event_type, payload, status) VALUES ('a.b', '{}', 'queued')")
        application.execute_script("ALTER TABLE elsewhere RENAME TO webhook_outbox")
        application.insert_rows(*build_numbered_rows([2]))
        wait_until(
            lambda: application.read_column() == ["processed"] * 2 and "outbox.available" in list_log_event_names()
        )


@pytest.mark.sqlite_only
def test_queued_rows_missing_from_restored_store_are_emitted_again(hooks, endpoint, application, receiver, tmp_path):
    application.create_default_table()
    hooks.backup(tmp_path / "backup.db")
    hooks.endpoints.disable(endpoint.id)
    application.insert_rows(*build_numbered_rows(range(12)))
    hooks.deliver(outbox=application.source)
    assert set(application.read_column()) == {"queued"}

    hooks.restore(tmp_path / "backup.db", replace=True)
    hooks.endpoints.enable(endpoint.id)  # a restore preserves the disabled status
    hooks.deliver(outbox=application.source)

    assert get_received_numbers(receiver) == list(range(12)) and set(application.read_column()) == {"processed"}


@pytest.mark.sqlite_only
def test_relay_preserves_application_schema_and_journal_mode(hooks, sqlite_application):
    sqlite_application.create_minimal_table()
    sqlite_application.insert_rows({})

    def get_schema_and_journal_mode():
        with sqlite_application.connect() as connection:
            return [*connection.execute("SELECT * FROM sqlite_master"), *connection.execute("PRAGMA journal_mode")]

    before = get_schema_and_journal_mode()
    hooks.deliver(outbox=sqlite_application.source)
    assert get_schema_and_journal_mode() == before and sqlite_application.read_column() == ["processed"]


@pytest.mark.sqlite_only
def test_invalid_outbox_configuration_is_rejected_with_cause(hooks, application):
    def get_error_message(**options):
        with pytest.raises(InvalidInput) as raised:
            hooks.deliver(outbox=application.source, **options)
        return str(raised.value)

    application.execute_script(
        "CREATE TABLE short (id INTEGER, event_type TEXT, payload TEXT, status TEXT, created_at TEXT)"
    )
    application.create_minimal_table()
    assert "no table absent" in get_error_message(outbox_table="absent")
    assert "no column aggregate_id, processed_at" in get_error_message(outbox_table="short")
    assert "not a plain table name" in get_error_message(outbox_table="x; DROP TABLE short")
    assert "'nobody' has no endpoint" in get_error_message(outbox_account="nobody")


@pytest.mark.sqlite_only
def test_missing_file_and_sqlite_serial_ids_are_reported(hooks, sqlite_application):
    with pytest.raises(StoreUnavailable, match=r"app\.db: No such file"):
        hooks.deliver(watch=True, outbox=sqlite_application.source)
    assert not Path(sqlite_application.source).exists()

    sqlite_application.create_minimal_table()
    with sqlite_application.connect() as connection:
        [(table,)] = connection.execute("SELECT sql FROM sqlite_master")
    sqlite_application.execute_script(f"DROP TABLE webhook_outbox; {table.replace('INTEGER', 'SERIAL')}")
    sqlite_application.insert_rows({})
    with pytest.raises(InvalidInput, match=r"id is NULL.*SERIAL"):
        hooks.deliver(outbox=sqlite_application.source)
