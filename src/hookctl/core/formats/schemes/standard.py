"""Implement the Standard Webhooks scheme, with Svix's header names as aliases."""

from collections.abc import Sequence

from hookctl.core.formats import signatures
from hookctl.core.formats.schemes.base import MAX_SIGNATURE_COUNT, Scheme, parse_integer_timestamp
from hookctl.core.formats.signatures import HmacKey, PrivateKey, PublicKey
from hookctl.core.inbox import HttpMessage

SVIX_NAMES = {f"webhook-{part}": (f"svix-{part}",) for part in ("id", "timestamp", "signature")}


class StandardScheme(Scheme[HmacKey | PublicKey]):
    name = "standard"
    signature_header = "webhook-signature"
    id_header = "webhook-id"
    aliases = SVIX_NAMES
    has_timestamp = supports_multiple_signatures = True

    def parse_key(self, secret: str, endpoint_id: str | None = None) -> HmacKey | PublicKey:
        prefix, raw = signatures.decode_key(secret)
        if prefix == "whpk":
            return PublicKey(raw, endpoint_id or "")
        if prefix == "whsk" and not endpoint_id:
            raise signatures.make_endpoint_id_error()
        return PrivateKey(raw, endpoint_id or "") if prefix == "whsk" else HmacKey(raw)

    def get_timestamp(self, message: HttpMessage) -> int:
        return parse_integer_timestamp(self.require_header(message, "webhook-timestamp"))

    def build_signed_prefix(self, message: HttpMessage) -> bytes:
        return (
            f"{self.require_header(message, 'webhook-id')}.{self.require_header(message, 'webhook-timestamp')}.".encode(
                "latin-1"
            )
        )

    def get_signatures(self, message: HttpMessage) -> list[bytes]:
        entries = self.require_header(message, self.signature_header).encode("latin-1").split()[:MAX_SIGNATURE_COUNT]
        return [entry.removesuffix(b",") for entry in entries]  # the values of a repeated header are joined by commas

    def verify_signature(self, key: HmacKey | PublicKey, message: HttpMessage) -> bool:
        return key.verify_signatures(self.build_signed_prefix(message), message.body, self.get_signatures(message))

    def sign_message(
        self,
        keys: Sequence[HmacKey | PublicKey],
        webhook_id: str,
        signed_at: float,
        message: HttpMessage,
        event_type: str = "",
    ) -> HttpMessage:
        if not (signing_keys := [key for key in keys if isinstance(key, HmacKey | PrivateKey)]):
            raise signatures.make_public_key_error()
        return self._replace_headers(
            message, signatures.build_signed_headers(signing_keys, webhook_id, signed_at, message.body)
        )
