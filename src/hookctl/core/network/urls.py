"""Validation and parsing of endpoint URLs, and masking of the credentials in them."""

import base64
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urlsplit

lazy import idna

from hookctl.core.errors import InvalidInput
from hookctl.core.network import addresses

MASK = "***"
MAX_URL_BYTES = 8192

_HOST = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_DOTTED_NUMBERS = re.compile(r"(?:(?:\d+|0x[0-9a-f]*)(?:\.|$)){1,4}")  # non-canonical IPv4, such as 127.1
_DEFAULT_PORTS = {"http": 80, "https": 443}
_URL_COMPONENTS = re.compile(r"(?:([^/?#]*//)([^/?#]*@)?([^/?#]*))?([^?#]*)(\??)([^#]*)")
_SEGMENT = re.compile(r"([/;]?)([^/;]*)")
_ZAPIER = re.compile(r"/hooks/(?:catch|standard)/\d+/")  # the next segment is a token too short to detect

# Token detection.
_MIN_TOKEN_LENGTH = 12
_WINDOW_LENGTH = 16  # a sliding window, so that words next to a token do not prevent its detection
_MIN_RARE_BIGRAMS = 4

# The letters that rarely follow each letter in a word. This covers about half of all bigrams.
_RARE_SUCCESSORS = {
    "a": "ahjoq", "b": "bcdfghjkmnpqtvwxz", "c": "bdfgjmnpqsvwxz", "d": "bcfghjkmnpqtvwxz", "e": "hjkz",
    "f": "bcdghjkmnpqsvwxz", "g": "bcdfjkmpqtvwxyz", "h": "bcdfghjklmnpqsvwxz", "i": "hijquwy",
    "j": "bcdfghijklmnpqrtvwxyz", "k": "bcdfghjklmnpqrtuvwxyz", "l": "bcghjkmnpqrvwxz", "m": "cdfghjklnqrtvwxyz",
    "n": "bhjmpqrwxz", "o": "hjqyz", "p": "bcfgjkmnqvwxz", "q": "abcdefghijklmnopqrstvwxyz", "r": "bhjqwxz",
    "s": "bdfgjnqrvxz", "t": "bdfgjkmnqvxz", "u": "hjkoquvwxyz", "v": "bcdfghjklmnpqrstuvwxyz",
    "w": "bcdfgjklmpqtuvwxyz", "x": "abdfghjklmnoqrsuvwxyz", "y": "abcdfghjkqruvwxyz", "z": "bcdfghjklmnpqrstuvwxyz",
}  # fmt: skip
_RARE_BIGRAM = re.compile(
    r"(?=[A-Za-z][0-9]|[0-9][A-Za-z]|[0-9]{5}|[a-z][A-Z](?![a-z]{2})|[!#$%&*+^~\ufffd]"
    rf"|(?![a-z][A-Z])(?i:{'|'.join(f'{first}[{successors}]' for first, successors in _RARE_SUCCESSORS.items())}))"
)
_HEX = re.compile(r"(?:[0-9a-f]{4}-?){4}", re.IGNORECASE)

type _UrlPart = tuple[str, bool]  # a substring of a URL, and whether it is masked


class Url(NamedTuple):
    scheme: str
    host: str  # ASCII, lower case, without brackets
    port: int
    target: str  # the path and query verbatim, except that non-ASCII characters are percent-encoded
    authorization: str | None

    @property
    def origin(self) -> str:
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{bracket_host(self.host)}{port}"


def bracket_host(host: str) -> str:
    """Return `host` as it is written before a port: an IPv6 address in brackets."""
    return f"[{host}]" if ":" in host else host


def parse_url(url: str) -> Url:
    """Parse `url`, or raise InvalidInput.

    Errors never quote `url`, because a malformed URL cannot be masked reliably.
    """
    if " " in url or "\\" in url or not url.isprintable():
        raise InvalidInput("the URL has a space, a backslash or a control character", "percent-encode it")
    if len(url.encode()) > MAX_URL_BYTES:
        raise InvalidInput("the URL is over the limit of 8 KiB")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        hint = "a port is 1 to 65535; percent-encode any # / ? or @ in a password"
        raise InvalidInput("the URL has an invalid host or port", hint) from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise InvalidInput("the URL must start with http:// or https://")
    if port == 0:
        raise InvalidInput("the URL has the port 0", "a port is 1 to 65535")
    target = (parts.path or "/") + (f"?{parts.query}" if "?" in url.partition("#")[0] else "")
    return Url(
        parts.scheme,
        _encode_host(parts.hostname or ""),
        port or _DEFAULT_PORTS[parts.scheme],
        target if target.isascii() else quote(target, safe=bytes(range(0x21, 0x7F))),
        _build_basic_authorization(parts),
    )


