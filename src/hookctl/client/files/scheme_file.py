"""Read a signature scheme description in YAML or JSON, from its own file or from an endpoint's entry."""

import os
from typing import Any

import yaml

from hookctl.client.files.reading import read_file
from hookctl.client.files.yaml_text import NodeReader, compose_document, is_blank
from hookctl.core import paths
from hookctl.core.errors import InvalidInput, UsageError
lazy from hookctl.core.formats import schemes
lazy from hookctl.core.formats.schemes import SCHEMES

_MAX_FILE_BYTES = 64 * 1024


def load_scheme(source: str | os.PathLike[str]) -> str | dict[str, Any]:
    """Read the scheme description in the file `source` (`PATH` or `@PATH`). Raise `UsageError` if it is missing."""
    if not os.path.exists(paths.expand_path(file := str(source).removeprefix("@"))):  # noqa: PTH110 - Path.exists may raise
        hint = f"use {', '.join(SCHEMES)}, or a file with a description"
        raise UsageError(f"there is no scheme or file {str(source)!r}", hint, field="scheme")
    content = read_file(file, _MAX_FILE_BYTES)
    try:
        if not isinstance(root := compose_document(content), yaml.MappingNode):
            raise InvalidInput("the file must describe a scheme, with the keys content and headers")
        return read_scheme(NodeReader(), root)
    except InvalidInput as error:
        raise error.with_location(str(source)) from None


def read_scheme(reader: NodeReader, root: yaml.Node) -> str | dict[str, Any]:
    """Return the scheme name or description in `root`, validated here so that an error includes the line number."""
    if isinstance(root, yaml.ScalarNode):
        return reader.read_string(root)
    nodes_by_path: dict[tuple[str, ...], yaml.Node] = {}

    def convert_node(node: yaml.Node, *path: str) -> Any:
        nodes_by_path[path] = node
        if isinstance(node, yaml.MappingNode) and path in ((), ("headers",)):
            return {key: convert_node(value, *path, key) for key, value in reader.read_mapping(node).items()}
        if not isinstance(node, yaml.ScalarNode):
            return []  # probably an unquoted {body}; validation reports the missing quotes
        return None if is_blank(node) else reader.read_string(node)

    description: dict[str, Any] = convert_node(root)
    try:
        schemes.get_sending_scheme(description)
    except InvalidInput as error:
        node = next((node for path, node in nodes_by_path.items() if path == error.values.get("key")), root)
        raise error.with_line_number(node.start_mark.line + 1) from None
    return {key: value for key, value in description.items() if value is not None}
