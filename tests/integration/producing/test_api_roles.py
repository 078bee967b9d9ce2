"""Authorization of each role on each HTTP route."""

import socket

import httpx
import pytest

from hookctl import Hookctl
from hookctl.core.endpoints.settings import SETTINGS
from hookctl.core.roles import Role
from hookctl.web.api.app import create_app
from support.receiver import Response
from support.settings import SAMPLES

# The records belong to acme. `other_customer` has another account, and `global_viewer` reads all accounts.
CALLERS = ("application", "customer", "other_customer", "viewer", "global_viewer", "expired", "none")
NEW_ENDPOINT = {"url": "https://example.com", "account": "acme"}
EXPECTED_STATUSES = {
    ("GET", "/health"): (None, [200, 200, 200, 200, 200, 200, 200]),
    ("GET", "/openapi.json"): (None, [200, 200, 200, 200, 200, 200, 200]),
    ("POST", "/webhooks/events"): ({"type": "a.b", "account": "acme"}, [201, 403, 403, 403, 403, 401, 401]),
    ("POST", "/webhooks/events/batch"): ([{"type": "a.b", "account": "acme"}], [201, 403, 403, 403, 403, 401, 401]),
    ("GET", "/webhooks/events"): (None, [200, 200, 200, 200, 200, 401, 401]),
    ("GET", "/webhooks/events/{id}"): (None, [200, 200, 404, 200, 200, 401, 401]),
    ("GET", "/webhooks/deliveries"): (None, [200, 200, 200, 200, 200, 401, 401]),
    ("GET", "/webhooks/deliveries/{id}"): (None, [200, 200, 404, 200, 200, 401, 401]),
    ("POST", "/webhooks/deliveries/{id}/replay"): (None, [201, 201, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/deliveries/{id}/retry"): (None, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/deliveries/{id}/cancel"): (None, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/deliveries/replay"): ({"endpoint": "their-name"}, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/endpoints/{id}/test"): (None, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/endpoints/{id}/verify"): (None, [409, 409, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/endpoints/{id}/recover"): (None, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/endpoints/recover"): ({"account": "acme"}, [200, 200, 403, 403, 403, 401, 401]),
    ("POST", "/webhooks/tokens"): ({"account": "acme"}, [201, 403, 403, 403, 403, 401, 401]),
    ("GET", "/webhooks/tokens"): (None, [200, 403, 403, 403, 403, 401, 401]),
    ("DELETE", "/webhooks/tokens/{id}"): (None, [204, 403, 403, 403, 403, 401, 401]),
    ("POST", "/webhooks/portal-links"): ({"account": "acme"}, [201, 403, 403, 403, 403, 401, 401]),
    ("GET", "/webhooks/types"): (None, [200, 200, 200, 200, 200, 401, 401]),
    ("GET", "/webhooks/types/{name}"): (None, [200, 200, 200, 200, 200, 401, 401]),
    ("POST", "/webhooks/endpoints"): (NEW_ENDPOINT, [201, 201, 403, 403, 403, 401, 401]),
    ("GET", "/webhooks/endpoints"): (None, [200, 200, 200, 200, 200, 401, 401]),
    ("GET", "/webhooks/endpoints/{id}"): (None, [200, 200, 404, 200, 200, 401, 401]),
    ("PATCH", "/webhooks/endpoints/{id}"): ({"status": "disabled"}, [200, 200, 404, 403, 403, 401, 401]),
    ("POST", "/webhooks/endpoints/{id}/rotate-secret"): ({}, [200, 200, 404, 403, 403, 401, 401]),
    ("DELETE", "/webhooks/endpoints/{id}"): (None, [204, 204, 404, 403, 403, 401, 401]),
    ("DELETE", "/webhooks/accounts/{account}"): (None, [200, 403, 403, 403, 403, 401, 401]),
}
PUBLIC_ROUTES = {("GET", "/health"), ("GET", "/openapi.json")}


@pytest.fixture
def acme_ids(hooks, receiver):
    """Create an endpoint, an event, a delivery and a type, and return the ids by collection."""
    endpoint = hooks.endpoints.create(receiver.url, account="acme", name="their-name")
    event = hooks.emit("their.type", account="acme", resource="r")
    hooks.deliver()
    hooks.types.add("a.b")
    return {"endpoints": endpoint.id, "events": event.id, "deliveries": event.deliveries[0]}


def list_routes():
    return {(method, route.path_format) for route in create_app(Hookctl()).routes for method in route.methods}


def snapshot_records(hooks):
    return hooks.endpoints.list(), hooks.events.list(), hooks.deliveries.list(), hooks.tokens.list()


def test_expected_statuses_cover_every_route():
    assert list_routes() == EXPECTED_STATUSES.keys()


@pytest.mark.parametrize("caller", CALLERS)
def test_every_route_returns_expected_status_for_role(db, create_api_client, hooks, receiver, acme_ids, caller):
    account = {"customer": "acme", "viewer": "acme", "other_customer": "other"}.get(caller)
    api = create_api_client(account, read_only=caller in ("viewer", "global_viewer"))
    if caller == "expired":
        with Hookctl(db, clock=lambda: 1e9) as past_client:
            api.headers["authorization"] = f"Bearer {past_client.tokens.create(all_accounts=True, expires='1h').token}"
    if caller == "none":
        del api.headers["authorization"]

    # Create a dead letter and a pending delivery, so that each write route has a record to change.
    receiver.set_responses(404)
    hooks.emit("a.b", account="acme")
    hooks.deliver()
    receiver.set_responses(Response(503, {"retry-after": "600"}))
    hooks.emit("a.b", account="acme")
    [pending] = hooks.deliveries.list(status="pending")
    hooks.deliver()
    record_ids = acme_ids | {"tokens": hooks.tokens.create(account="acme").id}

    for (method, template), (body, statuses) in EXPECTED_STATUSES.items():
        record_id = record_ids.get(template.removeprefix("/webhooks/").split("/")[0])
        record_id = pending.id if template.endswith(("/retry", "/cancel")) else record_id
        if template.endswith("/recover"):
            receiver.set_responses(404)
            hooks.emit("a.b", account="acme")
            hooks.deliver()
        before = snapshot_records(hooks)
        status = statuses[CALLERS.index(caller)]
        response = api.request(method, template.format(account="acme", name="a.b", id=record_id), json=body)

        assert response.status_code == status, (method, template)
        expects_change = method != "GET" and status < 300 and not template.endswith(("/test", "/portal-links"))
        assert status == 409 or (snapshot_records(hooks) != before) == expects_change, (method, template)
        if method == "GET" and status == 200 and record_id:
            assert (record_id in response.text) == (caller != "other_customer"), template


@pytest.mark.sqlite_only
@pytest.mark.parametrize("role", [Role.APPLICATION, Role.CUSTOMER, Role.VIEWER])
def test_setting_is_accepted_only_from_declared_roles(start_api, hooks, role):
    api = start_api(networks=[])(None if role is Role.APPLICATION else "acme", read_only=role is Role.VIEWER)

    for name, setting in SETTINGS.items():
        before = hooks.endpoints.show(hooks.endpoints.create(**NEW_ENDPOINT).id)
        setting_body = {name: SAMPLES[name]}
        changed = api.patch(f"/webhooks/endpoints/{before.id}", json=setting_body)
        after = hooks.endpoints.show(before.id)
        hooks.endpoints.delete(before.id)
        created = api.post("/webhooks/endpoints", json=NEW_ENDPOINT | setting_body)

        if role in setting.roles:
            assert (changed.status_code, created.status_code) == (200, 201), name
            assert created.json()[name] == changed.json()[name] and getattr(after, name) != getattr(before, name)
            reset = api.patch(f"/webhooks/endpoints/{created.json()['id']}", json={name: None})
            assert reset.status_code == (400 if name == "url" else 200), name
            assert name == "url" or getattr(hooks.endpoints.show(created.json()["id"]), name) == setting.default
        else:
            assert (changed.status_code, created.status_code, after) == (403, 403, before), name
            assert changed.json()["code"] == created.json()["code"] == "forbidden"
            assert role is Role.VIEWER or changed.json()["field"] == created.json()["field"] == name


def test_customer_cannot_remove_operator_challenge_or_rate_limit(create_api_client, hooks):
    created = hooks.endpoints.create(**NEW_ENDPOINT, challenge=True, rate_limit=5)
    customer = create_api_client("acme")
    before = hooks.endpoints.show(created.id)

    for changes in ({"challenge": False, "rate_limit": None}, {"challenge": None}, {"rate_limit": None}):
        rejected = customer.patch(f"/webhooks/endpoints/{created.id}", json=changes)
        assert rejected.status_code == 403 and rejected.json()["field"] in changes

    assert hooks.endpoints.show(created.id) == before


@pytest.mark.sqlite_only
def test_locked_setting_returns_locked_code(create_api_client, hooks):
    created = hooks.endpoints.create(**NEW_ENDPOINT, locked=["events"])

    problem = create_api_client("acme").patch(f"/webhooks/endpoints/{created.id}", json={"events": ["a"]}).json()

    assert (problem["status"], problem["code"], problem["field"]) == (403, "locked", "events")


def test_filters_and_names_cannot_access_another_account(create_api_client, acme_ids):
    other_customer = create_api_client("mine")

    for collection in acme_ids:
        assert other_customer.get(f"/webhooks/{collection}", params={"account": "acme"}).status_code == 403
    assert other_customer.get("/webhooks/endpoints/their-name").status_code == 404
    assert other_customer.get("/webhooks/deliveries", params={"endpoint": "acme/their-name"}).status_code == 404
    assert other_customer.get("/webhooks/deliveries", params={"event": acme_ids["events"]}).status_code == 404
    assert other_customer.get("/webhooks/events", params={"resource": "r"}).json()["data"] == []
    assert other_customer.post("/webhooks/events", content=b"rejected before parsing").status_code == 403


@pytest.mark.sqlite_only
def test_only_health_and_openapi_routes_are_public(api):
    for authorization in ({}, {"authorization": "Bearer hk_wrong"}, {"authorization": "Bearer"}):
        with httpx.Client(
            base_url=api.base_url, headers=authorization, trust_env=False, verify=False
        ) as anonymous_client:
            for method, path in list_routes() | {("GET", "/docs"), ("GET", "/")}:
                assert anonymous_client.request(method, path).status_code == (
                    200 if (method, path) in PUBLIC_ROUTES else 401
                )


def test_token_is_stored_hashed_and_revoked_immediately(db, api, cli, tmp_path):
    created = cli.run_json("tokens", "create", "--account", "acme")
    headers = {"authorization": f"Bearer {created['token']}"}
    assert api.get("/webhooks/events", headers=headers).status_code == 200
    assert created["token"] not in cli("tokens", "list", "--json").stdout
    assert [token["id"] for token in cli.run_json("tokens", "list", "--account", "acme")] == [created["id"]]
    assert not any(created["token"].encode() in path.read_bytes() for path in tmp_path.glob("hooks.db*"))

    cli("tokens", "revoke", created["id"])

    assert api.get("/webhooks/events", headers=headers).status_code == 401
    assert created["id"] not in cli("tokens", "list").stdout
    cli("tokens", "create", code=2)


def test_customer_cannot_enable_endpoint_disabled_by_operator(create_api_client, hooks, receiver):
    customer = create_api_client("acme")
    path = (
        "/webhooks/endpoints/"
        + customer.post("/webhooks/endpoints", json={"url": receiver.url, "name": "a"}).json()["id"]
    )
    assert customer.patch(path, json={"status": "disabled"}).json()["status"] == "disabled"
    assert customer.patch(path, json={"status": "enabled"}).json()["status"] == "enabled"

    hooks.endpoints.disable("acme/a")
    customer.patch(path, json={"status": "disabled"})
    customer.patch(path, json={"url": f"{receiver.url}/2"})

    assert customer.patch(path, json={"status": "enabled"}).status_code == 403
    assert hooks.endpoints.show("acme/a").status == "disabled"


@pytest.mark.sqlite_only
def test_token_cannot_allow_private_network(start_api, hooks, receiver):
    api = start_api(networks=[])()

    assert api.post("/webhooks/endpoints", json={"url": receiver.url}).status_code == 400
    assert api.post("/webhooks/endpoints", json={"url": receiver.url, "allow_network": ["private"]}).status_code == 403
    assert api.post("/webhooks/endpoints", json={"url": f"http://localhost:{receiver.port}"}).status_code == 201
    hooks.emit("a.b")
    assert hooks.deliver().failed == 1 and not receiver.requests


@pytest.mark.sqlite_only
def test_origin_change_clears_allowed_networks_and_headers(start_api, hooks, receiver):
    url = receiver.url.replace("//", "//me:pw@")
    created = hooks.endpoints.create(url, account="acme", allow_network="private", headers={"X-Internal": "secret"})
    customer = start_api(networks=[])("acme")
    path = f"/webhooks/endpoints/{created.id}"

    same_origin = customer.patch(path, json={"url": f"{created.url}/v2"}).json()
    assert (same_origin["allow_network"], same_origin["headers"]) == ([], {"X-Internal": "***"})
    assert hooks.endpoints.show(created.id).allow_network == ("private",)
    assert customer.patch(path, json={"url": "https://me:***@example.com"}).status_code == 400
    assert (
        customer.patch(path, json={"url": "https://example.com", "headers": same_origin["headers"]}).status_code == 400
    )
    assert customer.patch(path, json={"url": "http://127.0.0.1:1"}).status_code == 400
    assert customer.patch(path, json={"url": "https://example.com"}).status_code == 200
    moved = hooks.endpoints.show(created.id)
    assert (moved.allow_network, moved.allow_loopback, moved.headers) == ((), False, {})


@pytest.mark.parametrize("account_source", ["endpoint", "event", "token"])
def test_endpoint_account_is_required_once_a_named_account_exists(
    api, create_api_client, hooks, receiver, account_source
):
    def create_endpoint(client=api, **fields):
        return client.post("/webhooks/endpoints", json={"url": receiver.url, **fields})

    hooks.endpoints.create(receiver.url, account="hookctl")
    assert [create_endpoint().status_code for _ in range(2)] == [201, 201]
    {
        "endpoint": lambda: create_endpoint(account="acme"),
        "event": lambda: hooks.emit("a", account="acme"),
        "token": lambda: create_api_client("acme"),
    }[account_source]()

    rejected = create_endpoint()

    assert rejected.status_code == 400 and "`account`" in rejected.json()["detail"]
    assert len(hooks.endpoints.list(account="default")) == 2
    assert (
        create_endpoint(account="default").json()["account"]
        == hooks.endpoints.create(receiver.url).account
        == "default"
    )
    assert create_endpoint(create_api_client("acme")).json()["account"] == "acme"


@pytest.mark.sqlite_only
def test_body_template_preserves_number_format_and_rejects_file_reference(create_api_client):
    api = create_api_client("acme")
    body_prefix = b'{"url": "https://example.com", "body": '

    def create_endpoint(body):
        return api.post(
            "/webhooks/endpoints", content=body_prefix + body + b"}", headers={"content-type": "application/json"}
        )

    assert (
        create_endpoint(b'[1.50, "{id}"]').json()["body"]
        == create_endpoint(rb'"[1.50, \"{id}\"]"').json()["body"]
        == '[1.50,"{id}"]'
    )
    for invalid_body in b'"@body.json"', b"7", b'["\xff"]', b'["{secret}"]':
        assert (create_endpoint(invalid_body).status_code, create_endpoint(invalid_body).json()["field"]) == (
            400,
            "body",
        ), invalid_body


def test_customer_sets_oauth2_but_cannot_read_token_response(create_api_client, hooks, receiver):
    customer = create_api_client("acme")
    oauth2_client = {"token_url": f"{receiver.origin}/token", "client_id": "me", "client_secret": "open-sesame"}
    receiver.set_responses(Response(500, body=b"the server's own words"))
    created = customer.post("/webhooks/endpoints", json={"url": receiver.url, "oauth2": oauth2_client}).json()
    path = f"/webhooks/endpoints/{created['id']}"
    [delivery] = hooks.emit("a.b", account="acme").deliveries
    hooks.deliver()

    response_text = customer.get(f"/webhooks/deliveries/{delivery}").text + customer.get(path).text
    moved = customer.patch(path, json={"oauth2": created["oauth2"] | {"token_url": "https://example.com/token"}})

    assert (
        "the token server answered 500" in response_text
        and "own words" not in response_text
        and "open-sesame" not in response_text
    )
    assert (moved.status_code, moved.json()["field"]) == (400, "oauth2")
    assert customer.patch(path, json={"url": "https://example.com"}).json()["oauth2"] is None


def test_allowed_network_implies_body_lock_visible_to_customer(create_api_client, hooks):
    created = hooks.endpoints.create("https://example.com", account="acme", allow_network="10.0.0.0/8", locked="url")
    customer = create_api_client("acme")
    path = f"/webhooks/endpoints/{created.id}"

    locked = customer.get(path).json()["locked"]

    assert locked == ["body", "url"]
    assert customer.patch(path, json={"body": "data"}).status_code == 403
    assert customer.patch(path, json={"locked": locked, "name": "mine"}).json()["locked"] == locked
    hooks.endpoints.update(created.id, allow_network="none")
    assert customer.patch(path, json={"body": "data"}).json()["locked"] == ["url"]


@pytest.mark.parametrize(
    ("body", "missing_byte_count"),
    [(b'{"type": "a.b"}', 0), (b'{"type": 1}', 0), (b"[]", 0), (b'{"type": "a.b"}', 1)],
    ids=["valid", "invalid", "empty_array", "incomplete"],
)
def test_emit_is_refused_immediately_after_revocation(hooks, api, body, missing_byte_count):
    token = hooks.tokens.create(all_accounts=True)

    def post_in_one_write(content, content_length):
        head = f"POST /webhooks/events HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token.token}\r\n"
        with socket.create_connection((api.base_url.host, api.base_url.port), timeout=45) as client:
            client.sendall(f"{head}content-length: {content_length}\r\n\r\n".encode() + content)
            return int(client.recv(4096).split()[1])

    assert [post_in_one_write(b'{"type": "a.b"}', 15) for _ in range(2)] == [201, 201]
    hooks.tokens.revoke(token.id)

    assert post_in_one_write(body, len(body) + missing_byte_count) == 401
    assert len(hooks.events.list()) == 2
