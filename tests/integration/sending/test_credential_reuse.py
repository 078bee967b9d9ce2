"""A stored credential is reused only with the parameters that its author set."""

import ssl

import pytest
import trustme

from hookctl import InvalidInput
from hookctl.core.roles import APPLICATION, CUSTOMER, OPERATOR, Actor
from support.receiver import Receiver, Response

pytestmark = pytest.mark.sqlite_only

OAUTH2_CLIENT = {
    "token_url": "https://login.example.com/token?key=query-value",
    "client_id": "id",
    "client_secret": "secret",
    "scope": "read",
    "params": {"tenant": "a"},
}
URL = "https://user:password@example.com/a/k3JxQ9vTz81LmNpW4yHbC7dE?key=query-value"


def get_endpoints(hooks, role):
    return hooks.within(Actor(role, "acme" if role is CUSTOMER else None, networks=("127.0.0.0/8",))).endpoints


@pytest.mark.parametrize(("author", "editor"), [(OPERATOR, CUSTOMER), (OPERATOR, APPLICATION), (APPLICATION, CUSTOMER)])
def test_less_privileged_role_cannot_reuse_oauth2_credentials_with_other_parameters(hooks, author, editor):
    created = get_endpoints(hooks, author).create("https://example.com", account="acme", oauth2=OAUTH2_CLIENT)
    update = get_endpoints(hooks, editor).update
    update(created.id, oauth2=created.oauth2, name="renamed")

    for change in (
        {"scope": "admin"},
        {"scope": None},
        {"audience": "admin"},
        {"resource": "https://admin.example.com"},
        {"client_id": "other"},
        {"params": {"tenant": "b"}},
        {"params": {"tenant": "a"}},  # a correct guess must be indistinguishable from an incorrect one
        {"params": {"tenant": "***", "role": "admin"}},
        {"client_secret": "own", "params": None},  # the token URL still has a mask
        {"client_secret": "own", "token_url": OAUTH2_CLIENT["token_url"]},  # `params` still has a mask
    ):
        with pytest.raises(InvalidInput, match="no stored") as caught:
            update(created.id, oauth2=created.oauth2 | change)
        assert caught.value.field == "oauth2"

    assert hooks.endpoints.show(created.id).oauth2 == created.oauth2
    assert update(created.id, oauth2=OAUTH2_CLIENT | {"scope": "admin"}).oauth2["scope"] == "admin"


@pytest.mark.parametrize(("author", "editor"), [(OPERATOR, OPERATOR), (CUSTOMER, CUSTOMER), (CUSTOMER, APPLICATION)])
def test_author_or_more_privileged_role_can_reuse_credentials(hooks, author, editor):
    created = get_endpoints(hooks, author).create("https://example.com?a=1", account="acme", oauth2=OAUTH2_CLIENT)

    updated = get_endpoints(hooks, editor).update(
        created.id, url="https://example.com/v2?a=***", oauth2=created.oauth2 | {"scope": "write"}
    )

    assert (updated.url, updated.oauth2["scope"]) == ("https://example.com/v2?a=***", "write")


@pytest.mark.parametrize(
    "url",
    [
        "https://user:***@example.com/admin?key=***",
        "https://admin:***@example.com/a/***?key=***",
        "https://example.com/echo/***",
        "https://example.com/a?key=***",
        "https://user:***@example.com/a/***?key=***&callback=https://example.org",
        "https://user:***@example.com/a/***?key=query-value",
    ],
)
def test_customer_cannot_reuse_url_credentials_in_another_url(hooks, url):
    created = hooks.endpoints.create(URL, account="acme")
    update = get_endpoints(hooks, CUSTOMER).update
    update(created.id, url=created.url)

    with pytest.raises(InvalidInput, match="no stored") as caught:
        update(created.id, url=url)

    assert caught.value.field == "url" and URL in hooks.export(reveal=True)


def test_masked_password_is_bound_to_origin_and_user_name(hooks):
    created = hooks.endpoints.create(URL, account="acme")
    update = get_endpoints(hooks, CUSTOMER).update

    update(created.id, url="https://user:***@example.com/v2")

    for url in ("https://admin:***@example.com/v2", "https://user:***@example.org/v2"):
        with pytest.raises(InvalidInput, match="no stored"):
            update(created.id, url=url)
    assert "https://user:password@example.com/v2" in hooks.export(reveal=True)


def test_client_certificate_is_not_presented_for_a_customers_parameters(hooks, receiver, tmp_path):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    files = {"ca_file": tmp_path / "ca.pem", "client_cert": tmp_path / "client.pem"}
    authority.cert_pem.write_to_path(files["ca_file"])
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(files["client_cert"])
    customer = get_endpoints(hooks, CUSTOMER)

    with Receiver(tls=context) as token_server:
        token_server.set_responses(Response(body=b'{"access_token": "token"}'))
        client = {"token_url": token_server.url, "client_id": "id", "client_secret": "secret"}
        created = hooks.endpoints.create(receiver.url, account="acme", oauth2=client, **files)
        customer.update(created.id, oauth2=client | {"client_secret": "rotated"})
        assert customer.test(created.id).ok

        customer.update(created.id, oauth2=client | {"scope": "admin"})
        assert not customer.test(created.id).ok and len(token_server.requests) == 1

        hooks.endpoints.update(created.id, oauth2=client | {"scope": "write"})
        assert customer.test(created.id).ok
