"""Endpoint rows: create, read, update and delete."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any, NamedTuple

import msgspec

from hookctl.core.deliveries.failure import parse_kind
from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.endpoints.endpoint import BY_OPERATOR, Credentials, StoredEndpoint
from hookctl.core.endpoints.settings import SETTINGS, CredentialSettings, Settings
from hookctl.core.errors import Conflict, NotFound
from hookctl.core.formats import endpoint_scheme, signatures
from hookctl.core.network import urls
from hookctl.core.records import Condition, Endpoint
from hookctl.core.times import as_datetime, as_optional_datetime
from hookctl.store import accounts
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.db.query import join_templates
from hookctl.store.queue import backlog_jobs

HEALTH_COLUMNS = ", ".join(EndpointHealth.__struct_fields__)
_COMMON_COLUMNS = "id, account, name, state, disabled_reason, verified, settings"
_STORED_COLUMNS = f"{_COMMON_COLUMNS}, managed, revision, challenge_at, challenge_count, credentials, {HEALTH_COLUMNS}"
_RECORD_COLUMNS = f"""{_COMMON_COLUMNS}, created_at, failing_since, paused_until, shown,
    last_error, last_error_kind, last_error_status, successes + failures, success_rate, latency_ms, last_attempt_at"""

decode_settings = msgspec.json.Decoder(Settings).decode


class _EndpointRecordRow(NamedTuple):
    id: str
    account: str
    name: str | None
    state: str
    disabled_reason: Any
    verified: int
    settings_json: str
    created_at: float
    failing_since: float | None
    paused_until: float
    masked_json: str
    last_error: str | None
    last_error_kind: str | None
    last_error_status: int | None
    attempt_count: int
    success_rate: float
    latency_ms: float
    last_attempt_at: float


class _MaskedCredentials(msgspec.Struct):
    """Holds the JSON of the `shown` column, which is readable without the encryption key."""

    url: str
    headers: list[str]
    signing: signatures.Signing
    public_key: str | None
    old_secrets_expire_at: list[float]
    others: dict[str, Any] = {}


def create_endpoint(db: Database, endpoint: StoredEndpoint, max_count: int | None = None) -> None:
    """Insert `endpoint`. Raise `Conflict` if its name is taken or its account already has `max_count` endpoints."""
    with db.write() as connection:
        accounts.lock_accounts(connection, [endpoint.account])
        if max_count is not None and count_endpoints(db, endpoint.account) >= max_count:
            cause = f"this account has reached its limit of {max_count} endpoints"
            raise Conflict(cause, "delete one first", code="too_many_endpoints")
        columns = _build_columns(db, connection, endpoint) | {
            "id": endpoint.id,
            "account": endpoint.account,
            "created_at": db.get_time(),
        }
        connection.insert_rows("endpoints", ", ".join(columns), [tuple(columns.values())])
        _publish_change(connection, endpoint)


@contextmanager
def edit_endpoint(db: Database, endpoint_id: str) -> Iterator[StoredEndpoint]:
    """Yield the locked endpoint. On exit, save its changes, notify the workers and reschedule pending retries."""
    with db.write() as connection:
        _lock_endpoint(connection, endpoint_id)
        endpoint = load_endpoint(db, endpoint_id)
        original = copy.deepcopy(endpoint)
        endpoint.health.since_revision = endpoint.revision = endpoint.revision + 1
        yield endpoint
        endpoint.reset_after_edit(original)
        has_new_secrets = endpoint.credentials.secrets != original.credentials.secrets
        columns = _build_columns(db, connection, endpoint) | (
            {"secrets_changed_at": db.get_time()} if has_new_secrets else {}
        )
        if endpoint.credentials.url != original.credentials.url:
            columns["url_changed_at"] = db.get_time()
        assignments = join_templates(", ", (t"{column:raw} = {value}" for column, value in columns.items()))
        connection.execute(t"UPDATE endpoints SET {assignments} WHERE id = {endpoint_id}")
        if endpoint.settings.retry_schedule != original.settings.retry_schedule:
            backlog_jobs.start_rescheduling(
                connection, endpoint_id, endpoint.settings.retry_schedule, db.get_time(), db.config.backlog_batch_size
            )
        _publish_change(connection, endpoint)


def disable_endpoint(db: Database, endpoint_id: str, reason: str) -> None:
    """Disable an endpoint without `edit_endpoint`, so that the store's encryption key is not required."""
    with db.write() as connection:
        _lock_endpoint(connection, endpoint_id)
        # `BY_OPERATOR` is never overwritten, or a customer could enable an endpoint that the operator disabled.
        connection.execute(
            t"""UPDATE endpoints SET state = 'disabled', revision = revision + 1,
                    disabled_reason = CASE WHEN disabled_reason = {BY_OPERATOR} THEN disabled_reason ELSE {reason} END
                WHERE id = {endpoint_id}"""
        )
        connection.notify_workers()


