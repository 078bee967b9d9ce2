"""Outbox failures are reported by the status check, alerts and metrics."""

import time
from datetime import UTC, datetime

import httpx
import pytest

from hookctl import Hookctl, InvalidInput, NotFound, StoreUnavailable
from hookctl.store.db.config import StoreConfig
from support.faults import hold_write_lock
from support.network import wait_for_value, wait_until
from support.receiver import Receiver
from support.work import run_worker_thread

pytestmark = pytest.mark.sqlite_only
SECONDS_PER_HOUR = 3600


@pytest.fixture(autouse=True)
def endpoint(hooks, receiver):
    return hooks.endpoints.create(receiver.url)


@pytest.fixture
def alert_receiver(hooks):
    with Receiver() as server:
        hooks.endpoints.create(server.url, account="hookctl")
        yield server


def list_event_types(receiver):
    return [request.json["type"] for request in receiver.requests]


def get_problem_text(hooks, max_lag=300):
    return " ".join(problem.cause for problem in hooks.status().problems(max_lag, service=True))


def fetch_gauges(url):
    lines = httpx.get(url, trust_env=False).text.splitlines()
    return {
        name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line.startswith("hookctl_"))
    }


def test_renamed_column_is_reported_by_check_alerts_and_metrics(cli, hooks, application, alert_receiver, spawn):
    application.create_default_table()
    worker = spawn("deliver", "--watch", "--outbox", application.source, "--metrics-port", 0)
    url = worker.wait_for_url()
    worker.wait_for_output("Delivering")
    assert cli("status", "--check").stdout == "ok\n"

    application.execute_script("ALTER TABLE webhook_outbox RENAME COLUMN payload TO body")
    alert_receiver.wait_for(1)
    assert "payload" in cli("status", "--check", "--service", code=1).stderr
    assert "payload" in alert_receiver.requests[0].json["data"]["error"]
    assert fetch_gauges(url)['hookctl_outboxes{status="unavailable"}'] == 1
    assert httpx.get(url.replace("metrics", "health"), trust_env=False).json() == {"status": "ok"}

    application.execute_script("ALTER TABLE webhook_outbox RENAME COLUMN body TO payload")
    alert_receiver.wait_for(2)
    assert (
        list_event_types(alert_receiver) == ["outbox.unavailable", "outbox.available"]
        and cli("status", "--check").stdout == "ok\n"
    )
    worker.stop()


def test_single_run_delivers_other_events_and_alert_before_failing(cli, hooks, application, receiver, alert_receiver):
    application.create_default_table()
    cli("deliver", "--outbox", application.source)
    application.execute_script("DROP TABLE webhook_outbox")
    hooks.emit("direct")

    assert "no table webhook_outbox" in cli("deliver", "--outbox", application.source, code=1).stderr

    assert (list_event_types(receiver), list_event_types(alert_receiver)) == (["direct"], ["outbox.unavailable"])
    assert "no table" in get_problem_text(hooks)


def test_unreachable_new_outbox_is_not_registered(hooks, tmp_path):
    with pytest.raises(StoreUnavailable):
        hooks.deliver(outbox=tmp_path / "typo.db")
    assert hooks.status().outboxes == []


def test_invalid_row_fails_status_check_until_fixed(cli, hooks, application, alert_receiver):
    application.create_default_table()
    application.insert_rows(*[{"payload": f'"{"x" * 5_000_000}"'}] * 2, {})

    cli("deliver", "--outbox", application.source)

    [alert] = alert_receiver.requests
    assert (alert.json["type"], alert.json["data"]["count"]) == ("outbox.row_failed", 2)
    assert "4 MiB" in cli("status", "--check", code=1).stderr
    assert cli.run_json("status")["outboxes"][0]["failed_rows"] == 2
    application.execute_script("UPDATE webhook_outbox SET payload = '1', status = 'pending' WHERE status = 'failed'")
    cli("deliver", "--outbox", application.source)
    assert cli("status", "--check").stdout == "ok\n" and application.read_column() == ["processed"] * 3


