"""Diagnosis of a failed verification, by testing for common sender mistakes. The result is never sent to the sender."""

import base64
import hmac
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import msgspec

from hookctl.core.events.payload import measure_depth
from hookctl.core.formats.schemes import SCHEMES, DescribedScheme, MalformedRequestError, Scheme
from hookctl.core.formats.schemes.description import CHOICES
from hookctl.core.formats.schemes.standard import StandardScheme
from hookctl.core.formats.signatures import HmacKey, PublicKey
from hookctl.core.inbox import HttpMessage
from hookctl.core.network import urls
from hookctl.core.times import format_duration
from hookctl.net.batcher import AsyncBatcher
from hookctl.receiver.token_bucket import TokenBucket

_MAX_BODY_BYTES = 128 * 1024  # the search is bounded, because unauthenticated clients can trigger it
_MAX_KEYS = 4
_MAX_INDENTED_DEPTH = 20
_GZIP_MAGIC = b"\x1f\x8b"
_KEYED_ON_TEXT = "the sender used the secret's text as the key, instead of its decoded bytes"
_STANDARD_SCHEME = StandardScheme()
_MAX_BURST_CPU_SECONDS = 0.5
_MIN_CPU_SECONDS_PER_SEARCH = 0.002  # covers the cost of the handoff to the thread

type _Mismatch = tuple[Sequence[Any], HttpMessage]


def make_missing_signature_error(scheme: Scheme[Any], message: HttpMessage) -> MalformedRequestError:
    missing = f"the {' or '.join(scheme.get_signature_headers())} header is missing"
    for other_scheme in SCHEMES.values():
        if other_scheme is not scheme and other_scheme.signature_header in message.headers:
            cause = f"{missing}: the headers are another scheme's, {other_scheme.name}"
            return MalformedRequestError(cause, code="other_scheme", scheme=other_scheme.name)
    return MalformedRequestError(missing)


def describe_timestamp_error(timestamp: int, now: float, tolerance: float) -> str:
    if 900 * now < timestamp < 1100 * now:
        return "the timestamp is in milliseconds; it must be in seconds"
    skew = format_duration(round(abs(now - timestamp)), parts=2)
    max_skew = format_duration(tolerance)
    if timestamp > now:
        return f"the timestamp is {skew} in the future, and the tolerance is {max_skew}: a clock is off"
    return f"the timestamp is {skew} old, and the tolerance is {max_skew}: a clock is off, or the request is a replay"


def diagnose_mismatch(
    scheme: Scheme[Any], keys: Sequence[Any], message: HttpMessage, *, should_search: bool = True
) -> str:
    """Return why none of `keys` verifies `message`.

    With `should_search`, test variants of the request, which costs many times more than verifying it.
    """
    if not should_search:
        return (
            f"no signature matches: {_guess_cause(scheme, keys, message)} (too many are rejected to diagnose each one)"
        )
    return f"no signature matches: {_find_verified_cause(scheme, keys, message) or _guess_cause(scheme, keys, message)}"


def lacks_endpoint_id(scheme: Scheme[Any], keys: Sequence[Any], message: HttpMessage) -> bool:
    has_key_without_id = any(isinstance(key, PublicKey) and not key.endpoint_id for key in keys)
    return has_key_without_id and "v2a," in scheme.get_signature_text(message)


def _find_verified_cause(scheme: Scheme[Any], keys: Sequence[Any], message: HttpMessage) -> str | None:
    signatures = scheme.get_signature_text(message).split()
    if len(message.body) > _MAX_BODY_BYTES or len(signatures) > _MAX_KEYS:
        return None
    variants = _generate_variants(keys[:_MAX_KEYS], message)
    cause = next(
        (cause for cause, key, variant_message in variants if scheme.verify_signature(key, variant_message)), None
    )
    if not cause and isinstance(scheme, DescribedScheme):
        return next(filter(None, (_find_description_mismatch(scheme, key, message) for key in keys[:_MAX_KEYS])), None)
    return cause


def _find_description_mismatch(scheme: DescribedScheme, key: bytes, message: HttpMessage) -> str | None:
    """Search the signature header for an HMAC that a description with other content, hash or encoding would produce."""
    description = scheme.description
    signature_text = scheme.get_signature_text(message)
    timestamp = scheme.get_timestamp(message)
    contents = {"{body}": message.body}
    for separator in (".", ":", "", "\n") if timestamp else ():
        contents[f"{{timestamp}}{separator}{{body}}"] = f"{timestamp}{separator}".encode() + message.body
        contents[f"{{body}}{separator}{{timestamp}}"] = message.body + f"{separator}{timestamp}".encode()
    contents[description.content] = scheme.build_signed_content(message)
    for (content, signed_content), hash in product(contents.items(), CHOICES["hash"]):
        mac = hmac.digest(key, signed_content, hash)
        for encoding, text in (("hex", mac.hex()), ("base64", base64.b64encode(mac).decode())):
            if text in signature_text:
                sender_fields = {"content": content, "hash": hash, "encoding": encoding}
                differences = [
                    f"{name}: {json.dumps(value)}"
                    for name, value in sender_fields.items()
                    if value != getattr(description, name)
                ]
                if differences:
                    return f"the secret is right, but the sender signs with {' and '.join(differences)}"
                return f"the HMAC is right, but is not written as {description.signature}, or the separator differs"
        if mac.hex().upper() in signature_text:
            return "the secret is right, but the sender writes hex in upper case"
    return None


