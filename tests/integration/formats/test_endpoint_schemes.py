"""Endpoints with a custom signature scheme: headers, secrets and rotation."""

import base64
import hmac
import json

import httpx
import pytest
import yaml
from standardwebhooks import Webhook

from hookctl import RESET, Conflict, InvalidInput
from hookctl.core.formats.signatures import HmacKey, generate_secret
from support.network import find_free_port
from support.receiver import Response

URL = "https://example.com"
ACME_SCHEME = {
    "content": "{body}",
    "headers": {"Acme-Signature": "{signature}", "Acme-Event": "{type}", "Acme-Id": "{id}"},
}
MULTI_SIGNATURE_SCHEME = ACME_SCHEME | {"separator": ","}


def compute_hmac(secret, request):
    return hmac.digest(secret.encode(), request.body, "sha256").hex()


def encode_standard_secret(text):
    return "whsec_" + base64.b64encode(text.encode()).decode()


def deliver_and_get_request(hooks, receiver):
    hooks.emit("a.b", {"n": 1})
    hooks.deliver()
    return receiver.requests[-1]


def build_endpoint_file(**settings):
    return json.dumps({"endpoints": [{"name": "a", "url": URL} | settings]})


def test_deliveries_tests_and_replays_have_both_signatures_over_rendered_body(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, scheme=ACME_SCHEME, secret="old", body="data")
    first = deliver_and_get_request(hooks, receiver)
    hooks.endpoints.test(created.id)
    hooks.deliveries.replay(first.id)
    hooks.deliver()

    assert first.json == {"n": 1}
    assert [request.headers["acme-event"] for request in receiver.requests] == ["a.b", "endpoint.test", "a.b"]
    for request in receiver.requests:
        assert (request.headers["acme-signature"], request.headers["acme-id"]) == (
            compute_hmac("old", request),
            request.id,
        )
        Webhook(created.standard_secret).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
@pytest.mark.parametrize("secret", ["x", " spaced ", "pässwörd", "c2VjcmV0", "whsec_not base64", "whsk_short", "a_b"])
def test_text_secret_is_raw_key_and_survives_scheme_removal(hooks, receiver, secret):
    created = hooks.endpoints.create(receiver.url, scheme=ACME_SCHEME, secret=secret)
    before = deliver_and_get_request(hooks, receiver)
    hooks.endpoints.update(created.id, scheme=RESET)
    after = deliver_and_get_request(hooks, receiver)

    assert (created.secret, created.standard_secret, created.signing) == (
        secret,
        encode_standard_secret(secret),
        "hmac",
    )
    assert (before.headers["acme-signature"], after.headers["acme-signature"]) == (compute_hmac(secret, before), None)
    for request in (before, after):
        Webhook(encode_standard_secret(secret)).verify(request.body, dict(request.headers))
    with pytest.raises(InvalidInput):
        hooks.endpoints.rotate_secret(created.id, secret="more text")


@pytest.mark.sqlite_only
def test_whsec_secret_is_decoded_for_standard_signature_and_raw_for_scheme(hooks, receiver):
    padded_secret = generate_secret()
    created = hooks.endpoints.create(receiver.url, scheme=ACME_SCHEME, secret=padded_secret.rstrip("="))
    request = deliver_and_get_request(hooks, receiver)

    assert created.standard_secret is None and request.headers["acme-signature"] == compute_hmac(
        padded_secret.rstrip("="), request
    )
    Webhook(padded_secret).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"signing": "ed25519"}, "Ed25519"),
        ({"secret": generate_secret("ed25519")}, "Ed25519"),
        ({"secret": " "}, "empty"),
        ({"secret": "\udcff"}, "UTF-8"),
        ({"secret": "not base64!", "scheme": "svix"}, "base64"),
        ({"headers": {"acme-event": "x"}}, "acme-event"),
        (
            {"url": "https://u:p@example.com", "scheme": ACME_SCHEME | {"headers": {"Authorization": "{signature}"}}},
            "authori",
        ),
        ({"scheme": ACME_SCHEME | {"headers": {"Webhook-Signature": "{signature}"}}}, "webhook-signature"),
        ({"scheme": ACME_SCHEME | {"headers": {"Content-Length": "{signature}"}}}, "content-length"),
        (
            {
                "oauth2": {"token_url": URL, "client_id": "a", "client_secret": "b"},
                "scheme": ACME_SCHEME | {"headers": {"Authorization": "{signature}"}},
            },
            "sets the header authorization",
        ),
        ({"scheme": "twilio"}, "twilio"),
    ],
)
def test_settings_incompatible_with_scheme_are_rejected(hooks, settings, cause):
    with pytest.raises(InvalidInput, match=f"(?i){cause}"):
        hooks.endpoints.create(**{"url": URL, "scheme": ACME_SCHEME} | settings)