def parse_input_url(url: str) -> Url:
    """Parse a user-supplied `url`, and reject common typos.

    `parse_url` accepts those, so that stored URLs still load.
    """
    parsed_url = parse_url(url)
    _, _, authority, path, _, _ = _split_url(url)
    if authority.lower().removesuffix(":") in _DEFAULT_PORTS or (authority.endswith(":") and path.startswith("//")):
        raise InvalidInput("the URL has a second scheme where its host should be", "write http:// or https:// once")
    return parsed_url


def append_query(url: str, query: str) -> str:
    return url + ("&" if "?" in url else "?") + query if query else url


def mask_url(url: str) -> str:
    """Mask the password, every query value and anything that resembles a token. `url` may also be only a path."""
    return "".join(MASK if is_masked else text for text, is_masked in _classify_url_parts(url))


def mask_path(url: str) -> str:
    """Mask `url` as `mask_url` does, and also its entire path and user name. The result cannot be unmasked."""
    start, userinfo, host, path, question_mark, query = _split_url(mask_url(url))
    masked_path = path if path in ("", "/") else f"/{MASK}"
    return start + (userinfo and f"{MASK}@") + host + masked_path + question_mark + query


def get_path_values(url: str) -> list[str]:
    """Return the values that only `mask_path` masks: the user name and each path segment, both raw and decoded."""
    _, userinfo, _, path, _, _ = _split_url(url)
    segments = [userinfo.partition(":")[0], *re.split(r"[/;]", path)]
    return [text for segment in segments for text in (segment, unquote(segment))]


def extract_credentials(url: str) -> list[str]:
    """Return the values that `mask_url` masks, as they are written in `url`."""
    return [text for text, is_masked in _classify_url_parts(url) if is_masked and text not in ("", MASK)]


def unmask_url(url: str, old_url: str | None) -> str:
    """Replace the masks in `url` with the values from `old_url`, and remove the fragment, which is never sent."""
    start, userinfo, host, path, question_mark, query = _split_url(url.strip())
    _, old_userinfo, _, old_path, _, old_query = _split_url(old_url or "")
    userinfo = _unmask_userinfo(userinfo, old_userinfo)
    path = _unmask_path(path, old_path)
    return start + userinfo + host + path + question_mark + _unmask_query(query, old_query)


def get_reusable_login(url: str, old_url: str) -> str:
    """Return `old_url` without its path and query if `url` has its masked userinfo, or else "". For `unmask_url`."""
    start, userinfo, host, *_ = _split_url(old_url)
    return start + userinfo + host if _split_url(url.strip())[1] == _split_url(mask_url(old_url))[1] else ""


def _split_url(url: str) -> tuple[str, ...]:
    """Split any text into URL components. Unlike `urlsplit`, normalize nothing, so that they can be rejoined."""
    match = _URL_COMPONENTS.match(url)
    assert match
    return match.groups("")


def _classify_url_parts(url: str) -> list[_UrlPart]:
    start, userinfo, host, path, question_mark, query = _split_url(url)
    parts = [(start, False)]
    if userinfo:
        user, colon, password = userinfo[:-1].partition(":")
        is_user_token = not password  # a user name with no password is a token
        parts += [(user, is_user_token or _is_token(user)), (colon, False), (password, not is_user_token), ("@", False)]
    parts += [(host, False), *_classify_path_parts(path)]
    for index, field in enumerate(query.split("&")):
        parts += [("&" if index else question_mark, False), *_classify_field_parts(field)]
    return parts


def _classify_path_parts(path: str) -> list[_UrlPart]:
    parts: list[_UrlPart] = []
    zapier_match = _ZAPIER.match(path)
    for match in _SEGMENT.finditer(path):
        separator, text = match.groups()
        parts.append((separator, False))
        if separator == ";" and "=" in text:
            parts += _classify_field_parts(text)
        else:
            parts.append(
                (text, _is_token(text) or bool(text and zapier_match and zapier_match.end() == match.start(2)))
            )
    return parts


