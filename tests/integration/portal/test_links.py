"""Portal links, and the sessions that they are exchanged for."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hookctl import Forbidden, InvalidInput, SessionEnded
from hookctl.core.roles import APPLICATION, CUSTOMER, VIEWER, Actor

RETURN_URL = "https://app.example.com/settings?tab=webhooks#top"
HOUR = 3600
DAY = 86400


def create_link_token(hooks, account="acme", **options):
    return hooks.portal.link(account=account, return_url=RETURN_URL, **options).url.partition("#link=")[2]


def create_session(hooks, *account, **options):
    return hooks.portal.sign_in(create_link_token(hooks, *account, **options))[0]


def get_session_ended_return_url(method, secret):
    with pytest.raises(SessionEnded) as exc_info:
        method(secret)
    assert exc_info.value.code == "session_ended"
    return exc_info.value.values["return_url"]


@pytest.mark.parametrize(("read_only", "role"), [(False, CUSTOMER), (True, VIEWER)])
def test_link_is_exchanged_once_for_a_session_with_its_role(hooks, read_only, role):
    token = create_link_token(hooks, read_only=read_only)

    secret, session = hooks.portal.sign_in(token)

    actor = Actor.from_token(session.token)
    assert (actor.role, actor.account, session.return_url) == (role, "acme", RETURN_URL)
    assert get_session_ended_return_url(hooks.portal.sign_in, token) == RETURN_URL
    assert hooks.portal.session(secret) == session


def test_one_of_several_concurrent_sign_ins_with_a_link_succeeds(hooks):
    def sign_in(token):
        barrier.wait()
        try:
            return hooks.portal.sign_in(token)[0]
        except SessionEnded:
            return None

    barrier = threading.Barrier(6)
    with ThreadPoolExecutor(6) as executor:
        for _ in range(5):
            [session_secret] = filter(None, executor.map(sign_in, [create_link_token(hooks)] * 6))
            assert hooks.portal.session(session_secret)


def test_link_expires_after_one_hour_and_session_eight_hours_after_sign_in(timed_hooks, clock):
    portal = timed_hooks.portal
    used_link = create_link_token(timed_hooks)
    expired_link = create_link_token(timed_hooks)
    clock.advance_time(HOUR - 1)
    secret, _ = portal.sign_in(used_link)

    clock.advance_time(1)
    assert get_session_ended_return_url(portal.sign_in, expired_link) == RETURN_URL
    clock.advance_time(8 * HOUR - 2)
    assert portal.session(secret)
    clock.advance_time(1)
    assert get_session_ended_return_url(portal.session, secret) == RETURN_URL


def test_links_sessions_and_api_tokens_are_not_interchangeable(hooks, tmp_path):
    unused_link = create_link_token(hooks)
    used_link = create_link_token(hooks)
    token = hooks.tokens.create(account="acme")
    secret, _ = hooks.portal.sign_in(used_link)

    assert hooks.tokens.look_up([unused_link, used_link, secret]) == [None] * 3
    assert [stored_token.id for stored_token in hooks.tokens.list()] == [token.id]
    for invalid_secret in (token.token, "", "\0\ud800"):
        assert (
            get_session_ended_return_url(hooks.portal.sign_in, invalid_secret)
            is get_session_ended_return_url(hooks.portal.session, invalid_secret)
            is None
        )
    assert get_session_ended_return_url(hooks.portal.sign_in, secret) is None
    assert (
        get_session_ended_return_url(hooks.portal.session, unused_link)
        is get_session_ended_return_url(hooks.portal.session, used_link)
        is None
    )
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("hooks.db*"))
    assert not any(credential.encode() in stored for credential in (unused_link, used_link, secret))


def test_sign_out_ends_only_its_session(hooks):
    ended_session = create_session(hooks)
    active_session = create_session(hooks)

    hooks.portal.sign_out(ended_session)

    assert (
        get_session_ended_return_url(hooks.portal.session, ended_session)
        == get_session_ended_return_url(hooks.portal.sign_out, ended_session)
        == RETURN_URL
    )
    assert hooks.portal.session(active_session)


def test_account_revocation_preserves_api_tokens_and_other_accounts(hooks, cli):
    unused_link = create_link_token(hooks)
    secret = create_session(hooks)
    other_session = create_session(hooks, "other")
    token = hooks.tokens.create(account="acme").token

    assert cli.run_json("portal", "revoke", "--account", "acme") == {"account": "acme", "revoked": 2}

    assert (
        get_session_ended_return_url(hooks.portal.sign_in, unused_link)
        == get_session_ended_return_url(hooks.portal.session, secret)
        == RETURN_URL
    )
    assert hooks.portal.session(other_session) and hooks.tokens.look_up([token])[0]
    assert hooks.portal.revoke(account="acme") == 0


def test_token_revocation_ends_its_links_and_their_sessions(hooks):
    api_token = hooks.tokens.create(all_accounts=True)
    token_client = hooks.within(Actor.from_token(api_token))
    unused_link = create_link_token(token_client)
    (secret, _) = hooks.portal.sign_in(create_link_token(token_client))
    unrelated_session = create_session(hooks)

    hooks.tokens.revoke(api_token.id)

    assert (
        get_session_ended_return_url(hooks.portal.sign_in, unused_link)
        == get_session_ended_return_url(hooks.portal.session, secret)
        == RETURN_URL
    )
    assert hooks.portal.session(unrelated_session)
    with pytest.raises(Forbidden):
        create_link_token(token_client)


def test_account_erasure_deletes_links_and_sessions(hooks):
    unused_link = create_link_token(hooks)
    secret = create_session(hooks)

    assert hooks.accounts.erase("acme").tokens == 0

    assert (
        get_session_ended_return_url(hooks.portal.sign_in, unused_link)
        is get_session_ended_return_url(hooks.portal.session, secret)
        is None
    )


def test_prune_retains_the_return_url_for_a_week(timed_hooks, clock):
    secret = create_session(timed_hooks)
    long_lived_link = create_link_token(timed_hooks, expires="30d")

    clock.advance_time(7 * DAY)
    timed_hooks.prune("0s")
    assert get_session_ended_return_url(timed_hooks.portal.session, secret) == RETURN_URL
    clock.advance_time(DAY)
    timed_hooks.prune("0s", dry_run=True)
    assert get_session_ended_return_url(timed_hooks.portal.session, secret) == RETURN_URL
    timed_hooks.prune("0s")
    assert get_session_ended_return_url(timed_hooks.portal.session, secret) is None
    assert timed_hooks.portal.sign_in(long_lived_link)


@pytest.mark.sqlite_only
def test_alerts_account_is_reserved_for_the_operator(hooks):
    application = hooks.within(Actor(APPLICATION)).portal

    assert create_link_token(hooks, "hookctl")
    for method in (application.link, application.revoke):
        with pytest.raises(Forbidden, match="reserved"):
            method(account="hookctl")


@pytest.mark.sqlite_only
def test_invalid_input_error_names_its_field(hooks):
    invalid_values = {
        "account": [""],
        "expires": ["0s", "soon"],
        "return_url": ["javascript:alert(1)", "//example.com", "", "https://example.com/\n"],
        "public_url": ["example.com", "https://example.com/?a", "https://example.com/#a", "https://me:pw@example.com"],
    }
    for field, values in invalid_values.items():
        for value in values:
            with pytest.raises(InvalidInput) as exc_info:
                hooks.portal.link(**{"account": "acme", field: value})
            assert exc_info.value.field == field, value


@pytest.mark.sqlite_only
def test_link_command_uses_the_public_url(hooks, cli, monkeypatch):
    def run_link_command(*options):
        return cli("portal", "link", "--account", "acme", *options).stdout.strip().split("/portal/#link=")

    assert run_link_command()[0] == "http://localhost:8070"
    monkeypatch.setenv("HOOKCTL_PUBLIC_URL", "https://example.com/")
    assert run_link_command()[0] == "https://example.com"
    base, token = run_link_command(
        "--public-url", "https://example.com/a/b/", "--read-only", "--return-url", RETURN_URL
    )
    _, session = hooks.portal.sign_in(token)
    assert (base, session.token.read_only, session.return_url) == ("https://example.com/a/b", True, RETURN_URL)
    assert cli.run_json("portal", "link", "--account", "acme").keys() == {"url", "expires_at"}


def test_api_creates_links_under_its_public_url_and_rejects_them_as_tokens(hooks, spawn):
    def build_auth_headers(token):
        return {"authorization": f"Bearer {token}"}

    application = build_auth_headers(hooks.tokens.create(all_accounts=True).token)
    server = spawn("serve", "--port", 0, "--public-url", "https://example.com/hooks")
    with httpx.Client(base_url=server.wait_for_url(), headers=application, trust_env=False, timeout=60) as api:
        response = api.post("/webhooks/portal-links", json={"account": "acme", "return_url": RETURN_URL})
        base, token = response.json()["url"].split("/portal/#link=")
        assert (response.status_code, base) == (201, "https://example.com/hooks")
        assert api.get("/webhooks/events", headers=build_auth_headers(token)).status_code == 401
        assert (
            api.get("/webhooks/events", headers=build_auth_headers(hooks.portal.sign_in(token)[0])).status_code == 401
        )
        assert api.get("/webhooks/tokens").json()["data"] == []
        rejected_response = api.post(
            "/webhooks/portal-links", json={"account": "acme", "public_url": "https://example.org"}
        )
        assert (rejected_response.status_code, rejected_response.json()["field"]) == (400, "public_url")
