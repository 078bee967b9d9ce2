"""Parse, merge and mask the `oauth2` setting, which configures a client credentials grant."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hookctl.core.errors import InvalidInput
from hookctl.core.network import urls

_REQUIRED_KEYS = ("token_url", "client_id", "client_secret")
_FORM_KEYS = ("scope", "audience", "resource")
KEYS = (*_REQUIRED_KEYS, *_FORM_KEYS, "params")
_RESERVED_PARAMS = ("grant_type", "client_id", "client_secret", *_FORM_KEYS)

type _FieldValue = str | list[str]  # a list repeats the form field


class TokenAccess(msgspec.Struct, frozen=True):
    """Holds the permissions of the role that set `token_url`. They apply until that URL changes."""

    grants: tuple[str, ...] = ()
    by_operator: bool = False  # if true, the endpoint's allowed networks and TLS files also apply
    # True if another role changed the request later. The client certificate is a credential, so it is then withheld.
    has_foreign_parameters: bool = False


def mask_client(client: Mapping[str, Any]) -> dict[str, Any]:
    masked_client = {**client, "token_url": urls.mask_url(client["token_url"]), "client_secret": urls.MASK}
    if "params" in client:
        masked_client["params"] = dict.fromkeys(client["params"], urls.MASK)
    return masked_client


def merge_client(stored_client: Mapping[str, Any] | None, new_client: object) -> dict[str, Any] | None:
    """Validate the complete setting `new_client`, and replace its masked values with those of `stored_client`.

    Error messages never include a value.
    """
    if new_client == "none":
        return None
    if not isinstance(new_client, Mapping):
        raise InvalidInput("oauth2 must be an object", f"its keys are {', '.join(KEYS)}")
    if unknown_keys := [key for key in new_client if key not in KEYS]:
        hint = f"use {', '.join(KEYS)}; params takes any other form field"
        raise InvalidInput(f"oauth2 has no key {str(unknown_keys[0])[:40]!r}", hint)
    client: dict[str, Any] = {
        key: value
        for key in KEYS
        if new_client.get(key) not in (None, "", []) and (value := _parse_key(key, new_client[key]))
    }
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in client]:
        raise InvalidInput(f"oauth2 has no {' and no '.join(missing_keys)}")
    try:
        client["token_url"] = _parse_token_url(
            client["token_url"], stored_client["token_url"] if stored_client else None
        )
    except InvalidInput as error:
        raise error.with_location("token_url") from None
    reusable_values = stored_client if stored_client and stored_client["token_url"] == client["token_url"] else {}
    client["client_secret"] = _unmask_value(
        "client_secret", client["client_secret"], reusable_values.get("client_secret")
    )
    for name, value in client.get("params", {}).items():
        client["params"][name] = _unmask_value(
            f"params.{name[:40]}", value, reusable_values.get("params", {}).get(name)
        )
    return client


def get_form_fields(client: Mapping[str, Any]) -> dict[str, _FieldValue]:
    """Return the form fields of the token request, excluding `client_id` and `client_secret`."""
    named_fields = {key: client[key] for key in _FORM_KEYS if key in client}
    return {"grant_type": "client_credentials", **named_fields, **client.get("params", {})}


def get_param_values(client: Mapping[str, Any]) -> list[str]:
    values = client.get("params", {}).values()
    return [text for value in values for text in ([value] if isinstance(value, str) else value)]


def is_same_request(client: Mapping[str, Any], other_client: Mapping[str, Any]) -> bool:
    """Return whether `client` and `other_client` are equal except for `client_secret`."""
    return {**client, "client_secret": None} == {**other_client, "client_secret": None}


def _unmask_value(name: str, value: _FieldValue, stored_value: _FieldValue | None) -> _FieldValue:
    if value != urls.MASK:
        return value
    if stored_value is None:
        raise InvalidInput(f"there is no stored {name} for this token_url", "give the unmasked value")
    return stored_value


def _parse_key(key: str, value: object) -> _FieldValue | dict[str, _FieldValue]:
    if key == "params":
        return _parse_params(value)
    return _parse_field_value(key, value) if key == "resource" else _parse_text(key, value)


def _parse_params(params: object) -> dict[str, _FieldValue]:
    if not isinstance(params, Mapping):
        raise InvalidInput("oauth2's params must be an object of form field names and values")
    for name in params:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InvalidInput("a name in oauth2's params is empty, is not text, or has a control character")
        if name in _RESERVED_PARAMS:
            hint = "it is always client_credentials" if name == "grant_type" else "give it as a key of oauth2"
            raise InvalidInput(f"oauth2's params cannot have {name!r}", hint)
    return {
        name: _parse_field_value(f"params.{name[:40]}", str(value).lower() if isinstance(value, bool) else value)
        for name, value in params.items()
        if value is not None
    }


def _parse_field_value(key: str, value: object) -> _FieldValue:
    return [_parse_text(key, item) for item in value] if isinstance(value, list | tuple) else _parse_text(key, value)


def _parse_text(key: str, value: object) -> str:
    if key == "scope" and isinstance(value, list | tuple) and all(isinstance(scope, str) for scope in value):
        value = " ".join(value)
    if type(value) is int:  # a numeric id that was written as a JSON number
        value = str(value)
    if not isinstance(value, str) or not value.isprintable():
        raise InvalidInput(f"oauth2's {key} must be text with no line break or control character")
    return value


def _parse_token_url(url_text: str, stored_url: str | None) -> str:
    url = urls.parse_url(url_text)
    if url.authorization:
        raise InvalidInput("the URL has credentials", "give them as client_id and client_secret")
    token_url = urls.unmask_url(
        url_text, stored_url if stored_url and urls.parse_url(stored_url).origin == url.origin else None
    )
    if token_url != stored_url:
        urls.parse_input_url(token_url)
    return token_url
