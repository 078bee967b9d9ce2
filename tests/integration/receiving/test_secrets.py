"""The sources of a listener's keys, Ed25519, and the ownership challenge."""

import base64
import time
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook, WebhookAsymmetric, WebhookAsymmetricSigner

from hookctl import InvalidInput
from hookctl.core.roles import CUSTOMER, Actor
from support.listener import OTHER_SECRET, SECRET, sign_headers
from support.network import wait_for_value

PRIVATE_KEY = "whsk_" + base64.b64encode(bytes(range(32))).decode()
SIGNER = WebhookAsymmetricSigner(PRIVATE_KEY)
CHALLENGE = base64.b64encode(b"thirty-two bytes from the sender").decode()


def build_v2a_headers(endpoint_id, body=b"{}"):
    now = datetime.now(UTC)
    signature = SIGNER.sign(endpoint_id, "msg_a", now, body)
    return {"webhook-id": "msg_a", "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}


def test_listener_reloads_secrets_after_create_rotate_expiry_and_delete(timed_hooks, clock, listen):
    listener = listen(timed_hooks, secret=None)
    endpoints = timed_hooks.endpoints
    assert listener.send() == (401, "rejected")
    assert "no endpoint in the store" in listener.request_results[0].reason

    endpoint = endpoints.create(listener.url)
    assert listener.send(secret=endpoint.secret) == (200, "accepted")

    rotated = endpoints.rotate_secret(endpoint.id)
    assert listener.send(secret=rotated.secret) == listener.send(secret=endpoint.secret) == (200, "accepted")

    clock.advance_time(24 * 3600 + 1)
    wait_for_value(lambda: listener.send(secret=endpoint.secret), (401, "rejected"))
    assert listener.send(secret=rotated.secret) == (200, "accepted")

    endpoints.delete(endpoint.id)
    wait_for_value(lambda: listener.send(secret=rotated.secret), (401, "rejected"))


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("http://localhost:{port}/hooks", 200),
        ("http://me:password@127.0.0.1:{port}/hooks?token=1", 200),
        ("http://127.0.0.1:{port}/hooks/", 401),
        ("http://127.0.0.1:{port}/other", 401),
        ("http://127.0.0.1:1/hooks?next=:{port}", 401),
        ("http://elsewhere.test:{port}/hooks", 401),
    ],
)
def test_listener_uses_only_secrets_of_endpoints_with_its_host_port_and_path(hooks, listen, url, status):
    listener = listen(secret=None)
    hooks.endpoints.create(url.format(port=listener.port), secret=SECRET)

    assert listener.send()[0] == status


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("networks", "status"), [((), 401), (("10.0.0.0/8",), 401), (("private",), 200)])
def test_listener_uses_customer_secret_only_when_private_network_is_allowed(hooks, listen, networks, status):
    listener = listen(secret=None)
    customer = hooks.within(Actor(CUSTOMER, "acme", networks=networks))
    customer.endpoints.create(f"http://localhost:{listener.port}/hooks", secret=SECRET)

    assert listener.send()[0] == status


@pytest.mark.sqlite_only
def test_explicit_secrets_override_stored_secrets(hooks, listen):
    listener = listen(secret=[SECRET + "\n", OTHER_SECRET.rstrip("=")])
    stored_secret = hooks.endpoints.create(listener.url).secret

    assert [listener.send(secret=secret)[0] for secret in (SECRET, OTHER_SECRET, stored_secret)] == [200, 200, 401]


@pytest.mark.parametrize("secret", ["", " ", "whsec_", "whsec_????", [], [SECRET, ""]])
def test_invalid_secret_raises_instead_of_disabling_verification(listen, secret):
    with pytest.raises(InvalidInput, match="secret"):
        listen(secret=secret)


def test_provider_scheme_requires_secret(listen):
    with pytest.raises(InvalidInput, match="a secret is needed"):
        listen(scheme="stripe", secret=None)


def test_v2a_is_verified_with_public_key_and_endpoint_id(listen):
    listener = listen(secret=SIGNER.public_key(), endpoint_id="ep_1")

    assert listener.post(b"{}", build_v2a_headers("ep_2")).status == 401
    assert "the endpoint's id" in listener.request_results[-1].reason
    assert listener.post(b"[]", build_v2a_headers("ep_1")).status == 401
    assert listener.post(b"{}", build_v2a_headers("ep_1") | {"webhook-signature": "v2a,é v2a, v2a,AAAA"}).status == 401
    assert listener.post(b"{}", build_v2a_headers("ep_1")).status == 200


def test_public_key_is_not_accepted_as_hmac_secret(listen):
    listener = listen(secret=SIGNER.public_key(), endpoint_id="ep_1")

    assert listener.send(secret=SIGNER.public_key().replace("whpk_", "whsec_")) == (401, "rejected")
    assert "none is marked v2a" in listener.request_results[0].reason


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "build_headers",
    [
        dict,
        lambda: sign_headers(b"{}"),
        lambda: sign_headers(b"{}", at=time.time() - 3600),
        lambda: sign_headers(b"{}") | {"webhook-signature": ""},
    ],
    ids=["unsigned", "signed", "old", "malformed"],
)
def test_challenge_gets_response_regardless_of_signature_and_is_not_stored(hooks, listen, build_headers):
    listener = listen(respond=[500])

    response = listener.post(b"{}", build_headers() | {"webhook-challenge": CHALLENGE})

    assert response.status == 204
    Webhook(SECRET).verify_endpoint_verification_response(CHALLENGE, response.headers["webhook-challenge-response"])
    assert listener.request_results == hooks.inbox.list() == []


def test_listener_responds_to_challenge_with_public_key(listen):
    response = listen(secret=SIGNER.public_key(), endpoint_id="ep_1").post(b"", {"webhook-challenge": CHALLENGE})

    verifier = WebhookAsymmetric("ep_1", [SIGNER.public_key()])
    verifier.verify_endpoint_verification_response(CHALLENGE, response.headers["webhook-challenge-response"])


def test_challenge_gets_401_without_secret(listen):
    response = listen(secret=None).post(b"", {"webhook-challenge": CHALLENGE})

    assert (response.status, response.headers["webhook-challenge-response"]) == (401, None)


def test_endpoints_with_same_path_each_pass_challenge(hooks, listen):
    listener = listen(secret=None)
    for signing in ("hmac", "ed25519", "hmac"):
        endpoint = hooks.endpoints.create(listener.url, signing=signing, challenge=True)
        hooks.endpoints.verify(endpoint.id)
    hooks.emit("invoice.paid")

    assert hooks.deliver().delivered == 3
    assert listener.verdicts == ["accepted"] * 3
