"""The YAML loader and dumper. Scalars load as strings and are typed per field, so `no` and `0123` are not coerced."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, count
from typing import Any, NamedTuple

import msgspec
import yaml

from hookctl.client.files.reading import open_text
from hookctl.core.errors import InvalidInput
from hookctl.core.formatting import INVISIBLE_CHARACTER, describe_character

_MAX_DEPTH = 32
_MAX_MERGE_DEPTH = 100
_MAX_VALUE_COUNT = 10_000  # per setting; bounds the expansion of aliases
_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?\Z", re.ASCII)
_NULLS = ("", "~", "null", "Null", "NULL")
_JSON_KEYWORDS = dict.fromkeys(_NULLS, "null") | {
    word: word.lower() for word in ("true", "True", "TRUE", "false", "False", "FALSE")
}
_VARIABLE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_INVISIBLE = re.compile(INVISIBLE_CHARACTER)
# An invisible character in the indentation, or next to the colon of the line's first key.
_INVISIBLE_IN_SYNTAX = re.compile(
    rf"""[ \t-]*+(?:(?:"[^"]*+"|'[^']*+'|[^\s#:\u200b\u2060]++)(?:: *+|(?=\W+:)))?({INVISIBLE_CHARACTER})"""
)
_ERROR_CONTEXT_LINES = 5  # the parser reports such a character at the next key, after any comments and blank lines
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
FLOAT_TAG = "tag:yaml.org,2002:float"

Loader = yaml.CBaseLoader


class _Dumper(yaml.CSafeDumper):
    """Quotes every string that a YAML 1.1 or 1.2 parser would read as another type."""


_Dumper.add_implicit_resolver(FLOAT_TAG, _NUMBER, list("-.0123456789"))
_scalar_dumper = _Dumper(io.StringIO())
_MAPPING_START = yaml.MappingStartEvent(None, None, True)
_SEQUENCE_START = yaml.SequenceStartEvent(None, None, True)


def dump_yaml(document: Any, line_width: int) -> str:
    """Serialize `document` in key order, folding at `line_width`. A `msgspec.Raw` number keeps its digits.

    This passes events to PyYAML's emitter, because `yaml.dump` builds a node tree first and takes 3 times as long.
    """
    start_events = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
    end_events = [yaml.DocumentEndEvent(), yaml.StreamEndEvent()]
    events = chain(start_events, _generate_events(document), end_events)
    return str(yaml.emit(events, Dumper=_Dumper, allow_unicode=True, width=line_width))


def _generate_events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield _make_string_event(value)
    elif isinstance(value, dict):
        yield _MAPPING_START
        for key, item in value.items():
            yield _make_string_event(key)
            yield from _generate_events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield _SEQUENCE_START
        for item in value:
            yield from _generate_events(item)
        yield yaml.SequenceEndEvent()
    elif isinstance(value, float):  # YAML 1.1 requires a decimal point before an exponent; JSON does not
        yield yaml.ScalarEvent(None, None, (True, False), _scalar_dumper.represent_float(value).value)
    else:
        yield yaml.ScalarEvent(None, None, (True, False), msgspec.json.encode(value).decode())


@lru_cache(4096)
def _make_string_event(text: str) -> yaml.ScalarEvent:
    is_plain = _scalar_dumper.resolve(yaml.ScalarNode, text, (True, False)) == _Dumper.DEFAULT_SCALAR_TAG
    return yaml.ScalarEvent(None, None, (is_plain, True), text)


def load_dumped_yaml(yaml_text: str) -> Any:
    """Convert `yaml_text`, the output of `dump_yaml`, back to Python values."""
    return yaml.load(yaml_text, yaml.CSafeLoader)


@contextmanager
def translate_yaml_errors(content: bytes = b"") -> Iterator[None]:
    """Convert PyYAML's errors to `InvalidInput`, omitting the quoted source line, which may contain a secret.

    `content` is searched for an invisible character that explains a syntax error.
    """
    try:
        yield
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, (error.context, error.problem)))
        hint = "indent with spaces, and quote values that have any of * : # { or ["
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        for line_number, text in list(enumerate(_split_lines(content)[:line], 1))[-_ERROR_CONTEXT_LINES:]:
            if match := _INVISIBLE_IN_SYNTAX.match(text):
                raise _build_character_error(match[1], line_number) from None
        raise InvalidInput(f"not valid YAML: {cause}", hint).with_line_number(line) from None
    except yaml.YAMLError:
        cause = "the file is not UTF-8 text, nor UTF-16 with a byte order mark"
        raise InvalidInput(cause, "save it as UTF-8") from None


