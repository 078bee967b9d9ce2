"""Upgrading stores that the release of each earlier format wrote."""

import base64
import hmac
import itertools
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import ANY
from urllib.parse import urlsplit

import pytest
from standardwebhooks import WebhookAsymmetric

from hookctl import Hookctl, HookctlError, KeyConflict
from hookctl.core.errors import Forbidden, SessionEnded
from hookctl.core.roles import CUSTOMER, Actor
from support import released as release
from support.counts import find_count_mismatches
from support.faults import fetch_rows, is_postgres
from support.listener import Listener, build_envelope
from support.network import wait_until
from support.outbox import Outbox, get_row_numbers
from support.receiver import Response
from support.records import read_records
from support.sending import is_signed_with
from support.tables import copy_store, read_schema, read_tables

SUPPORT_DIRECTORY = Path(release.__file__).parent
PATH_TOKEN = "k3JxQ9vTz81LmNpW4yHbC7dE"
MIGRATION_LOG = "_sqlite_migrations"  # has the time of each migration
TOKEN_RESPONSE = Response(body=b'{"access_token": "issued"}')

# For each input line N, fork an upgrade that is killed when it reports step N, and print the exit code.
KILLED_UPGRADES = """
import itertools, os, sys, hookctl, psycopg, sqlite_utils
client_class = hookctl.Hookctl
for line in sys.stdin:
    if not os.fork():
        steps = itertools.count(1)
        client_class(announce=lambda message: next(steps) == int(line) and os.kill(os.getpid(), 9)).initialize_store()
        os._exit(0)
    print(f"step {int(line)} exit {os.waitstatus_to_exitcode(os.wait()[1])};", flush=True)
"""
# The clock is frozen, because migration 0002 reads it.
UPGRADE_TO_FORMAT_2 = """
import sys, time, hookctl
from hookctl.store.db import schema
time.time = lambda: float(sys.argv[1])
assert schema.FORMAT >= 2  # fails if the name changes
schema.FORMAT = 2
hookctl.Hookctl().initialize_store()
"""
SLOW_UPGRADE = """
import sys, time, hookctl
hooks = hookctl.Hookctl(announce=lambda step: print(step) or time.sleep(0.05))
print("ready", flush=True)
sys.stdin.read()
hooks.emit("a.b")
"""
PRUNED_STORE = """
import sys, time, hookctl
ago = 10 * 86400
hooks = hookctl.Hookctl(clock=lambda: time.time() - ago)
for account in ("busy", "dormant", "thinned", "whole"):
    hooks.endpoints.create(sys.argv[1], account=account, name="e", allow_network="private")
hooks.endpoints.disable(hooks.endpoints.create(sys.argv[1], account="thinned", allow_network="private").id)
for ago, accounts in ((10 * 86400, "busy dormant thinned"), (2 * 86400, "busy thinned whole")):
    hooks.emit_many([{"type": "a.b", "account": account} for account in accounts.split()])
    hooks.deliver()
hookctl.Hookctl().prune("5d")
"""


only_format_1 = pytest.mark.parametrize("store_format", [1])


@pytest.fixture
def read_released_records(spawn_release):
    return lambda **options: json.loads(
        spawn_release("-P", SUPPORT_DIRECTORY / "records.py", **options).wait_for_exit().out
    )


@pytest.fixture
def write_rich_store(db, store_format, spawn_release, receiver, tmp_path):
    """Return the output of rich_store.py, and the outbox that it relayed."""

    def write_store():
        receiver.set_responses(respond_with_path_status)
        outbox = Outbox(db if is_postgres(db) else tmp_path / "app.db")
        outbox.run("ALTER TABLE webhook_outbox DROP COLUMN event_key")  # so that the keys are derived from the rows
        outbox.insert(range(3))
        if store_format >= 2:
            outbox.run("INSERT INTO webhook_outbox (id, event_type, payload) VALUES (100, '', '{}')")  # invalid
        process = spawn_release(
            "-P", SUPPORT_DIRECTORY / "rich_store.py", store_format, receiver.origin, outbox.source, PATH_TOKEN
        )
        output = json.loads(process.wait_for_exit().out)
        outbox.run(
            "UPDATE webhook_outbox SET status = 'pending' WHERE id = 3"
        )  # as if the relay died before marking it
        outbox.insert([3])
        return output, outbox

    return write_store


