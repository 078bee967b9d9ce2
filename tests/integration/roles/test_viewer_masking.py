"""The path of an endpoint's URL is masked for a viewer in every record that contains it."""

import json
from urllib.parse import quote

import msgspec
import pytest

from hookctl.core.roles import CUSTOMER, VIEWER, Actor
from support.receiver import Response
from support.sending import deliver_event

pytestmark = pytest.mark.sqlite_only

PASSPHRASE = "correct-horse-battery-staple"
PATH = f"/h/{PASSPHRASE}"


@pytest.fixture
def viewer(hooks):
    return hooks.within(Actor(VIEWER))


def encode_records(*records):
    return msgspec.json.encode(records).decode()


def test_endpoint_record_and_export_have_no_path(hooks, viewer):
    url = f"https://example.com{PATH}"
    oauth2_client = {"token_url": url, "client_id": "a", "client_secret": "b", "audience": url, "resource": [url]}
    created = hooks.endpoints.create(f"{url}?key=1", account="acme", oauth2=oauth2_client)
    hooks.endpoints.create(f"https://{PASSPHRASE}:x@example.com/")

    endpoints = viewer.endpoints.list()

    assert [endpoint.url for endpoint in endpoints] == ["https://example.com/***?key=***", "https://***@example.com/"]
    assert "horse" not in encode_records(endpoints, viewer.endpoints.show(created.id), viewer.export())
    assert hooks.within(Actor(CUSTOMER, "acme")).endpoints.show(created.id).url == f"{url}?key=***"


@pytest.mark.parametrize(
    ("location", "expected_error"),
    [
        (f"https://example.com{PATH}/", "301 to https://example.com/***"),
        ("https://example.com/", "301 to https://example.com/"),
        ("/h/another-horse", "301 to ***"),
        ("another horse", "301 to ***"),
    ],
)
def test_redirect_has_no_path(hooks, viewer, receiver, location, expected_error):
    created = hooks.endpoints.create(receiver.origin + PATH)
    receiver.set_responses(Response(301, {"Location": location}))
    delivery_id = deliver_event(hooks).id

    delivery = viewer.deliveries.show(delivery_id)

    assert delivery.last_error == delivery.attempts[0].error == expected_error
    assert viewer.endpoints.show(created.id).last_error == viewer.deliveries.list()[0].last_error == expected_error
    assert viewer.deliveries.request(delivery_id).url == f"{receiver.origin}/***"


@pytest.mark.parametrize(
    ("body", "expected_response"),
    [
        (f"<pre>Cannot POST {PATH}</pre>", "<pre>Cannot POST /***</pre>"),
        (f"unknown token {PASSPHRASE}", "unknown token ***"),
        ('{"path": "\\/h\\/horse"}', '{"path": "/***"}'),
        (f"next={quote('/h/horse', safe='')}", "next=/***"),
        ('<a href="https://example.com/horse">Moved</a>', '<a href="https://example.com/***">Moved</a>'),
        ("the order is unknown", "the order is unknown"),
    ],
)
def test_response_has_no_path(hooks, viewer, receiver, body, expected_response):
    hooks.endpoints.create(receiver.origin + PATH)
    receiver.set_responses(Response(404, body=body.encode()))

    delivery = deliver_event(hooks)

    assert viewer.deliveries.show(delivery.id).attempts[0].response == expected_response
    assert delivery.attempts[0].response == body


def test_response_from_before_url_change_is_fully_masked(timed_hooks, viewer, clock, receiver):
    created = timed_hooks.endpoints.create(receiver.origin + PATH)
    receiver.set_responses(Response(body=PASSPHRASE.encode()), Response(body=b"accepted"))
    deliveries = [deliver_event(timed_hooks)]
    timed_hooks.endpoints.update(created.id, url=receiver.url)
    clock.advance_time(1)
    deliveries.append(deliver_event(timed_hooks))

    assert [viewer.deliveries.show(delivery.id).attempts[0].response for delivery in deliveries] == ["***", "accepted"]


def test_alert_has_no_path(hooks, viewer, receiver):
    alert_url = f"{receiver.origin}/alerts"
    hooks.endpoints.create(alert_url, account="hookctl", body={"text": "{data.url} {data.message}"})
    hooks.endpoints.create(alert_url, account="hookctl", filter={"data": {"url": "other"}})
    hooks.endpoints.create(receiver.origin + PATH)
    receiver.set_responses(Response(301, {"Location": f"{PATH}/"}), 200)
    deliver_event(hooks)
    [event] = viewer.events.list(account="hookctl")
    guess = {"data": {"url": receiver.origin + PATH}}

    alert = viewer.events.show(event.id)

    assert json.loads(bytes(alert.data))["url"] == f"{receiver.origin}/***"
    assert "horse" not in encode_records(alert, viewer.deliveries.request(alert.deliveries[0]))
    assert viewer.events.list(filter=guess) == viewer.events.preview(guess).events == []
    assert hooks.events.list(filter=guess) == [event]
