"""Read and write OpenAPI documents in JSON or YAML. As OpenAPI requires, YAML has only JSON's types.

`no` and dates are therefore strings.
"""

import io
from collections.abc import Callable
from typing import Any

import msgspec
import yaml

from hookctl.client.files.reading import File, open_text, read_file
from hookctl.client.files.yaml_text import (
    FLOAT_TAG,
    Loader,
    dump_yaml,
    make_yaml_error,
    to_json_literal,
    translate_yaml_errors,
)
from hookctl.core.catalogue.documents import decode_lossless_json
from hookctl.core.errors import InvalidInput, TooLarge
from hookctl.core.events import payload

_MAX_FILE_BYTES = 32 * 1024 * 1024
_LINE_WIDTH = 120
_NODE_OVERHEAD = 4  # added to the expanded size for each node, in characters


def load_document(file: File) -> Any:
    """Parse `file` into JSON values. Raise `InvalidInput` if it is not valid JSON or YAML, or is too large."""
    content = read_file(file, _MAX_FILE_BYTES)
    try:
        text = open_text(io.BytesIO(content)).read()
        if not text.lstrip().startswith("{"):
            with translate_yaml_errors():
                return _JsonValueLoader(text.encode()).load_document()
        try:
            return decode_lossless_json(text)
        except msgspec.DecodeError as error:
            description, line = payload.locate_json_error(error, text.encode())
            raise InvalidInput(f"not valid JSON: {description}", payload.STRICT_JSON_HINT).with_line_number(
                line
            ) from None
    except UnicodeError:
        raise payload.make_encoding_error() from None
    except RecursionError:
        raise InvalidInput("the file is nested too deep") from None


def dump_document(document: dict[str, Any], *, as_json: bool) -> str:
    """Serialize `document` as YAML, or as JSON if `as_json` is true."""
    if as_json:
        return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"
    return dump_yaml(document, _LINE_WIDTH)


class _JsonValueLoader(Loader):
    """Builds JSON values directly from parser events.

    `yaml.compose` takes twice as long on a large document, and rejects a redefined anchor, which YAML permits.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._next_event: Callable[[], Any] = self.get_event
        self._expanded_size = 0
        self._max_expanded_size = 4 * len(content) + 2_000_000  # nested aliases can expand exponentially
        self._anchors: dict[str, tuple[Any, int]] = {}  # name -> (value, expanded size)

    def load_document(self) -> Any:
        _ = self._next_event()
        first_event = self._next_event()
        if isinstance(first_event, yaml.StreamEndEvent):
            return None
        value = self._read_value(self._next_event(), 1)
        _ = self._next_event()
        next_event = self._next_event()
        if not isinstance(next_event, yaml.StreamEndEvent):
            raise make_yaml_error(
                next_event, "a second document starts here", "the file must contain one YAML document"
            )
        return value

    def _read_value(self, event: Any, depth: int) -> Any:
        initial_size = self._expanded_size
        self._expanded_size += _NODE_OVERHEAD
        if isinstance(event, yaml.ScalarEvent):
            self._expanded_size += len(event.value)
            literal = (not event.style or event.tag == FLOAT_TAG) and to_json_literal(event.value)
            value = _decode_literal(literal, event) if literal else event.value
        elif isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event)
        elif depth > payload.MAX_DEPTH:
            raise make_yaml_error(event, "this value is nested too deep")
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._read_mapping(depth + 1)
        else:
            value = []
            while not isinstance(item := self._next_event(), yaml.SequenceEndEvent):
                value.append(self._read_value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._expanded_size - initial_size
        return value

    def _resolve_alias(self, event: yaml.AliasEvent) -> Any:
        if event.anchor not in self._anchors:
            raise make_yaml_error(event, "this alias has no anchor before it, or contains itself")
        value, size = self._anchors[event.anchor]
        self._expanded_size += size
        if self._expanded_size > self._max_expanded_size:
            raise TooLarge("the file's aliases make it too large")
        return value

    def _read_mapping(self, depth: int) -> dict[str, Any]:
        explicit_entries: dict[str, Any] = {}
        merged_entries: dict[str, Any] = {}
        while not isinstance(key := self._next_event(), yaml.MappingEndEvent):
            if not isinstance(name := self._read_key(key), str) or name in explicit_entries:
                raise make_yaml_error(key, "this key is a duplicate, or is not a string")
            value = self._read_value(self._next_event(), depth)
            sources = value if isinstance(value, list) else [value]
            if name == "<<" and not getattr(key, "style", None) and all(isinstance(source, dict) for source in sources):
                for source in sources:
                    merged_entries = source | merged_entries
            else:
                explicit_entries[name] = value
        return merged_entries | explicit_entries

    def _read_key(self, event: Any) -> Any:
        if not isinstance(event, yaml.ScalarEvent):
            return self._resolve_alias(event) if isinstance(event, yaml.AliasEvent) else None
        self._expanded_size += len(event.value)
        if event.anchor:
            self._anchors[event.anchor] = event.value, len(event.value) + _NODE_OVERHEAD
        return event.value


def _decode_literal(literal: str, event: yaml.Event) -> Any:
    try:
        return decode_lossless_json(literal)
    except msgspec.DecodeError:
        raise make_yaml_error(event, "this number is too long") from None
