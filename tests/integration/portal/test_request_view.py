"""A delivery's request as it would be sent, and bounded counts."""

import pytest

from hookctl import Hookctl, InvalidInput, NotFound
from hookctl.core.roles import VIEWER, Actor
from support.sending import deliver_event, emit_deliveries


@pytest.mark.parametrize("options", [{}, {"body": "cloudevents"}, {"scheme": "github"}, {"scheme": "stripe"}], ids=str)
def test_view_matches_the_sent_request_with_credentials_and_signatures_masked(timed_hooks, receiver, options):
    url = receiver.url.replace("//", "//me:hunter2@") + "?key=hunter2"
    timed_hooks.endpoints.create(url, headers={"X-Key": "hunter2"}, **options)
    delivery = deliver_event(timed_hooks, data={"name": "Zoë"})

    view = timed_hooks.within(Actor(VIEWER, "default")).deliveries.request(delivery.id)

    [request] = receiver.requests
    sent_headers = {name.lower(): value for name, value in request.headers.items()}
    masked_headers = {name: "***" for name in sent_headers if "signature" in name or name in ("authorization", "x-key")}
    expected = {name: value for name, value in sent_headers.items() if name not in ("host", "accept", "content-length")}
    assert {name.lower(): value for name, value in view.headers.items()} == expected | masked_headers
    assert (view.body.encode(), view.size) == (request.body, len(request.body))
    assert "hunter2" not in repr(view)


def test_view_needs_no_key_survives_endpoint_deletion_and_truncates_at_a_character_boundary(db, monkeypatch):
    monkeypatch.setenv("HOOKCTL_KEY", Hookctl.generate_key())
    with Hookctl(db) as hooks:
        hooks.endpoints.create("https://example.com/in", name="e", body="data")
        [delivery] = hooks.emit("a", data=["ééé"]).deliveries
        hooks.endpoints.delete("e")
    monkeypatch.delenv("HOOKCTL_KEY")

    with Hookctl(db) as hooks:
        view = hooks.deliveries.request(delivery, max_bytes=5)
        with pytest.raises(NotFound):
            hooks.within(Actor(VIEWER, "other")).deliveries.request(delivery)

    assert (view.url, view.body, view.size) == ("https://example.com/in", '["é', 10)


@pytest.mark.sqlite_only
def test_view_of_an_oversized_body_has_the_error_of_the_attempt(hooks, receiver):
    hooks.endpoints.create(receiver.url, body=["{data}"] * 6)
    delivery = deliver_event(hooks, data={"text": "x" * 2**20})

    view = hooks.deliveries.request(delivery.id)

    assert (view.body, view.size, view.error) == ("", 0, delivery.last_error) and "5 MiB" in view.error


def test_count_is_capped_at_max_count(hooks):
    hooks.endpoints.create("https://example.com")
    emit_deliveries(hooks, 5)

    for filters in ({}, {"status": "pending"}, {"type": "invoice.*"}):
        assert [hooks.deliveries.count(max_count=max_count, **filters) for max_count in (0, 3, 9, 10**12, None)] == [
            0,
            3,
            5,
            5,
            5,
        ]
    for max_count in (-1, "3", 2**63):
        with pytest.raises(InvalidInput, match="max_count must be"):
            hooks.deliveries.count(max_count=max_count)
