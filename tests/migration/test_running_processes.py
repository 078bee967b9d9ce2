"""Processes of an earlier release that are still running when the store is upgraded."""

import json
import re
import subprocess
from urllib.parse import urlsplit

import pytest

from hookctl import Hookctl
from hookctl.core.errors import StoreUnavailable
from hookctl.store.db.schema import FORMAT
from support.api import Api
from support.faults import fetch_rows, is_postgres
from support.listener import SECRET, post_request, sign_headers
from support.network import wait_until
from support.outbox import Outbox, get_row_numbers
from support.receiver import Receiver
from support.tables import read_schema, read_tables
from support.work import BlockedResponse

# A read that precedes the format check may fail first, on a column or an index that the upgrade renamed or dropped.
REJECTION_PATTERN = re.compile(r"upgrade hookctl|no such (column|index)|column .+ does not exist")
PRODUCER = """
import time, hookctl
hooks = hookctl.Hookctl()
try:
    while True:
        print(hooks.emit("a.b").id, flush=True)
        time.sleep(0.01)
except hookctl.HookctlError as error:
    print("refused:", error)
"""
# Each call has its own client, which connects before the upgrade. Prints each call's error, or null if it succeeded.
CALL_AFTER_UPGRADE = """
import io, json, pathlib, sqlite3, sys, hookctl
url, api_token, setup, *calls = sys.argv[1:]
hooks = hookctl.Hookctl()
exec(setup)
clients = {call: hookctl.Hookctl(key=hooks.generate_key() if "encrypt" in call else None) for call in calls}
for client in clients.values():
    client.events.list()
print("connected", file=sys.stderr, flush=True)
sys.stdin.read()
errors = dict.fromkeys(calls)
for call, client in clients.items():
    try:
        eval("client." + call)
    except (hookctl.HookctlError, sqlite3.OperationalError) as error:
        errors[call] = str(error)
print(json.dumps(errors))
"""
FORMAT_1_SETUP = """
hooks.deliver()
done, waiting, token = hooks.deliveries.list()[0], hooks.emit("a.b").deliveries[0], hooks.tokens.list()[0]
hooks.endpoints.create(url, name="late", allow_network="private")
"""
FORMAT_1_WRITES = [
    "emit('a.b')",
    "emit('a.b', account='new', key='k')",
    """emit_file(io.BytesIO(b'{"type": "a.b", "data": 1}'))""",
    "endpoints.create(url, allow_network='private')",
    "endpoints.update('e', timeout=1)",
    "endpoints.disable('e')",
    "endpoints.enable('e')",
    "endpoints.delete('e')",
    "endpoints.rotate_secret('e')",
    "endpoints.expire_secrets('e')",
    "deliveries.replay(done.id)",
    "deliveries.retry(waiting)",
    "deliveries.cancel(waiting)",
    "deliver()",
    "events.send(done.event, endpoint='late')",
    "tokens.create(account='a')",
    "tokens.revoke(token.id)",
    "prune('0s')",
    "lift_sequences()",
    "encrypt()",
]
PORTAL_SETUP = """
link, used_link = (hooks.portal.link(account="default").url.partition("#link=")[2] for _ in range(2))
session = hooks.portal.sign_in(used_link)[0]
"""
FORMAT_2_SETUP = """
hooks.types.add("typed")
hooks.emit("a.b", resource="person")
pathlib.Path("hooks.yaml").write_text(hooks.export(reveal=True).replace("late", "renamed"))
pathlib.Path("types.yaml").write_text(hooks.types.export().replace("typed", "imported"))
"""
FORMAT_2_WRITES = [
    "emit_many([{'type': 'a.b', 'account': 'new'}, {'type': 'a.b'}])",
    "apply('hooks.yaml')",
    "check()",
    "endpoints.recover('late', since='1h')",
    "types.add('new')",
    "types.import_('types.yaml')",
    "types.remove('typed')",
    "types.strict(True)",
    "portal.link(account='default')",
    "portal.revoke(account='default')",
    "portal.sign_in(link)",
    "portal.sign_out(session)",
    "events.erase(account='default', resource='person')",
    "accounts.erase('default')",
]
# Pauses at the last write of `keys encrypt` or of an erasure's scrubber, which format 2 makes outside a transaction.
PAUSED_FINAL_CHECKPOINT = """
import sys, hookctl
from hookctl.store.db.sqlite_store import Store
from hookctl.store.upkeep import scrubbing
execute = Store.all
def pause_and_execute(self, sql, *args):
    if sql.startswith("PRAGMA user_version =") and not self.raw.in_transaction:
        print("paused", file=sys.stderr, flush=True)
        sys.stdin.read()
    return execute(self, sql, *args)
Store.all = pause_and_execute
hooks = hookctl.Hookctl()
eval(sys.argv[1])
try:
    hooks.emit("a.b")
except hookctl.HookctlError as error:
    print("refused:", error)
"""
# Pauses after the scrubber's first transaction, with most pages still to be scrubbed.
PAUSED_SCRUBBER = """
import os, sys
from hookctl.store.db.database import Database
from hookctl.store.upkeep import scrubbing
scrubbing._TURN_PAGES = 16
Database.let_others_write = lambda self: print("paused", file=sys.stderr, flush=True) or sys.stdin.read()
scrubbing.main(os.environ["HOOKCTL_DB"], "60", "10")
"""
only_format_2 = pytest.mark.parametrize("store_format", [2])


