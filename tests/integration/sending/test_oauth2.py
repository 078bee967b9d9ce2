"""The OAuth2 client credentials flow, against a token server on loopback."""

import base64
import html
import json
import ssl
import threading
from pathlib import Path
from urllib.parse import parse_qsl, unquote_plus

import httpx
import pytest
import trustme
import yaml

from hookctl import Conflict, Forbidden, Hookctl, InvalidInput
from hookctl.cli import hints
from hookctl.core.roles import APPLICATION, CUSTOMER, Actor
from hookctl.net import loop
from hookctl.sender.destination import Destination, NetworkContext
from hookctl.store.db.database import Database
from hookctl.store.endpoints import load_endpoint
from support.network import wait_for_value
from support.proxy import Proxy
from support.receiver import Receiver, Response
from support.sending import deliver_event, emit_deliveries

pytestmark = pytest.mark.sqlite_only

CLIENT_ID = "app:1"
CLIENT_SECRET = "s3cret+/ %é&=value"
PUBLIC_CLIENT = {
    "token_url": "https://login.example.com/token?key=query-value",
    "client_id": CLIENT_ID,
    "client_secret": CLIENT_SECRET,
}


def build_json_response(status=200, **fields):
    return Response(status, body=json.dumps(fields).encode())


class TokenServer(Receiver):
    """Accept client credentials only in the form if `expects_form_credentials`, otherwise only in the header."""

    def __init__(self, **options):
        super().__init__(**options)
        self.client = {"token_url": f"{self.origin}/token", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        self.fields = {"token_type": "Bearer", "expires_in": 600}
        self.expects_form_credentials = False
        self.issued_count = 0
        self.set_responses(self.issue_token)

    def issue_token(self, request):
        form = dict(parse_qsl(request.body.decode()))
        basic = request.headers.get("authorization", "")[6:]
        header_credentials = [unquote_plus(part) for part in base64.b64decode(basic).decode().split(":") if part]
        form_credentials = [form[key] for key in ("client_id", "client_secret") if key in form]
        if (header_credentials, form_credentials) != (
            ([], [CLIENT_ID, CLIENT_SECRET]) if self.expects_form_credentials else ([CLIENT_ID, CLIENT_SECRET], [])
        ):
            return build_json_response(401, error="invalid_client")
        self.issued_count += 1
        return build_json_response(**{"access_token": f"access-token-{self.issued_count}"} | self.fields)


@pytest.fixture
def token_server():
    with TokenServer() as server:
        yield server


def list_token_numbers(receiver):
    return [request.headers["authorization"].removeprefix("Bearer access-token-") for request in receiver.requests]


def test_backlog_shares_one_token_request(hooks, receiver, token_server):
    hooks.endpoints.create(receiver.url, oauth2=token_server.client | {"scope": ["a", "b"], "audience": "https://api"})
    emit_deliveries(hooks, 100)

    hooks.deliver()

    [token_request] = token_server.requests
    assert list_token_numbers(receiver) == ["1"] * 100
    assert token_request.body == b"grant_type=client_credentials&scope=a+b&audience=https%3A%2F%2Fapi"
    assert token_request.headers["content-type"] == "application/x-www-form-urlencoded"


def test_endpoints_do_not_share_tokens(hooks, receiver, token_server):
    for account in "ab":
        hooks.endpoints.create(receiver.url, account=account, oauth2=token_server.client)
        hooks.emit("a.b", account=account)

    hooks.deliver()

    assert sorted(list_token_numbers(receiver)) == ["1", "2"]


def test_client_authentication_method_is_detected_and_cached(hooks, receiver, token_server):
    token_server.expects_form_credentials = True
    receiver.set_responses(401, 200)
    hooks.endpoints.create(receiver.url, oauth2=token_server.client)

    assert deliver_event(hooks).status == "delivered"
    assert ["authorization" in request.headers for request in token_server.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("fields", "lifetime_seconds"),
    [({"expires_in": 600}, 600), ({"expires_in": "600", "token_type": "bearer"}, 600), ({}, 3600)],
)
def test_token_is_cached_until_shortly_before_expiry(
    timed_hooks, clock, receiver, token_server, fields, lifetime_seconds
):
    token_server.fields = fields
    timed_hooks.endpoints.create(receiver.url, oauth2=token_server.client, concurrency=1)
    receiver.set_responses(
        lambda _: clock.advance_time(lifetime_seconds - 40) or 200, lambda _: clock.advance_time(20) or 200, 200
    )
    emit_deliveries(timed_hooks, 3)

    timed_hooks.deliver()

    assert list_token_numbers(receiver) == ["1", "1", "2"]


def test_cached_token_is_invalidated_only_by_oauth2_change(hooks, receiver, token_server):
    created = hooks.endpoints.create(receiver.url, oauth2=token_server.client, retry_schedule="300ms,300ms")

    def update_then_fail(**changes):
        return lambda _: hooks.endpoints.update(created.id, **changes) and 500

    receiver.set_responses(
        update_then_fail(timeout=9, headers={"X-A": "b"}),
        update_then_fail(oauth2=token_server.client | {"scope": "c"}),
        200,
    )
    hooks.emit("a.b")

    hooks.deliver(drain=True)

    assert list_token_numbers(receiver) == ["1", "1", "2"]


def test_revoked_token_is_refreshed_once_without_consuming_attempt(hooks, receiver, token_server):
    accepted_ids = []

    def revoke_token_every_20_requests(request):
        if int(request.headers["authorization"].rpartition("-")[2]) <= len(accepted_ids) // 20:
            return 401
        accepted_ids.append(request.id)
        return 200

    receiver.set_responses(revoke_token_every_20_requests)
    hooks.endpoints.create(receiver.url, oauth2=token_server.client, concurrency=4)
    emit_deliveries(hooks, 50)

    hooks.deliver()

    assert [(delivery.status, delivery.attempt_count) for delivery in hooks.deliveries.list(limit=0)] == [
        ("delivered", 1)
    ] * 50
    assert token_server.issued_count == 3


def test_persistent_401_triggers_only_one_token_refresh(hooks, receiver, token_server):
    receiver.set_responses(401)
    hooks.endpoints.create(receiver.url, oauth2=token_server.client)
    emit_deliveries(hooks, 45)  # under the circuit breaker's threshold

    hooks.deliver()

    assert {(delivery.status, delivery.last_error) for delivery in hooks.deliveries.list(limit=0)} == {
        ("failed", "401 Unauthorized")
    }
    assert len(token_server.requests) == 2


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response(410, body=b"private"), "answered 410"),
        (Response(429, {"retry-after": "60"}), "answered 429"),
        (Response(302, {"location": "/private"}), "answered 302"),
        (build_json_response(400, error="invalid_scope", error_description="private"), "refusing the scope"),
        (build_json_response(401, error=["private"]), "answered 401"),
        (Response(body=b"<p>private"), "not JSON"),
        (Response(body=b'{"a":' + b"[" * 60_000), "not JSON"),
        (Response(body=b'{"access_token": "\xff"}'), "not JSON"),
        (build_json_response(access_token="private\r\nX-A: b"), "a header cannot carry"),
        (build_json_response(access_token="private\n"), "a header cannot carry"),
        (build_json_response(access_token="a" * 17_000), "over 16 KiB"),
        (build_json_response(access_token="private", token_type="DPoP"), "not Bearer"),
        (b"", "closed with no reply"),
    ],
)
def test_token_server_failure_is_transient_and_omits_response_body(hooks, receiver, token_server, response, cause):
    token_server.set_responses(response)
    created = hooks.endpoints.create(receiver.url, oauth2=token_server.client)

    delivery = deliver_event(hooks)

    [attempt] = delivery.attempts
    endpoint = hooks.endpoints.show(created.id)
    assert (delivery.status, attempt.status_code, receiver.requests) == ("pending", None, [])
    assert (endpoint.status, endpoint.paused_until) == ("enabled", None)
    assert cause in attempt.error and "private" not in repr(delivery)


