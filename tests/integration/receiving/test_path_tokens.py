"""A token in a request's path is a credential."""

import runpy
import time
from pathlib import Path

import pytest

from hookctl import Hookctl
from hookctl.store.db import schema
from hookctl.store.db.cipher import generate_key
from hookctl.store.db.database import Database
from support.faults import fetch_rows
from support.listener import OTHER_SECRET, SECRET, build_envelope, post_request, provider_accepts, sign_headers
from support.network import find_free_port, wait_until

TOKEN = "k3JxQ9vTz81LmNpW4yHbC7dE"
OTHER_TOKEN = "Zq7Lw2Xc9VbN4mKj8HgF3dSa"


@pytest.mark.sqlite_only
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_path_token_is_masked_in_all_output(hooks, cli, spawn, receiver, options):
    port = find_free_port()
    path = f"/hooks/{TOKEN}"
    hooks.endpoints.create(f"http://127.0.0.1:{port}{path}", secret=SECRET)
    process = spawn("listen", "--port", port, "--forward", receiver.url, *options)
    process.wait_for_url()

    responses = [
        post_request(port, b"{}", sign_headers(b"{}", id="msg_a"), path),
        post_request(port, b"{}", sign_headers(b"{}", secret=OTHER_SECRET), path),
        post_request(port, b"{}", {"webhook-challenge": "abc"}, path),
        post_request(port, b"{}", sign_headers(b"{}"), f"/hooks/{OTHER_TOKEN}"),
        post_request(port, b"{}", sign_headers(b"{}"), f"//{TOKEN}"),
        post_request(port, b"", {}, path, method="GET"),
    ]

    assert [response.status for response in responses] == [200, 401, 204, 401, 401, 405]
    [request] = receiver.wait_for(1)
    assert provider_accepts("standard", request.body, request.headers, "")
    process.stop()
    commands = (["list"], ["show", "msg_a"], ["replay", "msg_a"])
    for output in (process.out, process.err, *(cli("inbox", *command, *options).stdout for command in commands)):
        assert "/hooks/***" in output and "***#" not in output and TOKEN not in output and OTHER_TOKEN not in output


def test_path_token_is_not_stored_in_plaintext_and_distinguishes_paths_after_rekey(db, listen):
    old_key = generate_key()
    new_key = generate_key()
    first = listen(Hookctl(key=old_key))
    assert first.send(build_envelope(5), f"/hooks/{TOKEN}", id="msg_a") == (200, "accepted")
    assert first.send(build_envelope(4), f"/hooks/{OTHER_TOKEN}", id="msg_a") == (200, "accepted")
    first.stop()
    rekeyed = Hookctl(key=new_key)
    rekeyed.encrypt(old_key=old_key)

    second = listen(rekeyed, port=first.port)

    assert second.send(build_envelope(5), f"/hooks/{TOKEN}", id="msg_a") == (200, "duplicate")
    assert second.send(build_envelope(4), f"/hooks/{TOKEN}") == (200, "stale")
    assert TOKEN not in str(fetch_rows(db, "SELECT * FROM inbox") + fetch_rows(db, "SELECT * FROM inbox_sequences"))


def test_migration_masks_format_1_paths_and_preserves_deduplication(db, hooks, listen):
    listener = listen()
    path = f"/hooks/{TOKEN}"
    store = Database(db)
    listener.send(build_envelope(5), path, id="msg_a")
    with store.write() as connection:
        last_error = f"308 to https://app.test{path}/"
        connection.execute(t"UPDATE inbox SET path = {path}, last_error = {last_error}")
        connection.execute(t"UPDATE inbox_sequences SET path = {path}")
        table = "hookctl.attempts" if connection.is_postgres else "attempts"
        connection.execute(f"ALTER TABLE {table} ADD COLUMN endpoint_id TEXT")  # as in format 1

        runpy.run_path(Path(schema.__file__).with_name("migrations") / "0002" / "masks.py")["apply_step"](connection)

    store.close()
    assert [(item.path, item.last_error) for item in hooks.inbox.list()] == [
        ("/hooks/***", "308 to https://app.test/hooks/***/")
    ]
    assert listener.send(build_envelope(5), path, id="msg_a") == (200, "duplicate")
    assert listener.send(build_envelope(4), path) == (200, "stale")


def test_forward_is_signed_with_secret_of_its_path(timed_hooks, listen, receiver):
    listener = listen(timed_hooks, secret=None, tolerance="2h", forward=receiver.url)
    for token, secret in ((TOKEN, SECRET), (OTHER_TOKEN, OTHER_SECRET)):
        timed_hooks.endpoints.create(f"{listener.url}/{token}", secret=secret)

    listener.send(path=f"/hooks/{TOKEN}", at=time.time() - 3600)

    [request] = wait_until(lambda: receiver.requests)
    assert provider_accepts("standard", request.body, request.headers, "")
    assert " " not in request.headers["webhook-signature"]