@pytest.fixture
def connect_clients(small_store_token, spawn_release, receiver, tmp_path):
    """Start `CALL_AFTER_UPGRADE`, and wait until its clients are connected."""

    def start_process(setup, calls):
        arguments = (receiver.url, small_store_token, setup, *calls)
        process = spawn_release("-c", CALL_AFTER_UPGRADE, *arguments, stdin=subprocess.PIPE, cwd=tmp_path)
        process.wait_for_output("connected")
        return process

    return start_process


def run_calls(process):
    """Return each call's error message, or None if it succeeded."""
    process.stdin.close()
    return json.loads(process.wait_for_exit().out)


def assert_all_rejected(errors):
    assert not {call: error for call, error in errors.items() if not REJECTION_PATTERN.search(error or "")}


def test_every_write_of_a_connected_old_client_is_rejected(db, hooks, store_format, connect_clients, spawn_release):
    if store_format == 1:
        clients = connect_clients(FORMAT_1_SETUP, FORMAT_1_WRITES)
    else:
        clients = connect_clients(FORMAT_1_SETUP + PORTAL_SETUP + FORMAT_2_SETUP, FORMAT_1_WRITES + FORMAT_2_WRITES)
    hooks.emit("a.b")  # a write by the current code must not disable the format check for other connections
    expected_contents = read_schema(db), read_tables(db)

    assert_all_rejected(run_calls(clients))

    assert (read_schema(db), read_tables(db)) == expected_contents
    assert "newer release" in spawn_release("-m", "hookctl", "emit", "a.b").wait_for_exit(1).err


@only_format_2
def test_connected_old_client_rejects_all_authentication(hooks, connect_clients):
    """The old client would ignore any restriction that a newer format stores with a token."""
    calls = ["tokens.look_up([api_token])", "portal.session(session)", "portal.sign_in(link)"]
    clients = connect_clients(PORTAL_SETUP, calls)
    hooks.initialize_store()

    assert_all_rejected(run_calls(clients))


@only_format_2
@pytest.mark.sqlite_only
def test_connected_old_client_can_back_up_but_cannot_restore_or_migrate(
    db, hooks, connect_clients, new_postgres, tmp_path
):
    target = new_postgres()
    calls = ["restore('old.db', replace=True)", f"migrate({target!r})", "backup('new.db')"]
    clients = connect_clients("hooks.backup('old.db')", calls)
    hooks.emit("a.b")
    expected_contents = read_schema(db), read_tables(db)

    errors = run_calls(clients)

    assert errors.pop("backup('new.db')") is None
    assert_all_rejected(errors)
    for location in (db, str(tmp_path / "new.db")):
        assert (read_schema(location), read_tables(location)) == expected_contents
    assert read_tables(target) == {}


@only_format_2
@pytest.mark.postgres_only
@pytest.mark.parametrize(
    "write", ["emit('a.b', account='new')", "tokens.create(account='a')"], ids=["pipelined", "plain"]
)
def test_write_blocked_by_the_upgrade_is_rejected(db, connect_clients, write):
    clients = connect_clients("", [write])

    def start_write(message):
        clients.stdin.close()
        wait_until(lambda: fetch_rows(db, "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'meta'::regclass"))

    with Hookctl(db, announce=start_write) as hooks:
        hooks.initialize_store()

        assert_all_rejected(run_calls(clients))
        assert fetch_rows(db, "SELECT name, sequence FROM accounts") == [("default", 3)]
        assert len(hooks.tokens.list()) == 1


@only_format_2
@pytest.mark.sqlite_only
def test_running_scrubber_preserves_the_upgraded_store(db, hooks, small_store_token, spawn_release):
    scrubber = spawn_release("-c", PAUSED_SCRUBBER, stdin=subprocess.PIPE)
    scrubber.wait_for_output("paused")
    hooks.emit("a.b")
    expected_contents = read_schema(db), read_tables(db)

    scrubber.stdin.close()

    assert scrubber.wait_for_exit().out.endswith("done\n")
    assert (read_schema(db), read_tables(db)) == expected_contents
    assert fetch_rows(db, "PRAGMA integrity_check") == [("ok",)]