@pytest.mark.parametrize(("response", "backoff_seconds"), [(500, 2), (Response(429, {"retry-after": "30"}), 30)])
def test_token_request_backs_off_after_failure(db, hooks, receiver, token_server, clock, response, backoff_seconds):
    token_server.set_responses(response, token_server.issue_token)
    created = hooks.endpoints.create(receiver.url, oauth2=token_server.client)

    async def collect_errors():
        destination = Destination(load_endpoint(Database(db), created.id), NetworkContext(clock))
        errors = []
        for elapsed_seconds in (0, 0, backoff_seconds - 0.5, 1):
            clock.advance_time(elapsed_seconds)
            errors.append((await destination.send_test("msg_1", "a.b", b"{}"))[0].error)
        return errors

    *failures, last_error = loop.run(collect_errors())

    assert len(set(failures)) == 1 and "the token server answered" in failures[0]
    assert (last_error, len(token_server.requests)) == (None, 2)


def test_redaction_cost_is_independent_of_token_word_count(hooks, receiver, token_server, monkeypatch):
    encoded_values = []
    escape = html.escape  # the redactor calls it once for each value that it encodes
    monkeypatch.setattr(html, "escape", lambda value: encoded_values.append(value) or escape(value))
    token_server.fields["access_token"] = ",".join(f"{index:08}" for index in range(1800))
    receiver.set_responses(Response(body=b"thank you kindly"))
    hooks.endpoints.create(receiver.url, oauth2=token_server.client)

    assert deliver_event(hooks).status == "delivered"
    assert 0 < len(encoded_values) < 10


