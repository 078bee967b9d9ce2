"""Customer-facing explanations and remedies for failed attempts and for an endpoint's condition."""

from typing import NamedTuple

from hookctl.core.deliveries.failure import NETWORK_KINDS, FailureKind
from hookctl.core.deliveries.health import GONE, SUSTAINED_FAILURE, WEBHOOK_DELETED
from hookctl.core.deliveries.outcome import classify_status
from hookctl.core.endpoints.endpoint import BY_CUSTOMER, BY_OPERATOR
from hookctl.core.records import Endpoint


class Advice(NamedTuple):
    meaning: str
    remedy: str

    def with_next_step(self, step: str) -> Advice:
        """Return a copy whose remedy ends with `step` instead of the instruction to replay one delivery."""
        return self._replace(remedy=self.remedy.replace(_REPLAY, step))


_REPLAY = "This is not retried, so replay it afterwards."
_REDIRECT = Advice(
    "Your server redirected the request, and redirects are never followed.",
    f"Set the endpoint's URL to the final address, checking https, www and a trailing slash. {_REPLAY}",
)
_REJECTED = Advice(
    "Your server rejected the request as invalid. Many receivers do so when the signature does not verify.",
    f"Read the response, and check that you verify the raw body with this endpoint's current secret. {_REPLAY}",
)
_CLIENT_ERROR = Advice(
    "Your server refused the request.", f"Look for the reason in the response and your logs. {_REPLAY}"
)
_SERVER_ERROR = Advice(
    "Your server hit an error while handling the request.",
    "Look in your application's logs at the time of the attempt. The response may name the cause.",
)
_BAD_GATEWAY = Advice(
    "A proxy or load balancer in front of your application could not get a valid response from it.",
    "Check that your application is running, and that the proxy can reach it.",
)
_RESPOND_FIRST = "Respond with a 2xx status as soon as you have stored the event, and do slow work afterwards."
_GATEWAY_TIMEOUT = Advice("A proxy or load balancer timed out waiting for your application.", _RESPOND_FIRST)
_ADVICE_BY_STATUS = {
    400: _REJECTED,
    401: Advice(
        "Your server did not accept the request's signature or credentials.",
        f"Check that it has this endpoint's current secret, and that any login or header set here is right. {_REPLAY}",
    ),
    403: Advice(
        "Your server, or a firewall in front of it, denied the request.",
        f"Check the secret, and exempt this path from CSRF checks, bot protection and IP rules. {_REPLAY}",
    ),
    404: Advice(
        "Your server has nothing at this URL.",
        f"Check the URL's path, and that the code that handles it is deployed. {_REPLAY}",
    ),
    405: Advice("Your server does not accept POST requests at this URL.", f"Allow POST on this route. {_REPLAY}"),
    408: Advice(
        "Your server timed out before the whole request had arrived.",
        f"Increase its read timeout. {_REPLAY}",
    ),
    409: Advice(
        "Your server reported a conflict, which often means that it already has this event.",
        "Respond to a duplicate with a 2xx status. If the event was not handled, replay it.",
    ),
    410: Advice(
        "Your server said that this URL is permanently gone, which disables the endpoint.",
        "If that was not intended, fix your server or change the URL, and then recover the endpoint.",
    ),
    413: Advice(
        "The request's body is larger than your server accepts.",
        f"Raise the limit on body size in your server and in any proxy before it. {_REPLAY}",
    ),
    415: Advice(
        "Your server does not accept the request's content type.",
        f"Make this route accept the type in the request's content-type header. {_REPLAY}",
    ),
    422: Advice(
        "Your server read the request but did not accept its content.",
        f"Read the response, and compare the body with what your code expects. {_REPLAY}",
    ),
    429: Advice(
        "Your server asked for fewer requests. If it said how long to wait, sending pauses for that long.",
        "Raise your server's limit for this path, or set a rate limit on this endpoint.",
    ),
    501: Advice("Your server does not support POST requests at this URL.", "Check the URL, and handle POST there."),
    503: Advice(
        "Your server is unavailable, perhaps for a deployment or because it is overloaded.",
        "If this persists, check that your application is running and has capacity to spare.",
    ),
    **dict.fromkeys((502, 520, 521, 522, 523), _BAD_GATEWAY),
    **dict.fromkeys((504, 524), _GATEWAY_TIMEOUT),
}
_UNTRUSTED = Advice(
    "Your server's certificate is not trusted: it is self-signed, or an intermediate certificate is missing.",
    "Use a certificate from a public authority, and serve its full chain.",
)
_UNKNOWN = Advice(
    "The request did not get a response from your server.",
    "Check that the URL is right and can be reached from the internet, and then send a test.",
)
_SENDER_SIDE_REMEDY = "Nothing is wrong with your server. Contact support if this persists."
_ADVICE_BY_ERROR_KIND = {
    FailureKind.BODY_TOO_LARGE: Advice(
        "Nothing was sent, because the endpoint's body template renders more than 5 MiB for this event.",
        f"Make the template include less. {_REPLAY}",
    ),
    FailureKind.ADDRESS_REFUSED: Advice(
        "Nothing was sent, because the URL's host has a private or reserved address.",
        f"Use a URL that can be reached from the internet, such as a tunnel to your own machine. {_REPLAY}",
    ),
    FailureKind.TIMEOUT: Advice(
        "Your server did not respond in time. It may have handled the event anyway.",
        f"{_RESPOND_FIRST} If no request arrived, check your firewall.",
    ),
    FailureKind.PROXY_UNAVAILABLE: Advice("Our outgoing proxy could not be reached.", _SENDER_SIDE_REMEDY),
    FailureKind.DNS: Advice(
        "The URL's host name could not be found.", "Check its spelling, and that it has a public DNS record."
    ),
    FailureKind.TLS_LOCAL_FILE: Advice("A certificate file on our side could not be used.", _SENDER_SIDE_REMEDY),
    FailureKind.TLS_CLIENT_CERTIFICATE: Advice(
        "Your server requires a client certificate, and got none that it accepts.",
        "Stop requiring one on this path, or contact support to have one set up.",
    ),
    FailureKind.TLS_EXPIRED: Advice(
        "Your server's certificate has expired, or is not valid yet.", "Renew it, and reload your server."
    ),
    FailureKind.TLS_HOSTNAME: Advice(
        "Your server's certificate is for a different host name.",
        "Use a name that the certificate covers, or get a certificate for this one.",
    ),
    FailureKind.TLS_UNSUPPORTED: Advice(
        "Your server does not support HTTPS on this port.", "Check the URL's port, and that TLS is turned on there."
    ),
    FailureKind.TLS_UNTRUSTED: _UNTRUSTED,
    FailureKind.TLS: Advice(
        "A secure connection to your server could not be set up.",
        "Check that it supports TLS 1.2 or later, and has a valid certificate for this host name.",
    ),
    FailureKind.HTTP2_PROTOCOL: Advice(
        "Your server violated the HTTP/2 protocol, so it is sent HTTP/1.1 from now on.",
        "There is nothing to do, unless the next attempt fails too.",
    ),
    FailureKind.NOT_HTTP: Advice(
        "A server responded at this address, but not in HTTP.",
        "Check the URL's port, and whether it should start with https or http.",
    ),
    FailureKind.CONNECTION_CLOSED: Advice(
        "Your server closed the connection without a complete response. It may have handled the event anyway.",
        "Look in your logs for a crash or a restart, and check the limits of any proxy in front of it.",
    ),
    FailureKind.CONNECT_FAILED: Advice(
        "Your server did not accept the connection.",
        "Check that it is running, that the URL's port is right, and that your firewall lets requests in.",
    ),
    FailureKind.ERASED: Advice(
        "The details of this failure have been erased.", "Send a test to see whether it persists."
    ),
    FailureKind.OAUTH2_SCOPE_REJECTED: Advice(
        "Nothing was sent, because your OAuth2 token server refused the scope or the audience.",
        "Correct it in this endpoint's OAuth2 settings, or allow it for this client.",
    ),
    FailureKind.OAUTH2_CLIENT_REJECTED: Advice(
        "Nothing was sent, because your OAuth2 token server refused this client.",
        "Check the client's id and secret, and that it may use the client-credentials grant.",
    ),
    FailureKind.OAUTH2_INVALID_RESPONSE: Advice(
        "Nothing was sent, because your OAuth2 token server gave no usable token.",
        "Check the token URL, and that it responds with JSON that has a bearer access_token.",
    ),
    FailureKind.OAUTH2_UNREACHABLE: Advice(
        "Nothing was sent, because your OAuth2 token server could not be reached in time.",
        "Check the token URL, and that it can be reached from the internet.",
    ),
    FailureKind.CHALLENGE_UNANSWERED: Advice(
        "Your server accepted the ownership challenge but did not answer it.",
        "When a request has a webhook-challenge header, send the answer in a webhook-challenge-response header.",
    ),
    FailureKind.CHALLENGE_MISMATCH: Advice(
        "Your server's answer to the ownership challenge was wrong.",
        "Check that it makes the answer with this endpoint's current secret.",
    ),
    FailureKind.CHALLENGE_OUTDATED: Advice(
        "The endpoint was changed while its ownership was being checked.", "Verify it again."
    ),
}
_ADVICE_BY_ERROR_KIND[FailureKind.OAUTH2_URL_UNTRUSTED] = _ADVICE_BY_ERROR_KIND[FailureKind.OAUTH2_UNREACHABLE]


