"""Parse and validate a user's description of an HMAC signature scheme.

A description has layouts, such as `t={timestamp},{signature}`, for the headers and the signed content. Validation
ensures that they are unambiguous: no value can be parsed as part of another.
"""

import re
from collections.abc import Mapping
from string import Formatter, ascii_letters, digits

import msgspec

from hookctl.core.endpoints.setting_values import check_header_name
from hookctl.core.errors import InvalidInput

TIME_PLACEHOLDERS = ("timestamp", "timestamp_ms")
LABEL_PLACEHOLDERS = ("id", "type")
CHOICES = {"hash": ("sha256", "sha1", "sha512"), "encoding": ("hex", "base64"), "key": ("text", "base64")}

_MAX_TEXT_LENGTH = 256
_MAX_HEADER_COUNT = 16
_BODY_PATH = re.compile(r"body(\.[^.\s{}]+){1,8}")
_WORD_CHARACTERS = ascii_letters + digits + "_-%"
# The characters that each value normally contains, which therefore cannot delimit it.
_ALPHABETS = {
    **dict.fromkeys(TIME_PLACEHOLDERS, digits),
    "id": _WORD_CHARACTERS,
    "type": _WORD_CHARACTERS + ".",
    "hex": digits + "abcdef",
    "base64": ascii_letters + digits + "+/=",
}


class SchemeDescription(msgspec.Struct, frozen=True, kw_only=True):
    content: str
    hash: str = "sha256"
    encoding: str = "hex"
    key: str = "text"
    signature: str = "{mac}"
    separator: str | None = None
    id: str | None = None
    headers: tuple[tuple[str, str], ...]


def parse_description(raw_description: object) -> SchemeDescription:
    """Check the keys and value types of `raw_description`. `validate_description` checks the layouts."""
    if not isinstance(raw_description, Mapping):
        raise InvalidInput("the scheme must be a name, or a mapping that describes it", field="scheme", key=())
    fields = {key: value for key, value in raw_description.items() if value is not None}
    for key in raw_description:
        if key not in SchemeDescription.__struct_fields__:
            raise make_description_error(
                (str(key)[:40],), "is an unknown key", f"use {', '.join(SchemeDescription.__struct_fields__)}"
            )
    for key in ("content", "headers"):
        if key not in fields:
            raise make_description_error((key,), "is missing")
    headers = fields.pop("headers")
    if not isinstance(headers, Mapping) or len(headers) > _MAX_HEADER_COUNT:
        raise make_description_error(("headers",), f"must map at most {_MAX_HEADER_COUNT} names to values")
    values_by_path: dict[tuple[str, ...], object] = {(key,): value for key, value in fields.items()}
    for name, value in headers.items():
        if not isinstance(name, str) or len(name) > _MAX_TEXT_LENGTH:
            raise make_description_error(("headers",), f"must have names of at most {_MAX_TEXT_LENGTH} characters")
        values_by_path["headers", name] = value
    for path, value in values_by_path.items():
        if value is None or value == "":
            raise make_description_error(path, "is empty", "give it a value, or omit it")
        if not isinstance(value, str):
            raise make_description_error(path, "must be text", "put it in quotes")
        if len(value) > _MAX_TEXT_LENGTH or re.search("[\ud800-\udfff]", value):
            raise make_description_error(path, f"must have at most {_MAX_TEXT_LENGTH} characters of valid Unicode")
    return SchemeDescription(**fields, headers=tuple(headers.items()))


def make_description_error(path: tuple[str, ...], cause: str, hint: str | None = None) -> InvalidInput:
    return InvalidInput(f"the scheme's `{'.'.join(path)}` {cause}", hint, field="scheme", key=path)


