"""Generates a command-line option from each endpoint setting's declaration."""

import json
from dataclasses import make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from hookctl.cli import options
from hookctl.cli.options import declare_flag, declare_option
from hookctl.core.endpoints.setting_values import parse_header_lines
from hookctl.core.endpoints.settings import SETTINGS, Setting, SettingFormat
lazy from hookctl.core.events import payload

_OPTION_TYPES: dict[SettingFormat, Any] = {
    "list": list[str],
    "headers": list[str],
    "integer": int,
    "number": float,
    "flag": bool,
}
_HELP_SUFFIXES: dict[SettingFormat, str] = {"list": " Repeat, or use commas.", "durations": " Use commas, or 'none'."}


def _build_option_type(setting: Setting) -> Any:
    if setting.form == "headers":
        return options.Headers
    name = f"--{setting.option or setting.name.replace('_', '-')}"
    default = setting.format_value(setting.default)
    help = setting.help + _HELP_SUFFIXES.get(setting.form, "") + (f" [default: {default}]" if default else "")
    option_info = (
        declare_flag(f"{name}/--no-{name[2:]}", help)
        if setting.form == "flag"
        else declare_option(setting.metavar, help, name)
    )
    return Annotated[_OPTION_TYPES.get(setting.form, str) | None, option_info]


if TYPE_CHECKING:
    SettingOptions = Any
else:
    SettingOptions = make_dataclass(
        "SettingOptions",
        [(name, _build_option_type(setting), None) for name, setting in SETTINGS.items() if name != "url"],
    )


def read_settings(raw_values: dict[str, Any]) -> dict[str, Any]:
    """Return the client's keyword arguments for the options in `raw_values` that were given."""
    return {name: _read_setting(name, value) for name, value in raw_values.items() if value not in (None, [])}


def read_json_option(name: str, value: str) -> bytes:
    """Return the compact JSON in `value`, or in the file that `@FILE` names. Errors name the setting `name`."""
    text = options.read_text(value[1:]) if value.startswith("@") and value != "@" else value
    return payload.parse_json_setting(name, text.removeprefix("\ufeff"))


def _read_setting(name: str, value: Any) -> Any:
    form = SETTINGS[name].form
    if name == "scheme" and value and not value.lstrip().startswith("{"):
        return options.read_scheme(value)  # store the file's content, so that workers do not need the file
    if form == "template" and value.startswith("@"):
        return read_json_option(name, value)
    if form == "object" and value.lstrip().startswith(("{", "[", "@")):  # the setting parses any other value as a name
        return json.loads(read_json_option(name, value))
    return parse_header_lines(value) if form == "headers" else value
