"""A real listener on a thread, and requests for it signed by the providers' own libraries."""

import base64
import hashlib
import hmac
import http.client
import itertools
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import parse_qsl

from standardwebhooks import Webhook

from hookctl.core.inbox import RequestResult
from support.network import wait_until

SECRET = "whsec_" + base64.b64encode(b"the receiver's own secret, 32 b.").decode()
OTHER_SECRET = "whsec_" + base64.b64encode(b"somebody else's secret, 32 bytes").decode()
SCHEMES = ["standard", "stripe", "github", "shopify", "twilio"]
FORM = "application/x-www-form-urlencoded"

_numbers = itertools.count(1)


class ListenerResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Listener:
    def __init__(self, hooks, **options):
        self.log_events = []
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        options = {"host": "127.0.0.1", "port": 0, "secret": SECRET} | options
        self.run = self._thread.submit(hooks.listen, report=self.log_events.append, stop=self._stop, **options)
        wait_until(lambda: self.log_events or self.run.done())
        ready = self.log_events[0] if self.log_events else self.run.result()
        self.port = ready.details["port"]
        self.origin = ready.details["url"]
        self.url = f"{self.origin}/hooks"

    @property
    def request_results(self):
        return [event for event in self.log_events if isinstance(event, RequestResult)]

    @property
    def verdicts(self):
        return [result.verdict for result in self.request_results]

    def post(self, body, headers, path="/hooks", **options):
        return post_request(self.port, body, headers, path, **options)

    def send(self, body=b"{}", path="/hooks", **signing):
        """POST `body` with a Standard Webhooks signature, and return the status code and the verdict."""
        return self.post(body, sign_headers(body, **signing), path).status, self.verdicts[-1]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=45)

    def close(self):
        self._stop.set()
        self._thread.shutdown()

    def stop(self):
        self.close()
        return self.run.result()


def post_request(port, body, headers, path="/hooks", *, method="POST", host="127.0.0.1"):
    """A body that is a list is sent in chunks."""
    connection = http.client.HTTPConnection(host, port, timeout=45)
    try:
        connection.request(method, path, iter(body) if isinstance(body, list) else body, headers)
        response = connection.getresponse()
        return ListenerResponse(response.status, response.headers, response.read())
    finally:
        connection.close()


def build_envelope(sequence, resource="inv_7", account="acme"):
    fields = {"type": "a.b", "account": account, "sequence": sequence, "resource": resource, "data": {"step": sequence}}
    return json.dumps({name: value for name, value in fields.items() if value is not None}).encode()


def sign_headers(body, *, secret=SECRET, id=None, at=None):
    id = id or f"msg_{next(_numbers)}"
    at = int(time.time() if at is None else at)
    signature = Webhook(secret).sign(id, datetime.fromtimestamp(at, UTC), body)
    return {"webhook-id": id, "webhook-timestamp": str(at), "webhook-signature": signature}


def build_provider_request(scheme, id, url, *, secret=SECRET, at=None):
    """Return the body and the headers that the provider `scheme` would send to `url`."""
    body = f'{{ "id" : "{id}", "object": "event", "note": "żółć 🙂", "total": 19.90 }}'.encode()
    if scheme == "twilio":
        body = b"To=%2B15550100&Body=%C5%BC%C3%B3%C5%82%C4%87+%26+co&Empty=&total=19.90"
    content_type = {"content-type": FORM if scheme == "twilio" else "application/json"}
    return body, content_type | build_provider_headers(scheme, id, url, body, secret=secret, at=at)


def build_provider_headers(scheme, id, url, body, *, secret=SECRET, at=None):
    """GitHub and Shopify have no Python library for this, so theirs are written from their manuals."""
    if scheme == "standard":
        return sign_headers(body, secret=secret, id=id, at=at)
    if scheme == "stripe":
        from stripe import WebhookSignature

        return {"stripe-signature": WebhookSignature.generate_signature_header(body.decode(), secret, at)}
    if scheme == "twilio":
        from twilio.request_validator import RequestValidator

        signature = RequestValidator(secret).compute_signature(url, dict(parse_qsl(body.decode(), True)))
        return {"i-twilio-idempotency-token": id, "x-twilio-signature": signature}
    digest = hmac.new(secret.encode(), body, hashlib.sha256).digest()
    if scheme == "github":
        return {"x-github-delivery": id, "x-hub-signature-256": f"sha256={digest.hex()}"}
    return {"x-shopify-webhook-id": id, "x-shopify-hmac-sha256": base64.b64encode(digest).decode()}


def provider_accepts(scheme, body, headers, url, *, secret=SECRET):
    headers = {name.lower(): value for name, value in headers.items()}
    if scheme == "standard":
        Webhook(secret).verify(body, headers, json_parse=False)
        return True
    if scheme == "stripe":
        from stripe import WebhookSignature

        return WebhookSignature.verify_header(body, headers["stripe-signature"], secret, 300)
    if scheme == "twilio":
        from twilio.request_validator import RequestValidator

        content = body.decode() if "bodySHA256" in url else dict(parse_qsl(body.decode(), True))
        return RequestValidator(secret).validate(url, content, headers["x-twilio-signature"])
    name, expected = build_provider_headers(scheme, "", url, body, secret=secret).popitem()
    return headers[name] == expected