def get_attempt_advice(status_code: int | None, error_kind: FailureKind | None) -> Advice | None:
    """Return the advice for an attempt's `status_code`, or else for its `error_kind`. None for a success."""
    if status_code is not None:
        return _get_status_advice(status_code)
    return None if error_kind is None else _ADVICE_BY_ERROR_KIND.get(error_kind, _UNKNOWN)


def _get_status_advice(status_code: int) -> Advice | None:
    if classify_status(status_code) == "success":
        return None
    return _ADVICE_BY_STATUS.get(status_code) or {3: _REDIRECT, 4: _CLIENT_ERROR}.get(status_code // 100, _SERVER_ERROR)


_HELD = "Its deliveries are held, so nothing is lost."
_ADVICE_BY_DISABLED_REASON = {
    BY_CUSTOMER: Advice(f"Someone in your account disabled this endpoint. {_HELD}", "Enable it to have them sent."),
    BY_OPERATOR: Advice(f"We disabled this endpoint. {_HELD}", "Contact support to have it enabled."),
    GONE: Advice(
        f"This endpoint was disabled because your server responded with 410 Gone. {_HELD}",
        "If that was not intended, fix your server or change the URL, and then recover the endpoint.",
    ),
    WEBHOOK_DELETED: Advice(
        f"This endpoint was disabled because Discord responded with 404: its webhook does not exist. {_HELD}",
        "Create a webhook in Discord, change the URL to it, and then recover the endpoint.",
    ),
    SUSTAINED_FAILURE: Advice(
        f"This endpoint was disabled because every attempt failed for too long. {_HELD}",
        "Fix the cause of the last error, send a test, and then recover the endpoint.",
    ),
    "deleted": Advice("This endpoint has been deleted. Only its history is kept.", "Add an endpoint to receive more."),
}
_UNVERIFIED = Advice(
    f"Your server has yet to prove that it owns this URL. {_HELD}",
    "Make it answer the webhook-challenge header with this endpoint's secret, and then verify the endpoint.",
)
_THROTTLED = Advice(
    "Sending is paused because your server asked for fewer requests. It resumes automatically.",
    "Raise your server's limit for this path, or set a rate limit on this endpoint.",
)
_BREAKER_OPEN = Advice(
    "Sending is paused after many failures in a row. One request is tried periodically, and a success ends the pause.",
    "Fix the cause of the last error, and then recover the endpoint to resume at once.",
)
_NETWORK_OUTAGE = Advice(
    "Sending is paused because of a network problem that appears to be on our side. Nothing is lost.",
    "There is nothing to do: sending resumes automatically.",
)
_FAILING = Advice("The latest attempts have failed.", "Send a test to see why.")


def get_endpoint_advice(endpoint: Endpoint) -> Advice | None:
    """Return why `endpoint` is not receiving deliveries, or None if it is new or healthy."""
    attempt_advice = get_attempt_advice(endpoint.last_error_status, endpoint.last_error_kind)
    match endpoint.condition:
        case "disabled":
            return _ADVICE_BY_DISABLED_REASON.get(
                endpoint.disabled_reason or "", _ADVICE_BY_DISABLED_REASON[BY_OPERATOR]
            )
        case "unverified":
            remedy = (attempt_advice or _UNVERIFIED).with_next_step("Then verify the endpoint again.").remedy
            return _UNVERIFIED._replace(remedy=remedy)
        case "paused" if not endpoint.failing_since and endpoint.last_error_kind in NETWORK_KINDS:
            return _NETWORK_OUTAGE
        case "paused":
            return _THROTTLED if endpoint.last_error_status == 429 or not endpoint.failing_since else _BREAKER_OPEN
        case "failing":
            return (attempt_advice or _FAILING).with_next_step("Then recover the endpoint, to replay what it missed.")
        case _:
            return None