def _guess_cause(scheme: Scheme[Any], keys: Sequence[Any], message: HttpMessage) -> str:
    versions = {signature.partition(",")[0] for signature in scheme.get_signature_text(message).split()}
    expected_versions = {
        version for key in keys for version in (("v2a", "v1a") if isinstance(key, PublicKey) else ("v1",))
    }
    if lacks_endpoint_id(scheme, keys, message):
        return "a v2a signature covers the endpoint's id, which was not given"
    if scheme.name == "standard" and not versions & expected_versions:
        version_names = " or ".join(sorted(expected_versions, reverse=True))
        return f"none is marked {version_names}; a whsec_ secret checks v1, and a whpk_ key v2a and v1a"
    if scheme.name == "twilio":
        url = urls.mask_url(message.url)
        return f"the secret is wrong, the body was changed, or the sender did not call {url}"
    if message.body.startswith(_GZIP_MAGIC):
        return "the secret is wrong, or the body was signed before it was compressed with gzip"
    if scheme.name == "custom":
        return "the secret is wrong, the body was changed on the way, or the sender signs other content"
    if "v2a" in expected_versions & versions:
        return "the key or the endpoint's id is wrong, or the body was changed on the way"
    return "the secret is wrong, or the body was changed on the way"


def _generate_variants(keys: Sequence[Any], message: HttpMessage) -> Iterator[tuple[str, Any, HttpMessage]]:
    """Yield each possible cause, with the key and the message that verify if it is the actual cause."""
    for key in keys:
        yield from _generate_key_variants(key, message)
    for cause, body in _generate_body_variants(message.body):
        for key in keys:
            yield cause, key, msgspec.structs.replace(message, body=body)


def _generate_key_variants(key: Any, message: HttpMessage) -> Iterator[tuple[str, Any, HttpMessage]]:
    if isinstance(key, HmacKey):
        yield from ((_KEYED_ON_TEXT, HmacKey(text), message) for text in _encode_key_as_text(key.raw))
        yield from _generate_signature_variants(key, message)
    elif isinstance(key, bytes):
        with suppress(ValueError):
            decoded = base64.b64decode(key.removeprefix(b"whsec_") + b"==")
            yield "the sender used the secret's decoded bytes as the key; this scheme uses its text", decoded, message
        yield from ((_KEYED_ON_TEXT, text, message) for text in _encode_key_as_text(key))


def _encode_key_as_text(raw: bytes) -> set[bytes]:
    padded = base64.b64encode(raw)
    return {prefix + text for prefix in (b"whsec_", b"") for text in (padded, padded.rstrip(b"="))}


def _generate_signature_variants(key: HmacKey, message: HttpMessage) -> Iterator[tuple[str, HmacKey, HttpMessage]]:
    headers = message.headers
    correct_signature = key.sign_content(_STANDARD_SCHEME.build_signed_prefix(message), message.body)
    variant_message = msgspec.structs.replace(
        message, headers=headers | {"webhook-signature": correct_signature.decode()}
    )
    signatures_by_cause = {
        "the signature is in hex; it must be in base64": base64.b64decode(correct_signature[3:]).hex().encode(),
        "the sender signed the body alone; it must sign id.timestamp.body": key.sign_content(b"", message.body)[3:],
        "the signature lacks its v1, prefix": correct_signature[3:],
    }
    received_signatures = [signature.removeprefix(b"v1,") for signature in _STANDARD_SCHEME.get_signatures(message)]
    for cause, signature in signatures_by_cause.items():
        if any(hmac.compare_digest(signature, received_signature) for received_signature in received_signatures):
            yield cause, key, variant_message


def _generate_body_variants(body: bytes) -> Iterator[tuple[str, bytes]]:
    if body.startswith(_GZIP_MAGIC):
        with suppress(zlib.error):
            decompressed = zlib.decompressobj(wbits=31).decompress(body, 8 * _MAX_BODY_BYTES)
            yield "the body was signed before it was compressed with gzip; sign the bytes that are sent", decompressed
    for variant in {body.strip(), body + b"\n", body.replace(b"\r\n", b"\n")} - {body}:
        yield "a line ending was changed after signing", variant
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        value = json.loads(body.decode())
        texts = {body} | {
            json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys).encode()
            for ensure_ascii, sort_keys in product((False, True), repeat=2)
        }
        # Indenting multiplies a body's size by its depth. -1 is compact, and 0 is one line with spaces.
        for text, indent in product(texts, (-1, 0, 2, 4) if measure_depth(body) <= _MAX_INDENTED_DEPTH else (-1, 0)):
            if len(variant := msgspec.json.format(text, indent=indent)) <= 2 * _MAX_BODY_BYTES:
                yield (
                    "the JSON was re-serialised after signing; send and verify the exact bytes that were signed",
                    variant,
                )


class MismatchDiagnoser:
    """Runs a listener's diagnoses on another thread within `max_cpu_share` of one core, since any client can cause
    them.
    """

    def __init__(self, scheme: Scheme[Any], max_cpu_share: float) -> None:
        self._scheme = scheme
        self._batcher = AsyncBatcher[_Mismatch, str](self._diagnose_batch)
        self._cpu_budget = TokenBucket(capacity=_MAX_BURST_CPU_SECONDS, tokens_per_second=max_cpu_share)

    async def diagnose_mismatch(self, keys: Sequence[Any], message: HttpMessage) -> str:
        if self._cpu_budget.is_empty:
            return diagnose_mismatch(self._scheme, keys, message, should_search=False)
        return await self._batcher.submit((keys, message))

    def _diagnose_batch(self, mismatches: list[_Mismatch]) -> list[str]:
        causes = []
        for keys, message in mismatches:
            start_time = time.thread_time()
            should_search = not self._cpu_budget.is_empty
            causes.append(diagnose_mismatch(self._scheme, keys, message, should_search=should_search))
            if should_search:
                self._cpu_budget.consume_tokens(max(time.thread_time() - start_time, _MIN_CPU_SECONDS_PER_SEARCH))
        return causes