@only_format_1
def test_upgrade_derives_the_prune_watermark_of_each_account(db, spawn_release, receiver):
    spawn_release("-c", PRUNED_STORE, receiver.url).wait_for_exit()

    def is_history_pruned(account, since):
        try:
            assert hooks.events.send(endpoint=f"{account}/e", since=since) == []
        except HookctlError as error:
            return error.code == "history_pruned"
        return False

    with Hookctl(db) as hooks:
        accounts = ("busy", "dormant", "thinned", "whole")
        assert [is_history_pruned(account, "30d") for account in accounts] == [True, True, True, False]
        assert [is_history_pruned(account, "1d") for account in accounts] == [False, True, False, False]


def select_fields(new, old):
    """Return `new` without the fields that `old` does not have."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: select_fields(new[name], old[name]) for name in old if name in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(select_fields, new, old, strict=True))
    return new


def assert_same_records(hooks, old_records):
    assert select_fields(read_records(hooks), old_records) == old_records


@only_format_1
def test_upgrade_locks_an_existing_rate_limit(db, spawn_release, hooks):
    script = "import hookctl\nfor n in 5, 0: hookctl.Hookctl().endpoints.create('https://example.com', rate_limit=n)"
    spawn_release("-c", script).wait_for_exit()

    assert {endpoint.rate_limit: endpoint.locked for endpoint in hooks.endpoints.list()} == {
        5: ("rate_limit",),
        None: (),
    }


@only_format_1
def test_upgrade_backfills_one_week_of_activity(db, spawn_release, hooks, receiver):
    script = """
import sys, time, hookctl
ago = 9 * 86400
hooks = hookctl.Hookctl(clock=lambda: time.time() - ago)
hooks.endpoints.create(sys.argv[1], name="e", allow_network="private")
for ago in 9 * 86400, 2 * 86400, 60, 30:
    hooks.emit("a.b")
    hooks.deliver()
