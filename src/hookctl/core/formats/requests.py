"""Build the signed request for an event and an endpoint. This is the extension point for request formats."""

import math

from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.formats import endpoint_scheme, signatures

type Headers = list[tuple[bytes, bytes]]


class RequestFormat:
    """Signs the unmodified body with each active secret, as Standard Webhooks specifies."""

    added_header_names = frozenset[str]()  # the names of the headers in addition to the standard ones

    def __init__(self, endpoint: StoredEndpoint) -> None:
        self._endpoint = endpoint
        self._keys: list[signatures.SigningKey] = []
        self._keys_expire_at = -math.inf

    def get_signing_keys(self, now: float) -> list[signatures.SigningKey]:
        """Return the keys of the secrets that are active at `now`. They are cached until a secret expires."""
        if now >= self._keys_expire_at:
            secrets = self._endpoint.credentials.get_active_secrets(now)
            self._load_keys([secret.text for secret in secrets])
            self._keys_expire_at = min(secret.expires_at or math.inf for secret in secrets)
        return self._keys

    def _load_keys(self, secrets: list[str]) -> None:
        self._keys = [signatures.parse_signing_key(secret, self._endpoint.id) for secret in secrets]

    def build_request(self, webhook_id: str, event_type: str, envelope: bytes, now: float) -> tuple[Headers, bytes]:
        """Return the headers and body for `envelope`, signed with `webhook_id` and the timestamp `now`."""
        return signatures.build_signed_headers(self.get_signing_keys(now), webhook_id, now, envelope), envelope


class SchemeRequestFormat(RequestFormat):
    """Appends the headers of the endpoint's `scheme` to the standard ones."""

    def __init__(self, endpoint: StoredEndpoint, scheme: endpoint_scheme.SchemeSetting) -> None:
        super().__init__(endpoint)
        self._scheme = endpoint_scheme.load_scheme(scheme)
        self._scheme_keys: list[bytes] = []
        self.added_header_names = self._scheme.header_names

    def _load_keys(self, secrets: list[str]) -> None:
        super()._load_keys(secrets)
        # A single-signature scheme uses the oldest secret, which the receiver is known to have.
        signing_secrets = secrets if self._scheme.supports_multiple_signatures else secrets[-1:]
        self._scheme_keys = [endpoint_scheme.derive_key(self._scheme, secret) for secret in signing_secrets]

    def build_request(self, webhook_id: str, event_type: str, envelope: bytes, now: float) -> tuple[Headers, bytes]:
        headers, body = super().build_request(webhook_id, event_type, envelope, now)
        return headers + self._scheme.build_headers(self._scheme_keys, webhook_id, event_type, now, body), body


def get_request_format(endpoint: StoredEndpoint) -> RequestFormat:
    scheme = endpoint.settings.scheme
    return SchemeRequestFormat(endpoint, scheme) if scheme else RequestFormat(endpoint)
