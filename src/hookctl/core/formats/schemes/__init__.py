"""Look up built-in signature schemes by name, and compile custom ones from their descriptions."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hookctl.core.errors import UsageError
from hookctl.core.formats.schemes.base import MalformedRequestError, Scheme
from hookctl.core.formats.schemes.described import DescribedScheme
from hookctl.core.formats.schemes.description import SchemeDescription, parse_description
from hookctl.core.formats.schemes.providers import PROVIDERS
from hookctl.core.formats.schemes.standard import StandardScheme
from hookctl.core.formats.schemes.twilio import TwilioScheme

__all__ = [
    "SCHEMES",
    "DescribedScheme",
    "MalformedRequestError",
    "NameOrDescription",
    "Scheme",
    "get_receiving_scheme",
    "get_sending_scheme",
]

NameOrDescription = str | Mapping[str, Any]

SCHEMES: dict[str, Scheme[Any]] = {"standard": StandardScheme(), **PROVIDERS, "twilio": TwilioScheme()}


def get_receiving_scheme(scheme: NameOrDescription) -> Scheme[Any]:
    return _get_named_scheme(scheme, SCHEMES) if isinstance(scheme, str) else get_sending_scheme(scheme)


def get_sending_scheme(scheme: NameOrDescription) -> DescribedScheme:
    """Return the scheme whose headers an endpoint adds to the standard ones.

    On an error, `values["key"]` is the path of the invalid key in the description.
    """
    return (
        _get_named_scheme(scheme, PROVIDERS)
        if isinstance(scheme, str)
        else _compile_description(parse_description(scheme))
    )


def _get_named_scheme[T](name: str, available_schemes: Mapping[str, T]) -> T:
    if name not in available_schemes:
        cause = f"an endpoint cannot add the scheme {name}" if name in SCHEMES else f"there is no scheme {name[:40]!r}"
        raise UsageError(cause, f"use {', '.join(available_schemes)}, or a description", field="scheme")
    return available_schemes[name]


@lru_cache(maxsize=256)
def _compile_description(description: SchemeDescription) -> DescribedScheme:
    return DescribedScheme(description)
