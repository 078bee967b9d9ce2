"""Verification of a listener's requests against the current keys of their path."""

import time
from typing import Any

from hookctl.core.errors import VerificationError
from hookctl.core.formats.schemes import Scheme
from hookctl.core.formats.signatures import PublicKey
from hookctl.core.inbox import HttpMessage, mask_path, to_stored_path
from hookctl.receiver.diagnosis import MismatchDiagnoser
from hookctl.receiver.keyring import Keyring
from hookctl.receiver.verification import is_signed, make_signature_error


class RequestVerifier:
    def __init__(self, scheme: Scheme[Any], tolerance: float, keyring: Keyring, max_diagnosis_cpu_share: float) -> None:
        self._scheme = scheme
        self._tolerance = tolerance
        self._keyring = keyring
        self._diagnoser = MismatchDiagnoser(scheme, max_diagnosis_cpu_share)

    async def verify_request(self, path: str, message: HttpMessage) -> None:
        """Raise VerificationError unless a key of `path` signed `message` within the tolerance."""
        scheme = self._scheme
        keyring = self._keyring
        keys = keyring.static_keys or await keyring.get_keys(to_stored_path(path))
        if keys and is_signed(scheme, keys, message, self._tolerance, time.time()):
            return
        if not keyring.static_keys:
            keys = await keyring.get_keys(to_stored_path(path), reload=True)  # the secret may be newer than the cache
            if not keys and scheme.get_signature_text(message):
                raise _make_missing_secret_error(path)
            if is_signed(scheme, keys, message, self._tolerance, time.time()):
                return
        raise make_signature_error(scheme, await self._diagnoser.diagnose_mismatch(keys, message))

    async def answer_challenge(self, path: str, message: HttpMessage) -> bytes:
        """Return the challenge response, even for an unverified `message`, as the specification requires.

        The response is useful only to the other holder of the key. Raises VerificationError if `path` has no usable
        key.
        """
        if not (keys := await self._keyring.get_keys(to_stored_path(path), reload=True)):
            raise _make_missing_secret_error(path)
        has_signature = all(map(message.headers.get, ("webhook-id", "webhook-timestamp", "webhook-signature")))
        key = next((key for key in keys if has_signature and self._scheme.verify_signature(key, message)), keys[0])
        if isinstance(key, PublicKey) and not key.endpoint_id:
            raise VerificationError("the answer to a challenge covers the endpoint's id", code="endpoint_id_missing")
        return bytes(key.answer_challenge(message.headers["webhook-challenge"].encode("latin-1")))


def _make_missing_secret_error(path: str) -> VerificationError:
    cause = f"no endpoint in the store has this port and the path {mask_path(path)}, and may send here"
    return VerificationError(cause, code="secret_not_found")
