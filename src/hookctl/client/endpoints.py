"""Implement `hooks.endpoints`."""

import builtins
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal, overload

import msgspec
lazy import httpx

from hookctl.client.context import ClientContext, ProgressCallback, TimeRange, ignore_progress
from hookctl.client.files import tls_files
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import paginate
from hookctl.core import ids, limits
from hookctl.core.catalogue.types import NULL
from hookctl.core.deliveries.health import SELF_DISABLED
from hookctl.core.endpoints.endpoint import BY_CUSTOMER, BY_OPERATOR, SigningSecret, StoredEndpoint, may_enable
from hookctl.core.endpoints.settings import FILE_SETTINGS, RESET, Settings
from hookctl.core.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    NotFound,
    RateLimited,
    StoreUnavailable,
    UsageError,
    parse_field,
)
from hookctl.core.events.event import DEFAULT_ACCOUNT, ValidatedEvent, build_envelope
from hookctl.core.formats import endpoint_scheme, signatures
from hookctl.core.formats.signatures import Signing
from hookctl.core.records import Activity, Endpoint, EndpointWithSecret, Recovered, TestResult
from hookctl.core.roles import CUSTOMER, OPERATOR, READERS, WRITERS
from hookctl.core.selection import Selection
from hookctl.core.times import Duration, TimeInput, format_rfc3339, parse_duration
lazy from hookctl.sender import direct
lazy from hookctl.store import catalogue, deliveries, endpoints, names, recovery
lazy from hookctl.store.queue import activity, backlog_jobs, challenges, redelivery

_MAX_ACTIVE_SECRETS = 20  # each secret adds a signature to every request