def compose_document(content: bytes) -> yaml.Node | None:
    """Parse `content` into a node tree, or None if it is empty. Raise `InvalidInput` for invalid YAML."""
    with translate_yaml_errors(content):
        depth = 0
        lines = _split_lines(content)
        has_invisible_character = any(map(_INVISIBLE.search, lines))
        for event in yaml.parse(content, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise make_yaml_error(event, "this value is nested too deep")
            if has_invisible_character and isinstance(event, yaml.ScalarEvent) and not event.style:
                _check_plain_scalar(event, lines)
        root: yaml.Node | None = yaml.compose(content, Loader)
        return root


def _split_lines(content: bytes) -> list[str]:
    return open_text(io.BytesIO(content), errors="replace").read().splitlines()


def _check_plain_scalar(event: Any, lines: list[str]) -> None:
    """Reject an invisible character that YAML took as text where a space was intended, as in `total:<U+00A0>5`."""
    if not _INVISIBLE.search(event.value):
        return
    start = event.start_mark
    preceding_text = lines[start.line][max(start.column - 80, 0) : start.column]
    follows_key = preceding_text.rstrip().endswith(":")
    match = _INVISIBLE.match(event.value) or _INVISIBLE.match(event.value[-1])
    if match or (not follows_key and (match := _INVISIBLE_IN_SYNTAX.match(event.value))):
        raise _build_character_error(match[0][-1], start.line + 1)


def _build_character_error(character: str, line_number: int) -> InvalidInput:
    cause = f"{describe_character(character)} is not white space in YAML"
    return InvalidInput(cause, "replace it with a space, or quote the text that contains it").with_line_number(
        line_number
    )


def to_json_literal(plain: str) -> str | None:
    """Return the JSON form of the unquoted scalar `plain` if it is a number, boolean or null; otherwise None."""
    if _NUMBER.match(plain):
        return re.sub(r"^(-?)\.", r"\g<1>0.", plain)
    return _JSON_KEYWORDS.get(plain)


class AllowedKeys(NamedTuple):
    """The keys that a mapping accepts, and the hint to show for any other key."""

    is_allowed: Callable[[str], bool]
    hint: str


class NodeReader:
    """Converts nodes to typed values. Each method raises `InvalidInput` with the line number of an invalid node."""

    def __init__(self) -> None:
        # Cached so that an alias is expanded once. The key includes `AllowedKeys`, since one anchor may be used in
        # two contexts. None marks a mapping that is being read.
        self._mapping_cache: dict[tuple[int, AllowedKeys | None], dict[str, yaml.Node] | None] = {}

    def read_mapping(
        self, node: yaml.Node, allowed_keys: AllowedKeys | None = None, merge_depth: int = 0
    ) -> dict[str, yaml.Node]:
        """Return the entries of `node` with merge keys (`<<`) applied. If `allowed_keys` is None, accept any key."""
        if not isinstance(node, yaml.MappingNode):
            raise make_yaml_error(node, "expected a mapping (keys and values) here")
        if (cache_key := (id(node), allowed_keys)) in self._mapping_cache:
            if (cached_entries := self._mapping_cache[cache_key]) is None:
                raise make_yaml_error(node, "this mapping merges itself")
            return cached_entries
        if merge_depth > _MAX_MERGE_DEPTH:
            raise make_yaml_error(node, f"this mapping ends a chain of over {_MAX_MERGE_DEPTH} merges")
        self._mapping_cache[cache_key] = None
        merged_entries: dict[str, yaml.Node] = {}
        explicit_entries: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise make_yaml_error(key, "a key must be plain text", "quote a value that starts with ${")
            if key.value == "<<" and not key.style:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged_entries = self.read_mapping(source, allowed_keys, merge_depth + 1) | merged_entries
            elif key.value in explicit_entries:
                raise make_yaml_error(key, f"the key {key.value!r} is repeated")
            elif allowed_keys and not allowed_keys.is_allowed(key.value):
                raise make_yaml_error(key, f"unknown key {key.value[:40]!r}", allowed_keys.hint)
            else:
                explicit_entries[key.value] = value
        result = self._mapping_cache[cache_key] = merged_entries | explicit_entries
        return result

    def read_string(self, node: yaml.Node) -> str:
        """Return the scalar `node`, with each `${NAME}` replaced by that environment variable."""
        if not isinstance(node, yaml.ScalarNode):
            raise make_yaml_error(node, "expected a single value here")

        def substitute_variable(match: re.Match[str]) -> str:
            if match[1] is None:
                return "${"
            if not match[2] or not match[1].isidentifier():
                raise make_yaml_error(node, "a variable must be written as ${NAME}", "write $${ for a literal ${")
            if not os.environ.get(match[1]):
                raise make_yaml_error(node, f"the variable {match[1]} is not set, or is empty")
            return os.environ[match[1]]

        return _VARIABLE.sub(substitute_variable, node.value)

    def read_string_list(self, node: yaml.Node) -> list[str]:
        """Return the strings in the sequence `node`. A scalar is read as a list of one."""
        return [self.read_string(item) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]

    def read_headers(self, node: yaml.Node) -> dict[str, str]:
        """Return the mapping `node` as HTTP headers, whose names must be unique ignoring case."""
        entries = self.read_mapping(node)
        if len({name.lower() for name in entries}) < len(entries):
            raise make_yaml_error(node, "a header is repeated")
        return {name: self.read_string(value) for name, value in entries.items()}

    def read_number(self, node: yaml.Node) -> float:
        """Return the scalar `node` as a non-negative number."""
        if not re.fullmatch(r"\d{1,15}(\.\d*)?([eE][-+]?\d{1,3})?", text := self.read_string(node)):
            raise make_yaml_error(node, "expected a number here, such as 10 or 0.5")
        return int(text) if text.isdecimal() else float(text)

    def read_boolean(self, node: yaml.Node) -> bool:
        """Return the scalar `node` as a boolean: true, yes, on, false, no or off, in any case."""
        if (value := _BOOLEANS.get(self.read_string(node).lower())) is None:
            raise make_yaml_error(node, "expected true or false here")
        return value

    def read_template(self, node: yaml.Node) -> str:
        """Return `node` as JSON text, preserving the digits of its numbers. A scalar is already JSON text."""
        if isinstance(node, yaml.ScalarNode):
            return self.read_string(node)
        return msgspec.json.encode(
            self.read_json(node, lambda plain: msgspec.Raw(to_json_literal(plain) or ""))
        ).decode()

    def read_json(self, root: yaml.Node, parse_literal: Callable[[str], Any]) -> Any:
        """Return `root` as a JSON value. `parse_literal` converts unquoted numbers, booleans and nulls."""
        value_counter = count()

        def convert_node(node: yaml.Node, depth: int) -> Any:
            if depth > _MAX_DEPTH or next(value_counter) > _MAX_VALUE_COUNT:
                raise make_yaml_error(root, "this value is too large, or nested too deep, to be a setting")
            if isinstance(node, yaml.MappingNode):
                if node.flow_style and len(node.value) == 1 and is_blank(node.value[0][1], [""]):
                    raise make_yaml_error(
                        node, "YAML reads this as a key with no value", 'quote a placeholder, as "{id}"'
                    )
                return {key: convert_node(value, depth + 1) for key, value in self.read_mapping(node).items()}
            if isinstance(node, yaml.SequenceNode):
                return [convert_node(item, depth + 1) for item in node.value]
            is_literal = isinstance(node, yaml.ScalarNode) and not node.style and to_json_literal(node.value)
            return parse_literal(node.value) if is_literal else self.read_string(node)

        return convert_node(root, 0)


def is_blank(node: yaml.Node, spellings: Collection[str] = _NULLS) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in spellings


def make_yaml_error(element: yaml.Node | yaml.Event, cause: str, hint: str | None = None) -> InvalidInput:
    return InvalidInput(cause, hint).with_line_number(element.start_mark.line + 1)  # type: ignore[union-attr]