def _classify_field_parts(field: str) -> list[_UrlPart]:
    name, equals, value = field.partition("=")
    if equals and not _is_token(name):  # the = may be a token's padding
        return [(name + equals, False), (value, True)]
    return [(field, bool(field))]


def _is_token(text: str) -> bool:
    return text == MASK or looks_random(unquote(text))


def _unmask_userinfo(userinfo: str, old_userinfo: str) -> str:
    user, colon, password = userinfo[:-1].partition(":")
    if MASK not in (user, password):
        return userinfo
    if not old_userinfo:
        raise _make_unmask_error()
    old_user, _, old_password = old_userinfo[:-1].partition(":")
    return f"{old_user if user == MASK else user}{colon}{old_password if password == MASK else password}@"


def _unmask_path(path: str, old_path: str) -> str:
    """Restore the masked segments: in order if their count matches `old_path`, and otherwise by index."""
    parts = [text for text, _ in _classify_path_parts(path)]
    mask_indexes = [index for index, text in enumerate(parts) if text == MASK]
    old_parts = _classify_path_parts(old_path)
    secrets_by_index = {index: text for index, (text, is_masked) in enumerate(old_parts) if is_masked}
    if len(mask_indexes) > len(secrets_by_index):
        raise _make_unmask_error()
    if len(mask_indexes) == len(secrets_by_index):
        secrets_by_index = dict(zip(mask_indexes, secrets_by_index.values(), strict=True))
    elif mask_indexes and (len(parts) != len(old_parts) or not secrets_by_index.keys() >= set(mask_indexes)):
        raise InvalidInput(f"the mask {MASK} in the URL's path matches more than one value", "give the full path")
    return "".join(secrets_by_index[index] if text == MASK else text for index, text in enumerate(parts))


def _unmask_query(query: str, old_query: str) -> str:
    fields_by_mask: defaultdict[str, list[str]] = defaultdict(list)
    for field in old_query.split("&"):
        name, equals, _ = field.partition("=")
        fields_by_mask[mask_url(f"?{field}")[1:]].append(field)
        if equals and _is_token(name):
            fields_by_mask[f"{name}={MASK}"].append(field)

    def unmask_field(field: str) -> str:
        if MASK not in (field, field.partition("=")[2]):
            return field
        if not fields_by_mask[field]:
            raise _make_unmask_error()
        return fields_by_mask[field].pop(0)

    return "&".join(map(unmask_field, query.split("&")))


def _make_unmask_error() -> InvalidInput:
    return InvalidInput(f"the URL has the mask {MASK} with no stored value to replace it", "give the real value")


@lru_cache(maxsize=1024)
def _encode_host(host: str) -> str:
    if addresses.parse_ip_literal(host) and "%" not in host:
        return host
    ascii_host = host
    if not host.isascii():
        try:
            ascii_host = idna.encode(host, uts46=True).decode()
        except idna.IDNAError as error:
            raise InvalidInput(f"the URL's host {host!r} is not a valid name: {error}") from None
    if len(ascii_host) > 253 or not _HOST.fullmatch(ascii_host) or _DOTTED_NUMBERS.fullmatch(ascii_host):
        raise InvalidInput(f"the URL's host {host!r} is not a valid name or address")
    return ascii_host


def _build_basic_authorization(parts: SplitResult) -> str | None:
    if not (parts.username or parts.password):
        return None
    pair = unquote_to_bytes(parts.username or "") + b":" + unquote_to_bytes(parts.password or "")
    return "Basic " + base64.b64encode(pair).decode()


def looks_random(text: str) -> bool:
    """Return whether `text` resembles a random token.

    It favors false positives, which cost less than a leaked token.
    """
    if len(text) < _MIN_TOKEN_LENGTH:
        return False
    offsets = [bigram.start() for bigram in _RARE_BIGRAM.finditer(text)]
    has_dense_window = any(
        last - first < _WINDOW_LENGTH for first, last in zip(offsets, offsets[_MIN_RARE_BIGRAMS - 1 :], strict=False)
    )
    return has_dense_window or bool(_HEX.search(text))
