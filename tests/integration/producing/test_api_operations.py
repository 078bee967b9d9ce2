"""The test, recovery, token and erasure routes. test_api_roles.py covers their authorization."""

import pytest

from hookctl import answer_challenge
from support.receiver import Response


@pytest.fixture
def endpoint(hooks, receiver):
    return hooks.endpoints.create(receiver.url, account="acme", name="e", retry_schedule=["1h"])


@pytest.fixture
def deliver_with_status(hooks, receiver, endpoint):
    def deliver_event(status, account="acme", **fields):
        receiver.set_responses(status)
        [delivery] = hooks.emit("a.b", account=account, **fields).deliveries
        hooks.deliver()
        receiver.set_responses(200)
        return delivery

    return deliver_event


def get_status_and_code(response):
    return response.status_code, response.json()["code"]


def test_test_and_verify_routes_report_result(create_api_client, hooks, receiver, endpoint):
    def respond_to_challenge(request):
        proof = answer_challenge(request.headers["webhook-challenge"], endpoint.secret)
        return Response(headers={"webhook-challenge-response": proof})

    customer = create_api_client("acme")
    receiver.set_responses(200, 500)
    results = [customer.post("/webhooks/endpoints/e/test").json() for _ in range(2)]
    assert [(result["ok"], result["status_code"]) for result in results] == [(True, 200), (False, 500)]

    hooks.endpoints.update("e", challenge=True)
    assert get_status_and_code(customer.post("/webhooks/endpoints/e/verify")) == (409, "challenge_failed")
    receiver.set_responses(respond_to_challenge)
    assert customer.post("/webhooks/endpoints/e/verify").json()["status"] == "enabled"


def test_test_route_sends_event_type_example(create_api_client, hooks, receiver, endpoint):
    hooks.types.add("order.paid", example={"total": 1})
    customer = create_api_client("acme")

    assert customer.post("/webhooks/endpoints/e/test", json={"type": "order.paid"}).json()["ok"]
    assert customer.post("/webhooks/endpoints/e/test", json={"type": "order.payed"}).status_code == 404
    assert [(request.json["type"], request.json["data"]) for request in receiver.requests] == [
        ("order.paid", {"total": 1})
    ]


def test_customer_can_retry_cancel_and_recover(create_api_client, hooks, deliver_with_status):
    customer = create_api_client("acme")
    dead_id = deliver_with_status(404)
    retried_id = deliver_with_status(500)
    cancelled_id = deliver_with_status(500)

    assert customer.post(f"/webhooks/deliveries/{cancelled_id}/cancel").json()["status"] == "cancelled"
    assert customer.post(f"/webhooks/deliveries/{retried_id}/retry").json()["id"] == retried_id
    assert hooks.deliver().delivered == 1
    assert get_status_and_code(customer.post(f"/webhooks/deliveries/{retried_id}/retry")) == (409, "delivery_finished")
    assert get_status_and_code(customer.post(f"/webhooks/deliveries/{dead_id}/cancel")) == (409, "delivery_dead")

    bodies = [{"since": "0s"}, {"dry_run": True}, None, None]
    assert [customer.post("/webhooks/endpoints/e/recover", json=body).json()["replayed"] for body in bodies] == [
        0,
        1,
        1,
        0,
    ]
    assert customer.post("/webhooks/endpoints/e/recover", json={"since": "soon"}).json()["field"] == "since"


def test_bulk_replay_requires_filter_and_is_scoped_to_account(create_api_client, hooks, receiver, deliver_with_status):
    def post_replay(body):
        return customer.post("/webhooks/deliveries/replay", json=body)

    customer = create_api_client("acme")
    hooks.endpoints.create(receiver.url, account="other")
    first_id = deliver_with_status(404, resource="r")
    deliver_with_status(404)
    deliver_with_status(404, "other", resource="r")
    assert [delivery["id"] for delivery in customer.get("/webhooks/deliveries?resource=r").json()["data"]] == [first_id]

    for body in (
        None,
        {},
        {"dead": False},
        {"dry_run": True},
        {"ded": True},
        {"dead": True, "type": None},
        {"type": ""},
    ):
        assert post_replay(body).status_code == 400, body
    assert post_replay({"all": True, "dry_run": True}).json() == {"replayed": 2, "dry_run": True}
    assert hooks.deliveries.count() == 3
    assert post_replay({"resource": "r"}).json() == {"replayed": 1, "dry_run": False}
    assert [post_replay({"dead": True}).json()["replayed"] for _ in range(2)] == [1, 0]


def test_application_manages_only_customer_tokens(api, hooks):
    [application_token] = hooks.tokens.list()
    hooks.tokens.create(account="hookctl")
    created_tokens = [api.post("/webhooks/tokens", json={"account": name, "expires": "1h"}).json() for name in "aba"]
    customer_headers = {"authorization": f"Bearer {created_tokens[0]['token']}"}

    first_page = api.get("/webhooks/tokens?limit=2").json()
    second_page = api.get("/webhooks/tokens", params={"cursor": first_page["next_cursor"]}).json()
    assert [token["id"] for token in first_page["data"] + second_page["data"]] == [
        token["id"] for token in created_tokens
    ]
    assert (
        second_page["next_cursor"] is None
        and "token" not in first_page["data"][0]
        and created_tokens[0]["created_by"] == application_token.id
    )
    assert [token["id"] for token in api.get("/webhooks/tokens?account=b").json()["data"]] == [created_tokens[1]["id"]]

    for body, status in (({}, 400), ({"all_accounts": True}, 403), ({"account": "hookctl"}, 403)):
        assert api.post("/webhooks/tokens", json=body).status_code == status
    assert get_status_and_code(api.delete(f"/webhooks/tokens/{application_token.id}")) == (404, "token_not_found")
    assert api.get("/webhooks/events", headers=customer_headers).status_code == 200
    assert api.delete(f"/webhooks/tokens/{created_tokens[0]['id']}").status_code == 204
    assert api.get("/webhooks/events", headers=customer_headers).status_code == 401


def test_dry_run_erasure_deletes_nothing(api, hooks):
    hooks.emit("a.b", account="acme")
    path = "/webhooks/accounts/acme"

    assert get_status_and_code(api.request("DELETE", path, json={"dry_run": True})) == (400, "invalid_input")
    dry_run_result = api.delete(path, params={"dry_run": "true"}).json()

    assert dry_run_result["events"] == len(hooks.events.list()) == 1
    assert api.request("DELETE", path, json={}).json() == dry_run_result | {"dry_run": False}
