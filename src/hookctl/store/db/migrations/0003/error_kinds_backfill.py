"""Classify the errors that formats 1 and 2 stored only as messages."""

from hookctl.store.db.connection import Connection

_OAUTH2 = "no OAuth2 token: "
_OAUTH2_OVER_HTTP = f"{_OAUTH2}at the token_url given over HTTP: "

# For each message prefix, each kind's LIKE patterns for the rest of the message. The first match applies.
# Messages quote host names, so a pattern that starts with % must contain a space, or it could match one.
_PATTERNS: dict[str, dict[str, list[str]]] = {
    "timeout": {"timeout": [""]},
    "connection error: ": {
        "proxy_unavailable": ["Failed to connect%(through the proxy)", "%response 407"],
        "connect_failed": ["Failed to connect", "Could not connect", "Couldn't connect", "CONNECT tunnel failed"],
        "tls_client_certificate": ["% alert %certificate", "% alert unknown ca"],
        "tls_unsupported": ["%wrong version number", "%packet length too long", "%record layer failure"],
        "connection_closed": ["Recv failure", "Send failure", "%reset by peer", "%Broken pipe", "%unexpected eof"],
        "connection": [""],
    },
    "DNS error": {"proxy_unavailable": ["%resolve proxy"], "dns": [""]},
    "TLS error: ": {
        "tls_local_file": [
            "%trust anchors",
            "%certificate file",
            "%verify locations",
            "%load %client cert",
            "%private key",
        ],
        "tls_client_certificate": ["% alert %certificate", "% alert unknown ca"],
        "tls_expired": ["%certificate has expired", "%certificate is not yet valid"],
        "tls_hostname": ["%subject name", "%target host"],
        "tls_unsupported": ["%wrong version number", "%packet length too long", "%record layer failure"],
        "tls_untrusted": ["%certificate problem", "%verify result", "%certificate verif", "%signed certificate"],
        "tls": [""],
    },
    _OAUTH2: {
        "oauth2_scope_rejected": ["%refusing the scope", "%refusing the audience"],
        "oauth2_client_rejected": [f"the token server answered {text}" for text in (400, 401, 403, "%refusing")],
        "oauth2_invalid_response": ["the token"],
        "oauth2_url_untrusted": [f"at the token_url%HTTP: {text}" for text in ("refused address", "TLS error")],
        "proxy_unavailable": [f"%{text}" for text in ("resolve proxy", "Failed to connect%the proxy)", "response 407")],
        "oauth2_unreachable": [""],
    },
    "": {
        "address_refused": ["refused address"],
        "connection_closed": ["the connection was closed"],
        "not_http": ["the reply is not HTTP"],
        "http2_protocol": ["HTTP/2 error"],
        "body_too_large": ["not sent: "],
        "signing_failed": ["the edited copy was not sent"],
        "challenge_unanswered": ["the reply has no webhook-challenge-response"],
        "challenge_mismatch": ["the answer was not made with"],
        "erased": ["(erased)"],
        # With an httpx transport, a message starts with the name of the exception's class.
        "timeout": [f"{name}Timeout" for name in ("Connect", "Read", "Write", "Pool")],
        "connect_failed": ["ConnectError"],
        "connection": [
            f"{name}Error" for name in ("Read", "Write", "Close", "Proxy", "LocalProtocol", "RemoteProtocol", "OS")
        ],
        "other": [""],
    },
}
_ENDPOINT_MESSAGE = "replace(last_error, 'challenge failed: ', '')"
_REFUSAL_SUFFIX = " is not a public address"
_REFUSAL_PREFIXES = [f"{prefix}refused address: " for prefix in ("", _OAUTH2, _OAUTH2_OVER_HTTP)]


def apply_step(connection: Connection) -> None:
    # One UPDATE for each table, because each one rewrites the rows.
    connection.execute(
        t"""UPDATE attempts SET error_kind = {_build_kind_expression("error"):raw},
                refused_address = {_build_address_expression():raw} WHERE error IS NOT NULL"""
    )
    for table in ("deliveries", "inbox"):
        kind = _build_kind_expression("last_error")
        connection.execute(t"UPDATE {table:raw} SET last_error_kind = {kind:raw} WHERE last_error IS NOT NULL")
    connection.execute(
        t"""UPDATE endpoints SET last_error_kind = {_build_kind_expression(_ENDPOINT_MESSAGE):raw},
                last_error_status = CASE WHEN {_build_status_condition(_ENDPOINT_MESSAGE):raw}
                    THEN CAST(substr({_ENDPOINT_MESSAGE:raw}, 1, 3) AS INTEGER) END
            WHERE last_error IS NOT NULL"""
    )


def _build_kind_expression(message: str) -> str:
    """Return SQL for the kind of the SQL expression `message`. Nesting by prefix limits each row's comparisons."""
    branches = [
        f"WHEN {_build_status_condition(message)} THEN",
        f"CASE substr({message}, 1, 1) WHEN '3' THEN 'redirect' ELSE 'http_status' END",
    ]
    for prefix, kinds in _PATTERNS.items():
        branches.append(f"WHEN {_build_prefix_condition(message, prefix)} THEN CASE")
        for kind, patterns in kinds.items():
            branches += (f"WHEN {_build_prefix_condition(message, prefix + tail)} THEN '{kind}'" for tail in patterns)
        branches.append("END")
    return f"CASE {' '.join(branches)} END"


def _build_address_expression() -> str:
    branches = (
        f"WHEN error LIKE '{prefix}%{_REFUSAL_SUFFIX}' "
        f"THEN replace(substr(error, {len(prefix) + 1}), '{_REFUSAL_SUFFIX}', '')"
        for prefix in _REFUSAL_PREFIXES
    )
    return f"CASE {' '.join(branches)} END"


def _build_status_condition(message: str) -> str:
    return f"substr({message}, 1, 1) BETWEEN '1' AND '9'"


def _build_prefix_condition(message: str, pattern: str) -> str:
    escaped_pattern = pattern.replace("'", "''")
    return f"{message} LIKE '{escaped_pattern}%'"
