"""Keys that the applications add to a request's ASGI scope for the request log."""

from starlette.types import Scope

TOKEN = "hookctl.token"  # the record of the token or session that authenticated the request
STORE_ERROR = "hookctl.store_error"  # logged, but not included in the response


def get_header(scope: Scope, name: bytes) -> str | None:
    """Return the header `name` (lower case), or None.

    Faster than Starlette's `Headers.get`, which raises and catches an exception for an absent header, the common case.
    """
    for header_name, value in scope["headers"]:
        if header_name == name:
            return str(value, "latin-1")
    return None
