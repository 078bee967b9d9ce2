"""A program for a released version: fill a store with every kind of record, and print its secrets as JSON.

Its arguments are the release's store format, a receiver's origin, an outbox, and a path segment that looks like a
token. The receiver responds with the status that a path starts with, and issues OAuth2 tokens at /token.
"""

import json
import queue
import sys
import threading
import time
from datetime import UTC, datetime

import httpx
from standardwebhooks import Webhook

from hookctl import Hookctl

store_format = int(sys.argv[1])
origin, outbox, path_token = sys.argv[2:]
if store_format == 1:
    from hookctl.client.scope import Scope as Actor

    customer = Actor(account="by-customer")
else:
    from hookctl.core.roles import CUSTOMER, Actor

    customer = Actor(CUSTOMER, "by-customer")
hooks = Hookctl().within(Actor(trust_local=True))
created_endpoints = {}
secrets = {}


def create_endpoint(name, path="/200", *, events=1, account=None, **options):
    url = options.pop("url", f"{origin}{path}/{name}")
    options.setdefault("retry_schedule", "1h,1h")
    created_endpoints[name] = hooks.endpoints.create(url, name=name, account=account or name, **options)
    secrets[name] = [created_endpoints[name].secret]
    return [delivery for _ in range(events) for delivery in hooks.emit("a.b", account=account or name).deliveries]


def write_endpoints():
    create_endpoint("alerts", account="hookctl", events=0)
    create_endpoint("healthy", events=0, concurrency=3, rate_limit=500, timeout="9s", allow_network="10.0.0.0/8")
    hooks.emit("old.news", account="healthy", key="pruned")
    hooks.deliver()
    hooks.prune("0s")
    hooks.emit("żółć.paid", b'{"z":1.10,"a":"\\u00e9 \xf0\x9f\x99\x82"}', account="healthy", resource="r", key="kept")
    hooks.emit("wanted.by.nobody")

    create_endpoint("rotated", "/503")
    secrets["rotated"].append(hooks.endpoints.rotate_secret("rotated").secret)
    create_endpoint("ed25519", "/503", signing="ed25519")
    url = f"{origin.replace('//', '//me:pass%40word@')}/503/{path_token}?key=query-secret"
    create_endpoint("credentials", url=url, headers={"X-Api-Key": "header-secret"})
    create_endpoint("paused", "/429")
    create_endpoint("gone", f"/410/{path_token}")
    create_endpoint("redirected", "/302")
    create_endpoint("sustained", "/503", events=5, disable_after="0s")
    create_endpoint("abandoned", "/503", retry_schedule="none")
    [failed] = create_endpoint("failed", "/404")
    [cancelled] = create_endpoint("cancelled", "/503")
    create_endpoint("deleted", f"/503/{path_token}")
    create_endpoint("unverified", challenge=True)
    create_endpoint("by-operator")
    hooks.endpoints.disable("by-operator")
    create_endpoint("by-customer")
    hooks.within(customer).endpoints.disable("by-customer")
    create_endpoint("shop", "/503", events=0)
    return failed, cancelled


def write_inbox():
    """Store forwarded, rejected, retrying and stale requests, and return the listener's port."""
    log_events = queue.SimpleQueue()
    stop = threading.Event()
    secret = created_endpoints["healthy"].secret
    options = {"host": "127.0.0.1", "port": 0, "secret": secret, "forward": f"{origin}/forward", "retry_schedule": "1h"}
    listener = threading.Thread(
        target=hooks.listen, kwargs=options | {"report": log_events.put, "stop": stop}, daemon=True
    )
    listener.start()
    port = log_events.get(timeout=45).details["port"]
    for name, sequence in (("200", 5), ("404", 6), ("503", 7), ("stale", 1), ("foreign", 2), ("masked", 8)):
        fields = {"account": "a", "resource": "r", "sequence": sequence}
        body = json.dumps(fields if name == "foreign" else fields | {"type": "a.b"})
        now = int(time.time())
        signature = Webhook(secret).sign(name, datetime.fromtimestamp(now, UTC), body)
        headers = {"webhook-id": name, "webhook-timestamp": str(now), "webhook-signature": signature}
        url = f"http://127.0.0.1:{port}/in" + (f"/{path_token}" if name == "masked" else "")
        httpx.post(url, content=body, headers=headers, trust_env=False).raise_for_status()
    wait_for_forward_attempts(4)
    if store_format >= 2:
        hooks.inbox.replay_edited("200", b'{"edited": true}')
        wait_for_forward_attempts(5)
    stop.set()
    listener.join()
    return port


