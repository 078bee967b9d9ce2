"""Render body templates: JSON whose strings reference envelope fields. Values are copied as bytes, without decoding."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import msgspec

from hookctl.core.errors import InvalidInput, TooLarge
from hookctl.core.events import payload
from hookctl.core.events.event import Envelope

MAX_BODY_BYTES = 5 * 1024 * 1024
MAX_PLACEHOLDERS = 100
MAX_PATH_LENGTH = 8

_ENVELOPE_FIELDS = Envelope.__struct_fields__
_STRING = re.compile(rb"(%b:?)" % payload.STRING.pattern)  # an object key is matched together with its colon
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_PLACEHOLDER = re.compile(r'\{[^."\\\x00-\x1f]+(?:\.[^."\\\x00-\x1f]+)*\}')
_INDEX = re.compile(r"0|-?[1-9][0-9]{0,8}")
_SUBSCRIPT = re.compile(rf"\[({_INDEX.pattern})\](?=[.\[]|$)")
# JSONPath wildcards, filters, quoted keys and slices. Other brackets are part of a key, as in `user[name]`.
_UNSUPPORTED_SUBSCRIPT = re.compile(r"\[(?:[*?']|[-+0-9:, ]+\])")
_BRACES_HINT = "name a field as {data.total}, and write {{ or }} for a literal brace"
_PLACEHOLDER_COST_BYTES = 256  # filling one placeholder takes as long as sending this many bytes
_MAX_SMALL_OBJECT_BYTES = 4096
_MAX_PREFIX_LENGTH = 32  # array elements that are decoded without the rest of the array
_QUOTE, _BRACE, _BRACKET = b'"{['
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode

type _JsonValue = bytes | msgspec.Raw


class _TemplateField:
    """Represents a field on the path of a placeholder. `value_slots` and `text_slots` index the template's parts."""

    def __init__(self) -> None:
        self.value_slots: list[int] = []
        self.text_slots: list[int] = []
        self.members: dict[str, _TemplateField] = {}
        self.indexes: dict[str, int] = {}  # the names in `members` that also select an array element

    def count_copies(self) -> int:
        """Return the maximum number of times that one byte is read or written. Escaping can double a byte."""
        member_copies = 1 + max(member.count_copies() for member in self.members.values()) if self.members else 0
        if any(index < 0 for index in self.indexes.values()):
            member_copies *= 2  # a negative and a non-negative index can select the same element
        return len(self.value_slots) + 2 * len(self.text_slots) + member_copies

    def fill_slots(self, parts: list[_JsonValue], value: _JsonValue) -> None:
        """Write the members of `value` to their slots in `parts`, decoding each container only once."""
        children = self._decode_children(value)
        for name, field in self.members.items():
            if (member := children.get(name)) is None:
                continue
            for slot in field.value_slots:
                parts[slot] = member
            if field.text_slots:
                text = _escape_value(bytes(member))
                for slot in field.text_slots:
                    parts[slot] = text
            if field.members:
                field.fill_slots(parts, member)

    def _decode_children(self, value: _JsonValue) -> dict[str, Any]:
        first_byte = memoryview(value)[0]
        if first_byte == _BRACE:
            return _decode_members(value) if len(value) <= _MAX_SMALL_OBJECT_BYTES else self._select_members(value)
        return _select_elements(value, self.indexes) if first_byte == _BRACKET and self.indexes else {}

    def _select_members(self, value: _JsonValue) -> dict[str, Any]:
        """Decode only the referenced members of `value`, which may have half a million members."""
        return dict(zip(self.members, msgspec.structs.astuple(self._member_decoder.decode(value)), strict=True))

    @cached_property
    def _member_decoder(self) -> msgspec.json.Decoder[Any]:
        renamed = {f"member{index}": name for index, name in enumerate(self.members)}
        fields = [(field, msgspec.Raw, None) for field in renamed]
        return msgspec.json.Decoder(msgspec.defstruct("Members", fields, rename=renamed))