def test_unpolled_outbox_fails_status_check_until_forgotten(cli, timed_hooks, clock, application):
    application.create_default_table()
    clock.advance_time(-3 * SECONDS_PER_HOUR)
    timed_hooks.deliver(outbox=application.source)

    assert "no relay has polled" in cli("status", "--check", code=1).stderr
    assert "3h ago" in cli("status").stdout
    cli("outbox", "forget", application.source, "--dry-run")
    assert cli.run_json("outbox", "forget", application.source)[0]["table"] == "webhook_outbox"
    assert cli("status", "--check").stdout == "ok\n"
    with pytest.raises(NotFound):
        timed_hooks.outbox_forget(application.source)


def test_forget_with_queued_rows_requires_confirmation_and_allows_pruning(cli, hooks, endpoint, application):
    application.create_default_table()
    application.insert_rows({})
    hooks.endpoints.disable(endpoint.id)
    hooks.deliver(outbox=application.source)
    hooks.deliveries.cancel(all=True)

    cli("outbox", "forget", application.source, code=2)
    assert hooks.prune("0s").events == 0
    cli("outbox", "forget", application.source, "--yes")
    assert hooks.prune("0s").events == 1


def test_worker_emits_alert_for_stopped_relay(hooks, timed_hooks, clock, sqlite_application, alert_receiver):
    sqlite_application.create_default_table()
    clock.advance_time(-SECONDS_PER_HOUR)
    with run_worker_thread(timed_hooks, outbox=sqlite_application.source):
        wait_until(lambda: hooks.status().outboxes)

    hooks.deliver(drain=True)

    assert list_event_types(alert_receiver) == ["outbox.unavailable"]


@pytest.mark.parametrize(("status", "expected_label"), [("PENDING", "'PENDING'"), ("new", "'new'"), (None, "NULL")])
def test_rows_with_unknown_status_are_counted_and_others_are_relayed(
    cli, hooks, application, receiver, status, expected_label
):
    application.create_minimal_table()
    application.insert_rows(
        {"status": status}, {"status": status}, {}, {"status": "sent", "processed_at": "2020-01-01"}
    )

    error = cli("deliver", "--outbox", application.source, code=1).stderr

    assert f"2 rows with the status {expected_label}" in error and "sent" not in error
    assert len(receiver.requests) == 1 and expected_label in get_problem_text(hooks)


def test_non_timestamp_processed_at_is_rejected_at_startup(hooks, application, receiver):
    application.create_minimal_table()
    application.execute_script(
        "ALTER TABLE webhook_outbox DROP processed_at; ALTER TABLE webhook_outbox ADD processed_at bigint"
    )
    application.insert_rows({})
    for watch in (False, True):
        with pytest.raises(InvalidInput, match="column processed_at"):
            hooks.deliver(outbox=application.source, watch=watch)
    assert application.read_column() == ["pending"] and not receiver.requests


@pytest.mark.parametrize(
    "change", ["ALTER status TYPE varchar(7)", "ALTER processed_at TYPE uuid USING NULL", "ADD error int"]
)
def test_unwritable_column_is_rejected_at_startup(hooks, postgres_application, change):
    postgres_application.create_minimal_table()
    postgres_application.execute_script(f"ALTER TABLE webhook_outbox {change}")
    with pytest.raises(InvalidInput, match=f"column {change.split()[1]}"):
        hooks.deliver(outbox=postgres_application.source)


def test_write_back_failure_fails_run(cli, hooks, application):
    application.execute_script(
        """CREATE TABLE webhook_outbox (id integer PRIMARY KEY, event_type text, aggregate_id text, payload text,
           status text DEFAULT 'pending' CHECK (status != 'processed'), created_at text, processed_at text)"""
    )
    application.insert_rows({"id": 1})

    assert "check constraint" in cli("deliver", "--outbox", application.source, code=1).stderr.lower()
    assert "check constraint" in get_problem_text(hooks).lower()


CREATED_AT = datetime(2026, 3, 4, 13, 36, tzinfo=UTC)


