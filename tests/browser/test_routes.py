"""The permissions of every route for every role, and the size of every page, over HTTP."""

import json
import re

import httpx
import pytest

from hookctl.web.portal.pages import ROUTES
from support.listener import Listener
from support.portal import CHECKOUT, ORDER, Installation, create_session_client, generate_account_name
from support.receiver import Response

# Routes by the minimum role that may use them. Add each new route here.
VIEWER_ROUTES = {"GET /", "GET /endpoints", "GET /endpoints/{id}", "GET /catalogue", "GET /catalogue/type"}
VIEWER_ROUTES |= {"GET /deliveries", "GET /deliveries/{id}", "GET /deliveries/{id}/body", "POST /endpoints/preview"}
CUSTOMER_ROUTES = {"GET /endpoints/new", "GET /endpoints/{id}/edit", "POST /endpoints", "POST /endpoints/{id}"}
CUSTOMER_ROUTES |= {f"POST /endpoints/{{id}}/{action}" for action in ("test", "verify", "recover", "enable", "disable")}
CUSTOMER_ROUTES |= {f"POST /endpoints/{{id}}/{action}" for action in ("rotate", "expire", "delete")}
CUSTOMER_ROUTES |= {
    f"POST /deliveries/{suffix}" for suffix in ("count", "replay", "{id}/replay", "{id}/retry", "{id}/cancel")
}
OPERATOR_ROUTES = {"GET /overview", "GET /inbox", "GET /inbox/{id}", "POST /inbox/{id}/replay", "POST /inbox/{id}/edit"}

ALL_ROUTES = [f"{route.method} {route.path}" for route in ROUTES]
MAX_PAGE_BYTES = 100_000


def create_inbox_item(installation, body=b"{}", **options):
    listener = Listener(installation.hooks)
    assert listener.send(body, **options) == (200, "accepted")
    listener.stop()
    return installation.hooks.inbox.list(limit=1)[0]


class RouteFixture:
    """An account with the records that `route` operates on."""

    def __init__(self, installation, route, receiver, request_id):
        self.installation = installation
        self.account = generate_account_name()
        self.endpoint = installation.hooks.endpoints.create(receiver.url, account=self.account, name="private-name")
        delivery = installation.emit_event(self.account, resource="private-resource")
        if route.endswith(("/replay", "/count")):
            installation.hooks.deliveries.cancel(delivery.id)
        self.method, path = route.split()
        ids = {"endpoints": self.endpoint.id, "deliveries": delivery.id, "inbox": request_id}
        self.path = path.format(id=ids.get(path.split("/")[1]))
        self.fields = {"name": "order.created", "url": receiver.url} | ({"body": "{}"} if "inbox" in path else {})

    def send_request(self, client, headers=None, **fields):
        argument_name = "data" if self.method == "POST" else "params"
        return client.request(self.method, self.path, headers=headers, **{argument_name: self.fields | fields})

    def get_state(self):
        hooks = self.installation.hooks
        return (
            hooks.endpoints.list(account=self.account),
            hooks.deliveries.list(account=self.account),
            hooks.inbox.list(),
        )


