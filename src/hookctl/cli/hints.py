"""Hints that name commands and options, keyed by error code or log event name."""

from collections.abc import Iterable, Mapping

from hookctl.core.errors import HookctlError
lazy from hookctl.core.deliveries.failure import FailureKind
lazy from hookctl.core.network import addresses

_HINTS = {
    # Endpoints, events and deliveries
    "address_not_allowed": "to allow it, use --allow-network {grant}",
    "token_url_not_operators": "allowed networks and TLS files apply only to a token_url set by an operator: "
    "to trust this one, use --oauth2 none, and then set it yourself",
    "endpoint_not_found": "see: hookctl endpoints list",
    "event_not_found": "see: hookctl events list",
    "delivery_not_found": "see: hookctl deliveries list",
    "header_not_found": "see: hookctl endpoints show",
    "client_cert_missing": "add --client-cert",
    "client_cert_unusable": "the certificate and key must be PEM and must match; pass a key file as --client-key",
    "secret_differs": "correct the file, or first run: hookctl endpoints rotate-secret {endpoint} --secret -",
    "overlap_missing": "add --overlap, and have the receiver accept both secrets or switch when it ends",
    "endpoints_missing": "for an example, see: hookctl export",
    "selection_unclear": "give ids, a filter, or --all",
    "events_unclear": "give ids, or --since",
    "already_sent": "to send it again: hookctl deliveries replay {delivery}",
    "endpoint_deleted": "to send the event to another endpoint: hookctl events send {event} --endpoint …",
    "delivery_held": "run: hookctl endpoints enable {endpoint}",
    "delivery_dead": "to discard a dead letter: hookctl deliveries cancel --dead --event {event} --endpoint {endpoint}",
    "mode_unclear": "choose one of --drain and --watch",
    "token_unclear": "give --account or --all-accounts",
    "token_not_found": "see: hookctl tokens list",
    # The catalogue
    "type_not_found": "see: hookctl types list",
    "unknown_type": "the catalogue is strict; see: hookctl types list",
    "schema_mismatch": "the catalogue is strict; see: hookctl types show",
    "example_missing": "add an example with: hookctl types add NAME --example @FILE",
    # Receiving
    "secret_missing": "give --secret, or set HOOKCTL_SECRET",
    "secret_not_found": "create an endpoint, or give --secret",
    "endpoint_id_missing": "add --endpoint-id",
    "sign_type_missing": "give --type",
    "other_scheme": "use --scheme {scheme}",
    "url_differs": "see --public-url",
    "respond_invalid": "write it as --respond 500,500,200",
    "forward_missing": "--ca-file requires --forward; listen itself serves plain HTTP",
    "untrusted": "to trust this server, give its certificate or its CA certificate with --ca-file",
    "request_not_found": "see: hookctl inbox list",
    "requests_unclear": "give ids, or --failed",
    "port_in_use": "stop the process that uses the port, or choose another with --port",
    "metrics_port_in_use": "stop the process that uses the port, or choose another with --metrics-port",
    "forward.failed": "to try again: hookctl inbox replay {id}",
    "forward.waiting": "run: hookctl listen --scheme {scheme} --forward URL",
    "serve.no_token": "run: hookctl tokens create --all-accounts",
    # The outbox
    "outbox_unfit": "to see the expected table, run: hookctl outbox schema",
    "outbox_account_reserved": "choose another account with --outbox-account",
    "outbox_account_unused": "create an endpoint for it, or name another with --outbox-account",
    "outbox_not_found": "see: hookctl status",
    "outbox_unwatched": "run `hookctl deliver --watch --outbox`, or deregister the outbox: hookctl outbox forget",
    "outbox_rows_failed": "correct each row and set it back to pending, or dismiss them: hookctl outbox forget",
    # Problems that `status` reports
    "no_worker": "run: hookctl deliver --watch",
    "network_outage": "check DNS, egress rules and any --proxy there; sending resumes by itself",
    "overdue": "see: hookctl status",
    "store_locked": "writes resume when that transaction ends",
    "store_full": "writes resume when the disk has free space",
    "worker_stalled": "check the worker's log",
    "forwards_failed": "see `hookctl inbox list --status failed`, and run: hookctl inbox replay --failed",
    "forwards_overdue": "check that `hookctl listen --forward URL` is running with that port and scheme",
    "self_disabled": "to resume: hookctl endpoints recover",
    "challenges_spent": "to try again: hookctl endpoints verify",
    "dead_letters": "see: hookctl deliveries list --dead",
    # Store errors
    "store_not_found": "check --db or HOOKCTL_DB",
    "store_moved": "set --db or HOOKCTL_DB to the new location",
    "store_unusable": "choose another with --db",
    "store_damaged": "restore a backup with: hookctl restore FILE",
    "store_exists": "add --yes to replace it",
    "file_exists": "name a new file, or add --force to replace it",
    "backup_in_postgres": "use: pg_dump --schema=hookctl --format=custom --file=FILE URL",
    "target_not_postgres": "give --to a postgresql:// URL; to copy a SQLite store, use: hookctl backup",
    "key_missing": "create a key with `hookctl keys generate`, and set HOOKCTL_KEY to it",
    "key_malformed": "a key starts with hkey_, and comes from: hookctl keys generate",
    "secrets_plain": "run: hookctl keys encrypt",
    "not_erased": "resolve that, and run `hookctl keys encrypt` again",
}


def get_code_hint(code: str | None, values: Mapping[str, object]) -> str | None:
    if values.get("scheme") == "custom":  # the inbox stores this name for every scheme that was loaded from a file
        values = {**values, "scheme": "FILE"}
    return _HINTS[code].format_map(values) if code in _HINTS else None


def get_error_hint(error: HookctlError) -> str | None:
    return get_code_hint(error.code, error.values) or error.hint


def append_hints(problems: Iterable[tuple[str, str]]) -> list[str]:
    """Return the message of each (code, message) pair in `problems`, followed by its hint."""
    return [join_clauses(cause, get_code_hint(code, {})) for code, cause in problems]


def get_failure_hint(error_kind: str | None, refused_address: str | None = None) -> str | None:
    """Return the hint for a failed attempt, or None if its `error_kind` has none."""
    if error_kind == FailureKind.OAUTH2_URL_UNTRUSTED:
        return get_code_hint("token_url_not_operators", {})
    if refused_address:
        return get_code_hint("address_not_allowed", {"grant": addresses.get_required_network(refused_address)})
    return get_code_hint("untrusted", {}) if error_kind == FailureKind.TLS_UNTRUSTED else None


def join_clauses(*parts: str | None) -> str:
    return "; ".join(filter(None, parts))