@only_format_2
@pytest.mark.sqlite_only
def test_restore_blocked_by_the_upgrade_leaves_a_usable_store(db, small_store_token, spawn_release, tmp_path):
    """The restore passed the format check before the upgrade, so it replaces the store with one of format 2."""
    program = """
import sys, hookctl
from hookctl.store.db import sqlite_store
hooks, open_store = hookctl.Hookctl(), sqlite_store.open_store
hooks.backup("old.db")
def open_and_pause(location, **options):
    connection = open_store(location, **options)
    if "announce" not in options:
        print("paused", file=sys.stderr, flush=True)
        sys.stdin.read()
    return connection
sqlite_store.open_store = open_and_pause
print(hooks.restore("old.db", replace=True).previous)
"""
    restorer = spawn_release("-c", program, stdin=subprocess.PIPE, cwd=tmp_path)
    restorer.wait_for_output("paused")
    with Hookctl(db) as hooks:
        event = hooks.emit("a.b")

        restorer.stdin.close()

        with Hookctl(restorer.wait_for_exit().out.strip()) as previous:
            assert previous.events.show(event.id)
        with pytest.raises(StoreUnavailable, match="format 2"):
            hooks.emit("a.b")
        hooks.emit("a.b")
        assert hooks.deliver().delivered == 4


@only_format_2
@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "call",
    ["hooks.encrypt()", "hooks.events.list(), scrubbing.main(hooks.status().store, '60', '10')"],
    ids=["encrypt", "scrub"],
)
def test_old_writes_stay_rejected_after_a_final_checkpoint_resets_the_format_number(
    db, call, small_store_token, spawn_release, monkeypatch
):
    monkeypatch.setenv("HOOKCTL_KEY", Hookctl.generate_key() if "encrypt" in call else "")
    process = spawn_release("-c", PAUSED_FINAL_CHECKPOINT, call, stdin=subprocess.PIPE)
    process.wait_for_output("paused")
    with Hookctl(db) as hooks:
        hooks.initialize_store()
    expected_contents = read_tables(db)

    process.stdin.close()

    assert re.search("refused: .*upgrade", process.wait_for_exit().out)
    assert read_tables(db) == expected_contents
    with Hookctl(db) as hooks:
        assert hooks.deliver().delivered == 3
    assert fetch_rows(db, "PRAGMA user_version") == [(FORMAT,)]


def test_upgrade_preserves_all_that_running_processes_acknowledged(
    db, hooks, small_store_token, spawn_release, receiver, tmp_path
):
    blocked_response = BlockedResponse()
    receiver.set_responses(200, 200, 200, blocked_response)
    outbox = Outbox(db if is_postgres(db) else tmp_path / "app.db")
    with Receiver() as application:
        application.set_responses(blocked_response)
        worker = spawn_release("-m", "hookctl", "deliver", "--watch", "--outbox", outbox.source)
        producer = spawn_release("-c", PRODUCER)
        server = spawn_release("-m", "hookctl", "serve", "--port", 0)
        listen_options = ("--host", "127.0.0.1", "--port", 0, "--secret", SECRET, "--forward", application.url)
        listener = spawn_release("-m", "hookctl", "listen", *listen_options)
        api = Api(server, small_store_token)
        port = urlsplit(listener.wait_for_url()).port
        posted_id = api.emit_event()[1]["id"]
        assert post_request(port, b"{}", sign_headers(b"{}", id="before")).status == 200
        producer.wait_for_output("evt_")
        receiver.wait_for(4)
        application.wait_for(1)
        outbox.insert([0])
        wait_until(lambda: outbox.count_statuses() != {"pending": 1})

        hooks.initialize_store()  # concurrent with the producer, and with a delivery and a forward in flight

        expected_contents = read_tables(db)
        outbox.insert([1])
        assert api.emit_event()[0] >= 500
        assert post_request(port, b"{}", sign_headers(b"{}", id="after")).status >= 500
        blocked_response.open()
        assert re.search("refused: .*upgrade hookctl", producer.wait_for_exit().out)
        assert worker.wait(90) == 1 and REJECTION_PATTERN.search(worker.err), worker.err
        listener.terminate()
        listener.wait(90)
    assert read_tables(db) == expected_contents

    assert hooks.deliver(drain=True, outbox=outbox.source).pending == 0
    assert {posted_id, *re.findall(r"evt_\w+", producer.out)} <= {request.json["id"] for request in receiver.requests}
    assert set(receiver.ids) == {delivery.id for delivery in hooks.deliveries.stream(status="delivered")}
    assert (set(get_row_numbers(receiver.requests)), outbox.count_statuses()) == ({0, 1}, {"processed": 2})
    assert len(hooks.events.list(type="order.placed")) == 2
    assert [(item.webhook_id, item.status) for item in hooks.inbox.list()] == [("before", "pending")]