"""
    receiver.set_responses(200, 200, 400, 200)
    spawn_release("-c", script, receiver.url).wait_for_exit()

    activity = hooks.endpoints.activity("e")

    totals = [
        (sum(bucket.succeeded for bucket in buckets), sum(bucket.failed for bucket in buckets))
        for buckets in (activity.day, activity.week)
    ]
    assert totals == [(1, 1), (2, 1)]


def respond_with_path_status(request):
    if request.path == "/token":
        return TOKEN_RESPONSE
    status = request.id if request.path.startswith("/forward") else request.path.split("/")[1]
    status = int(status) if status.isdecimal() else 200  # an edited copy has a generated id
    headers = {302: {"location": f"https://example.com/new/{PATH_TOKEN}"}, 429: {"retry-after": 3600}}
    return Response(status, headers.get(status, {}), "the receiver says ż".encode())


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_upgrade_preserves_every_record_and_pending_deliveries_are_sent(
    db, store_format, encrypted, write_rich_store, read_released_records, receiver, cli, monkeypatch
):
    key = Hookctl.generate_key() if encrypted else ""
    monkeypatch.setenv("HOOKCTL_KEY", key)
    store_metadata, outbox = write_rich_store()
    old_records = read_released_records()
    assert_covers_all_statuses(old_records)
    if store_format == 1:
        assert all(PATH_TOKEN in json.dumps(old_records[kind]) for kind in ("endpoints", "events", "deliveries"))
    else:
        assert {name for name, rows in read_tables(db).items() if not rows} == {"workers"}

    monkeypatch.delenv("HOOKCTL_KEY")
    check_upgrade(db, key, old_records, store_metadata, receiver, outbox, cli)


@only_format_1
def test_format_1_store_upgraded_by_the_format_2_release_is_upgraded_again(
    db, write_rich_store, read_released_records, receiver, cli, monkeypatch
):
    key = Hookctl.generate_key()
    monkeypatch.setenv("HOOKCTL_KEY", key)
    store_metadata, outbox = write_rich_store()
    old_records = read_released_records(store_format=2)
    assert_covers_all_statuses(old_records)

    monkeypatch.delenv("HOOKCTL_KEY")
    check_upgrade(db, key, old_records, store_metadata, receiver, outbox, cli)


@only_format_1
def test_migrations_1_and_2_match_the_output_of_their_release(db, write_rich_store, spawn_release, spawn, tmp_path):
    """The migrations import functions of the current code, whose results must therefore stay the same."""
    write_rich_store()
    now = time.time()

    with copy_store(db, tmp_path) as copy:
        released_program = UPGRADE_TO_FORMAT_2.replace("initialize_store", "prepare")  # its name in format 2
        spawn_release("-c", released_program, now, store_format=2).wait_for_exit()
        spawn("-c", UPGRADE_TO_FORMAT_2, now, program=[sys.executable], env={"HOOKCTL_DB": copy}).wait_for_exit()

        assert read_schema(copy) == read_schema(db)
        assert read_tables(copy) | {MIGRATION_LOG: None} == read_tables(db) | {MIGRATION_LOG: None}
    assert fetch_rows(db, "SELECT count(*) FROM activity") != [(0,)]


@only_format_1
def test_migration_1_matches_the_schema_of_its_release(db, spawn_release, spawn, tmp_path, request):
    other = request.getfixturevalue("new_postgres")() if is_postgres(db) else str(tmp_path / "other.db")
    spawn_release("-c", "import hookctl; hookctl.Hookctl().emit('a.b')").wait_for_exit()
    program = UPGRADE_TO_FORMAT_2.replace("FORMAT = 2", "FORMAT = 1")

    spawn("-c", program, time.time(), program=[sys.executable], env={"HOOKCTL_DB": other}).wait_for_exit()

    assert read_schema(other) == read_schema(db)


def check_upgrade(db, key, old_records, store_metadata, receiver, outbox, cli):
    result = cli("endpoints", "list", "--json")
    assert "pgrading" in result.stderr and len(result.stderr.splitlines()) > 1 and json.loads(result.stdout)
    assert cli("endpoints", "list", "--json").stderr == ""
    assert not find_count_mismatches(db)

    with Hookctl(db, key=key) as hooks:
        assert_same_records(hooks, apply_expected_changes(old_records))
        assert [token and token.account for token in hooks.tokens.look_up(store_metadata["tokens"][1:])] == [
            "healthy",
            None,
        ]
        assert hooks.tokens.look_up(store_metadata["tokens"][:1])[0].account is None
        assert hooks.emit("old.news", account="healthy", key="pruned").duplicate
        with pytest.raises(KeyConflict):
            hooks.emit("other.news", account="healthy", key="kept")
        assert hooks.emit("a.b", account="healthy").sequence == 4
    if key:
        assert PATH_TOKEN not in repr(read_tables(db))
    check_pending_deliveries(db, key, old_records, store_metadata["secrets"], receiver, outbox)
    assert not find_count_mismatches(db)
    if "session" in store_metadata:
        check_format_2_requests(store_metadata["secrets"], receiver)
        check_format_2_access(db, key, store_metadata)
        check_format_2_rules(db, key)
    check_inbox(db, key, store_metadata, receiver)


def apply_expected_changes(old_records):
    """Return `old_records` with the migrations' intended changes."""
    expected = json.loads(json.dumps(old_records).replace(PATH_TOKEN, "***"))
    inbox = {item["webhook_id"]: item for item in expected["inbox"]}
    inbox["stale"]["status"] = "stale"
    inbox["foreign"] |= {"status": "failed", "last_error": ANY}  # not hookctl's envelope, so it was never stale
    return expected


def assert_covers_all_statuses(old_records):
    reasons = {None, "operator", "customer", "410 Gone", "sustained failure", "unverified"}
    statuses = {"pending", "held", "delivered", "failed", "abandoned", "cancelled"}
    assert {endpoint["disabled_reason"] for endpoint in old_records["endpoints"]} == reasons
    assert {delivery["status"] for delivery in old_records["deliveries"]} == statuses
    assert {item["status"] for item in old_records["inbox"]} == {"pending", "processed", "failed"}