def assert_route_permissions(installation, receiver):
    request_id = create_inbox_item(installation).id
    with create_session_client(installation.create_console_link()) as operator:
        for route in ALL_ROUTES:
            success_status = 409 if route.endswith("/verify") else 200  # this receiver fails its challenge
            fixture = RouteFixture(installation, route, receiver, request_id)
            with (
                create_session_client(installation.create_portal_link(fixture.account)) as customer,
                create_session_client(installation.create_portal_link(fixture.account, read_only=True)) as viewer,
                create_session_client(installation.create_portal_link(generate_account_name())) as other_customer,
            ):
                initial_state = fixture.get_state()
                request_count = len(receiver.requests)
                for client in (customer, operator):
                    assert fixture.send_request(client, {"authorization": ""}).status_code == 401, route
                    for site in ("cross-site", "same-site"):
                        assert fixture.send_request(client, {"sec-fetch-site": site}).status_code == 403, route
                    assert "access-control-allow-origin" not in client.options(fixture.path).headers
                assert fixture.send_request(customer, operator.headers).status_code == 401, route
                assert fixture.send_request(viewer).status_code == (200 if route in VIEWER_ROUTES else 403), route
                for response in (
                    fixture.send_request(other_customer),
                    fixture.send_request(other_customer, account=fixture.account),
                ):
                    assert "private-" not in response.text and response.status_code < 500, route
                    if "{id}" in route:
                        assert response.status_code == (403 if route in OPERATOR_ROUTES else 404), route
                assert (fixture.get_state(), len(receiver.requests)) == (initial_state, request_count), route

                response = fixture.send_request(customer)
                assert response.status_code == (403 if route in OPERATOR_ROUTES else success_status), (
                    route,
                    response.text,
                )
                assert "default-src 'none'" in response.headers["content-security-policy"]
                assert (response.headers["cache-control"], response.cookies) == ("no-store", httpx.Cookies())
            fixture = RouteFixture(installation, route, receiver, request_id)
            response = fixture.send_request(operator, account=fixture.account)
            assert response.status_code == success_status, (route, response.text)


def test_every_route_is_classified():
    assert sorted(ALL_ROUTES) == sorted([*VIEWER_ROUTES, *CUSTOMER_ROUTES, *OPERATOR_ROUTES])


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_each_role_can_access_only_its_routes(request, tmp_path, receiver, kind):
    # The wheel is installed without its extras.
    store = [request.getfixturevalue("new_postgres")(), CHECKOUT] if kind == "postgres" else []
    with Installation(tmp_path, *store) as installation:
        installation.hooks.types.add("order.created", **ORDER)
        assert_route_permissions(installation, receiver)


def test_every_page_is_smaller_than_100_kb_with_maximum_content(tmp_path, receiver):
    long_text = "&" * 255  # HTML escaping multiplies its length by five
    with Installation(tmp_path) as installation:
        hooks = installation.hooks
        names = [f"t{number:03}." + "x" * 250 for number in range(520)]
        fields = {f"{number}{long_text}": {"type": "string", "description": long_text * 2} for number in range(300)}
        hooks.types.add(
            names[0], description=long_text * 60, schema={"properties": fields}, example={"a": long_text * 999}
        )
        for number, name in enumerate(names[1:]):
            hooks.types.add(name, description=long_text if number < 110 else None)
        for number in range(110):
            endpoint = hooks.endpoints.create(
                f"{receiver.url}?{long_text * 7}",
                account=long_text,
                name=f"{number}{long_text}"[:255],
                events=names[:100] if number == 109 else names[1:3],
                body={"a": long_text * 7, "data": "{data}"},
                retry_schedule=["1h"] * 30,
            )
        receiver.set_responses(Response(500, body=long_text.encode() * 400))
        for _ in range(26):
            delivery = installation.emit_event(long_text, names[0], {"a": long_text * 400}, resource=long_text)
        hooks.deliveries.cancel(*(delivery.id for delivery in hooks.deliveries.list(limit=26)[1:]))
        for _ in range(22):
            hooks.endpoints.recover(endpoint.id)
            installation.run_worker()
        ids = {"endpoints": endpoint.id, "deliveries": delivery.id}
        ids["inbox"] = create_inbox_item(
            installation, json.dumps({"a": long_text * 400}).encode(), path=f"/{long_text * 2}"
        ).id

        page_sizes = {}
        with create_session_client(installation.create_console_link()) as operator:
            shell = operator.get(base := f"{installation.url}/portal/").text
            files = set(re.findall(r'(?:href|src)="(static/[^"]+)"', shell))
            assert (
                len(shell) + sum(len(operator.get(base + name).raise_for_status().content) for name in files) < 40_000
            )
            for route in ROUTES:
                if route.method == "GET" and not route.path.endswith("/body"):
                    path = route.path.format(id=ids.get(route.path.split("/")[1]))
                    page_sizes[route.path] = len(
                        operator.get(path, params={"name": names[0]}).raise_for_status().content
                    )

    assert {path: size for path, size in page_sizes.items() if size >= MAX_PAGE_BYTES} == {}
