"""The single declaration of each endpoint setting. CLI options, YAML, HTTP bodies and permissions derive from it."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Annotated, Any, Literal

import msgspec

from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE
from hookctl.core.endpoints import setting_values as values
from hookctl.core.errors import InvalidInput, parse_field
from hookctl.core.events.event import MAX_LABEL_LENGTH
from hookctl.core.formats import endpoint_scheme
from hookctl.core.formats import oauth2 as oauth2_client
from hookctl.core.limits import MAX_TIME_LENGTH, check_size
from hookctl.core.network import urls
from hookctl.core.network.addresses import LOOPBACK
from hookctl.core.roles import APPLICATION, CUSTOMER, WRITERS, Role
from hookctl.core.times import format_duration, parse_duration
lazy from hookctl.core.filters.filter import parse_filter
lazy from hookctl.core.formats import bodies

# The syntax of a value. Each interface has one parser per format.
SettingFormat = Literal[
    "text", "file", "list", "duration", "durations", "integer", "number", "flag", "headers", "object", "template"
]

# The maximum length of a value of each format, unless `Setting.size` overrides it.
_MAX_LENGTHS: dict[SettingFormat, int] = {
    "text": MAX_LABEL_LENGTH,
    "file": 4096,
    "list": 256 * 1024,
    "duration": MAX_TIME_LENGTH,
    "durations": 32 * 1024,
    "integer": 64,
    "number": 64,
    "flag": 64,
    "headers": values.MAX_HEADER_BYTES,
    "object": 16 * 1024,
    "template": 64 * 1024,  # allows for indentation
}

Reset = Enum("Reset", "RESET")
RESET = Reset.RESET  # a sentinel that resets a setting to its default


class Setting(msgspec.Struct, frozen=True):
    form: SettingFormat
    metavar: str
    help: str
    parse: Callable[[Any], Any] = lambda value: value
    roles: tuple[Role, ...] = ()  # who may set it besides the operator; if empty, customers cannot read it either
    label: str = ""  # the display label, if it differs from `name`
    option: str = ""  # the CLI option, if it differs from `name`
    unit: str = ""
    size: int = 0  # the maximum length, or 0 for the default of its format
    # For a credential: how to mask it, and how to merge a new value, which may contain masks, with the stored value.
    mask: Callable[[Any], Any] = lambda value: value
    merge: Callable[[Any, Any], Any] = lambda stored_value, raw_value: raw_value
    # These are copied from the annotated field.
    name: str = ""
    type: Any = None
    default: Any = None
    credential: bool = False

    def parse_value(self, raw_value: Any, stored_value: Any) -> Any:
        """Validate `raw_value`, merge it with `stored_value`, and return the value to store. Raises InvalidInput."""
        if raw_value is RESET or (raw_value == "" and self.default is None):
            return self.default
        check_size(self.name, raw_value, self.size or _MAX_LENGTHS[self.form])
        return parse_field(self.name, self.parse, parse_field(self.name, self.merge, stored_value, raw_value))

    def mask_value(self, value: Any) -> Any:
        return self.mask(value) if value else value

    def to_yaml_value(self, value: Any) -> Any:
        """Convert `value` to the form that a user would write in YAML."""
        if self.form == "durations":
            return ",".join(map(format_duration, value)) or "none"
        if self.form == "duration" and value is not None:
            return format_duration(value)
        return list(value) if isinstance(value, tuple) else value

    def format_value(self, value: Any) -> str | None:
        """Format `value` as one line, or return None if it is empty or false."""
        if (value := self.to_yaml_value(value)) in (None, [], {}) or value is False:
            return None
        if isinstance(value, dict):
            return msgspec.json.encode(value).decode()
        text = ", ".join(value) if isinstance(value, list) else f"{value:g}" if isinstance(value, float) else value
        return f"{text}{self.unit}"


def _parse_locked(value: str | Iterable[str]) -> tuple[str, ...]:
    names = {str(name).replace("-", "_") for name in values.parse_items(value)}
    lockable_names = [*(name for name, setting in SETTINGS.items() if CUSTOMER in setting.roles), "secret"]
    if unknown_names := names.difference(lockable_names):
        raise InvalidInput(
            f"{min(unknown_names)!r} is not a setting that a customer can change", f"use {', '.join(lockable_names)}"
        )
    return tuple(sorted(names))


def _parse_body(value: object) -> str:
    """Defer the import of `bodies` until a value is parsed."""
    return bodies.parse_body_setting(value)


def _parse_filter(value: object) -> str | None:
    """Defer the import of `parse_filter` until a value is parsed."""
    return parse_filter(value)


_APPLICATION_ONLY = (APPLICATION,)


class NameSetting(msgspec.Struct, kw_only=True):
    """The name, which has its own column so that it can be queried."""

    name: Annotated[
        str | None, Setting("text", "NAME", "A name to use instead of the endpoint's id.", values.parse_name, WRITERS)
    ] = None


class CredentialSettings(msgspec.Struct):
    """The settings that are credentials: masked in output, encrypted in the store, and bound to the URL's origin."""

    url: Annotated[
        str,
        Setting(
            "text",
            "URL",
            "The URL that receives the POST requests.",
            roles=WRITERS,
            label="URL",
            size=urls.MAX_URL_BYTES,
            mask=urls.mask_url,
            merge=values.merge_url,
        ),
    ] = ""
    headers: Annotated[
        dict[str, str],
        Setting(
            "headers",
            "'NAME: VALUE'",
            "Custom headers, merged with the existing ones.",
            roles=WRITERS,
            mask=values.mask_headers,
            merge=values.merge_headers,
        ),
    ] = {}
    oauth2: Annotated[
        dict[str, Any] | None,
        Setting(
            "object",
            "JSON|@FILE",
            "Send an OAuth2 token: {token_url, client_id, client_secret, scope, audience, resource, params}, or none.",
            roles=WRITERS,
            label="OAuth2",
            mask=oauth2_client.mask_client,
            merge=oauth2_client.merge_client,
        ),
    ] = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings other than the name and the credentials."""

    events: Annotated[
        tuple[str, ...],
        Setting("list", "PATTERN", "The event types to send, as glob patterns.", values.parse_events, WRITERS),
    ] = ("*",)
    filter: Annotated[
        str | None,
        Setting(
            "template",
            "JSON|@FILE",
            "Send only the events that match this filter; none removes it.",
            _parse_filter,
            WRITERS,
        ),
    ] = None
    body: Annotated[
        str,
        Setting(
            "template",
            "NAME|JSON|@FILE",
            "The body format: envelope, data, slack, discord, cloudevents or a JSON template.",
            _parse_body,
            WRITERS,
        ),
    ] = "envelope"
    scheme: Annotated[
        str | dict[str, Any] | None,
        Setting(
            "object",
            "NAME|FILE",
            "Also sign with this scheme, in additional headers.",
            endpoint_scheme.parse_scheme_setting,
            _APPLICATION_ONLY,
        ),
    ] = None
    challenge: Annotated[
        bool,
        Setting(
            "flag",
            "",
            "Hold deliveries until the URL passes the ownership challenge.",
            values.parse_flag,
            _APPLICATION_ONLY,
        ),
    ] = False
    timeout: Annotated[
        float,
        Setting("duration", "DURATION", "The total timeout of each request.", values.parse_timeout, _APPLICATION_ONLY),
    ] = 15.0
    retry_schedule: Annotated[
        tuple[float, ...],
        Setting(
            "durations",
            "WAITS",
            "The backoff delays between attempts.",
            values.parse_schedule,
            _APPLICATION_ONLY,
            "Retries after",
        ),
    ] = DEFAULT_SCHEDULE
    disable_after: Annotated[
        float,
        Setting(
            "duration",
            "DURATION",
            "Disable the endpoint after it has failed for this long.",
            parse_duration,
            _APPLICATION_ONLY,
        ),
    ] = 12 * 3600.0
    concurrency: Annotated[
        int,
        Setting(
            "integer", "N", "The maximum number of concurrent requests.", values.parse_concurrency, _APPLICATION_ONLY
        ),
    ] = 32
    rate_limit: Annotated[
        float | None,
        Setting(
            "number",
            "PER_SECOND",
            "The maximum requests per second; 0 for no limit.",
            values.parse_rate_limit,
            WRITERS,
            unit="/s",
        ),
    ] = None
    locked: Annotated[
        tuple[str, ...],
        Setting(
            "list",
            "SETTING",
            "The settings that the customer cannot change.",
            _parse_locked,
            _APPLICATION_ONLY,
            option="lock",
            size=1024,
        ),
    ] = ()
    allow_network: Annotated[
        tuple[str, ...],
        Setting(
            "list",
            "CIDR|private",
            "Non-public networks to exempt from SSRF protection.",
            values.parse_networks,
            (),
            "Networks",
        ),
    ] = ()
    ca_file: Annotated[
        str | None,
        Setting(
            "file", "FILE", "Trust only the certificate authorities in this file.", values.parse_path, (), "CA file"
        ),
    ] = None
    client_cert: Annotated[
        str | None, Setting("file", "FILE", "The client certificate for mutual TLS (PEM).", values.parse_path)
    ] = None
    client_key: Annotated[
        str | None,
        Setting(
            "file", "FILE", "The client certificate's private key, if it is in a separate file.", values.parse_path
        ),
    ] = None
    allow_loopback: bool = False  # derived: true while the URL is a local one that the operator entered

    @property
    def allowed_networks(self) -> tuple[str, ...]:
        return self.allow_network + LOOPBACK if self.allow_loopback else self.allow_network


SETTINGS: dict[str, Setting] = {
    name: msgspec.structs.replace(
        setting,
        name=name,
        type=annotation.__origin__,
        default=getattr(struct_type(), name),
        credential=struct_type is CredentialSettings,
    )
    for struct_type in (NameSetting, CredentialSettings, Settings)
    for name, annotation in struct_type.__annotations__.items()
    for setting in getattr(annotation, "__metadata__", ())
}
FILE_SETTINGS = [name for name, setting in SETTINGS.items() if setting.form == "file"]
# The values that a restricted role sees in place of the operator-only settings.
REDACTED_SETTINGS = {name: setting.default for name, setting in SETTINGS.items() if not setting.roles} | {
    "allow_loopback": False
}
