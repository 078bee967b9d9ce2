"""The portal's forms and search, over HTTP."""

import html
import re
from contextlib import ExitStack

import httpx
import pytest

pytestmark = pytest.mark.sqlite_only
URL = "https://one.example/hook"


@pytest.fixture
def start_portal_client(hooks, spawn):
    """Return a function that starts `serve` with `options`, and returns an HTTP client with a customer session."""
    with ExitStack() as stack:

        def start_server(*options):
            secret, _ = hooks.portal.sign_in(hooks.portal.link(account="acme").url.partition("#link=")[2])
            client = spawn("serve", "--port", 0, *options).wait_for_url() + "/portal/pages"
            headers = {"authorization": f"Bearer {secret}"}
            return stack.enter_context(httpx.Client(base_url=client, headers=headers, trust_env=False, timeout=60))

        yield start_server


def parse_hidden_fields(page):
    return {name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="(.*?)"', page.text)}


def test_new_endpoint_form_uses_the_server_defaults(start_portal_client):
    assert '"slack" selected' in start_portal_client("--default-body", "slack").get("/endpoints/new").text


def test_save_updates_only_modified_fields(hooks, start_portal_client):
    events = tuple(f"type {number}.*" for number in range(150))  # exceeds the limit for customers
    endpoint = hooks.endpoints.create(URL, account="acme", events=events, headers={"X-Key": "k"})
    client = start_portal_client()
    path = f"/endpoints/{endpoint.id}"

    form = {"url": URL, "name": "new", "events": "some", "types": events[-1], "patterns": ", ".join(events[:-1])}
    client.post(path, data=form | {"headers": "X-Key: ***"}).raise_for_status()
    saved_endpoint = hooks.endpoints.show(endpoint.id)
    assert (saved_endpoint.name, saved_endpoint.events, saved_endpoint.headers) == ("new", events, {"X-Key": "***"})

    new_origin_form = {"url": "https://two.example/hook"}
    assert client.post(path, data=new_origin_form | {"headers": "X-Key: ***"}).json()["field"] == "headers"
    client.post(path, data=new_origin_form | {"headers": "X-Other: o"}).raise_for_status()
    assert hooks.endpoints.show(endpoint.id).headers == {"X-Other": "***"}


def test_enable_button_is_hidden_when_the_operator_disabled_the_endpoint(hooks, start_portal_client):
    endpoint = hooks.endpoints.create(URL, account="acme")
    client = start_portal_client()

    assert "/enable" in client.post(f"/endpoints/{endpoint.id}/disable").text
    hooks.endpoints.disable(endpoint.id)
    assert "/enable" not in client.get(f"/endpoints/{endpoint.id}").text


def test_form_size_is_bounded_with_long_type_names(hooks, start_portal_client):
    for number in range(200):
        hooks.types.add(f"{number:0250}")

    assert 10_000 < len(start_portal_client().get("/endpoints/new").content) < 50_000


def test_search_finds_a_resource_that_has_an_id_prefix(hooks, start_portal_client):
    endpoint = hooks.endpoints.create(URL, account="acme")
    client = start_portal_client()
    for resource in ("msg_17", "evt_17"):
        hooks.emit("chat.sent", {}, account="acme", resource=resource)
    second, first = hooks.deliveries.list()

    for search_text, expected in [
        ("msg_17", [first]),
        ("evt_17", [second]),
        (first.id, [first]),
        (endpoint.id, [second, first]),
    ]:
        page = client.get("/deliveries", params={"q": search_text}).text
        assert re.findall(r'href="#/deliveries/(\w+)"', page) == [delivery.id for delivery in expected]


def test_bulk_replay_does_not_exceed_the_confirmed_count(hooks, start_portal_client):
    hooks.endpoints.create(URL, account="acme")
    client = start_portal_client()

    def create_cancelled_delivery():
        hooks.emit("a.b", {}, account="acme")
        hooks.deliveries.cancel(all=True)

    create_cancelled_delivery()
    count_fields = parse_hidden_fields(client.post("/deliveries/count"))
    create_cancelled_delivery()
    assert "Replaying 1 delivery." in client.post("/deliveries/replay", data=count_fields).text

    count_fields = parse_hidden_fields(client.post("/deliveries/count"))  # excludes the pending replay
    hooks.deliveries.cancel(all=True)
    assert (count_fields["count"], client.post("/deliveries/replay", data=count_fields).status_code) == ("1", 409)
    assert not hooks.deliveries.list(status="pending")
