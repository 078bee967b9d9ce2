"""Signing and verification with the libraries of Slack, Paddle, Svix and Shopify."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

from support.listener import SECRET, build_provider_headers

BODY = '{ "event_id": "Ev1", "note": "żółć 🙂 100%" }'.encode()


def build_slack_headers(body, secret=SECRET):
    from slack_sdk.signature import SignatureVerifier

    now = str(int(time.time()))
    signature = SignatureVerifier(secret).generate_signature(timestamp=now, body=body)
    return {"X-Slack-Request-Timestamp": now, "X-Slack-Signature": signature}


def build_paddle_headers(body, secret=SECRET):
    from paddle_billing.Notifications import PaddleSignature

    now = int(time.time())
    return {
        "Paddle-Signature": f"ts={now};h1={PaddleSignature.calculate_hmac(secret, b'%d:%b' % (now, body)).hexdigest()}"
    }


def build_svix_headers(body, secret=SECRET):
    from svix.webhooks import Webhook

    now = int(time.time())
    signature = Webhook(secret).sign("msg_1", datetime.fromtimestamp(now, UTC), body.decode())
    return {"svix-id": "msg_1", "svix-timestamp": str(now), "svix-signature": signature}


def build_shopify_headers(body, secret=SECRET):
    """Sign `body` with Shopify's newer header names. Its library cannot sign, so it verifies the result."""
    headers = {
        name[2:]: value for name, value in build_provider_headers("shopify", "1", "", body, secret=secret).items()
    }
    assert verify_with_library("shopify", body, headers, secret)
    return headers


def verify_with_library(scheme, body, headers, secret=SECRET):
    if scheme == "slack":
        from slack_sdk.signature import SignatureVerifier

        return SignatureVerifier(secret).is_valid_request(body, headers)
    if scheme == "paddle":
        from paddle_billing.Notifications import Secret, Verifier

        request = SimpleNamespace(body=body, headers={name.title(): value for name, value in headers.items()})
        return Verifier(maximum_variance=300).verify(request, Secret(secret))
    if scheme == "shopify":
        from shopify_app import ShopifyApp

        request = {"method": "POST", "url": "https://app.test/", "headers": headers, "body": body.decode()}
        return ShopifyApp("client", secret).verify_webhook_req(request).ok
    from svix.webhooks import Webhook

    Webhook(secret).verify(body, headers)
    return True


HEADER_BUILDERS = {
    "slack": build_slack_headers,
    "paddle": build_paddle_headers,
    "svix": build_svix_headers,
    "shopify": build_shopify_headers,
}
