"""Maps libcurl's error codes to failure kinds."""

import re

import pycurl

from hookctl.core.deliveries.failure import FailureKind

_E_SSL_CLIENTCERT = 98  # pycurl has no constant for it
SOCKS_AUTHENTICATION_ERRORS = (12, 33)  # CURLPX_NO_AUTH and CURLPX_USER_REJECTED, which pycurl also lacks
# Each code's kind, and the start of its message.
_CODES = {
    pycurl.E_COULDNT_RESOLVE_HOST: (FailureKind.DNS, "DNS error"),
    pycurl.E_COULDNT_RESOLVE_PROXY: (FailureKind.PROXY_UNAVAILABLE, "DNS error"),
    pycurl.E_COULDNT_CONNECT: (FailureKind.CONNECT_FAILED, "connection error"),
    pycurl.E_RECV_ERROR: (FailureKind.CONNECTION_CLOSED, "connection error"),
    pycurl.E_SEND_ERROR: (FailureKind.CONNECTION_CLOSED, "connection error"),
    pycurl.E_PARTIAL_FILE: (FailureKind.CONNECTION_CLOSED, "connection error"),
    pycurl.E_SSL_CONNECT_ERROR: (FailureKind.TLS, "TLS error"),
    pycurl.E_PEER_FAILED_VERIFICATION: (FailureKind.TLS_UNTRUSTED, "TLS error"),
    _E_SSL_CLIENTCERT: (FailureKind.TLS_CLIENT_CERTIFICATE, "TLS error"),
    pycurl.E_SSL_CERTPROBLEM: (FailureKind.TLS_LOCAL_FILE, "TLS error"),
    pycurl.E_SSL_CACERT_BADFILE: (FailureKind.TLS_LOCAL_FILE, "TLS error"),
}
# For these codes, libcurl's message adds nothing.
_FIXED_MESSAGES = {
    pycurl.E_UNSUPPORTED_PROTOCOL: (FailureKind.NOT_HTTP, "the reply is not HTTP"),
    pycurl.E_FTP_WEIRD_SERVER_REPLY: (FailureKind.NOT_HTTP, "the reply is not HTTP"),  # any protocol, despite its name
    pycurl.E_GOT_NOTHING: (FailureKind.CONNECTION_CLOSED, "the connection was closed with no reply"),
    pycurl.E_OK: (FailureKind.CONNECTION_CLOSED, "the connection was closed before the reply's headers ended"),
}
# libcurl has one code for several of these causes, and distinguishes them only in OpenSSL's or nghttp2's message.
_HTTP2_VIOLATION = re.compile(
    "Invalid HTTP header field|received invalid frame|expected SETTINGS frame|reset by server .*INTERNAL_ERROR"
    "|(PROTOCOL|FRAME_SIZE|FLOW_CONTROL|COMPRESSION)_ERROR"
)
_TLS_MESSAGES = {
    FailureKind.TLS_CLIENT_CERTIFICATE: re.compile(" alert .*(certificate|unknown ca)"),
    FailureKind.TLS_EXPIRED: re.compile("certificate (has expired|is not yet valid)"),
    FailureKind.TLS_HOSTNAME: re.compile("subject name|target (host ?name|ipv[46] address)"),
    FailureKind.TLS_UNSUPPORTED: re.compile("wrong version number|packet length too long|record layer failure"),
}


def classify_error(code: int, message: str) -> tuple[FailureKind, str]:
    """Return the kind and the message to show, for libcurl's error `code` and `message`."""
    if _HTTP2_VIOLATION.search(message):
        return FailureKind.HTTP2_PROTOCOL, f"HTTP/2 error, so HTTP/1.1 is tried next: {message}"
    if code in _FIXED_MESSAGES:
        return _FIXED_MESSAGES[code]
    kind, prefix = _CODES.get(code, (FailureKind.CONNECTION, "connection error"))
    if kind in (FailureKind.TLS, FailureKind.TLS_UNTRUSTED, FailureKind.CONNECTION_CLOSED):
        kind = next((tls_kind for tls_kind, pattern in _TLS_MESSAGES.items() if pattern.search(message)), kind)
    return kind, f"{prefix}: {message or pycurl.easy_strerror(code)}"