@pytest.mark.parametrize(
    "stored_value",
    [
        *("2026-03-04 13:36:00", "2026-03-04T15:36:00.000+02:00", "2026-03-04 13:36:00.000 +00:00"),
        *("2026-03-04 13:36:00 UTC", "2026-03-04 14:36:00 +0100 CET"),
        *(int(CREATED_AT.timestamp()) * scale for scale in (1, 1000, 1000_000)),
        CREATED_AT.timestamp() / 86400 + 2440587.5,
    ],
)
def test_created_at_sets_timestamp_but_not_retention_or_time_filters(hooks, sqlite_application, receiver, stored_value):
    sqlite_application.create_minimal_table()
    sqlite_application.insert_rows({"created_at": stored_value})

    hooks.deliver(outbox=sqlite_application.source)

    assert abs(datetime.fromisoformat(receiver.requests[0].json["timestamp"]) - CREATED_AT).total_seconds() < 0.002
    assert len(hooks.events.list(since="1m")) == 1 and hooks.prune("1h").events == 0


@pytest.mark.parametrize(
    ("column_type", "stored_value"), [("timestamp", "22:36"), ("text", "22:36"), ("timestamptz", "13:36Z")]
)
def test_naive_created_at_uses_source_database_time_zone(
    hooks, postgres_application, receiver, column_type, stored_value
):
    postgres_application.create_minimal_table()
    postgres_application.execute_script(
        f"""ALTER TABLE webhook_outbox ALTER created_at TYPE {column_type};
            ALTER DATABASE {postgres_application.source.rpartition("/")[2]} SET timezone = 'Asia/Tokyo'"""
    )
    postgres_application.insert_rows({"created_at": f"2026-03-04 {stored_value}"})

    hooks.deliver(outbox=postgres_application.source)

    assert receiver.requests[0].json["timestamp"] == "2026-03-04T13:36:00.000Z"


def test_row_with_invalid_created_at_uses_current_time(hooks, sqlite_application, receiver):
    sqlite_application.create_minimal_table()
    sqlite_application.insert_rows({"created_at": None}, {"created_at": "last Tuesday"}, {"created_at": 1e300})
    hooks.deliver(outbox=sqlite_application.source)
    assert [abs(event.timestamp.timestamp() - time.time()) < 600 for event in hooks.events.list()] == [True] * 3


@pytest.mark.parametrize("status", ["pending", "queued"])
def test_locked_row_blocks_neither_other_rows_nor_shutdown(hooks, postgres_application, receiver, spawn, status):
    application = postgres_application
    application.create_default_table()
    application.insert_rows({"status": status, "created_at": CREATED_AT}, *[{}] * 25)
    with application.connect() as transaction:
        transaction.execute("SELECT 1 FROM webhook_outbox WHERE id = 1 FOR UPDATE")
        worker = spawn("deliver", "--watch", "--outbox", application.source)
        wait_for_value(application.read_column, [status] + ["processed"] * 25)
        if status == "pending":
            wait_until(lambda: "has been pending for" in get_problem_text(hooks))
            worker.wait_for_output("row 1 is still pending")
        worker.stop()

    hooks.deliver(outbox=application.source)
    assert (
        application.read_column() == ["processed"] * 26 and len(receiver.requests) == 26 and not get_problem_text(hooks)
    )


def test_locked_table_is_reported_and_does_not_block_shutdown(hooks, postgres_application, spawn):
    postgres_application.create_default_table()
    worker = spawn("deliver", "--watch", "--outbox", postgres_application.source)
    worker.wait_for_output("Delivering")
    with postgres_application.connect() as transaction:
        transaction.execute("LOCK webhook_outbox")
        wait_until(lambda: "lock timeout" in get_problem_text(hooks))
        worker.stop()


def test_relay_stops_on_sigterm_while_store_is_locked(db, sqlite_application, spawn):
    sqlite_application.create_default_table()
    worker = spawn("deliver", "--watch", "--outbox", sqlite_application.source)
    worker.wait_for_output("Delivering")
    with hold_write_lock(db):
        sqlite_application.insert_rows({})
        worker.stop()
    assert "outbox" not in worker.err