def delete_endpoint(db: Database, endpoint_id: str) -> int:
    """Soft-delete an endpoint and clear its credentials. Return the number of deliveries that will be cancelled.

    The row remains for the delivery history. A backlog job cancels the deliveries.
    """
    with db.write() as connection:
        account = _lock_endpoint(connection, endpoint_id)
        connection.execute(t"UPDATE endpoints SET state = 'deleted', credentials = {b''} WHERE id = {endpoint_id}")
        accounts.invalidate_routing(connection, account)
        return backlog_jobs.start_cancellation(connection, endpoint_id, db.config.backlog_batch_size)


def load_endpoints(db: Database, endpoint_ids: Iterable[str]) -> list[StoredEndpoint]:
    """Return the non-deleted endpoints with their credentials. An encrypted store requires its key."""
    with db.read() as connection:
        rows = connection.fetch_all(
            t"SELECT {_STORED_COLUMNS:raw} FROM endpoints WHERE id IN ({endpoint_ids:list}) AND state != 'deleted'"
        )
    return [_build_stored_endpoint(db, row) for row in rows]


def load_endpoint(db: Database, endpoint_id: str) -> StoredEndpoint:
    for endpoint in load_endpoints(db, [endpoint_id]):
        return endpoint
    raise _build_deleted_error(endpoint_id)


def find_endpoints(
    db: Database, reference: str, account: str | None, *, include_deleted: bool = False
) -> list[Endpoint]:
    """Return up to 3 endpoints that match `reference` (an id, a name or `account/name`), within `account` if set."""
    reference_account, slash, name = reference.rpartition("/")
    if reference.startswith("ep_") and not slash:
        where = t"id = {name}" if include_deleted else t"id = {name} AND state != 'deleted'"
    else:
        where = t"name = {name} AND state != 'deleted'"
    for required_account in (reference_account if slash else None, account):
        if required_account is not None:
            where += t" AND account = {required_account}"
    return _fetch_records(db, t"{where} LIMIT 3")


def get_url_history(db: Database, endpoint_id: str) -> tuple[str, float | None]:
    """Return the masked URL of an endpoint, even a deleted one, and the time of its last change or None."""
    with db.read() as connection:
        row = connection.fetch_one(t"SELECT shown, url_changed_at FROM endpoints WHERE id = {endpoint_id}")
    if row is None:
        raise _build_deleted_error(endpoint_id)
    masked_json, url_changed_at = row
    return msgspec.json.decode(masked_json, type=_MaskedCredentials).url, url_changed_at


def find_endpoints_by_port(db: Database, port: int) -> list[StoredEndpoint]:
    """Return the endpoints whose URL may have `port`. The caller must filter out false positives."""
    with db.read() as connection:
        pattern = "%" if port in (80, 443) else f"%:{port}%"
        return load_endpoints(
            db, connection.fetch_column(t"SELECT id FROM endpoints WHERE shown LIKE {pattern} AND state != 'deleted'")
        )


def fetch_page(db: Database, account: str | None, after: str | None, limit: int) -> list[Endpoint]:
    """Return up to `limit` endpoints that follow the id `after`, oldest first."""
    account_filter = t"" if account is None else t"account = {account} AND"
    return _fetch_records(db, t"{account_filter} state != 'deleted' AND id > {after or ''} ORDER BY id LIMIT {limit}")


def count_endpoints(db: Database, account: str) -> int:
    with db.read() as connection:
        return int(
            connection.fetch_value(t"SELECT count(*) FROM endpoints WHERE account = {account} AND state != 'deleted'")
        )


def complete_references(db: Database, prefix: str, limit: int) -> list[str]:
    """Return up to `limit` names and ids that start with `prefix`. An empty one omits the ids of named endpoints."""
    with db.read() as connection:
        rows = connection.fetch_all("SELECT id, account, name FROM endpoints WHERE state != 'deleted'")
    references = {
        reference
        for endpoint_id, account, name in rows
        for reference in ((name, f"{account}/{name}", endpoint_id) if prefix and name else (name or endpoint_id,))
        if reference.startswith(prefix)
    }
    return sorted(references)[:limit]


def _lock_endpoint(connection: Connection, endpoint_id: str) -> str:
    """Lock the endpoint's account and then the endpoint, and return the account's name."""
    query = t"SELECT account FROM endpoints WHERE id = {endpoint_id} AND state != 'deleted'"
    accounts.lock_accounts(connection, connection.fetch_column(query))
    if (account := connection.fetch_value(t"{query} FOR UPDATE")) is None:
        raise _build_deleted_error(endpoint_id)
    return str(account)


def _build_deleted_error(endpoint_id: str) -> NotFound:
    return NotFound(f"the endpoint {endpoint_id} has been deleted", code="endpoint_not_found")


def _publish_change(connection: Connection, endpoint: StoredEndpoint) -> None:
    accounts.invalidate_routing(connection, endpoint.account)
    connection.notify_workers()


