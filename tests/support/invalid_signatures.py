"""Incorrectly signed requests, with the expected status code and rejection reason of each."""

import base64
import hmac
import json
import time

from support.listener import OTHER_SECRET, SECRET, sign_headers

BODY = '{"z":"żółć","a":[1,2]}'.encode()
KEY = base64.b64decode(SECRET.removeprefix("whsec_"))


def sign_and_override_header(name, value):
    return {key: text for key, text in (sign_headers(BODY) | {name: value}).items() if text is not None}


def sign_manually(
    key=KEY, content="{id}.{at}.{body}", format_digest=lambda digest: "v1," + base64.b64encode(digest).decode()
):
    headers = sign_headers(BODY)
    text = content.format(id=headers["webhook-id"], at=headers["webhook-timestamp"], body=BODY.decode())
    return headers | {"webhook-signature": format_digest(hmac.digest(key, text.encode(), "sha256"))}


def sign_reserialised_body(**dump_options):
    return sign_headers(json.dumps(json.loads(BODY), **dump_options).encode())


INVALID_REQUESTS = {
    "no signature": (
        lambda: sign_and_override_header("webhook-signature", None),
        400,
        "webhook-signature header is missing",
    ),
    "no id": (lambda: sign_and_override_header("webhook-id", None), 400, "webhook-id header is missing"),
    "empty id": (lambda: sign_and_override_header("webhook-id", ""), 400, "webhook-id header is missing"),
    "no timestamp": (
        lambda: sign_and_override_header("webhook-timestamp", None),
        400,
        "webhook-timestamp header is missing",
    ),
    "a date": (
        lambda: sign_and_override_header("webhook-timestamp", "2027-01-02"),
        400,
        "not a whole number of seconds",
    ),
    "nan": (lambda: sign_and_override_header("webhook-timestamp", "nan"), 400, "not a whole number of seconds"),
    "non-ASCII digit": (
        lambda: sign_and_override_header("webhook-timestamp", "²"),
        400,
        "not a whole number of seconds",
    ),
    "5000 digits": (
        lambda: sign_and_override_header("webhook-timestamp", "9" * 5000),
        400,
        "not a whole number of seconds",
    ),
    "distant future": (lambda: sign_and_override_header("webhook-timestamp", "9" * 19), 401, "in the future"),
    "slow clock": (lambda: sign_headers(BODY, at=time.time() - 7200), 401, "is 2h old, and the tolerance is 5m"),
    "fast clock": (lambda: sign_headers(BODY, at=time.time() + 7259), 401, "is 2h in the future"),
    "milliseconds": (
        lambda: sign_and_override_header("webhook-timestamp", f"{time.time() * 1000:.0f}"),
        401,
        "in milliseconds",
    ),
    "whole text as key": (lambda: sign_manually(SECRET.encode()), 401, "used the secret's text"),
    "base64 as key": (lambda: sign_manually(SECRET[6:].encode()), 401, "used the secret's text"),
    "hex": (lambda: sign_manually(format_digest=lambda digest: "v1," + digest.hex()), 401, "in hex"),
    "no version": (
        lambda: sign_manually(format_digest=lambda digest: base64.b64encode(digest).decode()),
        401,
        "lacks its v1,",
    ),
    "body alone": (lambda: sign_manually(content="{body}"), 401, "signed the body alone"),
    "spaced": (lambda: sign_reserialised_body(), 401, "re-serialised"),
    "indented": (lambda: sign_reserialised_body(indent=2, ensure_ascii=False), 401, "re-serialised"),
    "sorted": (lambda: sign_reserialised_body(sort_keys=True, separators=(",", ":")), 401, "re-serialised"),
    "final newline": (lambda: sign_headers(BODY + b"\n"), 401, "a line ending was changed"),
    "another secret": (lambda: sign_headers(BODY, secret=OTHER_SECRET), 401, "the secret is wrong"),
    "another body": (lambda: sign_headers(b"{}"), 401, "the body was changed"),
    "another id": (lambda: sign_and_override_header("webhook-id", "msg_other"), 401, "no signature matches"),
    "another version": (lambda: sign_and_override_header("webhook-signature", "v9,AAAA"), 401, "none is marked v1"),
    "latin-1": (lambda: sign_and_override_header("webhook-signature", "v1,é"), 401, "no signature matches"),
    "utf-8": (lambda: sign_and_override_header("webhook-signature", "v1,é".encode()), 401, "no signature matches"),
    "empty signature": (lambda: sign_and_override_header("webhook-signature", "v1,"), 401, "no signature matches"),
}
