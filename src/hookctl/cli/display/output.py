"""All terminal output. Control characters are escaped, so that untrusted text cannot control the terminal.

Rich is imported only for a terminal, and receives only `Text` objects, so nothing is parsed as markup.
"""

import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import NamedTuple

lazy import msgspec
lazy from rich.console import Console
lazy from rich.highlighter import JSONHighlighter
lazy from rich.text import Text

Styled = tuple[str, str]  # text, and its Rich style
Cell = str | Styled
Field = tuple[str, Cell | None]  # a label and a value; omitted if the value is None

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_CONTROL_CHARACTERS = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_ROWS_PER_BATCH = 500


_CHANGE_MARKERS = {"create": ("+", "green"), "update": ("~", "yellow"), "delete": ("-", "red")}


class Column[T](NamedTuple):
    title: str
    cell: Callable[[T], Cell]
    terminal_cell: Callable[[T], Cell] | None = None  # replaces `cell` on a terminal
    min_width: int | None = None  # 0 allows dropping the column; None forbids truncation


def escape_control_characters(text: str) -> str:
    if text.isprintable():  # several times faster than the regular expression
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def create_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def build_text(*cells: Cell) -> Text:
    return Text.assemble(
        *(
            (escape_control_characters(cell[0]), cell[1])
            if isinstance(cell, tuple)
            else escape_control_characters(cell)
            for cell in cells
        )
    )


def _get_plain_text(cell: Cell) -> str:
    return escape_control_characters(cell[0] if isinstance(cell, tuple) else cell)


def print_message(message: str, style: str = "") -> None:
    """Print `message` to stderr, in `style` on a terminal."""
    if style and sys.stderr.isatty():
        create_console(stderr=True).print(build_text((message, style)), soft_wrap=True)
    else:
        print_messages([message])


def print_messages(messages: Iterable[str]) -> None:
    """Print `messages` to stderr in one write, so that no other thread splits a line."""
    sys.stderr.write("".join([f"{escape_control_characters(message)}\n" for message in messages]))
    sys.stderr.flush()


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}", "yellow")


def print_line(*cells: Cell) -> None:
    if sys.stdout.isatty():
        create_console().print(build_text(*cells), soft_wrap=True)
    else:
        print("".join(map(_get_plain_text, cells)) + "\n", end="", flush=True)  # one write, as in `print_messages`


def print_wrapped(message: str, label: str = "") -> None:
    """Print `message` after `label` with a hanging indent. Lines are wrapped only on a terminal."""
    width = create_console().width if sys.stdout.isatty() else sys.maxsize
    for line in textwrap.wrap(escape_control_characters(message), max(width - len(label), 20), break_on_hyphens=False):
        print_line((label, "bold"), line)
        label = " " * len(label)


def print_fields(fields: Iterable[Field]) -> None:
    present_fields = [(label, value) for label, value in fields if value is not None]
    width = max(len(label) for label, _ in present_fields)
    for label, value in present_fields:
        print_line((label.ljust(width + 2), "dim"), value)


def print_body(body: bytes, *, indent: str = "", max_lines: int | None = None) -> None:
    """Print an untrusted `body`. On a terminal, indent and highlight JSON, preserving its numbers and key order."""
    if not sys.stdout.isatty():
        print_line(indent + body.decode(errors="backslashreplace"))
        return

    console = create_console()
    try:
        lines = msgspec.json.format(body, indent=2).split(b"\n")
        is_json = True
    except msgspec.DecodeError, RecursionError:
        lines = body.split(b"\n")
        is_json = False
    for line in lines[:max_lines]:
        line_text = build_text(indent + line[: 2000 if max_lines else None].decode(errors="backslashreplace"))
        console.print(JSONHighlighter()(line_text) if is_json and len(line_text) < 2000 else line_text, soft_wrap=True)
    if max_lines and len(lines) > max_lines:
        print_line((f"{indent}… {len(lines) - max_lines:,} more lines", "dim"))


def print_table[T](records: Iterable[T], columns: Sequence[Column[T]]) -> int:
    row_count = 0
    for rows in batched(records, _ROWS_PER_BATCH, strict=False):
        row_count += len(rows)
        if sys.stdout.isatty():
            console = create_console()
            console.print(*format_table(rows, columns, console.width), sep="\n", soft_wrap=True)
        else:
            print("\n".join("\t".join([_get_plain_text(column.cell(row)) for column in columns]) for row in rows))
    return row_count


def format_table[T](rows: Sequence[T], columns: Sequence[Column[T]], width: int) -> list[Text]:
    """Return a header line and one line per row. To fit `width`, truncate columns and drop them from the right."""
    cells = [
        [
            build_text((column.title.upper(), "dim")),
            *(build_text((column.terminal_cell or column.cell)(row)) for row in rows),
        ]
        for column in columns
    ]
    widths = {index: max(cell.cell_len for cell in column) for index, column in enumerate(cells)}
    min_widths = {index: min(widths[index], column.min_width or widths[index]) for index, column in enumerate(columns)}
    for index in reversed(range(len(columns))):
        if columns[index].min_width == 0 and sum(min_widths[kept_index] + 2 for kept_index in widths) - 2 > width:
            del widths[index]
    for _ in range(sum(widths.values()) + 2 * len(widths) - 2 - width):
        widest = max(widths, key=lambda index: widths[index] - min_widths[index])
        widths[widest] = max(widths[widest] - 1, min_widths[widest])
    for index, column_width in widths.items():
        for cell in cells[index]:
            cell.truncate(column_width, overflow="ellipsis", pad=index != max(widths))
    return [build_text("  ").join(line) for line in zip(*(cells[index] for index in widths), strict=True)]


def print_json(value: object) -> None:
    _write_json(_encode_json(value, pretty=sys.stdout.isatty()) + b"\n")


def print_json_lines(values: Iterable[object], *, stderr: bool = False) -> None:
    _write_json(msgspec.json.Encoder().encode_lines(values), stderr=stderr)


def print_json_array(records: Iterable[object]) -> int:
    row_count = 0
    pretty = sys.stdout.isatty()
    for rows in batched(records, _ROWS_PER_BATCH, strict=False):
        _write_json((b",\n" if row_count else b"[") + b",\n".join([_encode_json(row, pretty=pretty) for row in rows]))
        row_count += len(rows)
    _write_json(b"]\n" if row_count else b"[]\n")
    return row_count


def _encode_json(value: object, *, pretty: bool) -> bytes:
    encoded = msgspec.json.encode(value)
    return msgspec.json.format(encoded, indent=2) if pretty else encoded


def _write_json(encoded: bytes, *, stderr: bool = False) -> None:
    """Write `encoded` JSON as UTF-8, regardless of the locale."""
    stream = sys.stderr if stderr else sys.stdout
    if not encoded.isascii():  # JSON allows some control characters, and even piped output may reach a terminal
        encoded = _JSON_CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded.decode()).encode()
    stream.flush()
    stream.buffer.write(encoded)
    stream.buffer.flush()


def print_change(action: str, name: str, note: str) -> None:
    marker, style = _CHANGE_MARKERS[action]
    print_line((f"{marker} {name}", style), note)


def print_change_counts(actions: Sequence[str], *, dry_run: bool) -> None:
    counts = [f"{actions.count(action):,} {f'to {action}' if dry_run else f'{action}d'}" for action in _CHANGE_MARKERS]
    print_line(f"{', '.join(counts)}, {actions.count('unchanged'):,} unchanged.")
