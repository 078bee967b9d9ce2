"""Read and write the endpoints file, the YAML format of `apply` and `export`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from hookctl.client.files.reading import File, read_file
from hookctl.client.files.scheme_file import read_scheme
from hookctl.client.files.yaml_text import (
    AllowedKeys,
    NodeReader,
    compose_document,
    dump_yaml,
    is_blank,
    make_yaml_error,
    to_json_literal,
)
from hookctl.core import paths
from hookctl.core.endpoints.settings import FILE_SETTINGS, SETTINGS, SettingFormat
from hookctl.core.errors import InvalidInput
from hookctl.core.events.event import DEFAULT_ACCOUNT
from hookctl.core.records import Endpoint

_MAX_FILE_BYTES = 16 * 1024 * 1024
_LINE_WIDTH = 1 << 20  # disables line folding


class DeclaredEndpoint(msgspec.Struct):
    line: int
    account: str
    name: str
    secret: str | None
    signing: Any
    options: dict[str, Any]


def load_endpoints(file: File) -> list[DeclaredEndpoint]:
    """Parse the endpoints in `file`, resolving relative paths from its directory. Raise `InvalidInput` if invalid."""
    base_directory = paths.expand_path(file).absolute().parent if isinstance(file, str | os.PathLike) else Path.cwd()
    root = compose_document(read_file(file, _MAX_FILE_BYTES))
    reader = NodeReader()
    top_level = reader.read_mapping(root, _TOP_LEVEL_KEYS) if root else {}
    if "endpoints" not in top_level:
        raise InvalidInput("the file has no `endpoints:` list", code="endpoints_missing")
    if not isinstance(top_level["endpoints"], yaml.SequenceNode):
        raise make_yaml_error(top_level["endpoints"], "`endpoints` must be a list", "write `endpoints: []` for none")
    declared: dict[tuple[str, str], DeclaredEndpoint] = {}
    for node in top_level["endpoints"].value:
        endpoint = _read_endpoint(reader, node, base_directory)
        if (first := declared.setdefault((endpoint.account, endpoint.name), endpoint)) is not endpoint:
            raise make_yaml_error(node, f"{endpoint.account}/{endpoint.name} is already on line {first.line}")
    return list(declared.values())


def dump_endpoints(endpoints: Iterable[Endpoint]) -> str:
    """Serialize `endpoints` as an endpoints file."""
    return dump_yaml(_build_document(endpoints), _LINE_WIDTH)


def _build_document(endpoints: Iterable[Endpoint]) -> dict[str, Any]:
    """Build the document for `endpoints`, omitting secrets and settings that have their default value."""
    entries = []
    for endpoint in endpoints:
        entry: dict[str, Any] = {"name": endpoint.id, "account": endpoint.account}
        for name, setting in SETTINGS.items():
            if (value := getattr(endpoint, name)) != setting.default:
                entry[name] = setting.to_yaml_value(value)
        entry |= {"signing": endpoint.signing} if endpoint.public_key else {}
        entries.append(_escape_variables(entry))
    return {"endpoints": entries}


def _escape_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_variables(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value


_READERS_BY_FORMAT: dict[SettingFormat, Callable[[NodeReader, yaml.Node], Any]] = {
    "list": NodeReader.read_string_list,
    "durations": NodeReader.read_string_list,
    "integer": NodeReader.read_number,
    "number": NodeReader.read_number,
    "flag": NodeReader.read_boolean,
    "headers": NodeReader.read_headers,
    "object": lambda reader, node: reader.read_json(
        node, lambda plain: None if to_json_literal(plain) == "null" else plain
    ),
    "template": NodeReader.read_template,
}
_FIELD_READERS = {
    name: _READERS_BY_FORMAT.get(setting.form, NodeReader.read_string) for name, setting in SETTINGS.items()
}
_FIELD_READERS["scheme"] = read_scheme
_FIELD_READERS |= dict.fromkeys(("account", "secret", "signing"), NodeReader.read_string)


_TOP_LEVEL_KEYS = AllowedKeys(
    lambda key: key == "endpoints" or key.startswith("x-"), "use endpoints, or x-… to hold an anchor"
)
_ENDPOINT_KEYS = AllowedKeys(_FIELD_READERS.__contains__, f"an endpoint's keys are {', '.join(_FIELD_READERS)}")


def _read_endpoint(reader: NodeReader, node: yaml.Node, base_directory: Path) -> DeclaredEndpoint:
    fields = {
        key: value for key, value in reader.read_mapping(node, _ENDPOINT_KEYS).items() if not _is_omitted(key, value)
    }
    if missing_keys := [key for key in ("name", "url") if key not in fields]:
        raise make_yaml_error(node, f"this endpoint has no {' and no '.join(missing_keys)}")
    options = {key: _FIELD_READERS[key](reader, value) for key, value in fields.items()}
    options |= {key: base_directory / paths.expand_path(options[key]) for key in FILE_SETTINGS if options.get(key)}
    account = options.pop("account", DEFAULT_ACCOUNT)
    name = options.pop("name")
    secret = options.pop("secret", None)
    signing = options.pop("signing", None)
    return DeclaredEndpoint(node.start_mark.line + 1, account, name, secret, signing, options)


def _is_omitted(key: str, node: yaml.Node) -> bool:
    """Return whether a blank `node` counts as absent. A blank account, secret or event list is rejected later."""
    return is_blank(node, [""]) if key == "name" else key not in ("account", "secret", "events") and is_blank(node)
