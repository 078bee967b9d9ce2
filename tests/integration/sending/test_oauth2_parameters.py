"""The token request's optional form fields, and the token types that are accepted."""

import json
from urllib.parse import parse_qsl

import pytest

from hookctl import InvalidInput
from support.receiver import Receiver, Response

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def token_server():
    with Receiver() as server:
        server.set_responses(Response(body=b'{"access_token": "token"}'))
        server.client = {"token_url": server.url, "client_id": "id", "client_secret": "secret"}
        yield server


@pytest.mark.parametrize("resource", ["https://a.example.com/", ["https://a.example.com/", "urn:b"]])
def test_resource_and_params_are_sent_in_the_form(cli, hooks, receiver, token_server, resource):
    params = {"api_key": "hunter2 &=hunter2", "tenant": 7, "offline": True, "role": ["a", "b"]}
    client = token_server.client | {"resource": resource, "params": params}
    created = cli.run_json("endpoints", "create", receiver.url, "--name", "a", "--oauth2", json.dumps(client))
    exported = cli("export").stdout
    cli("apply", "-", input=exported)
    receiver.set_responses(Response(body=b"hunter2 &=hunter2"))

    result = hooks.endpoints.test("a")

    assert parse_qsl(token_server.requests[0].body.decode()) == [
        ("grant_type", "client_credentials"),
        *(("resource", uri) for uri in ([resource] if isinstance(resource, str) else resource)),
        ("api_key", "hunter2 &=hunter2"),
        ("tenant", "7"),
        ("offline", "true"),
        ("role", "a"),
        ("role", "b"),
    ]
    assert created["oauth2"]["resource"] == resource and created["oauth2"]["params"] == dict.fromkeys(params, "***")
    assert "hunter2" not in exported + result.response


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"params": "a=b"}, "params must be an object"),
        ({"params": {"scope": "admin"}}, "cannot have 'scope'"),
        ({"params": {"grant_type": "password"}}, "cannot have 'grant_type'"),
        ({"params": {"": "a"}}, "name"),
        ({"params": {"a": {"b": "c"}}}, "params.a must be text"),
        ({"params": {"a": "***"}}, "no stored params.a"),
        ({"resource": [["a"]]}, "resource must be text"),
    ],
)
def test_error_names_invalid_parameter(hooks, token_server, change, cause):
    with pytest.raises(InvalidInput, match=cause):
        hooks.endpoints.create("https://example.com", oauth2=token_server.client | change)


def test_masked_param_is_not_sent_to_another_token_url(hooks, token_server):
    created = hooks.endpoints.create("https://example.com", oauth2=token_server.client | {"params": {"key": "a"}})

    with pytest.raises(InvalidInput, match=r"no stored params\.key"):
        hooks.endpoints.update(
            created.id, oauth2=created.oauth2 | {"token_url": "https://example.org", "client_secret": "new"}
        )


@pytest.mark.parametrize(
    ("token_type", "is_accepted"), [("BearerToken", True), ("bearer_token", True), ("DPoP", False)]
)
def test_only_bearer_token_type_variants_are_accepted(hooks, receiver, token_server, token_type, is_accepted):
    token_server.set_responses(Response(body=json.dumps({"access_token": "token", "token_type": token_type}).encode()))

    result = hooks.endpoints.test(hooks.endpoints.create(receiver.url, oauth2=token_server.client).id)

    assert result.ok is is_accepted
    assert [request.headers["authorization"] for request in receiver.requests] == ["Bearer token"] * is_accepted