def _build_columns(db: Database, connection: Connection, endpoint: StoredEndpoint) -> dict[str, object]:
    same_name_query = t"""SELECT id FROM endpoints
                          WHERE name = {endpoint.name} AND account = {endpoint.account} AND state != 'deleted'"""
    if connection.fetch_value(same_name_query) not in (None, endpoint.id):
        cause = f"the account {endpoint.account!r} already has an endpoint named {endpoint.name!r}"
        raise Conflict(cause, "choose another name, or update that one", field="name")
    db.cipher.register_key(connection)
    credentials = endpoint.credentials
    credentials.secrets = credentials.get_active_secrets(db.get_time())
    key = signatures.parse_signing_key(credentials.secrets[0].text, endpoint.id)
    masked_settings = {
        name: SETTINGS[name].mask_value(endpoint.get_setting(name)) for name in CredentialSettings.__struct_fields__
    }
    masked_credentials = _MaskedCredentials(
        masked_settings.pop("url"),
        list(masked_settings.pop("headers")),
        signatures.get_signing_algorithm(credentials.secrets[0].text),
        key.text if isinstance(key, signatures.PublicKey) else None,
        [secret.expires_at for secret in credentials.secrets if secret.expires_at is not None],
        masked_settings,
    )
    return msgspec.structs.asdict(endpoint.health) | {
        "name": endpoint.name,
        "state": endpoint.state,
        "disabled_reason": endpoint.disabled_reason,
        "verified": int(endpoint.verified),
        "managed": int(endpoint.managed),
        "revision": endpoint.revision,
        "challenge_at": endpoint.challenge_at,
        "challenge_count": endpoint.challenge_count,
        "events": "\n".join(endpoint.settings.events),
        "settings": msgspec.json.encode(endpoint.settings).decode(),
        "shown": msgspec.json.encode(masked_credentials).decode(),
        "credentials": db.cipher.encrypt(msgspec.json.encode(credentials), endpoint.id),
    }


def _build_stored_endpoint(db: Database, row: Row) -> StoredEndpoint:
    endpoint_id, account, name, state, reason, verified, settings, *other_values = row
    managed, revision, challenge_at, challenge_count, credentials, *health = other_values
    return StoredEndpoint(
        id=endpoint_id,
        account=account,
        name=name,
        state=state,
        disabled_reason=reason,
        verified=bool(verified),
        managed=bool(managed),
        revision=revision,
        challenge_at=challenge_at,
        challenge_count=challenge_count,
        settings=decode_settings(settings),
        credentials=msgspec.json.decode(db.cipher.decrypt(credentials, endpoint_id), type=Credentials),
        health=EndpointHealth(*health),
    )


def _fetch_records(db: Database, where: Template) -> list[Endpoint]:
    with db.read() as connection:
        rows = connection.fetch_rows(_EndpointRecordRow, t"SELECT {_RECORD_COLUMNS:raw} FROM endpoints WHERE {where}")
    return [_build_record(row, db.get_time()) for row in rows]


def _get_condition(state: str, *, is_paused: bool, is_failing: bool, has_attempts: bool) -> Condition:
    if state != "enabled":
        return "unverified" if state == "unverified" else "disabled"
    return "paused" if is_paused else "failing" if is_failing else "healthy" if has_attempts else "new"


def _build_record(row: _EndpointRecordRow, now: float) -> Endpoint:
    is_paused = row.state == "enabled" and row.paused_until > now
    is_failing = row.failing_since is not None
    has_attempts = row.attempt_count > 0
    credentials = msgspec.json.decode(row.masked_json, type=_MaskedCredentials)
    masked_settings = CredentialSettings(
        credentials.url, dict.fromkeys(credentials.headers, urls.MASK), **credentials.others
    )
    settings = decode_settings(row.settings_json)
    expiries = [as_datetime(expires_at) for expires_at in credentials.old_secrets_expire_at if expires_at > now]
    return Endpoint(
        id=row.id,
        account=row.account,
        name=row.name,
        status="enabled" if row.state == "enabled" else "disabled",
        disabled_reason=row.state if row.state in ("unverified", "deleted") else row.disabled_reason,
        condition=_get_condition(row.state, is_paused=is_paused, is_failing=is_failing, has_attempts=has_attempts),
        verified=bool(row.verified),
        signing=credentials.signing,
        public_key=credentials.public_key,
        old_secrets_expire_at=expiries,
        new_secret_signs_at=max(expiries)
        if expiries and endpoint_scheme.has_single_signature(settings.scheme)
        else None,
        failing_since=as_optional_datetime(row.failing_since),
        paused_until=as_datetime(row.paused_until) if is_paused else None,
        last_error=row.last_error,
        last_error_kind=parse_kind(row.last_error_kind),
        last_error_status=row.last_error_status,
        success_rate=round(row.success_rate, 4) if has_attempts else None,
        latency_ms=round(row.latency_ms, 3) if has_attempts else None,
        last_attempt_at=as_datetime(row.last_attempt_at) if has_attempts else None,
        created_at=as_datetime(row.created_at),
        warnings=[],
        **msgspec.structs.asdict(masked_settings),
        **msgspec.structs.asdict(settings),
    )
