"""Validation errors name the invalid field and disclose no credential."""

import pytest

from hookctl import Forbidden, HookctlError, InvalidInput
from hookctl.core.roles import CUSTOMER, Actor

URL = "https://user:hunter2@example.com/in"


@pytest.mark.parametrize("guess", ["hunter2", "wrong"])
def test_locked_credential_error_does_not_confirm_guess(hooks, guess):
    endpoint = hooks.endpoints.create(URL, account="acme", headers={"X-Key": "hunter2"}, locked=["url", "headers"])
    customer_endpoints = hooks.within(Actor(CUSTOMER, "acme")).endpoints

    for change in {"headers": {"X-Key": guess}}, {"url": URL.replace("hunter2", guess)}:
        with pytest.raises(Forbidden, match="locked"):
            customer_endpoints.update(endpoint.id, **change)

    assert (
        customer_endpoints.update(endpoint.id, url=endpoint.url, headers=endpoint.headers, name="mine").name == "mine"
    )


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ("account", lambda hooks: hooks.endpoints.create(URL, account="")),
        ("name", lambda hooks: hooks.endpoints.create(URL, name="taken")),
        ("events", lambda hooks: hooks.endpoints.create(URL, events=["a\0"])),
        ("headers", lambda hooks: hooks.endpoints.create(URL, headers={"Authorization": "x"})),
        ("secret", lambda hooks: hooks.endpoints.create(URL, secret="x")),
        ("signing", lambda hooks: hooks.endpoints.create(URL, signing="x")),
        ("secret", lambda hooks: hooks.endpoints.rotate_secret("taken", secret="x")),
        ("overlap", lambda hooks: hooks.endpoints.rotate_secret("taken", overlap="x")),
        ("expires", lambda hooks: hooks.tokens.create(account="acme", expires="x")),
        ("since", lambda hooks: hooks.events.list(since="x")),
        ("until", lambda hooks: hooks.deliveries.list(until="")),
        ("type", lambda hooks: hooks.emit("")),
        ("account", lambda hooks: hooks.emit("a", account="hookctl")),
        ("at", lambda hooks: hooks.emit_many([{"type": "a", "at": "x"}])),
        ("key", lambda hooks: [hooks.emit(name, key="k") for name in "ab"]),
    ],
)
def test_error_names_invalid_field(hooks, field, call):
    hooks.endpoints.create(URL, name="taken")
    with pytest.raises(HookctlError) as raised:
        call(hooks)
    assert raised.value.field == field


@pytest.mark.parametrize(("name", "value"), [("challenge", "false"), ("headers", "X-Key: 1"), ("url", 5)])
def test_setting_of_wrong_type_is_rejected(hooks, name, value):
    endpoint = hooks.endpoints.create(URL)
    with pytest.raises(InvalidInput) as raised:
        hooks.endpoints.update(endpoint.id, **{name: value})
    assert raised.value.field == name
