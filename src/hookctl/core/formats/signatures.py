"""Sign, verify and respond to challenges with Standard Webhooks keys.

The algorithms are HMAC (`v1`) and Ed25519 (`v2a`, and `v1a` for verification only).
"""

import base64
import hashlib
import hmac
import os
from binascii import b2a_base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Literal

lazy from cryptography.exceptions import InvalidSignature
lazy from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
lazy from cryptography.hazmat.primitives.hashes import SHA256
lazy from cryptography.hazmat.primitives.hmac import HMAC

from hookctl.core.errors import InvalidInput, UsageError

Signing = Literal["hmac", "ed25519"]

_MAX_V1A_SIGNATURES = 4  # each verification hashes the whole body again


class HmacKey:
    """Signs and verifies with a `whsec_` secret."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self._hmac = HMAC(raw, SHA256())  # signs in 60% of the time of `hmac.HMAC`, whose methods are in Python

    def sign_content(self, signed_prefix: bytes, body: bytes) -> bytes:
        """Return the `v1` signature of `body`. `signed_prefix` is `id.timestamp.`, which precedes the body."""
        digest = self._hmac.copy()
        digest.update(signed_prefix)
        digest.update(body)
        return b"v1," + b2a_base64(digest.finalize(), newline=False)

    def verify_signatures(self, signed_prefix: bytes, body: bytes, signatures: Iterable[bytes]) -> bool:
        """Return whether any of `signatures` is valid for `signed_prefix` and `body`."""
        return any(map(hmac.compare_digest, repeat(self.sign_content(signed_prefix, body)), signatures))

    def answer_challenge(self, challenge: bytes) -> bytes:
        """Return the `v1` response to `challenge`."""
        return b"v1," + _compute_challenge_response(self.raw, challenge)


class PublicKey:
    """Verifies with a `whpk_` key. Unlike `v1a`, `v2a` covers the endpoint id, so endpoints can share a key."""

    def __init__(self, raw: bytes, endpoint_id: str) -> None:
        self.raw = raw
        self.text = "whpk_" + base64.b64encode(raw).decode()
        self.endpoint_id = endpoint_id.encode()

    def verify_signatures(self, signed_prefix: bytes, body: bytes, signatures: Sequence[bytes]) -> bool:
        """Return whether any `v2a` or `v1a` entry of `signatures` is valid for `signed_prefix` and `body`."""
        key = Ed25519PublicKey.from_public_bytes(self.raw)
        digest = self._compute_digest(signed_prefix, body)
        v2a_signatures = [signature for signature in signatures if signature.startswith(b"v2a,") and self.endpoint_id]
        v1a_signatures = [signature for signature in signatures if signature.startswith(b"v1a,")]
        for signature in v2a_signatures + v1a_signatures[:_MAX_V1A_SIGNATURES]:
            content = digest if signature in v2a_signatures else signed_prefix + body
            try:
                key.verify(base64.b64decode(signature[4:], validate=True), content)
            except InvalidSignature, ValueError:
                continue
            return True
        return False

    def answer_challenge(self, challenge: bytes) -> bytes:
        """Return the `v2a` response to `challenge`."""
        return b"v2a," + _compute_challenge_response(self.raw + b"." + self.endpoint_id, challenge)

    def _compute_digest(self, signed_prefix: bytes, body: bytes) -> bytes:
        digest = hashlib.sha256(self.endpoint_id + b"." + signed_prefix)
        digest.update(body)
        return digest.digest()


class PrivateKey(PublicKey):
    """Signs with a `whsk_` key."""

    def __init__(self, seed: bytes, endpoint_id: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        super().__init__(self._key.public_key().public_bytes_raw(), endpoint_id)

    def sign_content(self, signed_prefix: bytes, body: bytes) -> bytes:
        """Return the `v2a` signature of `signed_prefix` and `body`."""
        return b"v2a," + base64.b64encode(self._key.sign(self._compute_digest(signed_prefix, body)))


SigningKey = HmacKey | PrivateKey


def make_endpoint_id_error() -> UsageError:
    return UsageError(
        "an Ed25519 signature covers the endpoint's id, so the id is required", code="endpoint_id_missing"
    )


def make_public_key_error() -> InvalidInput:
    return InvalidInput("a whpk_ key is public, and cannot sign", "give the whsk_ key")


def generate_secret(signing: Signing = "hmac") -> str:
    return ("whsec_" if signing == "hmac" else "whsk_") + base64.b64encode(os.urandom(32)).decode()


def check_signing(signing: str | None) -> None:
    if signing not in (None, "hmac", "ed25519"):
        raise InvalidInput(f"there is no signing method {signing!r}", "use hmac or ed25519", field="signing")


def get_signing_algorithm(secret: str) -> Signing:
    return "ed25519" if _parse_secret(secret)[0] == "whsk" else "hmac"


def check_secret(secret: str) -> str:
    """Validate an imported signing `secret`, and return it with base64 padding."""
    prefix, raw = decode_key(secret)
    if prefix not in ("whsec", "whsk"):
        raise InvalidInput("the secret must start with whsec_ (or whsk_, for Ed25519)", "omit it to generate one")
    if not 24 <= len(raw) <= 64:
        raise InvalidInput(f"the secret has {len(raw)} bytes, and must have 24 to 64", "omit it to generate one")
    return f"{prefix}_{base64.b64encode(raw).decode()}"


def check_text_secret(secret: str) -> str:
    """Validate `secret` for an endpoint with a scheme. Return it unchanged: the text itself may be the HMAC key."""
    if not secret.strip():
        raise InvalidInput("the secret is empty", "omit it to generate one")
    if secret != secret.encode(errors="replace").decode():
        raise InvalidInput("the secret is not UTF-8 text")
    if _parse_secret(secret)[0] in ("whsk", "whpk"):
        raise InvalidInput("an endpoint with a scheme cannot have an Ed25519 key", "use a shared secret, or no scheme")
    return secret


def to_standard_secret(secret: str) -> str:
    """Return `secret` in the format that Standard Webhooks libraries accept."""
    prefix, raw = _parse_secret(secret)
    return f"{prefix or 'whsec'}_{base64.b64encode(raw).decode()}"


def convert_text_secret(secret: str) -> str | None:
    """Return `to_standard_secret(secret)`, or None if `secret` is already in that format."""
    return None if _parse_secret(secret)[0] else to_standard_secret(secret)


def _parse_secret(secret: str) -> tuple[str, bytes]:
    """Return `decode_key(secret)` for a prefixed key, and otherwise an empty prefix and the UTF-8 bytes of `secret`."""
    with suppress(InvalidInput):
        if (key := decode_key(secret))[0]:
            return key
    return "", secret.encode(errors="replace")


def decode_key(text: str) -> tuple[str, bytes]:
    """Return the prefix (possibly empty) and the bytes of the key `text`. Error messages never include the key."""
    prefix, _, encoded = text.strip().rpartition("_")
    raw = decode_base64(encoded)
    if not raw or prefix not in ("", "whsec", "whsk", "whpk"):
        raise InvalidInput("the secret is empty, or is not whsec_ followed by base64", "copy the complete secret again")
    if prefix in ("whsk", "whpk") and len(raw) != 32:
        raise InvalidInput(f"a {prefix}_ key must have 32 bytes, but this one has {len(raw)}")
    return prefix, raw


def decode_base64(text: str) -> bytes:
    """Decode `text`, with or without padding. Return empty bytes if it is not base64."""
    text = text.rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return b""


def parse_signing_key(secret: str, endpoint_id: str) -> SigningKey:
    """Return the key for an endpoint's `secret`. Adding or removing a scheme does not change the result."""
    prefix, raw = _parse_secret(secret)
    if prefix == "whpk":
        raise make_public_key_error()
    return PrivateKey(raw, endpoint_id) if prefix == "whsk" else HmacKey(raw)


def build_signed_headers(
    keys: Iterable[SigningKey], webhook_id: str, signed_at: float, body: bytes
) -> list[tuple[bytes, bytes]]:
    encoded_id = webhook_id.encode("latin-1")
    timestamp = b"%d" % signed_at
    signed_prefix = b"%b.%b." % (encoded_id, timestamp)
    return [
        (b"webhook-id", encoded_id),
        (b"webhook-timestamp", timestamp),
        (b"webhook-signature", b" ".join([key.sign_content(signed_prefix, body) for key in keys])),
    ]


def generate_challenge() -> bytes:
    return base64.b64encode(os.urandom(32))


def _compute_challenge_response(endpoint_key: bytes, challenge: bytes) -> bytes:
    # Use a derived key, so that the endpoint key never signs bytes that an untrusted party supplied.
    return base64.b64encode(hmac.digest(hmac.digest(endpoint_key, b"wev-v1", "sha256"), challenge, "sha256"))