class Layout:
    """Splits a format string into placeholder `names` and the `literals` around them, of which there is one more."""

    def __init__(self, text: str) -> None:
        self.literals = [""]
        self.names = list[str]()
        for literal, name, spec, conversion in Formatter().parse(text):
            self.literals[-1] += literal
            if name is not None:
                self.names.append(name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else ""))
                self.literals.append("")
        escaped = [text.replace("%", "%%") for text in self.literals]
        self.format = "".join([escaped[0], *map("%({})b{}".format, self.names, escaped[1:], strict=True)]).encode()

    def parse_values(self, text: str) -> dict[str, str]:
        """Return the placeholder values in `text`, or an empty dict if it does not match. It never backtracks."""
        if not text.startswith(self.literals[0]) or not text.endswith(self.literals[-1]):
            return {}
        remainder = text[len(self.literals[0]) : len(text) - len(self.literals[-1])]
        values = []
        for delimiter in self.literals[1:-1]:
            value, separator, remainder = remainder.partition(delimiter)
            if not separator:
                return {}
            values.append(value)
        return dict(zip(self.names, [*values, remainder], strict=False))


def split_fields(header: str, separator: str | None) -> list[str]:
    """Split a `header` layout such as `t=...,v1=...` into its unordered fields. Any other layout is one field."""
    fields = [field.strip() for field in header.split(separator.strip() or separator)] if separator else []
    return fields if "{signature}" in fields else [header]


def validate_description(description: SchemeDescription) -> dict[str, set[str]]:
    """Validate `description`, and return the delimiters of `id` and `type`, which those values must not contain."""
    for key, choices in CHOICES.items():
        if getattr(description, key) not in choices:
            raise make_description_error((key,), f"must be {' or '.join(choices)}")
    content = _parse_layout(("content",), description.content, ("body", *LABEL_PLACEHOLDERS, *TIME_PLACEHOLDERS))
    if "body" not in content.names:
        raise make_description_error(("content",), "has no {body}, so anyone could change the body")
    if set(TIME_PLACEHOLDERS) <= set(content.names):  # only one is checked, so the other could absorb part of the body
        raise make_description_error(("content",), "signs the time twice", "keep {timestamp} or {timestamp_ms}")
    delimiters = _get_content_delimiters(content)
    header_placeholders = _check_headers(description, _check_signature(description), delimiters)
    if "signature" not in header_placeholders:
        raise make_description_error(("headers",), "has no header with {signature}")
    for name in content.names:
        if name != "body" and name not in header_placeholders:
            raise make_description_error(
                ("content",), f"signs {{{name}}}, which no header carries", "add it to a header"
            )
    if description.id and not _BODY_PATH.fullmatch(description.id):
        raise make_description_error(("id",), "must name a field of the body, such as body.id")
    if description.id and "id" in header_placeholders:
        raise make_description_error(("id",), "is not needed, since a header carries {id}", "remove one of them")
    return delimiters


def _get_content_delimiters(content: Layout) -> dict[str, set[str]]:
    """Return the delimiters of each label in `content`.

    Without a delimiter, bytes could be moved between the body and a label without changing the signature.
    """
    delimiters: dict[str, set[str]] = {name: set() for name in LABEL_PLACEHOLDERS}
    for index, name in enumerate(content.names):
        is_before_body = index < content.names.index("body")
        if name in LABEL_PLACEHOLDERS:
            # Compare bytes, because header values are decoded as Latin-1.
            label_delimiters = set(content.literals[index + is_before_body].encode().decode("latin-1")) - set(
                _ALPHABETS[name]
            )
            # An adjacent timestamp also delimits the label, because moving a digit makes the timestamp stale.
            if not label_delimiters and content.names[index + (1 if is_before_body else -1)] not in TIME_PLACEHOLDERS:
                raise make_description_error(
                    ("content",), f"has no delimiter for {{{name}}}", "add a delimiter, such as a colon"
                )
            delimiters[name] |= label_delimiters
    return delimiters