def check_pending_deliveries(db, key, old_records, secrets, receiver, outbox):
    waiting_deliveries = {
        delivery["id"]: delivery for delivery in old_records["deliveries"] if delivery["status"] in ("pending", "held")
    }
    first_attempts = {request.id: request for request in receiver.requests}
    receiver.requests.clear()
    receiver.set_responses(lambda request: TOKEN_RESPONSE if request.path == "/token" else 200)
    with Hookctl(db, key=key) as hooks:  # retries, the pause and the next challenge keep their due times
        hooks.deliveries.retry(endpoint="ed25519")  # send now, because its verifier uses the real clock
        assert not hooks.deliver(timeout="30s").timed_out
    assert {request.path.split("/")[2] for request in receiver.requests} - {"alerts"} == {
        "healthy",
        "failed",
        "ed25519",
    }
    with Hookctl(db, key=key, clock=lambda: time.time() + 7200) as hooks:
        for name in ("by-operator", "by-customer", "gone", "sustained"):
            hooks.endpoints.enable(name)
        hooks.endpoints.update("unverified", challenge=False)
        summary = hooks.deliver(drain=True, timeout="30s", outbox=outbox.source, outbox_account="shop")
        assert (summary.pending, summary.held, summary.timed_out) == (0, 0, False)

    assert sorted(delivery_id for delivery_id in receiver.ids if delivery_id in waiting_deliveries) == sorted(
        waiting_deliveries
    )
    assert not ({delivery["id"] for delivery in old_records["deliveries"]} - waiting_deliveries.keys()) & set(
        receiver.ids
    )
    outbox_requests = [request for request in receiver.requests if request.path.endswith("/shop")]
    assert get_row_numbers(outbox_requests) == [0, 1, 2, 3]
    assert outbox.run("SELECT status FROM webhook_outbox WHERE event_type != ''") == [("processed",)] * 4
    requests_by_endpoint = {
        waiting_deliveries[request.id]["endpoint_name"]: request
        for request in receiver.requests
        if request.id in waiting_deliveries
    }
    for name, request in requests_by_endpoint.items():
        assert request.body == first_attempts.get(request.id, request).body
        assert name in ("ed25519", "github", "described") or is_signed_with(request, *secrets[name])
    [endpoint] = [endpoint for endpoint in old_records["endpoints"] if endpoint["public_key"]]
    request = requests_by_endpoint["ed25519"]
    WebhookAsymmetric(endpoint["id"], [endpoint["public_key"]]).verify(request.body, dict(request.headers))
    request = requests_by_endpoint["credentials"]
    assert (request.path, request.headers["x-api-key"]) == (f"/503/{PATH_TOKEN}?key=query-secret", "header-secret")
    assert request.headers["authorization"] == f"Basic {base64.b64encode(b'me:pass@word').decode()}"


def check_format_2_requests(secrets, receiver):
    requests = {request.path.rpartition("/")[2]: request for request in receiver.requests}
    assert requests["filtered"].json["data"] == {"total": 100}
    assert requests["templated"].json == {"kind": "a.b"}
    assert requests["cloudevents"].headers["content-type"] == "application/cloudevents+json"
    assert requests["oauth2"].headers["authorization"] == "Bearer issued"
    assert requests["token"].headers["authorization"] == f"Basic {base64.b64encode(b'me:sesame').decode()}"
    for name, header in {"github": "x-hub-signature-256", "described": "acme-signature"}.items():
        signature = hmac.digest(secrets[name][0].encode(), requests[name].body, "sha256").hex()
        assert requests[name].headers[header].removeprefix("sha256=") == signature


def check_format_2_access(db, key, store_metadata):
    with Hookctl(db, key=key, clock=lambda: time.time() + 7200) as hooks:
        assert hooks.tokens.look_up([store_metadata["expiring"]]) == [None]
    with Hookctl(db, key=key) as hooks:
        tokens = hooks.tokens.look_up(
            [store_metadata["read_only"], store_metadata["expiring"], store_metadata["child"]]
        )
        assert [token.read_only for token in tokens] == [True, False, False]
        hooks.tokens.revoke(store_metadata["parent_id"])
        assert (
            hooks.tokens.look_up([store_metadata["child"], store_metadata["unused_link"], store_metadata["session"]])
            == [None] * 3
        )
        for session in (
            hooks.portal.session(store_metadata["session"]),
            hooks.portal.sign_in(store_metadata["unused_link"])[1],
        ):
            assert (session.token.account, session.token.read_only) == ("healthy", True)
        with pytest.raises(SessionEnded):
            hooks.portal.sign_in(store_metadata["used_link"])
        with pytest.raises(Forbidden):
            hooks.within(Actor(CUSTOMER, "locked")).endpoints.update("locked", url="https://example.com")


