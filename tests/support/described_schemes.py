"""Scheme descriptions, and independent implementations of their signatures."""

import hashlib
import hmac

from support.listener import SECRET

ACME_SCHEME = {
    "content": "{timestamp}.{body}",
    "signature": "v1={mac}",
    "separator": ",",
    "headers": {"Acme-Signature": "t={timestamp},{signature}", "Acme-Event": "{type}"},
}

TOTAL_BODY = b'{"total":1}'
TWO_HEADER_SCHEME = {"content": "{body}", "headers": {"Primary": "{signature}", "Secondary": "sha256={signature}"}}


def build_acme_headers(body, timestamp, digest=hashlib.sha256):
    mac = hmac.new(SECRET.encode(), b"%d.%b" % (timestamp, body), digest).hexdigest()
    return {"Acme-Signature": f"v0=old, v1={mac}, t={int(timestamp)}", "Acme-Event": "order.paid"}


def compute_mac(secret, content=TOTAL_BODY):
    return hmac.new(secret.encode(), content, "sha256").hexdigest()