@pytest.mark.parametrize("length", [40, 7000])
def test_echoed_token_and_client_secret_are_redacted(hooks, receiver, token_server, length):
    token_server.fields["access_token"] = token = "eyJ" + "x" * length
    receiver.set_responses(
        lambda request: Response(403, body=f"{CLIENT_SECRET} {request.headers['authorization']}".encode())
    )
    hooks.endpoints.create(receiver.url, oauth2=token_server.client)

    assert deliver_event(hooks).attempts[0].response == "*** Bearer ***"
    assert receiver.requests[0].headers["authorization"] == f"Bearer {token}"


def test_endpoint_test_and_challenge_send_token_and_test_uses_proxy(hooks, receiver, token_server):
    created = hooks.endpoints.create(receiver.url, oauth2=token_server.client, challenge=True)

    with Proxy() as proxy:
        assert hooks.endpoints.test(created.id, proxy=proxy.url).ok
    with pytest.raises(Conflict, match="no webhook-challenge-response"):
        hooks.endpoints.verify(created.id)
    hooks.endpoints.update(created.id, name="again")
    hooks.deliver()

    assert proxy.destinations == [f"127.0.0.1:{token_server.port}", f"127.0.0.1:{receiver.port}"]
    assert list_token_numbers(receiver) == ["1", "2", "3"]


def test_custom_transport_receives_long_token_untruncated(hooks):
    def handle_request(request):
        return httpx.Response(200, json={"access_token": "x" * 7000, "got": len(request.headers["authorization"])})

    created = hooks.endpoints.create("https://example.com", oauth2=PUBLIC_CLIENT)

    assert hooks.endpoints.test(created.id, transport=httpx.MockTransport(handle_request)).ok


def test_hanging_token_server_blocks_neither_other_accounts_nor_shutdown(db, hooks, receiver, token_server, spawn):
    may_respond = threading.Event()
    token_server.set_responses(lambda _: may_respond.wait(60) and 503)
    for _ in range(5):
        hooks.endpoints.create(receiver.url, account="stuck", oauth2=token_server.client, timeout="1m")
    hooks.endpoints.create(receiver.url, account="well")
    emit_deliveries(hooks, 20, account="stuck")
    worker = spawn("deliver", "--watch")
    token_server.wait_for(5)

    emit_deliveries(hooks, 20, account="well")
    wait_for_value(lambda: len(hooks.deliveries.list(account="well", status="delivered")), 20)
    assert len(token_server.requests) == 5
    worker.terminate()
    may_respond.set()

    worker.wait_for_exit()
    assert {delivery.status for delivery in hooks.deliveries.list(account="stuck", limit=0)} == {"pending"}


def test_shutdown_waits_for_token_server_at_most_endpoint_timeout(hooks, receiver, token_server, spawn):
    token_server.set_responses(token_server.block_until_closed)
    hooks.endpoints.create(receiver.url, oauth2=token_server.client, timeout="1s")
    [delivery_id] = hooks.emit("a.b").deliveries
    worker = spawn("deliver", "--watch")
    token_server.wait_for(1)

    worker.stop()

    assert hooks.deliveries.show(delivery_id).last_error == "no OAuth2 token: timeout: no reply within 1s"


