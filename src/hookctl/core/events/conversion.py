"""Convert Python values to JSON text. Types of other libraries are recognized by name, so none is imported."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec


class ConversionError(ValueError):
    """Reports a value that has no JSON representation. `path` locates it, as in `.items[0].total`."""

    path = ""


class _UnsupportedTypeError(ConversionError):
    pass


class _DeferredValue:
    """Carries a value that msgspec does not support through `msgspec.to_builtins`."""

    def __init__(self, value: object) -> None:
        self.value = value


def encode_json(data: object) -> bytes:
    """Return `data` as compact JSON. Raises `ConversionError`, or `RecursionError` for a reference cycle."""
    try:
        return _encoder.encode(data).encode()
    except TypeError, ValueError:
        # The C encoder neither reports a path nor converts keys, so only its failures take the slower traversal.
        return _encoder.encode(_convert_recursively(data)).encode()


def _convert_recursively(value: Any, *, skip_unsupported: bool = False) -> object:
    value = _convert_to_json_type(value, skip_unsupported)
    if not isinstance(value, dict | list | tuple):
        return value
    converted: dict[object, object] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        try:
            json_key = _convert_to_json_type(key, skip_unsupported)
            if isinstance(json_key, dict | list | tuple) or json_key in converted:
                if skip_unsupported:
                    continue
                raise ConversionError("is a key that is a collection, or that repeats another key once converted")
            converted[json_key] = _convert_recursively(item, skip_unsupported=skip_unsupported)
        except ConversionError as error:
            error.path = (_format_key(key) if isinstance(value, dict) else f"[{key}]") + error.path
            raise
    return converted if isinstance(value, dict) else list(converted.values())


def _format_key(key: object) -> str:
    key = key.value if isinstance(key, _DeferredValue) else key
    return f".{key[:60]}" if isinstance(key, str) and key.isidentifier() else f"[{repr(key)[:60]}]"


def _convert_to_json_type(value: object, skip_unsupported: bool) -> object:
    """Convert `value` itself to a type that `json` encodes. The items of a container may remain unconverted."""
    try:
        # `isinstance` would accept a proxy such as Django's SimpleLazyObject, which `json` rejects.
        while not issubclass(type(value), str | int | float | dict | list | tuple | None):
            value = _convert_once(value)
    except _UnsupportedTypeError:
        if skip_unsupported:
            return None
        raise
    if isinstance(value, float) and not math.isfinite(value):
        raise ConversionError(f"is {value}, which is not a finite number")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ConversionError("has an unpaired surrogate, which is not valid Unicode") from None
    return value


def _convert_once(value: object) -> object:
    if type(value) is UUID or type(value) is date:  # common, and several times faster than the general case
        return str(value)
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise ConversionError(f"is {value!r}, which is not a finite number")
        return str(value)
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ConversionError(f"is the datetime {value}, which has no time zone")
        is_subclass = type(value) is not datetime  # msgspec rejects subclasses of datetime
        return msgspec.to_builtins(datetime.combine(value.date(), value.timetz()) if is_subclass else value)
    if isinstance(value, _DeferredValue):
        return _convert_library_type(value.value)
    try:
        # Decimals and datetimes are passed through, so that those in a dataclass or a set are checked too.
        return msgspec.to_builtins(value, builtin_types=(Decimal, datetime, _DeferredValue), enc_hook=_DeferredValue)
    except (TypeError, ValueError) as error:
        raise _UnsupportedTypeError(f"has an unsupported value: {error}") from None


def _convert_library_type(value: object) -> object:
    if issubclass(type(value), str | int | float):  # a subclass, such as Django's SafeString
        return value
    if isinstance(value, Decimal | datetime):
        return value
    if isinstance(value, str):  # a lazy proxy for a string
        return str(value)
    for cls in type(value).__mro__:
        if convert := _CONVERTERS.get((cls.__module__.partition(".")[0], cls.__name__)):
            return convert(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, range):  # a range can be of any length
        return list(value)
    raise _UnsupportedTypeError(f"has the unsupported type {type(value).__name__}")


def _convert_pydantic_model(model: Any) -> object:
    # JSON mode applies the model's serializers, but writes NaN and naive datetimes as text, so those are checked first.
    _convert_recursively(model.model_dump(warnings=False), skip_unsupported=True)
    try:
        return model.model_dump(mode="json")
    except ValueError as error:
        raise ConversionError(f"is a {type(model).__name__} that pydantic cannot serialize: {error}") from None


# Keyed by top-level package and class name, because libraries move classes between their modules.
_CONVERTERS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("pydantic", "BaseModel"): _convert_pydantic_model,
    ("django", "FieldFile"): lambda file: file.name or None,  # not its URL, which may be signed or may not exist
    ("django", "Promise"): str,
    ("collections", "UserString"): str,
    ("pathlib", "PurePath"): str,
    ("ipaddress", "_IPAddressBase"): str,
}

# Use the standard library's encoder, because msgspec would encode NaN as null.
_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert_once)
