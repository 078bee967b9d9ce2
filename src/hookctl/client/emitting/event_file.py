"""Stream events from a file in JSON Lines format or containing one JSON array, in constant memory."""

import codecs
import json
import re
import time
from collections.abc import Iterator
from itertools import chain
from typing import IO, Annotated, TextIO

import msgspec

from hookctl.client.files.reading import open_chunks, open_text
from hookctl.core.errors import ErrorLocation, HookctlError, InvalidInput, UsageError
from hookctl.core.events import payload
from hookctl.core.events.event import ValidatedEvent, parse_event
from hookctl.core.times import Clock

_DEFAULT_CHUNK_SIZE = 1024 * 1024
_WHITESPACE = re.compile(r"[ \t\r\n]*")
_FIELDS_HINT = "an event has the fields type, data, account, resource, key and at"


class NewEvent(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str
    data: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"{}"))
    account: str | None = None
    resource: str | None = None
    key: str | None = None
    at: Annotated[str, msgspec.Meta(description="When it happened, in RFC 3339; now by default.")] | None = None


_decode_event = msgspec.json.Decoder(NewEvent).decode
_skip_value = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


def read_events(
    file: IO[bytes], account: str | None = None, clock: Clock = time.time, chunk_size: int = _DEFAULT_CHUNK_SIZE
) -> Iterator[ValidatedEvent]:
    """Yield the events in `file`, reading `chunk_size` bytes at a time. `account` is the default account.

    Raise `InvalidInput`, with the line number, at the first invalid event.
    """
    stream = open_text(file)
    # UTF-8 is not decoded here, so that an invalid byte is reported with its line number.
    file = stream.buffer if stream.encoding.startswith("utf-8") else open_chunks(_transcode_to_utf8(stream, chunk_size))
    first_chunk = file.read(chunk_size).removeprefix(codecs.BOM_UTF8)
    is_array = first_chunk.lstrip().startswith(b"[")
    for line, text in (
        _JsonArraySplitter(first_chunk, file, chunk_size) if is_array else _split_lines(first_chunk, file)
    ):
        location = ErrorLocation("line", line)
        try:
            yield _parse_event_json(text, account, location, clock)
        except UsageError as error:  # the file is invalid, not the command's arguments
            raise InvalidInput(error.cause, error.hint).with_location(location) from None
        except HookctlError as error:
            raise error.with_location(location) from None


def _parse_event_json(
    text: bytes, account: str | None = None, location: ErrorLocation | None = None, clock: Clock = time.time
) -> ValidatedEvent:
    """Parse and validate the JSON event `text`. `account` is the default account. Raise `InvalidInput` if invalid."""
    if len(text) > payload.MAX_TEXT_BYTES:
        raise payload.make_size_error()
    try:
        event = _decode_event(text.decode())
    except RecursionError:
        raise payload.make_depth_error() from None
    except UnicodeDecodeError:
        raise payload.make_encoding_error() from None
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error).replace("`$.", "`"), _FIELDS_HINT) from None
    except msgspec.DecodeError as error:
        raise _make_json_error(payload.locate_json_error(error, text)[0]) from None
    account = account if event.account is None else event.account
    return parse_event(clock, location, event.type, event.data, account, event.resource, event.key, event.at)


def _make_json_error(description: str) -> InvalidInput:
    return InvalidInput(
        f"not valid JSON: {description}", f"write one event per line, or one array; {payload.STRICT_JSON_HINT}"
    )


def _split_lines(first_chunk: bytes, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    def read_line() -> bytes:
        return file.readline(payload.MAX_TEXT_BYTES + 1)

    first_lines = (first_chunk + read_line()).removesuffix(b"\n").split(b"\n")
    for line_number, line in enumerate(chain(first_lines, iter(read_line, b"")), 1):
        # Concatenated files have a byte order mark at the start of each part.
        if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
            yield line_number, line


def _transcode_to_utf8(stream: TextIO, chunk_size: int) -> Iterator[bytes]:
    try:
        while text := stream.read(chunk_size):
            yield text.encode()
    except UnicodeDecodeError as error:
        cause = f"the file starts as {stream.encoding.upper()}, but is not valid: {error.reason}"
        raise InvalidInput(cause, "save it as UTF-8") from None


class _JsonArraySplitter:
    """Splits a JSON array into (line number, element bytes). The buffer is Latin-1, which round-trips every byte."""

    def __init__(self, first_chunk: bytes, file: IO[bytes], chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._buffer = first_chunk.decode("latin-1")
        self._file = file
        self._offset = 0
        self._line_number = 1

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        self._consume_delimiter("[")
        delimiter = self._consume_delimiter("]") if self._peek_character() == "]" else ","
        while delimiter == ",":
            self._peek_character()
            yield self._line_number, self._read_element()
            delimiter = self._consume_delimiter(",]")
        if self._peek_character():
            raise self._make_syntax_error("there is more text after the array", self._offset)

    def _read_element(self) -> bytes:
        while True:
            try:
                return self._advance_to(_skip_value(self._buffer, self._offset)[1]).encode("latin-1")
            except RecursionError:
                raise payload.make_depth_error().with_line_number(self._line_number) from None
            except json.JSONDecodeError as error:
                syntax_error = self._make_syntax_error(error.msg.removesuffix(" at").lower(), error.pos)
                is_truncated = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if is_truncated and len(self._buffer) - self._offset > payload.MAX_TEXT_BYTES:
                    raise payload.make_size_error().with_line_number(self._line_number) from None
                if not is_truncated or not self._fill_buffer():
                    raise syntax_error from None

    def _make_syntax_error(self, description: str, offset: int) -> HookctlError:
        line = self._line_number + self._buffer.count("\n", self._offset, offset)
        return _make_json_error(
            description + payload.quote_context(self._buffer.encode("latin-1"), offset)
        ).with_line_number(line)

    def _consume_delimiter(self, delimiters: str) -> str:
        if not (delimiter := self._peek_character()) or delimiter not in delimiters:
            raise self._make_syntax_error(f"expected {' or '.join(map(repr, delimiters))}", self._offset)
        return self._advance_to(self._offset + 1)

    def _peek_character(self) -> str:
        """Skip white space and return the next character, or an empty string at the end of the file."""
        while True:
            self._advance_to(_WHITESPACE.match(self._buffer, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _advance_to(self, end_offset: int) -> str:
        consumed_text = self._buffer[self._offset : end_offset]
        self._offset = end_offset
        self._line_number += consumed_text.count("\n")
        return consumed_text

    def _fill_buffer(self) -> bool:
        chunk = self._file.read(max(self._chunk_size, len(self._buffer) - self._offset))
        self._buffer = self._buffer[self._offset :] + chunk.decode("latin-1")
        self._offset = 0
        return bool(chunk)
