"""Zeroing of the unused bytes in a SQLite file, following https://sqlite.org/fileformat.html.

`secure_delete` misses data that was deleted while it was off, and the copies left when cells move between pages.
No byte that SQLite reads is changed, so concurrent readers and crashes are safe.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = _TREE_PAGES = 2, 5, 10, 13
_LOCK_BYTE = 2**30  # its page is never used
# Any other page in use starts with a page number. Below this limit, its first byte is never a B-tree page type.
_MAX_PAGE_COUNT = 2**25


class Freelist:
    """Caches the freelist's leaf pages between transactions, so that only changed trunk pages are decoded again."""

    def __init__(self) -> None:
        self.is_leaf = bytearray()  # by page number
        self._leaves_by_trunk: dict[int, bytes] = {}

    def update(self, leaves_by_trunk: dict[int, bytes], page_count: int) -> None:
        self.is_leaf.resize(max(len(self.is_leaf), page_count + 1))
        # Cleared first, because a leaf may have moved from one trunk to another.
        self._mark_changed(self._leaves_by_trunk, leaves_by_trunk, is_leaf=False)
        self._mark_changed(leaves_by_trunk, self._leaves_by_trunk, is_leaf=True)
        self._leaves_by_trunk = leaves_by_trunk

    def _mark_changed(self, trunks: dict[int, bytes], other_trunks: dict[int, bytes], *, is_leaf: bool) -> None:
        for trunk, leaves in trunks.items():
            if other_trunks.get(trunk) != leaves:
                for page_number in struct.unpack(f">{len(leaves) // 4}I", leaves):
                    self.is_leaf[page_number] = is_leaf


class PageScrubber:
    def __init__(self, file: BinaryIO) -> None:
        """Read the header of `file`, which must be unbuffered, fully checkpointed and write-locked while in use."""
        self._file = file
        file.seek(0)
        page_size, reserved, self.page_count, self._first_trunk, auto_vacuum = struct.unpack(
            ">16xH2xB7xII16xI", file.read(56)
        )
        self._page_size = 65536 if page_size == 1 else page_size
        self.is_supported = not reserved and not auto_vacuum and self.page_count < _MAX_PAGE_COUNT

    def scrub_pages(self, page_numbers: range, freelist: Freelist) -> Iterator[int]:
        """Scrub and yield each of `page_numbers`. `freelist` must have been updated under the current lock."""
        for page_number in page_numbers:
            if freelist.is_leaf[page_number]:
                self._zero_range(page_number, self._read_page(page_number), 0, self._page_size)
            elif (
                page_number != _LOCK_BYTE // self._page_size + 1
                and (page := self._read_page(page_number))[0] in _TREE_PAGES
            ):
                self._scrub_tree_page(page_number, page)
            yield page_number

    def scrub_trunks(self) -> dict[int, bytes]:
        """Scrub the freelist's trunk pages, and return the packed leaf page numbers of each.

        Each transaction scrubs all of them, since one could be reused before the scan reaches it.
        """
        leaves_by_trunk = {}
        trunk = self._first_trunk
        while trunk:
            page = self._read_page(trunk)
            next_pointer, count = struct.unpack_from(">II", page)
            leaves_by_trunk[trunk] = page[8 : 8 + 4 * count]
            self._zero_range(trunk, page, 8 + 4 * count, self._page_size)
            trunk = next_pointer
        return leaves_by_trunk

    def _scrub_tree_page(self, page_number: int, page: bytes) -> None:
        page_type, freeblock, count, content_offset = struct.unpack_from(">BHHH", page)
        header, pointer_bytes = (8, 0) if page_type in (_INDEX_LEAF, _TABLE_LEAF) else (12, 4)
        self._zero_range(page_number, page, header + 2 * count, content_offset or 65536)
        while freeblock:
            next_pointer, block_size = struct.unpack_from(">HH", page, freeblock)
            self._zero_range(page_number, page, freeblock + 4, freeblock + block_size)
            freeblock = next_pointer if next_pointer > freeblock else 0
        if page_type != _TABLE_INTERIOR:
            for cell_offset in struct.unpack_from(f">{count}H", page, header):
                # A payload length with a lower first byte is too small to overflow any page.
                if page[cell_offset + pointer_bytes] > 100:
                    self._scrub_overflow(page, cell_offset + pointer_bytes, is_table_leaf=page_type == _TABLE_LEAF)

    def _scrub_overflow(self, page: bytes, cell_offset: int, *, is_table_leaf: bool) -> None:
        """Zero the unused end of the last overflow page of the cell at `cell_offset`, if it has one."""
        length, start = _decode_varint(page, cell_offset)
        max_local_bytes = self._page_size - 35 if is_table_leaf else (self._page_size - 12) * 64 // 255 - 23
        if length <= max_local_bytes:
            return
        if is_table_leaf:
            _, start = _decode_varint(page, start)  # the rowid
        min_local_bytes = (self._page_size - 12) * 32 // 255 - 23
        overflow_page_bytes = self._page_size - 4
        if min_local_bytes + (length - min_local_bytes) % overflow_page_bytes <= max_local_bytes:
            return  # the cell's local payload is sized so that its last overflow page is full
        page_number = int.from_bytes(page[start + min_local_bytes : start + min_local_bytes + 4])
        remaining_bytes = length - min_local_bytes
        while remaining_bytes > overflow_page_bytes:
            page_number = int.from_bytes(self._read_page(page_number)[:4])
            remaining_bytes -= overflow_page_bytes
        self._zero_range(page_number, self._read_page(page_number), 4 + remaining_bytes, self._page_size)

    def _read_page(self, page_number: int) -> bytes:
        self._file.seek((page_number - 1) * self._page_size)
        return self._file.read(self._page_size)

    def _zero_range(self, page_number: int, page: bytes, start: int, end: int) -> None:
        if (unused := page[start:end]) != (zeros := bytes(len(unused))):
            self._file.seek((page_number - 1) * self._page_size + start)
            self._file.write(zeros)


def _decode_varint(page: bytes, offset: int) -> tuple[int, int]:
    """Decode the varint at `offset`, and return its value and its end offset."""
    value = 0
    for end in range(offset, offset + 8):
        value = value << 7 | page[end] & 127
        if page[end] < 128:
            return value, end + 1
    return value << 8 | page[offset + 8], offset + 9
