"""Run the migration guide's own files and commands."""

import base64
import hmac
import json
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
import svix.webhooks
import yaml
from standardwebhooks import Webhook

from support.manual import ROOT, find_code_blocks, parse_commands
from support.receiver import Receiver, Response

GUIDE_PATH = "docs/migrating.md"
SECRETS = {"globex": "their old secret"} | {
    f"customer{n}": [f"{n:06}", f"pässword {n}", f"whsec_{n:032}", f"{n}e3", f"a${{B}}{n}"][n % 5] for n in range(199)
}


def compute_legacy_signature(secret, timestamp, body):
    return "sha256=" + hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256").hex()


def send_legacy_webhook(client, account, data):
    body = json.dumps(data).encode()
    now = str(int(time.time()))
    headers = {"Acme-Timestamp": now, "Acme-Delivery": str(uuid.uuid4()), "Acme-Event": "order.paid"}
    headers["Acme-Signature"] = compute_legacy_signature(SECRETS[account], now, body)
    client.post(f"/{account}", content=body, headers=headers).raise_for_status()


class LegacyReceivers:
    """Verify and deduplicate requests as the customers' existing receivers do, using only legacy headers."""

    def __init__(self):
        self.orders = defaultdict(list)
        self.delivery_ids = set()

    def __call__(self, request):
        account = request.path[1:]
        headers = request.headers
        if headers["Acme-Signature"] != compute_legacy_signature(
            SECRETS[account], headers["Acme-Timestamp"], request.body
        ):
            return 401
        if abs(time.time() - int(headers["Acme-Timestamp"])) > 300 or headers["Acme-Event"] != "order.paid":
            return 400
        if headers["Acme-Delivery"] not in self.delivery_ids:
            self.delivery_ids.add(headers["Acme-Delivery"])
            self.orders[account].append(request.json["order"])
        return 200


def test_guide_migrates_custom_sender_without_receiver_changes(hooks, cli, receiver, tmp_path, monkeypatch):
    def run_guide_section(heading, block_index=0):
        commands = parse_commands(find_code_blocks(GUIDE_PATH, "sh", f"## {heading}")[block_index])
        return [cli(*command, env={"HOOKCTL_SECRET": SECRETS["globex"]}).stdout for command in commands][-1]

    monkeypatch.chdir(tmp_path)
    receiver.set_responses(customers := LegacyReceivers())
    scheme, endpoints = find_code_blocks(GUIDE_PATH, "yaml")
    with httpx.Client(base_url=receiver.origin, trust_env=False) as client:
        for account in SECRETS:
            send_legacy_webhook(client, account, {"order": 5})

        Path("acme.yaml").write_text(scheme)
        Path("body.json").write_bytes(receiver.requests[0].body)
        Path("headers.txt").write_text(str(receiver.requests[0].headers))
        assert run_guide_section("Check it offline") == "Verified.\n"

        assert yaml.safe_load(endpoints)["x-format"]["scheme"] == yaml.safe_load(scheme)
        lines = (
            f"  - <<: *format\n    account: {account}\n    name: main\n    url: {receiver.origin}/{account}\n"
            f"    secret: {secret.replace('${', '$${')}\n"
            for account, secret in list(SECRETS.items())[1:]
        )
        endpoints = endpoints.replace("https://globex.example/hooks", f"{receiver.origin}/globex")
        Path("endpoints.yaml").write_text(endpoints + "".join(lines), "utf-8")
        assert "200 created" in run_guide_section("Import endpoints")

        hooks.emit_many(
            [{"type": "order.paid", "account": account, "data": {"order": 7}} for account in list(SECRETS)[1:]]
        )
        run_guide_section("Cut over")
        run_guide_section("Cut over")  # the idempotency key deduplicates the second run
        send_legacy_webhook(client, "globex", {"order": 6})  # a retry still queued in the legacy sender

    assert customers.orders == {account: [5, 7] for account in SECRETS} | {"globex": [5, 7, 6]}
    assert (len(receiver.requests), hooks.status().deliveries["delivered"]) == (401, 200)

    environment = {"HOOKCTL_SECRET": SECRETS["globex"], "PATH": "/usr/bin:/bin"}
    standard_secret = subprocess.check_output(
        ["sh", "-c", find_code_blocks(GUIDE_PATH, "sh", "## Move")[0]], env=environment, text=True
    )
    before = next(request for request in receiver.requests if request.path == "/globex" and request.id)
    run_guide_section("Move receivers", 1)
    hooks.endpoints.test("globex/main")
    after = receiver.requests[-1]
    assert "Acme-Signature" not in after.headers
    for request in (before, after):
        Webhook(standard_secret.strip()).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
def test_guide_migrates_svix_endpoints_and_secrets(hooks, cli, receiver):
    """Export from a mock Svix API with the Svix library, which then verifies the delivery."""
    secret = "whsec_" + base64.b64encode(bytes(range(24))).decode()
    common_fields = {"createdAt": "2026-01-01T00:00:00Z", "updatedAt": "2026-01-01T00:00:00Z", "metadata": {}}
    endpoint = common_fields | {"url": receiver.url, "description": "", "eventTypes": ["order.paid"]}

    def handle_svix_request(request):
        path, _, query = request.path.partition("?")
        listed_endpoint = endpoint | (
            {"id": "ep_2", "channels": ["eu"]} if "iterator=more" in query else {"id": "ep_1"}
        )
        responses = {
            "app": {
                "data": [common_fields | {"id": "app_1", "uid": "globex", "name": "G"}],
                "done": True,
                "iterator": None,
            },
            "endpoint": {"data": [listed_endpoint], "done": "iterator=more" in query, "iterator": "more"},
            "headers": {"headers": {"X-Team": "${a}"}, "sensitive": []},
            "transformation": {"enabled": False},
            "secret": {"key": secret},
        }
        return Response(
            200, {"content-type": "application/json"}, json.dumps(responses[path.rpartition("/")[2]]).encode()
        )

    with Receiver() as api:
        api.set_responses(handle_svix_request)
        environment = {"SVIX_AUTH_TOKEN": "test", "SVIX_SERVER_URL": api.origin}
        script = [sys.executable, ROOT / "examples/from_svix.py"]
        result = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert "Left out globex/ep-2: it listens to channels" in result.stderr
    cli("apply", "-", input=result.stdout)
    hooks.emit_many(
        [{"type": event_type, "account": "globex", "data": {"order": 7}} for event_type in ("order.paid", "other")]
    )
    hooks.deliver()

    [request] = receiver.requests
    old_headers = {name: value for name, value in request.headers.items() if name.lower().startswith("svix-")}
    svix.webhooks.Webhook(secret).verify(request.body, old_headers)
    assert (request.json, request.headers["x-team"]) == ({"order": 7}, "${a}")
