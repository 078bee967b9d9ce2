"""Describe the signature schemes of the built-in providers."""

from hookctl.core.formats.schemes.body_fields import get_body_field
from hookctl.core.formats.schemes.described import DescribedScheme
from hookctl.core.formats.schemes.description import parse_description
from hookctl.core.formats.schemes.standard import SVIX_NAMES
from hookctl.core.inbox import HttpMessage

DESCRIPTIONS = {
    "stripe": {
        "content": "{timestamp}.{body}",
        "signature": "v1={mac}",
        "separator": ",",
        "id": "body.id",
        "headers": {"Stripe-Signature": "t={timestamp},{signature}"},
    },
    "github": {
        "content": "{body}",
        "signature": "sha256={mac}",
        "headers": {"X-GitHub-Delivery": "{id}", "X-Hub-Signature-256": "{signature}"},
    },
    "shopify": {
        "content": "{body}",
        "encoding": "base64",
        "headers": {"X-Shopify-Webhook-Id": "{id}", "X-Shopify-Hmac-SHA256": "{signature}"},
    },
    "slack": {
        "content": "v0:{timestamp}:{body}",
        "signature": "v0={mac}",
        "headers": {"X-Slack-Request-Timestamp": "{timestamp}", "X-Slack-Signature": "{signature}"},
    },
    "paddle": {
        "content": "{timestamp}:{body}",
        "signature": "h1={mac}",
        "separator": ";",
        "headers": {"Paddle-Signature": "ts={timestamp};{signature}"},
    },
    "svix": {
        "content": "{id}.{timestamp}.{body}",
        "encoding": "base64",
        "key": "base64",
        "signature": "v1,{mac}",
        "separator": " ",
        "headers": {"svix-id": "{id}", "svix-timestamp": "{timestamp}", "svix-signature": "{signature}"},
    },
}
_ALIASES: dict[str, dict[str, tuple[str, ...]]] = {
    "shopify": {
        "x-shopify-hmac-sha256": ("shopify-hmac-sha256",),
        "x-shopify-webhook-id": ("shopify-webhook-id", "shopify-event-id"),
    },
    "svix": {svix: (standard,) for standard, (svix,) in SVIX_NAMES.items()},
}


class _SlackScheme(DescribedScheme):
    def get_handshake_response(self, message: HttpMessage) -> bytes | None:
        if b'"url_verification"' in message.body and get_body_field(message.body, ["type"]) == "url_verification":
            return (get_body_field(message.body, ["challenge"]) or "").encode()
        return None


PROVIDERS = {
    name: (_SlackScheme if name == "slack" else DescribedScheme)(
        parse_description(description), name, _ALIASES.get(name)
    )
    for name, description in DESCRIPTIONS.items()
}
# Their events have an `event_id`, but other requests do not, such as Slack commands and hookctl's deliveries.
PROVIDERS["slack"].id_path = PROVIDERS["paddle"].id_path = ("event_id",)