@pytest.mark.sqlite_only
def test_scheme_is_rejected_until_last_ed25519_key_expires(timed_hooks, clock):
    endpoints = timed_hooks.endpoints
    created = endpoints.create(URL, signing="ed25519")
    endpoints.rotate_secret(created.id, secret=generate_secret(), overlap="1h")
    with pytest.raises(InvalidInput, match="Ed25519"):
        endpoints.update(created.id, scheme="github")
    clock.advance_time(3601)
    assert endpoints.update(created.id, scheme="github").scheme == "github"


@pytest.mark.sqlite_only
def test_scheme_user_agent_overrides_default(hooks, receiver):
    hooks.endpoints.create(
        receiver.url, scheme=ACME_SCHEME | {"headers": ACME_SCHEME["headers"] | {"User-Agent": "Acme/1"}}
    )
    assert deliver_and_get_request(hooks, receiver).headers.get_all("user-agent") == ["Acme/1"]


@pytest.mark.sqlite_only
def test_challenge_passes_receiver_that_verifies_scheme_signature(hooks, receiver):
    def handle_request(request):
        if request.headers["acme-signature"] != compute_hmac("old", request):
            return 401
        response = HmacKey(b"old").answer_challenge(request.headers["webhook-challenge"].encode())
        return Response(200, {"webhook-challenge-response": response.decode()})

    receiver.set_responses(handle_request)
    created = hooks.endpoints.create(receiver.url, scheme=ACME_SCHEME, secret="old", challenge=True)
    assert hooks.endpoints.verify(created.id).verified


def test_single_signature_scheme_signs_with_oldest_secret(timed_hooks, clock, receiver):
    created = timed_hooks.endpoints.create(receiver.url, scheme=ACME_SCHEME, secret="old")
    rotated = timed_hooks.endpoints.rotate_secret(created.id, secret="new", overlap="1h")
    assert rotated.new_secret_signs_at.timestamp() == pytest.approx(clock() + 3600, abs=1)

    during = deliver_and_get_request(timed_hooks, receiver)
    clock.advance_time(3601)
    after = deliver_and_get_request(timed_hooks, receiver)

    assert [request.headers["acme-signature"] for request in (during, after)] == [
        compute_hmac("old", during),
        compute_hmac("new", after),
    ]
    assert len(during.headers["webhook-signature"].split()) == 2
    assert timed_hooks.endpoints.show(created.id).new_secret_signs_at is None


@pytest.mark.sqlite_only
def test_multi_signature_scheme_signs_with_every_secret(hooks, receiver):
    created = hooks.endpoints.create(receiver.url, scheme=MULTI_SIGNATURE_SCHEME, secret="old")
    assert hooks.endpoints.rotate_secret(created.id, secret="new").new_secret_signs_at is None
    request = deliver_and_get_request(hooks, receiver)
    assert set(request.headers["acme-signature"].split(",")) == {
        compute_hmac("old", request),
        compute_hmac("new", request),
    }


def test_cli_stores_scheme_file_content_and_requires_overlap_for_rotation(cli, tmp_path):
    (file := tmp_path / "acme.yaml").write_text(yaml.safe_dump(ACME_SCHEME))
    result = cli("endpoints", "create", URL, "--name", "a", "--scheme", file, "--secret", "-", input=" old \n")
    file.unlink()

    assert (
        encode_standard_secret(" old ") in result.stdout
        and cli.run_json("endpoints", "show", "a")["scheme"] == ACME_SCHEME
    )
    assert "--overlap" in cli("endpoints", "rotate-secret", "a", code=2).stderr
    assert "starts to sign" in cli("endpoints", "rotate-secret", "a", "--overlap", "1h").stdout


