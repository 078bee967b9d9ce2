"""Validate and compact event data as JSON bytes, without decoding and re-encoding it."""

import re
from itertools import accumulate

import msgspec

from hookctl.core.errors import InvalidInput, TooLarge
from hookctl.core.events.conversion import ConversionError, encode_json
from hookctl.core.formatting import INVISIBLE_CHARACTER, describe_character

MAX_DATA_BYTES = 4 * 1024 * 1024
MAX_TEXT_BYTES = 8 * MAX_DATA_BYTES  # the input size of one event, including indentation
MAX_DEPTH = 200
STRICT_JSON_HINT = "JSON has no comments, trailing commas, single quotes or NaN"

_JSON_TEXT_TYPES = (bytes, bytearray, msgspec.Raw)
STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE_BY_BRACKET = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def make_depth_error(noun: str = "data") -> InvalidInput:
    return InvalidInput(f"the {noun} is nested more than {MAX_DEPTH} deep")


def make_size_error(noun: str = "data") -> TooLarge:
    return TooLarge(f"the {noun} is over the limit of 4 MiB", "send a link to it instead" if noun == "data" else None)


def make_encoding_error() -> InvalidInput:
    return InvalidInput("the text is not UTF-8", "save it as UTF-8")


def to_json(data: object, noun: str = "data") -> bytes:
    """Return `data` as compact JSON. Bytes are treated as JSON text, and any other value is encoded.

    `noun` names the value in error messages.
    """
    if isinstance(data, _JSON_TEXT_TYPES):
        return compact_json(bytes(data), noun=noun)
    try:
        text = encode_json(data)
    except RecursionError:
        raise make_depth_error(noun) from None
    except ConversionError as error:
        raise InvalidInput(f"the {noun} cannot be written as JSON: {noun}{error.path} {error}") from None
    except ValueError as error:  # an integer with more digits than Python converts to text
        raise InvalidInput(f"the {noun} cannot be written as JSON: {error}") from None
    return _check_size_and_depth(text, noun)


def parse_json_setting(noun: str, value: object) -> bytes:
    """Return the setting `value` as compact JSON. Unlike `to_json`, treat a `str` as JSON text too."""
    return to_json(value.encode(errors="surrogatepass") if isinstance(value, str) else value, noun)


def compact_json(text: bytes, hint: str = STRICT_JSON_HINT, noun: str = "data") -> bytes:
    """Validate the syntax, size and depth of `text`, and remove the whitespace between its tokens.

    `hint` is attached to a syntax error, and `noun` names the value in error messages.
    """
    if len(text) > MAX_TEXT_BYTES:
        raise make_size_error(noun)
    try:
        if not text.isascii():
            text.decode()
        data = msgspec.json.format(text, indent=-1)
    except UnicodeDecodeError:
        raise make_encoding_error() from None
    except RecursionError:
        raise make_depth_error(noun) from None
    except msgspec.DecodeError as error:
        message, line = locate_json_error(error, text)
        raise InvalidInput(
            f"the {noun} is not valid JSON: {message}" + f", on line {line}" * (line > 1), hint
        ) from None
    return _check_size_and_depth(data, noun)


def _check_size_and_depth(data: bytes, noun: str) -> bytes:
    if len(data) > MAX_DATA_BYTES:
        raise make_size_error(noun)
    # `replace` searches with memchr, and is several times faster than `count`.
    opening_count = len(data) - len(data.replace(b"[", b"", MAX_DEPTH + 1).replace(b"{", b"", MAX_DEPTH + 1))
    if opening_count > MAX_DEPTH and measure_depth(data) > MAX_DEPTH:
        raise make_depth_error(noun)
    return data


def describe_json_error(error: msgspec.DecodeError) -> str:
    message = str(error).removeprefix("JSON is malformed: ")
    return message.replace("Input data was truncated", "it is truncated, or has half of a \\u surrogate pair")


def locate_json_error(error: msgspec.DecodeError, text: bytes) -> tuple[str, int]:
    """Return the message of `error` with an excerpt of `text`, and its line number (1 if unknown)."""
    message, _, offset = describe_json_error(error).removesuffix(")").partition(" (byte ")
    if not offset:
        return message if text.strip() else "it is empty", 1
    if invisible_match := re.match(INVISIBLE_CHARACTER, text[int(offset) : int(offset) + 3].decode(errors="ignore")):
        message += f" {describe_character(invisible_match[0])}"
    return message + quote_context(text, int(offset)), text.count(b"\n", 0, int(offset)) + 1


def quote_context(text: bytes, offset: int) -> str:
    return f" near {text[max(offset - 8, 0) : offset + 12].strip().decode(errors='ignore')!r}"


def measure_depth(data: bytes) -> int:
    brackets = STRING.sub(b"", data).translate(None, _NOT_BRACKETS)
    return max(accumulate(map(_DEPTH_CHANGE_BY_BRACKET.__getitem__, brackets)), default=0)
