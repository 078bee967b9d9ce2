"""Secrets, rotation and signatures, verified with the Standard Webhooks library."""

import base64

import pytest
from standardwebhooks import Webhook, WebhookAsymmetric, WebhookAsymmetricSigner, WebhookVerificationError

from hookctl import Conflict, InvalidInput
from support.sending import deliver_event, get_error_output, get_signatures, is_signed_with

HOUR = 3600


def build_secret(size, prefix="whsec_"):
    return prefix + base64.b64encode(bytes(range(size))).decode()


def deliver_and_get_request(hooks, receiver):
    deliver_event(hooks)
    return receiver.requests[-1]


def test_generated_secret_is_32_random_bytes_in_padded_base64(cli, receiver):
    environment = {"HOOKCTL_SECRET": build_secret(32)}  # only the receiving commands read this variable

    secrets = {cli.run_json("endpoints", "create", receiver.url, env=environment)["secret"] for _ in range(2)}

    assert len(secrets) == 2
    for secret in secrets:
        assert secret.startswith("whsec_") and len(base64.b64decode(secret[6:], validate=True)) == 32


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "raw_secret",
    [
        build_secret(24),
        build_secret(64),
        build_secret(32) + "\n",
        build_secret(32) + "\r\n",
        build_secret(32).rstrip("="),
    ],
)
def test_imported_secret_tolerates_trailing_newline_and_missing_padding(cli, hooks, receiver, raw_secret):
    cli("endpoints", "create", receiver.url, "--secret", raw_secret)
    cli("endpoints", "create", receiver.url, "--secret", "-", input=raw_secret)
    hooks.emit("invoice.paid")

    assert hooks.deliver().delivered == 2
    assert all(is_signed_with(request, raw_secret.strip()) for request in receiver.requests)


@pytest.mark.parametrize(
    "raw_secret",
    [
        "",
        "whsec_",
        "whsec_????",
        "whsec_é",
        build_secret(23),
        build_secret(65),
        build_secret(32, ""),
        build_secret(32, "whpk_"),
    ],
)
def test_invalid_secret_is_rejected_without_being_echoed(cli, receiver, raw_secret):
    cli("endpoints", "create", receiver.url, "--name", "billing")

    for command in ("create", receiver.url), ("rotate-secret", "billing"):
        output = get_error_output(cli("endpoints", *command, "--secret", raw_secret, code=1))
        assert "secret" in output and "AAEC" not in output
    get_error_output(cli("endpoints", "create", receiver.url, "--secret", "-", input=raw_secret, code=1))


def test_old_secret_signs_for_24_hours_after_rotation(timed_hooks, clock, receiver):
    old_secret = timed_hooks.endpoints.create(receiver.url, name="billing").secret

    rotated = timed_hooks.endpoints.rotate_secret("billing")

    assert [expiry.timestamp() for expiry in rotated.old_secrets_expire_at] == [clock() + 24 * HOUR]
    request = deliver_and_get_request(timed_hooks, receiver)
    for secret in old_secret, rotated.secret:
        Webhook(secret).verify(request.body, dict(request.headers))
    clock.advance_time(24 * HOUR - 1)
    assert is_signed_with(deliver_and_get_request(timed_hooks, receiver), old_secret, rotated.secret)
    clock.advance_time(1)
    assert is_signed_with(deliver_and_get_request(timed_hooks, receiver), rotated.secret)
    assert timed_hooks.endpoints.show("billing").old_secrets_expire_at == []


@pytest.mark.sqlite_only
def test_rotation_does_not_reactivate_expired_secret(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, name="billing")
    second_secret = timed_hooks.endpoints.rotate_secret("billing").secret
    clock.advance_time(25 * HOUR)

    third_secret = timed_hooks.endpoints.rotate_secret("billing").secret

    clock.advance_time(24 * HOUR - 1)
    assert is_signed_with(deliver_and_get_request(timed_hooks, receiver), second_secret, third_secret)


@pytest.mark.sqlite_only
def test_each_rotated_secret_has_its_own_24_hour_overlap(timed_hooks, clock, receiver):
    secrets = [timed_hooks.endpoints.create(receiver.url, name="billing").secret]
    for _ in range(2):
        secrets.append(timed_hooks.endpoints.rotate_secret("billing").secret)
        clock.advance_time(60)

    clock.advance_time(24 * HOUR - 121)
    for expired_count in range(3):
        assert is_signed_with(deliver_and_get_request(timed_hooks, receiver), *secrets[expired_count:])
        clock.advance_time(60)


