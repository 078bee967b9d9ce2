"""Earlier store formats kept every stale request as `processed`, including other senders' valid requests."""

import json
import sys

from support import released
from support.listener import SECRET, build_envelope, post_request, sign_headers
from support.network import wait_for_value


def test_upgrade_marks_a_misclassified_request_as_failed(
    db, hooks, listen, receiver, spawn, cli, require_dependency, tmp_path
):
    environment = require_dependency(released.unpack_release(tmp_path), "git, and this repository's history")
    arguments = ("listen", "--host", "127.0.0.1", "--port", 0, "--secret", SECRET, "--forward", receiver.url)
    old_listener = spawn("-m", "hookctl", *arguments, program=[sys.executable], env=environment)
    port = int(old_listener.wait_for_url().rpartition(":")[2])
    bodies = {
        "own_new": build_envelope(2),
        "own_old": build_envelope(1),
        "i1": json.dumps({"resource": "invoice", "resource_id": "i1", "sequence": 7}).encode(),
        "i2": json.dumps({"resource": "invoice", "resource_id": "i2", "sequence": 1}).encode(),
    }
    for webhook_id, body in bodies.items():
        post_request(port, body, sign_headers(body, id=webhook_id))
    receiver.wait_for(2)
    old_listener.stop()

    statuses = {item.webhook_id: item.status for item in hooks.inbox.list()}

    assert statuses == {"own_new": "processed", "own_old": "stale", "i1": "processed", "i2": "failed"}
    assert "misclassified it as stale" in cli("status", "--check", code=1).stderr
    cli("inbox", "replay", "--failed")
    listen(port=port, forward=receiver.url)
    wait_for_value(lambda: hooks.inbox.show("i2").status, "processed")
    assert sorted(receiver.ids) == ["i1", "i2", "own_new"]
