"""Define the interface that a signature scheme provides to the receiver."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence

import msgspec

from hookctl.core.errors import InvalidInput, VerificationError
from hookctl.core.inbox import HttpMessage

MAX_SIGNATURE_COUNT = 32

# Other headers from which an application may read the id, and other headers that authenticate the body.
_ID_HEADERS = ("webhook-id", "svix-id", "x-shopify-event-id")
_BODY_HEADERS = ("x-hub-signature", "content-md5", "digest", "content-digest", "repr-digest")


class MalformedRequestError(VerificationError):
    """Reports a request that does not have the format that the scheme requires."""


class Scheme[Key](ABC):
    name: str
    signature_header: str
    alternative_signature_headers: Sequence[str] = ()  # each can authenticate a request without `signature_header`
    id_header: str | None
    id_path: Sequence[str] = ()  # the path of the id in a JSON body
    aliases: Mapping[str, Sequence[str]] = {}  # the alternative names of each header
    methods: Sequence[str] = ("POST",)
    has_timestamp = False
    supports_multiple_signatures = False
    # Returns the signed content, for deduplication in a scheme that does not sign the id.
    signed_content: Callable[[HttpMessage], Hashable] | None = None

    @abstractmethod
    def parse_key(self, secret: str, endpoint_id: str | None = None) -> Key:
        """Return the key for `secret` and `endpoint_id`. Raises `InvalidInput` if `secret` is malformed."""

    @abstractmethod
    def verify_signature(self, key: Key, message: HttpMessage) -> bool:
        """Return whether `message` has a valid signature for `key`. Raises `MalformedRequestError`."""

    @abstractmethod
    def sign_message(
        self, keys: Sequence[Key], webhook_id: str, signed_at: float, message: HttpMessage, event_type: str = ""
    ) -> HttpMessage:
        """Return `message` with `webhook_id` and its signatures for the time `signed_at`.

        A single-signature scheme uses the first of `keys`.
        """

    def resign_message(
        self, keys: Sequence[Key], webhook_id: str, signed_at: float, message: HttpMessage
    ) -> HttpMessage:
        """Return the verified `message`, signed with `keys` at `signed_at` for forwarding."""
        return self.sign_message(keys, webhook_id, signed_at, message)

    def sign_edited_copy(
        self, keys: Sequence[Key], webhook_id: str, signed_at: float, message: HttpMessage
    ) -> HttpMessage:
        """Return the edited `message` signed with `keys`, with `webhook_id` replacing each copy of its id."""
        return self.sign_message(keys, webhook_id, signed_at, self._copy_with_id(message, webhook_id))

    def get_timestamp(self, message: HttpMessage) -> int | None:
        """Return the Unix time in seconds at which `message` was signed, or None if the scheme has no timestamp."""
        return None

    def get_webhook_id(self, message: HttpMessage) -> str:
        """Return the id of `message`. Raises `MalformedRequestError` if it is missing."""
        return self.require_header(message, self.id_header or "")

    def get_handshake_response(self, message: HttpMessage) -> bytes | None:
        """Return the response body if the verified `message` is a URL verification request, or else None."""
        return None

    def get_signature_headers(self) -> list[str]:
        return [self.signature_header, *self.alternative_signature_headers]

    def get_signature_text(self, message: HttpMessage) -> str:
        """Return the values of the signature headers in `message`, joined by spaces; empty if it has none."""
        return " ".join([value for name in self.get_signature_headers() if (value := self.find_header(message, name))])

    def find_header(self, message: HttpMessage, name: str | None) -> str | None:
        """Return the value of the header `name` or one of its aliases in `message`, or None."""
        headers = message.headers
        name = name or ""
        return headers.get(name) or next(filter(None, map(headers.get, self.aliases.get(name, ()))), None)

    def require_header(self, message: HttpMessage, name: str) -> str:
        """Return the value of the header `name` or one of its aliases. Raises `MalformedRequestError` if absent."""
        if not (value := message.headers.get(name) or self.find_header(message, name)):
            raise MalformedRequestError(f"the {name} header is missing")
        return value

    def _copy_with_id(self, message: HttpMessage, webhook_id: str) -> HttpMessage:
        id_headers = (*_ID_HEADERS, *self.aliases.get(self.id_header or "", ()))
        retained_headers = ((name, value) for name, value in message.headers.items() if name not in _BODY_HEADERS)
        headers = {name: webhook_id if name in id_headers else value for name, value in retained_headers}
        return msgspec.structs.replace(message, headers=headers)

    def _replace_headers(self, message: HttpMessage, headers: Sequence[tuple[bytes, bytes]]) -> HttpMessage:
        """Return a copy of `message` with `headers` set, including any of their aliases that it already has."""
        new_headers = {name.decode().lower(): value.decode("latin-1") for name, value in headers}
        for name, value in list(new_headers.items()):
            if name != self.id_header:
                new_headers |= {alias: value for alias in self.aliases.get(name, ()) if alias in message.headers}
        return msgspec.structs.replace(message, headers=message.headers | new_headers)


def encode_text_key(secret: str) -> bytes:
    if secret.strip() in ("", "whsec_"):
        raise InvalidInput("the secret is empty")
    try:
        return secret.strip().encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidInput("the secret is not valid Unicode") from None


def parse_integer_timestamp(timestamp: str, unit: str = "seconds") -> int:
    if not (timestamp.isascii() and timestamp.isdecimal() and len(timestamp) < 20):
        raise MalformedRequestError(f"the timestamp {timestamp[:40]!r} is not a whole number of {unit} since 1970")
    return int(timestamp)


def derive_webhook_id(signed_content: bytes) -> str:
    """Hash `signed_content` into an id for a request that has none, so that only an exact repeat is a duplicate."""
    return f"sha256_{hashlib.sha256(signed_content).hexdigest()[:32]}"