@pytest.mark.sqlite_only
def test_secret_expires_during_worker_run(timed_hooks, clock, receiver):
    old_secret = timed_hooks.endpoints.create(receiver.url, name="billing", concurrency=1).secret
    new_secret = timed_hooks.endpoints.rotate_secret("billing", overlap="1m").secret
    receiver.set_responses(lambda request: clock.advance_time(60) or 200)
    timed_hooks.emit_many([{"type": "invoice.paid"}] * 2)

    timed_hooks.deliver()

    first, second = receiver.requests
    assert is_signed_with(first, old_secret, new_secret) and is_signed_with(second, new_secret)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("command", [["rotate-secret", "--overlap", "0s"], ["expire-secrets"]])
def test_all_old_secrets_can_be_expired_immediately(cli, hooks, receiver, command):
    hooks.endpoints.create(receiver.url, name="billing")
    cli("endpoints", "rotate-secret", "billing")
    cli("endpoints", "rotate-secret", "billing", "--secret", build_secret(32))

    result = cli.run_json("endpoints", *command, "billing")

    assert result["old_secrets_expire_at"] == []
    assert is_signed_with(deliver_and_get_request(hooks, receiver), result.get("secret", build_secret(32)))


@pytest.mark.sqlite_only
def test_rotation_is_rejected_at_active_secret_limit(hooks, receiver):
    hooks.endpoints.create(receiver.url, name="billing")

    with pytest.raises(Conflict, match="overlap of 0s"):
        for _ in range(50):
            hooks.endpoints.rotate_secret("billing")


@pytest.mark.sqlite_only
def test_ed25519_signature_verifies_with_displayed_public_key(cli, hooks, receiver):
    created = cli.run_json("endpoints", "create", receiver.url, "--signing", "ed25519")
    public_key = cli.run_json("endpoints", "show", created["id"])["public_key"]

    request = deliver_and_get_request(hooks, receiver)

    assert public_key == WebhookAsymmetricSigner(created["secret"]).public_key()
    assert public_key in cli("endpoints", "show", created["id"]).stdout
    assert [signature[:4] for signature in get_signatures(request)] == ["v2a,"]
    WebhookAsymmetric(created["id"], [public_key]).verify(request.body, dict(request.headers))
    with pytest.raises(WebhookVerificationError):
        WebhookAsymmetric("ep_another", [public_key]).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
def test_both_ed25519_keys_sign_during_rotation(hooks, receiver):
    old = hooks.endpoints.create(receiver.url, secret=build_secret(32, "whsk_"))
    new = hooks.endpoints.rotate_secret(old.id)

    request = deliver_and_get_request(hooks, receiver)

    assert new.public_key != old.public_key
    for endpoint in old, new:
        WebhookAsymmetric(old.id, [endpoint.public_key]).verify(request.body, dict(request.headers))


@pytest.mark.sqlite_only
def test_signature_timestamp_is_independent_of_time_zone(hooks, receiver, spawn):
    secret = hooks.endpoints.create(receiver.url).secret
    hooks.emit("invoice.paid")

    spawn("deliver", env={"TZ": "Asia/Kolkata"}).wait_for_exit()

    Webhook(secret).verify(receiver.requests[0].body, dict(receiver.requests[0].headers))


@pytest.mark.sqlite_only
@pytest.mark.parametrize("overlap", ["0s", "1h"])
@pytest.mark.parametrize("signing", ["hmac", "ed25519"])
def test_rotation_to_current_secret_is_refused(hooks, overlap, signing):
    created = hooks.endpoints.create("https://example.com", signing=signing)

    for secret in (created.secret, created.secret.rstrip("=")):
        with pytest.raises(InvalidInput, match="current secret") as caught:
            hooks.endpoints.rotate_secret(created.id, overlap=overlap, secret=secret)
        assert (caught.value.code, caught.value.field) == ("secret_unchanged", "secret")


@pytest.mark.sqlite_only
def test_rotation_to_standard_form_of_current_text_secret_is_refused(hooks):
    created = hooks.endpoints.create("https://example.com", scheme="github", secret="a text secret of over 24 bytes")

    with pytest.raises(InvalidInput, match="current secret"):
        hooks.endpoints.rotate_secret(created.id, overlap=0, secret=created.standard_secret)