def test_running_relay_emits_queued_rows_missing_from_store(hooks, sqlite_application, receiver):
    sqlite_application.create_default_table()
    with run_worker_thread(hooks, outbox=sqlite_application.source):
        wait_until(lambda: hooks.status().outboxes)
        sqlite_application.insert_rows(*[{"status": "queued"}] * 5)
        wait_for_value(sqlite_application.read_column, ["processed"] * 5)
    assert len(receiver.requests) == 5


def test_serve_accepts_outbox_options_of_deliver(cli, sqlite_application, receiver, spawn):
    sqlite_application.create_default_table()
    sqlite_application.insert_rows({})
    server = spawn("serve", "--port", 0, "--deliver", "--workers", 2, env={"HOOKCTL_OUTBOX": sqlite_application.source})

    wait_for_value(sqlite_application.read_column, ["processed"])

    assert len(cli.run_json("status")["workers"]) >= 1 and "default  order.paid" in server.stop().out
    assert "add --deliver" in cli("serve", "--keep", "1d", code=2).stderr


def test_outbox_password_is_neither_stored_nor_printed(cli, hooks, postgres_application):
    postgres_application.create_default_table()
    hooks.deliver(outbox=postgres_application.source.replace("@", ":hunter2hunter2@"))
    assert "hunter2" not in cli("status", "--json").stdout
    assert hooks.outbox_forget(postgres_application.source)


def test_row_level_security_that_hides_rows_is_rejected(hooks, postgres_application, receiver):
    application = postgres_application
    role = postgres_application.source.rpartition("/")[2]
    application.create_default_table()
    application.insert_rows({})
    application.execute_script(
        f"CREATE ROLE {role} LOGIN; GRANT ALL ON webhook_outbox TO {role};"
        "ALTER TABLE webhook_outbox ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON webhook_outbox USING (account = 'a')"
    )
    source = f"{application.source}?options=-crole%3D{role}"
    with pytest.raises(InvalidInput, match="row-level security"):
        hooks.deliver(outbox=source)

    application.execute_script(f"CREATE POLICY relay ON webhook_outbox TO {role} USING (true)")
    assert hooks.deliver(outbox=source).delivered == 1


def test_invalid_status_rows_are_counted_across_pages_and_do_not_suppress_outage_alert(
    db, application, alert_receiver, request
):
    hooks = Hookctl(db, store_config=StoreConfig(outbox_scan_page_rows=3))
    request.addfinalizer(hooks.close)
    application.create_default_table()
    application.insert_rows(*[{"status": "skipped"}, {"status": "processed"}] * 5)
    with run_worker_thread(hooks, outbox=application.source):
        wait_until(lambda: "5 rows with the status 'skipped'" in get_problem_text(hooks))
        application.execute_script("ALTER TABLE webhook_outbox RENAME COLUMN payload TO body")
        assert "payload" in alert_receiver.wait_for(2)[1].json["data"]["error"]


def test_unused_outbox_address_is_removed_from_status(hooks, postgres_application):
    source = postgres_application.source
    postgres_application.create_default_table()
    with run_worker_thread(hooks, outbox=f"{source}_typo"):
        wait_until(lambda: "does not exist" in get_problem_text(hooks))
    with run_worker_thread(hooks, outbox=f"{source}?sslmode=prefer"):
        with run_worker_thread(hooks, outbox=source):
            wait_for_value(lambda: len(hooks.status().outboxes), 2)
        wait_for_value(lambda: [outbox.source for outbox in hooks.status().outboxes], [f"{source}?sslmode=prefer"])


def test_not_null_error_column_stays_empty(hooks, application):
    application.create_minimal_table()
    application.execute_script("ALTER TABLE webhook_outbox ADD error text NOT NULL DEFAULT ''")
    application.insert_rows({})
    hooks.deliver(outbox=application.source)
    assert (application.read_column(), application.read_column("error")) == (["processed"], [""])