@pytest.mark.sqlite_only
@pytest.mark.parametrize("secret", ["0123", "1e3", "1.50", "true", "null", "0x1F", "12:30"])
def test_yaml_secret_is_read_as_literal_text(hooks, cli, receiver, secret):
    document = f"endpoints:\n- name: a\n  url: {receiver.url}\n  scheme: github\n  secret: {secret}\n"
    cli("apply", "-", input=document)
    request = deliver_and_get_request(hooks, receiver)

    assert request.headers["x-hub-signature-256"] == f"sha256={compute_hmac(secret, request)}"
    assert cli.run_json("apply", "-", input=document)[0]["action"] == "unchanged"


def test_apply_removes_scheme_but_rejects_secret_change(cli):
    cli("apply", "-", input=build_endpoint_file(scheme="github", secret="old"))
    for other_secret in ("new", encode_standard_secret("old")):
        assert (
            "rotate-secret"
            in cli("apply", "-", input=build_endpoint_file(scheme="github", secret=other_secret), code=1).stderr
        )

    assert cli.run_json("apply", "-", input=build_endpoint_file(secret="old"))[0]["changes"] == {
        "scheme": ["github", None]
    }
    assert (
        cli.run_json("apply", "-", input=build_endpoint_file(secret=encode_standard_secret("old")))[0]["action"]
        == "unchanged"
    )


def test_listen_verifies_endpoint_with_text_secret(cli, spawn):
    port = find_free_port()
    cli("endpoints", "create", f"http://localhost:{port}", "--name", "a", "--scheme", "github", "--secret", "old")
    listener = spawn("listen", "--port", port)
    listener.wait_for_url()

    assert cli.run_json("endpoints", "test", "a")["ok"]
    listener.stop()


def test_api_applies_default_scheme_and_enforces_scheme_rules(cli, spawn, tmp_path):
    (file := tmp_path / "acme.yaml").write_text(yaml.safe_dump(ACME_SCHEME))
    application_token, customer_token = (
        cli.run_json("tokens", "create", scope)["token"] for scope in ("--all-accounts", "--account=a")
    )
    server = spawn("serve", "--port", 0, "--default-scheme", file, "--default-body", "data")
    url = f"{server.wait_for_url()}/webhooks/endpoints"

    def post_json(token, path="", **body):
        return httpx.post(url + path, json=body, headers={"authorization": f"Bearer {token}"}, trust_env=False).json()

    created = post_json(customer_token, url=URL, secret="old")
    assert (created["scheme"], created["body"], created["standard_secret"]) == (
        ACME_SCHEME,
        "data",
        encode_standard_secret("old"),
    )
    assert post_json(customer_token, url=URL, scheme="github").items() >= {"status": 403, "field": "scheme"}.items()
    assert post_json(customer_token, url=URL, headers={"Acme-Id": "x"})["field"] == "headers"
    assert post_json(application_token, url=URL, account="a", scheme=None)["scheme"] is None
    for path in (str(file), f"@{file}"):
        assert post_json(application_token, url=URL, account="a", scheme=path)["field"] == "scheme"

    rotate_path = f"/{created['id']}/rotate-secret"
    assert post_json(customer_token, rotate_path).items() >= {"code": "overlap_missing", "field": "overlap"}.items()
    assert post_json(customer_token, rotate_path, overlap="1h", secret="new")["new_secret_signs_at"]
    server.stop()


def test_serve_rejects_invalid_default_body_at_startup(spawn):
    assert "nonesuch" in spawn("serve", "--port", 0, "--default-body", "nonesuch").wait_for_exit(1).err


def test_rotation_back_to_signing_secret_requires_zero_overlap(hooks):
    created = hooks.endpoints.create("https://example.com", scheme="github", secret="old")
    hooks.endpoints.rotate_secret(created.id, secret="new", overlap="1h")

    with pytest.raises(Conflict, match="still signs"):
        hooks.endpoints.rotate_secret(created.id, secret="old", overlap="1h")
    assert hooks.endpoints.rotate_secret(created.id, secret="old", overlap="0s").new_secret_signs_at is None