def wait_for_forward_attempts(count):
    while sum(item.attempt_count for item in hooks.inbox.list()) < count:
        time.sleep(0.02)


def write_format_2_endpoints():
    from opentelemetry import trace

    create_endpoint("filtered", "/503", events=0, filter={"data": {"total": {"$gte": 100}}})
    hooks.emit_many([{"type": "a.b", "account": "filtered", "data": {"total": total}} for total in (99, 100)])
    create_endpoint("templated", "/503", body={"kind": "{type}"})
    create_endpoint("cloudevents", "/503", body="cloudevents")
    create_endpoint("github", "/503", scheme="github")
    create_endpoint("described", "/503", scheme={"content": "{body}", "headers": {"Acme-Signature": "{signature}"}})
    create_endpoint(
        "oauth2", "/503", oauth2={"token_url": f"{origin}/token", "client_id": "me", "client_secret": "sesame"}
    )
    create_endpoint("locked", locked=["url"], events=0)
    create_endpoint("traced", "/503", events=0)
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(1)))):
        hooks.emit("a.b", account="traced")
    for account in ("erased", "partly-erased"):
        create_endpoint(account, "/302", events=0)
        hooks.emit("a.b", {"name": "erased-text"}, account=account, resource="person", key="erased-key")


def write_format_2_state():
    """Return the secrets of the tokens, links and sessions."""
    hooks.accounts.erase("erased")
    hooks.events.erase(account="partly-erased", resource="person")
    hooks.within(Actor(CUSTOMER, "locked")).endpoints.test("locked")  # counts against the account's rate limit
    hooks.types.add("typed", description="żółć", schema={"type": "object", "required": ["id"]}, example={"id": 1})
    hooks.emit("typed", account="filtered")  # a schema mismatch, which emits an alert
    parent = hooks.tokens.create(all_accounts=True)
    links = {
        name: hooks.portal.link(account="healthy", read_only=True, return_url=origin).url.partition("#link=")[2]
        for name in ("unused_link", "used_link")
    }
    return links | {
        "session": hooks.portal.sign_in(links["used_link"])[0],
        "read_only": hooks.tokens.create(account="healthy", read_only=True).token,
        "expiring": hooks.tokens.create(account="healthy", expires="1h").token,
        "parent_id": parent.id,
        "child": hooks.within(Actor.of(parent)).tokens.create(account="healthy").token,
    }


failed, cancelled = write_endpoints()
if store_format >= 2:
    write_format_2_endpoints()
hooks.deliver(outbox=outbox, outbox_account="shop")
create_endpoint("relented", challenge=True, events=0)  # only now, since that release's `deliver` would never end
hooks.endpoints.update("relented", challenge=False)
hooks.deliveries.cancel(cancelled)
hooks.deliveries.replay(failed)
hooks.endpoints.delete("deleted")
hooks.emit("not.yet.tried", account="healthy")
hooks.emit("not.yet.tried", account="paused")
tokens = [hooks.tokens.create(all_accounts=True), hooks.tokens.create(account="healthy", name="theirs")]
tokens.append(hooks.tokens.create(account="healthy"))
hooks.tokens.revoke(tokens[-1].id)
output = {"secrets": secrets, "tokens": [token.token for token in tokens], "port": write_inbox()}
print(json.dumps(output | (write_format_2_state() if store_format >= 2 else {})))