class BodyTemplate:
    def __init__(self, text: bytes) -> None:
        """Compile `text`, which must be valid, compact JSON. Raises `InvalidInput` for an invalid placeholder."""
        self.paths: dict[str, list[tuple[str, ...]]] = {}  # the result of `parse_paths` for each placeholder
        self._parts: list[_JsonValue] = []
        self._envelope = _TemplateField()
        self._placeholder_count = 0
        self._literal = bytearray()
        for token in _STRING.split(text):
            if token.endswith(b'"') and (b"{" in token or b"}" in token):
                self._add_string(token)
            else:
                self._literal += token
        self._parts.append(bytes(self._literal))
        self._fixed_cost = len(text) + self._placeholder_count * _PLACEHOLDER_COST_BYTES
        self._copy_count = self._envelope.count_copies()

    def estimate_size(self, envelope_size: int) -> int:
        """Return an upper bound on the rendered size in bytes for an envelope of `envelope_size` bytes."""
        return min(self._fixed_cost + self._copy_count * envelope_size, MAX_BODY_BYTES)

    def render_body(self, envelope: bytes) -> bytes:
        """Return the request body for `envelope`. Raises `TooLarge` if it exceeds `MAX_BODY_BYTES`."""
        parts = self._parts.copy()
        self._envelope.fill_slots(parts, envelope)
        if (size := sum(map(len, parts))) > MAX_BODY_BYTES:
            cause = f"the body template would render {size:,} bytes for this event, over the limit of 5 MiB"
            raise TooLarge(cause, "fix the template, and replay the delivery")
        return b"".join(parts)

    def check_subscripts(self) -> None:
        """Raise `InvalidInput` for an unsupported subscript. Call it only on save, so that stored templates load."""
        for placeholder in self.paths:
            if _UNSUPPORTED_SUBSCRIPT.search(_SUBSCRIPT.sub("", placeholder[1:-1])):
                cause = f"the subscript in {placeholder[:60]!r} is not an array index"
                raise InvalidInput(cause, "select one element, as in {data.items[0].sku} or {data.items[-1].sku}")

    def _add_string(self, token: bytes) -> None:
        segments = list(filter(None, _BRACES.split(msgspec.json.decode(token))))
        if len(segments) == 1 and _is_placeholder(segments[0]):
            part_index = self._add_slot(b"null")
            for field in self._add_fields(segments[0]):
                field.value_slots.append(part_index)
            return
        self._literal += b'"'
        for segment in segments:
            if _is_placeholder(segment):
                part_index = self._add_slot(b"")
                for field in self._add_fields(segment):
                    field.text_slots.append(part_index)
            else:
                self._literal += msgspec.json.encode(segment[0] if segment in ("{{", "}}") else segment)[1:-1]
        self._literal += b'"'

    def _add_slot(self, default: bytes) -> int:
        self._placeholder_count += 1
        if self._placeholder_count > MAX_PLACEHOLDERS:
            raise InvalidInput(f"the template is over the limit of {MAX_PLACEHOLDERS} placeholders")
        self._parts += [bytes(self._literal), default]
        self._literal.clear()
        return len(self._parts) - 1

    def _add_fields(self, placeholder: str) -> Iterator[_TemplateField]:
        self.paths[placeholder] = parse_paths(placeholder)
        for path in self.paths[placeholder]:
            field = self._envelope
            for name in path:
                if _INDEX.fullmatch(name):
                    field.indexes[name] = int(name)
                field = field.members.setdefault(name, _TemplateField())
            yield field


def parse_paths(placeholder: str) -> list[tuple[str, ...]]:
    """Return the envelope paths that `placeholder` can select. Of those that exist in an event, the last is used.

    `{data.items[0]}` gives `("data", "items", "0")`, and then `("data", "items[0]")` for a key with that exact name.
    A name that is an integer selects an array element or an object member.
    """
    quoted = repr(placeholder[:60])
    if not _PLACEHOLDER.fullmatch(placeholder):
        raise InvalidInput(f"the template has {quoted}, which is not a placeholder", _BRACES_HINT)
    literal_path = tuple(placeholder[1:-1].split("."))
    dotted_text, subscript_count = _SUBSCRIPT.subn(r".\1", placeholder[1:-1])
    path = tuple(filter(None, dotted_text.split(".")))
    if path[0] not in _ENVELOPE_FIELDS or (len(path) > 1 and path[0] != "data"):
        raise InvalidInput(f"the envelope has no field {quoted}", f"use {', '.join(_ENVELOPE_FIELDS)} or data.NAME")
    if max(len(literal_path), subscript_count) > MAX_PATH_LENGTH:
        raise InvalidInput(f"the path {quoted} is over the limit of {MAX_PATH_LENGTH} names or subscripts")
    return [path, literal_path] if subscript_count else [path]


def _is_placeholder(segment: str) -> bool:
    return segment[0] in "{}" and segment not in ("{{", "}}")


def _escape_value(value: bytes) -> bytes:
    """Escape `value` for use inside a JSON string.

    A string is already escaped, and compact JSON has no control characters.
    """
    if value[0] == _QUOTE:
        return value[1:-1]
    return b"" if value == b"null" else value.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def _select_elements(array: _JsonValue, indexes: dict[str, int]) -> dict[str, Any]:
    """Return the elements at `indexes`, by name. Low indexes skip the rest of `array`, which may have 2 million."""
    if all(0 <= index < _MAX_PREFIX_LENGTH for index in indexes.values()):
        elements: Sequence[Any] = msgspec.structs.astuple(_build_prefix_decoder().decode(array))
    else:
        elements = _decode_elements(array)
    return {name: elements[index] for name, index in indexes.items() if -len(elements) <= index < len(elements)}


@cache
def _build_prefix_decoder() -> msgspec.json.Decoder[Any]:
    fields = [(f"element{index}", msgspec.Raw, None) for index in range(_MAX_PREFIX_LENGTH)]
    return msgspec.json.Decoder(msgspec.defstruct("ArrayPrefix", fields, array_like=True))
