"""A temporary file of chunks, so that an import uses constant memory and its transaction never waits for input."""

import tempfile
from collections.abc import Callable, Iterable, Iterator

from hookctl.core.errors import StoreUnavailable

_MAX_MEMORY_BYTES = 4 * 1024 * 1024


class Spool[T]:
    def __init__(self, encode: Callable[[T], bytes], decode: Callable[[bytes], T]) -> None:
        self._encode = encode
        self._decode = decode
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._sizes: list[int] = []

    def write_chunks(self, chunks: Iterable[T]) -> None:
        """Replace the contents with `chunks`."""
        self._file.seek(0)
        self._sizes = [self._write(self._encode(chunk)) for chunk in chunks]

    def __iter__(self) -> Iterator[T]:
        """Iterate from the first chunk. Only one iterator may be active at a time."""
        self._file.seek(0)
        return (self._decode(self._file.read(size)) for size in self._sizes)

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> int:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            cause = f"cannot write the events to a temporary file in {tempfile.gettempdir()}: {error.strerror}"
            raise StoreUnavailable(cause, "free disk space there, or set TMPDIR to another directory") from None
        return len(data)
