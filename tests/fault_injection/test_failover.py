"""Failover from a real primary to a streaming replica, without a restart of any hookctl process."""

import importlib.util
import subprocess
from urllib.parse import urlsplit

import pytest

from hookctl import Hookctl, HookctlError
from support.api import Api
from support.faults import Relay
from support.listener import SECRET, post_request, sign_headers
from support.network import wait_for_value, wait_until
from support.outbox import Outbox, get_row_numbers
from support.postgres import PostgresServer, Replica, build_multi_host_url, find_binaries
from support.work import BlockedResponse, wait_until_drained

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def primary(require_dependency):
    require_dependency(find_binaries() and importlib.util.find_spec("psycopg"), "PostgreSQL's binaries and psycopg")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def replica(primary):
    with Replica(primary) as server:
        yield server


@pytest.fixture
def proxy(primary):
    with Relay(primary.url) as relay:
        yield relay


@pytest.fixture
def fail_over(primary, replica, proxy):
    def promote_replica():
        primary.stop_immediately()
        replica.promote_to_primary()
        proxy.set_target(replica.url)

    return promote_replica


@pytest.fixture
def token(primary, receiver):
    """Create a store with one endpoint that has 300 retries, and return an API token."""
    with Hookctl(primary.url) as hooks:
        hooks.endpoints.create(receiver.url, allow_network="private", retry_schedule=["300ms"] * 300)
        return hooks.tokens.create(all_accounts=True).token


def start_accepting_requests(receiver):
    """Respond with 200 to all further requests, and return the list that collects them."""
    accepted_requests = []
    receiver.set_responses(lambda request: accepted_requests.append(request) or 200)
    return accepted_requests


def assert_sequences_are_unique(receiver):
    events = {request.json["id"]: request.json["sequence"] for request in receiver.requests}
    assert len(set(events.values())) == len(events)


@pytest.mark.parametrize("route", ["one address", "two hosts"])
def test_worker_api_and_outbox_relay_continue_after_failover(
    route, primary, replica, proxy, fail_over, token, receiver, spawn
):
    url = proxy.url if route == "one address" else build_multi_host_url(primary, replica)
    outbox = Outbox(url)
    receiver.set_responses(503)
    worker = spawn("deliver", "--watch", "--db", url, "--outbox", url)
    server = spawn("serve", "--port", 0, "--db", url)
    listener = spawn("listen", "--host", "127.0.0.1", "--port", 0, "--secret", SECRET, "--db", url)
    api = Api(server, token)
    port = urlsplit(listener.wait_for_url()).port
    outbox.insert(range(5))
    replicated_event = api.emit_event()[1]
    outbox.wait_for(queued=5)

    replica.stop_replication()  # after the failover, rows 0-4 are queued again and rows 5-7 do not exist
    receiver.set_responses(200)
    outbox.insert(range(5, 8))
    outbox.wait_for(processed=8)
    receiver.set_responses(503)
    fail_over()
    accepted_requests = start_accepting_requests(receiver)
    outbox.insert(range(8, 12))
    later_event_id = wait_until(lambda: api.emit_event(key="later")[1].get("id"))

    outbox.wait_for(processed=9)
    wait_until(
        lambda: {replicated_event["id"], later_event_id} <= {request.json["id"] for request in accepted_requests}
    )
    assert set(get_row_numbers(accepted_requests)) == {*range(5), *range(8, 12)}
    assert len({request.id for request in receiver.requests if get_row_numbers([request])}) == 12
    assert_sequences_are_unique(receiver)
    assert (api.get_health_status(), post_request(port, b"{}", sign_headers(b"{}")).status) == (200, 200)
    for process in (worker, server, listener):
        process.stop()


