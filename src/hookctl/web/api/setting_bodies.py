"""The JSON bodies that carry an endpoint's settings."""

import json
from typing import Annotated, Any

import msgspec

from hookctl.core.endpoints.settings import RESET, SETTINGS, SettingFormat

_JSON_TYPES: dict[SettingFormat, Any] = {
    "text": str,
    "file": str,
    "list": list[str],
    "duration": float | str,
    "durations": list[float | str],
    "integer": int,
    "number": float,
    "flag": bool,
    "headers": dict[str, str | None],
    "object": dict[str, Any] | str,
}


def define_settings_struct(name: str, *extra_fields: tuple[str, Any] | tuple[str, Any, Any]) -> type[msgspec.Struct]:
    """Define the struct `name` with every setting, plus `extra_fields` (as for `defstruct`), which take precedence."""
    fields: dict[str, Any] = {}
    for key, setting in SETTINGS.items():
        if setting.form == "template":  # not decoded, to preserve the digits of its numbers
            schema = {"type": ["string", "object", "array", "null"], "description": setting.help}
            fields[key] = (key, Annotated[msgspec.Raw, msgspec.Meta(extra_json_schema=schema)], msgspec.UNSET)
            continue
        json_type = _JSON_TYPES[setting.form]
        annotated_type: Any = Annotated[json_type, msgspec.Meta(description=setting.help)]
        fields[key] = (
            key,
            (annotated_type if key == "url" else annotated_type | None) | msgspec.UnsetType,
            msgspec.UNSET,
        )
    fields |= {field[0]: field for field in extra_fields}
    return msgspec.defstruct(name, fields.values(), kw_only=True, forbid_unknown_fields=True)


def _unwrap_template(value: Any) -> Any:
    """Return a raw template as JSON text, whether it was sent inline or in a string. Other values are unchanged."""
    if not isinstance(value, msgspec.Raw):
        return value
    text = bytes(value).decode(errors="surrogateescape")
    return json.loads(text) if text.startswith(('"', "null")) else text


def to_client_arguments(body: msgspec.Struct) -> dict[str, Any]:
    """Convert `body` to keyword arguments for the client. A null setting is reset to its default."""
    values = {key: _unwrap_template(value) for key, value in msgspec.structs.asdict(body).items()}
    return {
        key: RESET if value is None and key in SETTINGS else value
        for key, value in values.items()
        if value is not msgspec.UNSET
    }