def _check_signature(description: SchemeDescription) -> str:
    """Validate `signature` and `separator`, and return the characters that a signature list can contain."""
    signature = _parse_layout(("signature",), description.signature, ("mac",))
    separator = description.separator or ""
    if not signature.names:
        raise make_description_error(("signature",), "has no {mac}")
    _check_header_text(("signature",), description.signature)
    _check_header_text(("separator",), f"<{separator}>")
    alphabet = _ALPHABETS[description.encoding] + "".join(signature.literals)
    if set(separator.strip() or separator) & set(alphabet + _WORD_CHARACTERS + "{}"):
        raise make_description_error(
            ("separator",), "has a brace, or a character that a signature or an id can have", "use , or ;"
        )
    return alphabet + separator


def _check_headers(
    description: SchemeDescription, signature_alphabet: str, delimiters: dict[str, set[str]]
) -> set[str]:
    """Validate the header layouts, add their delimiters to `delimiters`, and return their placeholder names."""
    header_placeholders = set[str]()
    seen_headers = set[str]()
    for header, text in description.headers:
        path = ("headers", header)
        try:
            check_header_name(header)
        except InvalidInput as error:
            raise make_description_error(path, f"cannot be used: {error.cause}") from None
        if header.lower() in seen_headers or header.lower().startswith("proxy-"):
            raise make_description_error(
                path,
                "is repeated"
                if header.lower() in seen_headers
                else "is a proxy header, which would not reach the receiver",
            )
        seen_headers.add(header.lower())
        _check_header_text(path, text)
        layout = _parse_layout(path, text, ("signature", *LABEL_PLACEHOLDERS, *TIME_PLACEHOLDERS))
        header_placeholders.update(layout.names)
        if len(fields := split_fields(text, description.separator)) > 1:
            _check_fields(path, fields, description)
            for name in set(layout.names) & set(LABEL_PLACEHOLDERS):
                delimiters[name] |= set(description.separator or "")
        for field_layout in map(Layout, fields):
            for name, next_literal in zip(field_layout.names[:-1], field_layout.literals[1:], strict=False):
                if not next_literal or next_literal[0] in _ALPHABETS.get(name, signature_alphabet):
                    raise make_description_error(
                        path, f"has no delimiter for {{{name}}}", "follow it with a delimiter such as ;"
                    )
                if name in LABEL_PLACEHOLDERS:
                    delimiters[name].add(next_literal[0])
    return header_placeholders


def _check_fields(path: tuple[str, ...], fields: list[str], description: SchemeDescription) -> None:
    """Check that each of `fields` can be identified by its prefix."""
    prefixes = [Layout(description.signature if field == "{signature}" else field).literals[0] for field in fields]
    for index, (field, prefix) in enumerate(zip(fields, prefixes, strict=True)):
        names = set(Layout(field).names) - {"signature"}
        if "type" in names and "." in (description.separator or ""):
            raise make_description_error(path, "has a value that the separator can be part of")
        # Only earlier fields can conflict, because the first field with a matching prefix is used.
        if names and any(prefix.startswith(other) or other.startswith(prefix) for other in prefixes[:index]):
            raise make_description_error(
                path,
                f"cannot distinguish {field} from an earlier field",
                "give each field a prefix, as in t={timestamp}",
            )


def _parse_layout(path: tuple[str, ...], text: str, allowed_names: tuple[str, ...]) -> Layout:
    try:
        layout = Layout(text)
    except ValueError:
        raise make_description_error(path, "has an unmatched brace", "write {{ or }} for a literal brace") from None
    for name in layout.names:
        if name not in allowed_names:
            raise make_description_error(
                path,
                f"cannot have {{{name}}}",
                f"use {', '.join(f'{{{allowed_name}}}' for allowed_name in allowed_names)}",
            )
        if layout.names.count(name) > 1:
            raise make_description_error(path, f"has {{{name}}} twice")
    return layout


def _check_header_text(path: tuple[str, ...], text: str) -> None:
    if not (text.isascii() and text.isprintable()) or text != text.strip():
        raise make_description_error(path, "must be printable ASCII, with no space at either end")