@deny_by_default
class Endpoints:
    """Create, change and inspect endpoints.

    An `endpoint` parameter is an id, a name or `account/name`. It raises `NotFound` if no endpoint matches, and
    `InvalidInput` if several do. Changes raise `RateLimited` if a customer exceeds its limits.
    """

    def __init__(self, context: ClientContext, *, include_warnings: bool = True) -> None:
        self._context = context
        self._include_warnings = include_warnings

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.created")
    def create(
        self,
        url: str,
        *,
        account: str | None = None,
        secret: str | None = None,
        signing: Signing | None = None,
        managed: bool = False,
        **options: Any,
    ) -> EndpointWithSecret:
        """Create an endpoint for `url` in `account`, and return it with its secret, which is never shown again.

        `secret` defaults to a new one for the `signing` algorithm. `options` are settings, named as in YAML.
        `managed` marks an endpoint that `apply` created. Raise `InvalidInput` for an invalid value.
        """
        context = self._context
        actor = context.actor
        explicit_account = actor.resolve_account(account)
        actor.require_write_access(account := explicit_account or DEFAULT_ACCOUNT)
        self._require_operator_for(managed=managed)
        stored_endpoint = StoredEndpoint(
            id="",
            account=account,
            settings=Settings(allow_network=actor.networks, **dict(actor.defaults)),
            managed=managed,
        )
        # Validate before the first query, so that an invalid URL does not create a store.
        self._apply_settings(stored_endpoint, {"url": url} | options)
        secret = resolve_secret(secret, signing, stored_endpoint.settings)
        stored_endpoint.credentials.secrets = [SigningSecret(secret)]
        with context.db.write():
            # In a store with named accounts, an application has probably omitted `account` by mistake.
            if explicit_account is None and actor.role is not OPERATOR and names.has_named_accounts(context.db):
                cause = "this store has named accounts, so the endpoint's account is required"
                raise InvalidInput(cause, 'give `account`; events without one belong to "default"', field="account")
            stored_endpoint.id = ids.generate_id("ep", context.db.get_time())
            max_endpoints = actor.limits.endpoints if actor.role is CUSTOMER else None
            endpoints.create_endpoint(context.db, stored_endpoint, max_endpoints)
            context.consume_rate_limit(limits.ENDPOINT_CHANGES)
            self._consume_challenge_limit(stored_endpoint)
            return _attach_secret(self.show(stored_endpoint.id), secret)

    @operation(roles=READERS, retry_safe=True)
    def list(self, *, account: str | None = None, limit: int = 0, cursor: str | None = None) -> builtins.list[Endpoint]:
        """Return up to `limit` endpoints (0 for all) of `account` after the id `cursor`, oldest first."""
        return list(self.stream(account=account, limit=limit, cursor=cursor))

    @operation(roles=READERS, retry_safe=True)
    def stream(self, *, account: str | None = None, limit: int = 0, cursor: str | None = None) -> Iterator[Endpoint]:
        """Iterate over the result of `list` for `account`, `limit` and `cursor`, in constant memory."""
        account = self._context.actor.resolve_account(account)
        return paginate(partial(endpoints.fetch_page, self._context.db, account), limit, cursor)

    @operation(retry_safe=True)
    def names(self, start: str = "", limit: int = 200) -> builtins.list[str]:
        """Return up to `limit` endpoint references with the prefix `start`, for shell completion."""
        return endpoints.complete_references(self._context.db, start, limit)

    @operation(roles=READERS, retry_safe=True)
    def show(self, endpoint: str) -> Endpoint:
        """Return the settings, state and catalogue warnings of `endpoint`."""
        record = self._context.get_endpoint(endpoint)
        if self._include_warnings:
            record.warnings = catalogue.get_endpoint_warnings(
                self._context.db, record.account, record.events, record.filter, record.body
            )
        return record

    @operation(roles=READERS, retry_safe=True)
    def activity(self, endpoint: str) -> Activity:
        """Return the attempt counts of `endpoint` for the last day and the last week."""
        return activity.fetch_activity(self._context.db, self._context.get_endpoint(endpoint).id)

    @operation(roles=WRITERS, retry_safe=True)
    def get_revision(self, endpoint: str) -> int:
        """Return the revision of `endpoint`, for `update(base_revision=…)`.

        Call this before `show`, so that a change between the two calls is a conflict.
        """
        return self._load_writable(endpoint).revision

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.updated")
    def update(self, endpoint: str, *, base_revision: int | None = None, **options: Any) -> Endpoint:
        """Change the settings of `endpoint`, and return it. The change also applies to pending retries.

        `options` are settings, named as in YAML. None, or a masked value from `show`, leaves a setting unchanged, and
        `hookctl.RESET` restores its default. Raise `InvalidInput` for an invalid value, and `Conflict` if one of
        `options` was edited after `base_revision`.
        """

        def apply_options(stored_endpoint: StoredEndpoint) -> None:
            if base_revision is not None:
                setting_names = [name for name in options if options[name] is not None]
                stored_endpoint.require_unchanged(setting_names, base_revision)
            self._apply_settings(stored_endpoint, options)
            stored_endpoint.check_secrets(self._context.db.get_time())

        updated_endpoint = self._edit_endpoint(endpoint, apply_options)
        if options.get("retry_schedule") is not None:
            finish_backlog_job(self._context, updated_endpoint.id)
        return updated_endpoint

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.enabled")
    def enable(self, endpoint: str, *, discard_held: bool = False) -> Endpoint:
        """Enable `endpoint`, resume its held deliveries, and return it. An unverified one is challenged again.

        `discard_held` cancels those deliveries in batches instead. The last batch enables the endpoint, so an
        interrupted call leaves it disabled. Raise `Forbidden` for a customer if the operator disabled it.
        """
        context = self._context
        is_complete = True

        def resume_endpoint(stored_endpoint: StoredEndpoint) -> None:
            nonlocal is_complete
            if not may_enable(stored_endpoint.disabled_reason, context.actor):
                raise Forbidden("this endpoint was disabled by the operator", "ask them to enable it", field="status")
            must_discard = discard_held and stored_endpoint.state != "enabled"
            is_complete = not must_discard or redelivery.discard_batch(context.db, stored_endpoint.id)
            if is_complete:
                stored_endpoint.resume_delivery()

        edited_endpoint = self._edit_endpoint(endpoint, resume_endpoint)
        while not is_complete:
            context.db.yield_write_lock()
            edited_endpoint = self._edit_endpoint(edited_endpoint.id, resume_endpoint, is_rate_limited=False)
        return edited_endpoint

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.disabled")
    def disable(self, endpoint: str) -> Endpoint:
        """Disable `endpoint`, and return it. Its pending and new deliveries are held until it is enabled."""
        context = self._context
        endpoint_id = context.get_writable_endpoint(endpoint).id
        with context.db.write():
            reason = BY_CUSTOMER if context.actor.role is CUSTOMER else BY_OPERATOR
            endpoints.disable_endpoint(context.db, endpoint_id, reason)
            context.consume_rate_limit(limits.ENDPOINT_CHANGES)
            return self.show(endpoint_id)

    @operation(roles=WRITERS, retry_safe=False, audit="endpoint.deleted")
    def delete(self, endpoint: str) -> int:
        """Delete `endpoint`, cancel its waiting deliveries in batches, and return their count. History is kept."""
        context = self._context
        endpoint_id = context.get_writable_endpoint(endpoint).id
        with context.db.write():
            cancelled_count = endpoints.delete_endpoint(context.db, endpoint_id)
            context.consume_rate_limit(limits.ENDPOINT_CHANGES)
        finish_backlog_job(context, endpoint_id)
        return cancelled_count

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.secret_rotated")
    def rotate_secret(
        self, endpoint: str, *, overlap: Duration | None = None, secret: str | None = None
    ) -> EndpointWithSecret:
        """Set the secret of `endpoint` to `secret` or a generated one, and return the endpoint with that secret.

        Requests are also signed with the old secret for `overlap` (default 24h); 0 expires all older secrets now.
        If the scheme has only one signature, the old secret signs alone during `overlap`, and omitting `overlap`
        raises `UsageError`. Raise `InvalidInput` if `secret` is invalid or current, and `Conflict` if too many
        secrets are active.
        """
        context = self._context
        record = self.show(endpoint)
        overlap_seconds = parse_field("overlap", parse_duration, "24h" if overlap is None else overlap)
        new_secret = ""

        def add_secret(stored_endpoint: StoredEndpoint) -> None:
            nonlocal new_secret
            stored_endpoint.require_unlocked("secret", context.actor)
            credentials = stored_endpoint.credentials
            has_single_signature = endpoint_scheme.has_single_signature(stored_endpoint.settings.scheme)
            if overlap is None and has_single_signature:
                cause = "the scheme has only one signature, so the new secret signs only after the overlap"
                raise UsageError(cause, "give an overlap; 0s switches now", code="overlap_missing", field="overlap")
            new_secret = resolve_secret(secret, record.signing if secret is None else None, stored_endpoint.settings)
            current_secret, *old_secrets = credentials.get_active_secrets(context.db.get_time())
            if _is_same_key(new_secret, current_secret.text):
                cause = "the new secret is the endpoint's current secret, so it would remain active"
                hint = "give another secret, or omit it to generate one; to end only the older secrets, expire them"
                raise InvalidInput(cause, hint, code="secret_unchanged", field="secret")
            if overlap_seconds and old_secrets and old_secrets[-1].text == new_secret and has_single_signature:
                cause = "that secret still signs for the scheme, and a newer secret would replace it during an overlap"
                raise Conflict(cause, "to go back to it, give an overlap of 0s", field="overlap")
            credentials.rotate_secret(new_secret, overlap_seconds, context.db.get_time())
            if len(credentials.secrets) > _MAX_ACTIVE_SECRETS:
                cause = f"the endpoint already has {_MAX_ACTIVE_SECRETS} live secrets"
                raise Conflict(cause, "rotate with an overlap of 0s")

        return _attach_secret(self._edit_endpoint(record.id, add_secret), new_secret)

    @operation(roles=WRITERS, retry_safe=True, audit="endpoint.secrets_expired")
    def expire_secrets(self, endpoint: str) -> Endpoint:
        """Expire all secrets of `endpoint` except the newest, and return it. Raise `Forbidden` if they are locked."""

        def remove_old_secrets(stored_endpoint: StoredEndpoint) -> None:
            stored_endpoint.require_unlocked("secret", self._context.actor)
            del stored_endpoint.credentials.secrets[1:]

        return self._edit_endpoint(endpoint, remove_old_secrets)

    @operation(roles=WRITERS, retry_safe=False, audit="endpoint.tested")
    def test(
        self,
        endpoint: str,
        *,
        type: str | None = None,
        proxy: str | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> TestResult:
        """Send one signed request to `endpoint` now, and return the result. It is not stored, retried or counted.

        `type` is an event type in the catalogue, whose example (or `{}`) is sent; an unknown one raises `NotFound`.
        `proxy` and `transport` are as in `Hookctl.deliver`.
        """
        context = self._context
        self._require_operator_for(proxy=proxy, transport=transport)
        stored_endpoint = self._load_writable(endpoint)
        now = context.db.get_time()
        account = stored_endpoint.account
        if type is None:
            event = ValidatedEvent("endpoint.test", msgspec.json.encode({"endpoint": stored_endpoint.id}), account)
        else:
            example = catalogue.get_type(context.db, type).example
            event = ValidatedEvent(type, b"{}" if example == NULL else bytes(example), account)
        body = build_envelope(event, ids.generate_id("evt", now), 0, format_rfc3339(now))
        webhook_id = ids.generate_id("msg", now)
        with context.limit_concurrency():
            context.consume_rate_limit(limits.TESTS)
            network = direct.create_network_context(context.db.get_time, proxy, transport)
            outcome = direct.send_test_request(stored_endpoint, network, webhook_id, body)
        timings = msgspec.structs.astuple(outcome.timings)
        result = (outcome.at, outcome.status_code, outcome.error, outcome.error_kind, outcome.refused_address)
        attempt_fields = deliveries.parse_attempt_row((*result, outcome.duration_ms, outcome.response, *timings, None))
        return TestResult(id=webhook_id, endpoint=stored_endpoint.id, ok=not outcome.error, **attempt_fields)

    @operation(roles=WRITERS, retry_safe=False, audit="endpoint.verified")
    def verify(
        self, endpoint: str, *, proxy: str | None = None, transport: httpx.AsyncBaseTransport | None = None
    ) -> Endpoint:
        """Send the ownership challenge to `endpoint` now, and return it. Raise `Conflict` if the challenge fails.

        `proxy` and `transport` are as in `Hookctl.deliver`.
        """
        context = self._context
        self._require_operator_for(proxy=proxy, transport=transport)
        stored_endpoint = self._load_writable(endpoint)
        with context.limit_concurrency():
            context.consume_rate_limit(limits.CHALLENGES)
            network = direct.create_network_context(context.db.get_time, proxy, transport)
            failure = direct.send_challenge(stored_endpoint, network)
        with context.db.write():
            details = challenges.record_challenge(context.db, stored_endpoint, failure).details
            record = self.show(stored_endpoint.id)
        if details["error"]:
            hint = "the receiver must answer the webhook-challenge header, using the endpoint's key"
            raise Conflict(details["error"], hint, code="challenge_failed", error_kind=details["error_kind"])
        return record

    @overload
    def recover(
        self,
        endpoint: str,
        *,
        since: TimeInput | None = None,
        until: TimeInput | None = None,
        dry_run: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> Recovered: ...

    @overload
    def recover(
        self,
        *,
        all: Literal[True],
        account: str | None = None,
        since: TimeInput | None = None,
        until: TimeInput | None = None,
        dry_run: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> builtins.list[Recovered]: ...

    @operation(roles=WRITERS, retry_safe=False, audit="endpoint.recovered")
    def recover(
        self,
        endpoint: str | None = None,
        *,
        all: bool = False,
        account: str | None = None,
        since: TimeInput | None = None,
        until: TimeInput | None = None,
        dry_run: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> Recovered | builtins.list[Recovered]:
        """Unpause `endpoint`, make its waiting deliveries due, and replay its dead letters from `since` to `until`.

        An automatically disabled endpoint is enabled; a manually disabled one stays disabled and holds its replays.
        Return the counts, or with `all=True` a list of them for each endpoint (of `account`) that needs recovery.
        `dry_run` only counts. `progress` is called after each batch. Raise `UsageError` unless exactly one of
        `endpoint` and `all` is given.
        """
        context = self._context
        if (endpoint is None) != all or (account is not None and not all):
            cause = "recover takes either one endpoint or all, and only all takes an account"
            raise UsageError(cause, code="recovery_unclear")
        if (account := context.actor.resolve_account(account)) is not None:
            context.actor.require_write_access(account)
        record = None if endpoint is None else context.get_writable_endpoint(endpoint)
        time_range = context.parse_time_range(since, until)
        completed_counts: Counter[str] = Counter()

        def report_batch(stage: str, batch_size: int) -> None:
            completed_counts[stage] += batch_size
            progress(stage, completed_counts[stage], None)

        with context.limit_concurrency():
            if not dry_run:
                context.consume_rate_limit(limits.BULK_REPLAYS)
            if record:
                return self._recover_endpoint(record, time_range, dry_run, report_batch)
            results = []
            for endpoint_id, endpoint_account in recovery.list_candidates(context.db, account):
                if context.actor.can_modify_account(endpoint_account):
                    with suppress(NotFound):  # the endpoint was deleted after it was listed
                        record = context.get_endpoint(endpoint_id)
                        results.append(self._recover_endpoint(record, time_range, dry_run, report_batch))
                    if not dry_run:
                        context.db.yield_write_lock()
            return results

    def _recover_endpoint(
        self, endpoint: Endpoint, time_range: TimeRange, dry_run: bool, report_batch: Callable[[str, int], None]
    ) -> Recovered:
        db = self._context.db
        is_auto_disabled = endpoint.disabled_reason in SELF_DISABLED

        def resume_endpoint(stored_endpoint: StoredEndpoint) -> None:
            if stored_endpoint.disabled_reason in SELF_DISABLED:  # check again, now that the row is locked
                stored_endpoint.resume_delivery()

        def run_action(stage: str, action: redelivery.DeliveryAction, selection: Selection) -> int:
            delivery_count = 0
            for batch in redelivery.apply_action(db, action, selection, dry_run=dry_run):
                delivery_count += len(batch)
                report_batch(stage, len(batch))
            return delivery_count

        if not dry_run:
            redelivery.unpause_endpoint(db, endpoint.id)
            if is_auto_disabled:
                endpoint = self._edit_endpoint(endpoint.id, resume_endpoint, is_rate_limited=False)
        if dry_run and is_auto_disabled:  # the deliveries are still held, so RETRY would skip them
            retried_count = deliveries.count_deliveries(db, Selection(endpoint=endpoint.id, status="held"))
        else:
            retried_count = run_action("Retrying", redelivery.RETRY, Selection(endpoint=endpoint.id))
        since, until = time_range
        dead_letters = Selection(endpoint=endpoint.id, dead=True, since=since, until=until)
        return Recovered(
            endpoint=endpoint.id,
            retried=retried_count,
            replayed=run_action("Replaying", redelivery.REPLAY, dead_letters),
            reenabled=is_auto_disabled,
            disabled_reason=None if dry_run and is_auto_disabled else endpoint.disabled_reason,
            dry_run=dry_run,
        )

    def _load_writable(self, endpoint: str) -> StoredEndpoint:
        return endpoints.load_endpoint(self._context.db, self._context.get_writable_endpoint(endpoint).id)

    def _edit_endpoint(
        self, endpoint: str, apply_change: Callable[[StoredEndpoint], None], *, is_rate_limited: bool = True
    ) -> Endpoint:
        """Apply a change and read the result in one transaction, so that a committed change never reports failure."""
        context = self._context
        endpoint_id = context.get_writable_endpoint(endpoint).id
        with context.db.write():
            with endpoints.edit_endpoint(context.db, endpoint_id) as stored_endpoint:
                if is_rate_limited:
                    context.consume_rate_limit(limits.ENDPOINT_CHANGES)
                apply_change(stored_endpoint)
            if is_rate_limited:
                self._consume_challenge_limit(stored_endpoint)
            return self.show(endpoint_id)

    def _apply_settings(self, stored_endpoint: StoredEndpoint, options: dict[str, Any]) -> None:
        stored_endpoint.apply_settings(options, self._context.actor)
        paths = [options[name] for name in FILE_SETTINGS if options.get(name) not in (None, "", RESET)]
        if paths and self._context.actor.role is OPERATOR:  # other roles can only resubmit the current values
            for path in paths:
                tls_files.resolve_file_path(path)
            tls_files.validate_tls_files(stored_endpoint.settings)

    def _consume_challenge_limit(self, saved_endpoint: StoredEndpoint) -> None:
        """Count a challenge if `saved_endpoint` is unverified, because any save restarts its challenge attempts."""
        if saved_endpoint.state == "unverified":
            self._context.consume_rate_limit(limits.CHALLENGES)

    def _require_operator_for(self, **arguments: object) -> None:
        for name, value in arguments.items():
            if value:
                self._context.actor.require_role([OPERATOR], f"set {name}", name)


def finish_backlog_job(context: ClientContext, endpoint_id: str) -> None:
    """Run the endpoint's backlog job if possible, and otherwise leave it to a worker.

    The change is already saved, so this must not report it as failed. Inside the caller's transaction the job is
    skipped, because its batches could not commit separately.
    """
    if context.db.in_transaction:
        return
    with suppress(RateLimited, StoreUnavailable), context.limit_concurrency():
        for _ in backlog_jobs.run_batches(context.db, endpoint_id):
            pass


def resolve_secret(secret: str | None, signing: Signing | None, settings: Settings) -> str:
    """Validate and return `secret`, or generate one for the `signing` algorithm if it is None."""
    signatures.check_signing(limits.check_size("signing", signing, limits.MAX_ID_LENGTH))
    limits.check_size("secret", secret, limits.MAX_SECRET_LENGTH)
    if secret is None:
        secret = signatures.generate_secret(signing or "hmac")
    if settings.scheme:
        endpoint_scheme.check_secret(settings.scheme, secret)
    else:
        secret = parse_field("secret", signatures.check_secret, secret)
    if signing not in (None, signatures.get_signing_algorithm(secret)):
        hint = "hmac takes whsec_, and ed25519 takes whsk_"
        raise InvalidInput(f"that secret is not for {signing} signing", hint, field="secret")
    return secret


def _is_same_key(secret: str, other_secret: str) -> bool:
    """Compare signatures, because one key has several encodings, and HMAC pads a key with zero bytes."""
    return len({signatures.parse_signing_key(text, "").sign_content(b"", b"") for text in (secret, other_secret)}) == 1


def _attach_secret(endpoint: Endpoint, secret: str) -> EndpointWithSecret:
    standard_secret = signatures.convert_text_secret(secret)
    return EndpointWithSecret(**msgspec.structs.asdict(endpoint), secret=secret, standard_secret=standard_secret)
