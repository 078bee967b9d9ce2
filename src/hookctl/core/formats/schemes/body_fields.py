"""Read or replace one field of a JSON body, without decoding the other values."""

from collections.abc import Sequence

import msgspec

from hookctl.core.formats.schemes.base import MalformedRequestError

_LOOKUP_ERRORS = (msgspec.DecodeError, KeyError, UnicodeError, RecursionError)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_id = msgspec.json.Decoder(str | int).decode


def get_body_field(body: bytes, path: Sequence[str]) -> str | None:
    """Return the string or integer at `path` in `body` as a string, or None if there is none."""
    raw_value: bytes | msgspec.Raw = body
    try:
        for name in path:
            raw_value = _decode_object(raw_value)[name]
        return str(_decode_id(raw_value))
    except _LOOKUP_ERRORS:
        return None


def replace_body_field(body: bytes, path: Sequence[str], value: str) -> bytes:
    """Return `body` with `value` at `path`. A numeric field remains a JSON number."""
    try:
        return _replace_nested_field(body, path, value)
    except _LOOKUP_ERRORS:
        raise MalformedRequestError(f"the body is not a JSON object with {'.'.join(path)}") from None


def _replace_nested_field(body: bytes, path: Sequence[str], value: str) -> bytes:
    fields = _decode_object(body)
    (name, *remaining_path) = path
    if remaining_path:
        text = _replace_nested_field(bytes(fields[name]), remaining_path, value)
    elif value.isdecimal() and not bytes(fields.get(name, b"")).startswith(b'"'):
        text = value.encode()
    else:
        text = msgspec.json.encode(value)
    return msgspec.json.encode(fields | {name: msgspec.Raw(text)})
