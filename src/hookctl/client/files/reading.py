"""Read input files and streams, with a size limit and encoding detection."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import IO, Any, TextIO

from hookctl.core.errors import TooLarge, make_read_error
from hookctl.core.paths import expand_path

_BUFFER_BYTES = 64 * 1024

File = str | os.PathLike[str] | IO[bytes]


def read_file(file: File, max_bytes: int) -> bytes:
    """Return the content of `file`, a path or a binary stream. Raise `TooLarge` if it exceeds `max_bytes`."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the input"
    try:
        with expand_path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as source:
            content = source.read(max_bytes + 1)
    except OSError as error:
        raise make_read_error(name, error) from None
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise TooLarge(f"{name} is over the limit of {limit}")
    return content


def open_text(source: IO[bytes], errors: str = "strict") -> TextIO:
    """Open `source` as UTF-8, UTF-16 or UTF-32 text, without its byte order mark and without newline translation.

    `source` need not be seekable, and is not closed with the result. `errors` is the codec's error handler.
    """
    prefix = source.read(4)
    chunks = chain([prefix], iter(partial(source.read, _BUFFER_BYTES), b""))
    return io.TextIOWrapper(open_chunks(chunks), json.detect_encoding(prefix), errors, newline="")


def open_chunks(chunks: Iterator[bytes]) -> io.BufferedReader[Any]:
    """Return a binary stream that reads from `chunks`. An empty chunk ends the stream."""
    return io.BufferedReader(_ChunkStream(chunks), _BUFFER_BYTES)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current_chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if byte_count := self._current_chunk.readinto(buffer):
            return byte_count
        self._current_chunk = io.BytesIO(next(self._chunks, b""))
        return self._current_chunk.readinto(buffer)