@pytest.mark.parametrize(("source", "should_advance_sequences"), [("sqlite", False), ("postgres", True)])
def test_queued_outbox_rows_whose_events_were_lost_in_a_failover_are_delivered(
    source, should_advance_sequences, primary, replica, proxy, token, receiver, spawn, cli, new_postgres, tmp_path
):
    outbox = Outbox(new_postgres() if source == "postgres" else tmp_path / "app.db")
    receiver.set_responses(503)
    worker = spawn("deliver", "--watch", "--db", proxy.url, "--outbox", outbox.source)
    outbox.insert(range(7))
    outbox.wait_for(queued=7)
    replica.stop_replication()
    outbox.insert(range(7, 12))
    wait_for_value(lambda: len(set(get_row_numbers(receiver.requests))), 12)

    replica.promote_to_primary()
    proxy.set_target(replica.url)
    primary.stop_immediately()  # last, so that the outbox relay can reconnect without an error
    if should_advance_sequences:
        cli("restore", "--lift-sequences", "--db", proxy.url)
    accepted_requests = start_accepting_requests(receiver)

    outbox.wait_for(processed=12)
    assert set(get_row_numbers(accepted_requests)) == set(range(12))
    assert replica.fetch_value("SELECT count(*) FROM hookctl.events WHERE type = 'order.placed'") == 12
    assert_sequences_are_unique(receiver)
    worker.stop()


@pytest.mark.parametrize("lost_attempt_count", [1, 3])
def test_delivery_whose_attempts_were_lost_in_a_failover_is_retried(
    lost_attempt_count, replica, proxy, fail_over, token, receiver, spawn
):
    """The in-flight attempt's number exceeds the replica's attempt count, and later attempts reach that number."""
    blocked_response = BlockedResponse(503)
    receiver.set_responses(*[503] * lost_attempt_count, blocked_response, *[503] * lost_attempt_count, 200)
    with Hookctl(proxy.url) as hooks:
        [delivery] = hooks.emit("a.b").deliveries
        replica.stop_replication()
        worker = spawn("deliver", "--watch", "--db", proxy.url)
        receiver.wait_for(lost_attempt_count + 1)

        fail_over()
        blocked_response.open()

        wait_until(lambda: len(receiver.requests) > 20 or not hooks.deliveries.backlog().pending)
        stored_delivery = hooks.deliveries.show(delivery)
    assert (stored_delivery.status, len(receiver.requests), len(stored_delivery.attempts)) == (
        "delivered",
        2 * lost_attempt_count + 2,
        lost_attempt_count + 2,
    )
    worker.stop()


@pytest.mark.parametrize("is_before_promotion", [False, True], ids=["after the promotion", "before the promotion"])
def test_worker_receives_notifications_after_reconnecting(is_before_promotion, primary, replica, proxy, token, spawn):
    def wait_for_notification(server):
        proxy.notified.clear()
        with Hookctl(server.url) as hooks:
            wait_until(lambda: hooks.emit("a.b") and proxy.notified.wait(0.2))
            wait_until_drained(hooks)

    worker = spawn("deliver", "--watch", "--db", proxy.url)
    wait_for_notification(primary)
    replica.wait_for_replay()

    if is_before_promotion:
        proxy.set_target(replica.url)
    primary.stop_immediately()
    if is_before_promotion:
        worker.wait_for_output("Waiting for the store")
    replica.promote_to_primary()
    proxy.set_target(replica.url)

    wait_for_notification(replica)
    worker.stop()


@pytest.mark.parametrize("cause", ["a replica", "a setting"])
def test_api_and_worker_recover_from_a_temporarily_read_only_database(
    cause, primary, proxy, token, receiver, spawn, request
):
    outbox = Outbox(primary.url)
    server = spawn("serve", "--port", 0, "--db", proxy.url)
    worker = spawn("deliver", "--watch", "--db", proxy.url, "--outbox", proxy.url)
    api = Api(server, token)
    assert api.emit_event()[0] == 201
    receiver.wait_for(1)

    if cause == "a replica":
        proxy.set_target(request.getfixturevalue("replica").url)
    else:  # the setting persists in each session that started while it was on
        primary.fetch_value("ALTER DATABASE postgres SET default_transaction_read_only = on")
    proxy.drop_connections()
    assert (api.get_health_status(), api.emit_event()[0], api.get_health_status()) == (503, 503, 503)
    worker.wait_for_output("Waiting for the store")
    primary.fetch_value("BEGIN READ WRITE; ALTER DATABASE postgres RESET ALL; COMMIT")
    proxy.set_target(primary.url)

    wait_for_value(api.get_health_status, 200)
    status, event = api.emit_event()
    assert (status, event["sequence"]) == (201, 2)
    outbox.insert(range(3))
    outbox.wait_for(processed=3)
    assert get_row_numbers(receiver.requests) == [0, 1, 2]
    worker.stop()
    server.stop()


