"""Parse an endpoint's `scheme` setting, and validate its secrets and headers against that scheme."""

from collections.abc import Iterable
from typing import Any

from hookctl.core.errors import InvalidInput, parse_field
from hookctl.core.formats import signatures
lazy from hookctl.core.formats import schemes  # lazy, because few commands use a scheme
lazy from hookctl.core.formats.schemes import DescribedScheme

type SchemeSetting = str | dict[str, Any]  # a scheme name or description, never a file path


def load_scheme(value: SchemeSetting) -> DescribedScheme:
    return schemes.get_sending_scheme(value)


def parse_scheme_setting(value: Any) -> SchemeSetting | None:
    if value == "standard":  # every request already has the standard signature
        return None
    description = load_scheme(value).description
    if isinstance(value, str):
        return value
    return {key: text for key, text in value.items() if text is not None} | {"headers": dict(description.headers)}


def has_single_signature(value: SchemeSetting | None) -> bool:
    """Return whether the scheme `value` carries only one signature."""
    return value is not None and not load_scheme(value).supports_multiple_signatures


def derive_key(scheme: DescribedScheme, secret: str) -> bytes:
    """Return the HMAC key for `secret`.

    Unlike in the receiving commands, a text secret is not stripped, because the sender being replaced used all of it.
    """
    return secret.encode() if scheme.description.key == "text" else scheme.parse_key(secret)


def check_secret(value: SchemeSetting, secret: str) -> None:
    derive_key(load_scheme(value), parse_field("secret", signatures.check_text_secret, secret))


def check_headers(value: SchemeSetting, header_names: Iterable[str], field: str) -> None:
    if conflicting_names := load_scheme(value).header_names.intersection(map(str.lower, header_names)):
        cause = f"the scheme sets the header {min(conflicting_names)}, and so does the endpoint"
        raise InvalidInput(cause, "remove the endpoint's header or the scheme", field=field)