class TestOAuth2Setting:
    def test_client_secret_is_encrypted_and_masked(self, db, cli, monkeypatch):
        monkeypatch.setenv("HOOKCTL_KEY", Hookctl().generate_key())
        file = json.dumps(
            {
                "endpoints": [
                    {"name": "a", "url": "https://example.com", "oauth2": PUBLIC_CLIENT | {"client_secret": "${S}"}}
                ]
            }
        )
        results = [cli("apply", "-", input=file, env={"S": value}) for value in ("s3cret-one", "s3cret-two")]
        results += [cli("endpoints", "show", "a"), cli("endpoints", "list", "--json"), cli("export")]
        results += [cli("endpoints", "update", "a", "--oauth2", '{"client_secret": "s3cret-two",}', code=1)]

        output = "".join(result.stdout + result.stderr for result in results).encode()
        stored_bytes = b"".join(file.read_bytes() for file in Path(db).parent.glob("hooks.db*"))
        assert b"s3cret" not in output + stored_bytes and b"query-value" not in output + stored_bytes
        assert "s3cret-two" in cli("export", "--reveal").stdout
        assert cli.run_json("endpoints", "update", "a", "--oauth2", "none")["oauth2"] is None

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"oauth2": "s3cret"}, "must be an object"),
            ({"oauth2": PUBLIC_CLIENT | {"client_id": ""}}, "no client_id"),
            ({"oauth2": PUBLIC_CLIENT | {"secret": "a"}}, "no key 'secret'"),
            ({"oauth2": PUBLIC_CLIENT | {"client_secret": "s3cret\n"}}, "control character"),
            ({"oauth2": PUBLIC_CLIENT | {"client_secret": "***"}}, "no stored client_secret"),
            ({"oauth2": PUBLIC_CLIENT | {"token_url": "ftp://example.com"}}, "token_url: the URL must start"),
            ({"oauth2": PUBLIC_CLIENT | {"token_url": "https://a:s3cret@example.com"}}, "has credentials"),
            ({"headers": {"AUTHORIZATION": "a"}}, "the Authorization header"),
            ({"url": "https://a:b@example.com"}, "the URL's credentials"),
        ],
    )
    def test_invalid_setting_is_rejected_without_exposing_secret(self, hooks, options, cause):
        with pytest.raises(InvalidInput, match=cause) as caught:
            hooks.endpoints.create(**{"url": "https://example.com", "oauth2": PUBLIC_CLIENT} | options)

        assert caught.value.field == "oauth2" and "s3cret" not in str(caught.value)

    @pytest.mark.parametrize("role", [APPLICATION, CUSTOMER])
    def test_client_secret_is_not_reused_after_url_change(self, hooks, role):
        created = hooks.endpoints.create("https://example.com", account="acme", oauth2=PUBLIC_CLIENT)
        update = hooks.within(Actor(role, "acme" if role is CUSTOMER else None)).endpoints.update

        for changes in (
            {"oauth2": created.oauth2 | {"token_url": "https://example.org/token"}},
            {"oauth2": created.oauth2 | {"token_url": "https://login.example.com/other"}},
            {"oauth2": PUBLIC_CLIENT | {"token_url": "https://example.org/token?key=***"}},
            {"oauth2": created.oauth2, "url": "https://example.org"},
        ):
            with pytest.raises(InvalidInput, match="no stored"):
                update(created.id, **changes)
        assert update(created.id, url="https://example.com/b", oauth2=created.oauth2).oauth2 == created.oauth2
        assert update(created.id, url="https://example.org").oauth2 is None

    @pytest.mark.parametrize("secret", ["1.50", "12e34", "true", "-0"])
    def test_yaml_client_secret_is_read_as_literal_text(self, cli, secret):
        client = f"{{token_url: 'https://example.com', client_id: 7, client_secret: {secret}, scope: null}}"
        cli("apply", "-", input=f"endpoints: [{{name: a, url: 'https://example.com', oauth2: {client}}}]")

        assert yaml.safe_load(cli("export", "--reveal").stdout)["endpoints"][0]["oauth2"]["client_secret"] == secret

    def test_locked_setting_rejects_customer_changes(self, hooks):
        created = hooks.endpoints.create("https://example.com", account="acme", oauth2=PUBLIC_CLIENT, locked="oauth2")

        for changes in ({"oauth2": "none"}, {"oauth2": PUBLIC_CLIENT}, {"url": "https://example.org"}):
            with pytest.raises(Forbidden):
                hooks.within(Actor(CUSTOMER, "acme")).endpoints.update(created.id, **changes)

    def test_customer_token_url_does_not_inherit_allowed_networks(self, hooks, receiver, token_server):
        created = hooks.endpoints.create(receiver.url, account="acme", allow_network="127.0.0.0/8")
        customer = hooks.within(Actor(CUSTOMER, "acme")).endpoints

        with pytest.raises(InvalidInput) as caught:
            customer.update(created.id, oauth2=token_server.client)
        updated = customer.update(
            created.id, oauth2=token_server.client | {"token_url": f"http://localhost:{token_server.port}"}
        )
        hooks.endpoints.update(created.id, oauth2=updated.oauth2)  # as applying an export would

        delivery = deliver_event(hooks, account="acme")
        assert caught.value.code == "address_not_allowed"
        assert (delivery.status, token_server.requests) == ("pending", []) and "refused address" in delivery.last_error
        assert "--oauth2 none" in hints.get_failure_hint(delivery.last_error_kind)

        hooks.endpoints.update(created.id, oauth2="none")
        hooks.endpoints.update(created.id, oauth2=updated.oauth2 | {"client_secret": CLIENT_SECRET})
        assert customer.test(created.id).ok

    def test_only_operator_token_url_uses_endpoint_tls_files(self, hooks, receiver, tmp_path):
        authority = trustme.CA()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
        customer = hooks.within(Actor(CUSTOMER, "acme", networks=("127.0.0.0/8",))).endpoints

        with TokenServer(tls=context) as token_server:
            created = hooks.endpoints.create(receiver.url, account="acme", ca_file=ca_file, oauth2=token_server.client)
            assert customer.test(created.id).ok
            customer.update(created.id, oauth2=token_server.client | {"token_url": f"{token_server.origin}/mine"})
            assert "TLS error" in customer.test(created.id).error