def check_format_2_rules(db, key):
    assert "erased-text" not in repr(read_tables(db))
    assert fetch_rows(db, "SELECT traceparent FROM events WHERE account = 'traced'") == [
        (f"00-{0xABC:032x}-{0xDEF:016x}-01",)
    ]
    with Hookctl(db, key=key) as hooks:
        with suppress(KeyConflict):  # an erased event's content cannot be compared
            hooks.emit("a.b", account="partly-erased", key="erased-key")
        assert hooks.events.list(account="partly-erased") == []
        assert [len(hooks.emit("a.b", {"total": total}, account="filtered").deliveries) for total in (99, 100)] == [
            0,
            1,
        ]
        hooks.types.strict(True)
        with pytest.raises(HookctlError, match="id"):
            hooks.emit("typed")
        hooks.emit("typed", {"id": 1})


def check_inbox(db, key, store_metadata, receiver):
    [secret] = store_metadata["secrets"]["healthy"]
    receiver.requests.clear()
    with Hookctl(db, key=key) as hooks:
        hooks.inbox.replay(failed=True)
        listener = Listener(hooks, port=store_metadata["port"], secret=secret, forward=f"{receiver.origin}/forward")
        try:
            body = json.dumps({"account": "a", "resource": "r", "sequence": 5, "type": "a.b"}).encode()
            assert listener.send(body, "/in", secret=secret, id="200") == (200, "duplicate")
            assert listener.send(build_envelope(6, "r", "a"), "/in", secret=secret) == (200, "stale")
            wait_until(lambda: {"404", "foreign"} <= set(receiver.ids))
        finally:
            listener.stop()


def test_upgrade_killed_at_any_step_leaves_the_old_format_intact(
    db, hooks, small_store_token, read_released_records, spawn
):
    old_records = read_released_records()
    old_contents = read_schema(db), read_tables(db)
    upgrader = spawn("-c", KILLED_UPGRADES, program=[sys.executable], stdin=subprocess.PIPE, bufsize=0)

    for step in itertools.count(1):
        upgrader.stdin.write(b"%d\n" % step)
        if (exit_code := int(upgrader.wait_for_output(rf"step {step} exit (\S+);")[1])) != -9:
            break
        assert (read_schema(db), read_tables(db)) == old_contents
        if step == 2:
            assert read_released_records() == old_records

    upgrader.stdin.close()
    upgrader.wait_for_exit()
    assert exit_code == 0 and step > 2
    assert_same_records(hooks, old_records)


def test_concurrent_processes_upgrade_once_and_all_succeed(db, hooks, small_store_token, spawn):
    processes = [spawn("-c", SLOW_UPGRADE, program=[sys.executable], stdin=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.wait_for_output("ready")

    for process in processes:
        process.stdin.close()

    assert sum("pgrading" in process.wait_for_exit().out for process in processes) == 1
    assert sorted(event.sequence for event in hooks.events.list()) == list(range(1, 7))
    assert hooks.deliver().delivered == 6


@pytest.mark.sqlite_only
def test_backup_of_an_earlier_format_is_restored_and_left_unchanged(
    db, hooks, small_store_token, spawn_release, read_released_records, cli, tmp_path
):
    backup = tmp_path / "backup.db"
    new_store = tmp_path / "fresh.db"
    old_records = read_released_records()
    spawn_release("-m", "hookctl", "backup", backup).wait_for_exit()
    backup_bytes = backup.read_bytes()
    for account in old_records.get("accounts", ()):
        del account["sequence"]  # a restore advances the sequence
    later_event = hooks.emit("a.b")

    cli("restore", backup, "--db", new_store)
    cli("restore", backup, "--yes")

    assert backup.read_bytes() == backup_bytes
    for location in (new_store, db):
        with Hookctl(location) as restored:
            assert_same_records(restored, old_records)
            assert restored.emit("a.b").sequence > later_event.sequence
            assert restored.deliver().delivered == 4


@pytest.mark.sqlite_only
@pytest.mark.parametrize("migrating_release", ["released", "current"])
def test_store_migrated_to_postgres_rejects_writes_after_the_upgrade(
    db, hooks, migrating_release, small_store_token, spawn_release, read_released_records, new_postgres, cli
):
    target = new_postgres()
    old_records = read_released_records()
    if migrating_release == "released":
        spawn_release("-m", "hookctl", "migrate", "--to", target).wait_for_exit()
    else:
        cli("migrate", "--to", target)

    assert_same_records(hooks, old_records)
    with pytest.raises(HookctlError, match=f"has moved to .*{urlsplit(target).path}"):
        hooks.emit("a.b")
    with Hookctl(target) as migrated_client:
        assert_same_records(migrated_client, old_records)
        assert migrated_client.emit("a.b").sequence == 4
        assert migrated_client.deliver().delivered == 4