def test_promotion_advances_sequences_once_and_crash_recovery_does_not(primary, replica, proxy, fail_over):
    with Hookctl(proxy.url) as running_client:
        running_client.emit("a.b")
        primary.stop_immediately()
        primary.start()
        assert running_client.emit("a.b").sequence == 2
        replica.stop_replication()
        lost_event = running_client.emit("a.b")
        lost_account_event = running_client.emit("a.b", account="new")

        fail_over()

        first_sequence = running_client.emit("a.b").sequence
        assert (
            first_sequence > lost_event.sequence
            and running_client.emit("a.b", account="new").sequence > lost_account_event.sequence
        )
    replica.stop_immediately()
    replica.start()
    with Hookctl(replica.url) as new_client:
        assert new_client.emit("a.b").sequence == first_sequence + 1


def test_restoring_a_dump_advances_sequences(primary):
    def assert_restore_advances_sequences(source, target):
        dump = subprocess.check_output([find_binaries() / "pg_dump", "--schema=hookctl", "--format=custom", source.url])
        lost_sequence = emit_and_get_sequence(source)
        command = [find_binaries() / "pg_restore", "--clean", "--if-exists", "--dbname", target.url]
        subprocess.run(command, input=dump, check=True)
        assert lost_sequence < emit_and_get_sequence(target) == emit_and_get_sequence(target) - 1

    def emit_and_get_sequence(server):
        with Hookctl(server.url) as hooks:
            return hooks.emit("a.b").sequence

    with Hookctl(primary.url) as hooks:
        hooks.initialize_store()  # the first dump is of an empty store
    with PostgresServer() as second, PostgresServer() as third:
        assert_restore_advances_sequences(primary, second)
        assert_restore_advances_sequences(second, third)  # both servers were populated by the same operations
        assert_restore_advances_sequences(third, third)


@pytest.mark.parametrize("function_name", ["pg_control_system", "pg_walfile_name"])
def test_sequences_stay_consecutive_when_timeline_functions_are_not_executable(function_name, primary):
    primary.fetch_value(f"REVOKE EXECUTE ON FUNCTION {function_name} FROM PUBLIC")
    primary.fetch_value("CREATE ROLE app LOGIN; GRANT CREATE ON DATABASE postgres TO app")

    with Hookctl(primary.url.replace("postgres@", "app@")) as app, Hookctl(primary.url) as superuser:
        assert [hooks.emit("a.b").sequence for hooks in (app, superuser, app, superuser)] == [1, 2, 3, 4]


def test_replica_serves_reads_and_multi_host_url_writes_to_the_primary(primary, replica, token, cli):
    event = cli.run_json("emit", "a.b", "--db", build_multi_host_url(replica, primary))
    replica.wait_for_replay()

    for command in ("events list", "deliveries list", f"events show {event['id']}"):
        assert event["id"] in cli(*command.split(), "--json", "--db", replica.url).stdout
    for command in ("status", "endpoints list", "tokens list", "inbox list", "export"):
        cli(*command.split(), "--db", replica.url)
    assert "read-only" in cli("emit", "a.b", "--db", replica.url, code=1).stderr
    with Hookctl(build_multi_host_url(primary, replica) + "?target_session_attrs=standby") as reader:
        assert len(reader.events.list()) == 1
        with pytest.raises(HookctlError, match="read-only"):
            reader.emit("a.b")
