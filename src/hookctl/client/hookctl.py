"""Define `Hookctl`, the client that Python programs, the command line and the web server use."""

import copy
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any, Self
from weakref import WeakKeyDictionary
lazy import asyncio

import msgspec
lazy import httpx

from hookctl.client import group_commit
from hookctl.client.accounts import Accounts
from hookctl.client.context import ClientConfig, ClientContext, ProgressCallback, ignore_progress
from hookctl.client.deliveries import Deliveries
from hookctl.client.endpoints import Endpoints
from hookctl.client.events import Events
from hookctl.client.files import tls_files
from hookctl.client.files.reading import File
from hookctl.client.inbox import Inbox
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.portal import Portal
from hookctl.client.tokens import Tokens
from hookctl.client.types import Types
from hookctl.core.deliveries.log_events import LogEvent, WorkerEventHandler
from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE, Random
from hookctl.core.endpoints import setting_values
from hookctl.core.endpoints.settings import CredentialSettings
from hookctl.core.errors import (
    Conflict,
    ErrorLocation,
    HookctlError,
    InvalidInput,
    NotFound,
    UsageError,
    make_read_error,
)
from hookctl.core.events import payload
from hookctl.core.events.event import Label, ValidatedEvent, check_label, parse_event
from hookctl.core.inbox import RequestResult
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, ServerLimits
from hookctl.core.network import urls
from hookctl.core.paths import expand_path
from hookctl.core.records import Emitted, Imported, Pruned, Summary
from hookctl.core.restoring import REPEAT_WARNING, Restored
from hookctl.core.roles import APPLICATION, OPERATOR, READERS, WRITERS, Actor
from hookctl.core.status import Forgotten, Status
from hookctl.core.times import Clock, Duration, TimeInput, parse_duration
from hookctl.store.db import sequences, sessions
from hookctl.store.db.atomic import AtomicBlock
from hookctl.store.db.cipher import CredentialCipher, generate_key
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.database import Database
lazy from hookctl.client import delivering
lazy from hookctl.client.configuring import Change, apply_declarations
lazy from hookctl.client.deadline import stop_after_timeout
lazy from hookctl.client.emitting import event_file
lazy from hookctl.client.emitting.chunks import EventChunkSpool
lazy from hookctl.client.files import endpoint_file
lazy from hookctl.core.formats import schemes
lazy from hookctl.net import loop, server
lazy from hookctl.outbox import table_schema
lazy from hookctl.outbox.relay import OutboxRelay
lazy from hookctl.outbox.source import get_source_name
lazy from hookctl.receiver import listening
lazy from hookctl.receiver.forwarder import ForwarderConfig
lazy from hookctl.receiver.listener import ListenerConfig
lazy from hookctl.receiver.probe import Check, ProbeCases, run_probe
lazy from hookctl.receiver.verification import parse_keys
lazy from hookctl.sender.config import WorkerConfig, WorkerMode
lazy from hookctl.sender.direct import check_proxy
lazy from hookctl.store import endpoints, outboxes, status
lazy from hookctl.store.maintenance import (
    atomic_file,
    backups,
    checkpointer,
    local_copies,
    pruning,
    reencryption,
    transfer,
)
lazy from hookctl.store.queue import ingestion, pending

TEST_STORE_VARIABLE = "HOOKCTL_PYTEST_DB"  # the test fixture sets it, so that subprocesses use the test store too
_HEALTH_CHECK_LOCK_TIMEOUT_SECONDS = 2.0
_SERVER_LOCK_TIMEOUT_SECONDS = 0.1
_EVENT_FIELDS = ("type", "data", "account", "resource", "key", "at")
_EMPTY_DATA = b"{}"


@deny_by_default
class Hookctl:
    """The client for one store. An instance is safe to share between threads and across forks.

    Any operation raises `StoreError` if the store cannot be used, and `Forbidden` if the actor's role is not allowed.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] | None = None,
        *,
        key: str | None = None,
        clock: Clock | None = None,
        random: Random = random.random,
        announce: Callable[[str], None] = lambda message: None,
        lock_timeout: Duration = "10m",
        config: ClientConfig = ClientConfig(),  # noqa: B008
        store_config: StoreConfig | None = None,
    ) -> None:
        """Create a client for `db`, a file path or a postgresql:// URL, whose credentials `key` encrypts.

        They default to HOOKCTL_DB (or else the command line's default store) and HOOKCTL_KEY. `clock` and `random`
        let a test simulate a retry schedule without waiting. `announce` is called with a message when a store is
        created, upgraded or not found. `lock_timeout` limits a write's wait for a lock.
        `config` and `store_config` are for tuning.
        """
        if test_store := os.environ.get(TEST_STORE_VARIABLE):
            db = test_store
            key = ""
        database = Database(
            db,
            key=key,
            clock=clock,
            on_status_message=announce,
            lock_timeout=parse_duration(lock_timeout),
            config=store_config,
        )
        self._context = ClientContext(database, Actor(), random, config)
        self._health_check_db = database.with_lock_timeout(_HEALTH_CHECK_LOCK_TIMEOUT_SECONDS)
        self._short_timeout_db = (
            database.with_lock_timeout(_SERVER_LOCK_TIMEOUT_SECONDS) if database.is_postgres else database
        )
        self._committers_by_loop: WeakKeyDictionary[object, group_commit.AsyncGroupCommitter] = WeakKeyDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Hookctl({self._db.location!r})"

    # Resources

    @property
    @operation(roles=READERS)
    def endpoints(self) -> Endpoints:
        """Return the operations on endpoints. Raise `Forbidden` if the actor's role is not allowed."""
        return Endpoints(self._context)

    @property
    @operation(roles=READERS)
    def events(self) -> Events:
        """Return the operations on events. Raise `Forbidden` if the actor's role is not allowed."""
        return Events(self._context)

    @property
    @operation(roles=READERS)
    def deliveries(self) -> Deliveries:
        """Return the operations on deliveries. Raise `Forbidden` if the actor's role is not allowed."""
        return Deliveries(self._context)

    @property
    @operation(roles=READERS)
    def types(self) -> Types:
        """Return the operations on event types. Raise `Forbidden` if the actor's role is not allowed."""
        return Types(self._context)

    @property
    @operation(roles=READERS)
    def accounts(self) -> Accounts:
        """Return the operations on accounts. Raise `Forbidden` if the actor's role is not allowed."""
        return Accounts(self._context)

    @property
    @operation(roles=(APPLICATION,))
    def tokens(self) -> Tokens:
        """Return the operations on API tokens. Raise `Forbidden` if the actor's role is not allowed."""
        return Tokens(self._context)

    @property
    @operation(roles=(APPLICATION,))
    def portal(self) -> Portal:
        """Return the operations on portal links. Raise `Forbidden` if the actor's role is not allowed."""
        return Portal(self._context)

    @property
    def inbox(self) -> Inbox:
        """Return the operations on received webhooks."""
        return Inbox(self._context)

    # Connections and transactions

    @property
    def store(self) -> str:
        """Return the store's location, with any password masked."""
        return self._db.location

    @property
    def lock_timeout(self) -> float:
        """Return the maximum number of seconds that a write waits for a lock."""
        return self._db.lock_timeout

    def initialize_store(self) -> None:
        """Create the store if it is missing. Raise `StoreError` now, not at the first emit, if it cannot be used."""
        self._db.initialize_store()

    def check(self) -> None:
        """Raise `StoreError` unless the store is writable now. Wait at most 2 s for a lock."""
        self._health_check_db.check_writable()

    @operation(roles=WRITERS, retry_safe=True)
    def atomic(self) -> AtomicBlock:
        """Return a context manager that makes this thread's, greenlet's or task's calls one transaction.

        A rejected call is rolled back alone. Other threads, greenlets and tasks never join, even if started inside.
        """
        return self._db.atomic()

    def within(self, actor: Actor) -> Self:
        """Return a client for the same store that acts as `actor`, such as `Actor.from_token(token)`."""
        client = copy.copy(self)
        client._context = self._context.with_actor(actor)
        return client

    def with_short_lock_timeout(self) -> Self:
        """Return a client for a server, whose writes raise `LockTimeoutError` after a short wait for an account's lock.

        SQLite has one lock for all accounts, so there the normal timeout applies.
        """
        client = copy.copy(self)
        client._context = msgspec.structs.replace(self._context, db=self._short_timeout_db)
        return client

    def close(self) -> None:
        """Close the connections. Using the client again opens new ones."""
        self._db.close()

    # Emitting

    @operation(roles=(APPLICATION,), retry_safe=True)
    def emit(
        self,
        type: str,
        data: object = _EMPTY_DATA,
        *,
        account: Label | None = None,
        resource: Label | None = None,
        key: Label | None = None,
        at: TimeInput | None = None,
    ) -> Emitted:
        """Durably store an event of `type` for `account` and its deliveries, and return their ids.

        `data` is any JSON-serializable value; `bytes` are JSON text, whose digits and key order are preserved.
        `resource` identifies the event's subject. `at` sets the event's `timestamp`, and affects nothing else.
        `key` is an idempotency key: a repeat with the same content returns the first event with `duplicate` set, and
        one with different content raises `KeyConflict`. Raise `InvalidInput` for an invalid value.
        Threads that emit to one account use group commit.
        """
        db = self._context.db
        return group_commit.emit_from_thread(db, parse_event(db.get_time, None, type, data, account, resource, key, at))

    @operation(roles=(APPLICATION,), retry_safe=True)
    async def aemit(
        self,
        type: str,
        data: object = _EMPTY_DATA,
        *,
        account: Label | None = None,
        resource: Label | None = None,
        key: Label | None = None,
        at: TimeInput | None = None,
    ) -> Emitted:
        """Durably store an event from asyncio, and return its id and those of its deliveries.

        `type`, `data`, `account`, `resource`, `key` and `at` are as in `emit`, as are `KeyConflict` and `InvalidInput`.
        Concurrent calls use group commit on another thread, and a rejected call fails alone. A cancelled call may
        still be committed, so repeat it with the same `key`. Raise `InvalidInput` inside an `atomic` block.
        """
        db = self._context.db
        if db.in_transaction:  # the commit thread would wait for this thread's lock
            raise InvalidInput("aemit cannot be part of an atomic block", "use emit there")
        event = parse_event(db.get_time, None, type, data, account, resource, key, at)
        if sessions.has_open_parent_block(self.store):  # waiting in the group commit would delay unrelated events
            await sessions.wait_for_parent_block(self.store, self._db.config.parent_block_timeout_seconds)
        if (event_loop := asyncio.get_running_loop()) not in self._committers_by_loop:
            self._committers_by_loop[event_loop] = group_commit.AsyncGroupCommitter(
                partial(ingestion.emit_groups, self._short_timeout_db), self.lock_timeout
            )
        return (await self._committers_by_loop[event_loop].emit([event]))[0]

    @operation(roles=(APPLICATION,), retry_safe=True)
    def emit_many(self, events: Iterable[Mapping[str, Any]]) -> list[Emitted]:
        """Emit `events` atomically, and return a result for each. Each is a mapping of the arguments of `emit`.

        Raise the errors of `emit`, with the number of the rejected event.
        """
        db = self._context.db
        validated_events = [
            _parse_event_mapping(event, ErrorLocation("event", number), db.get_time)
            for number, event in enumerate(events, 1)
        ]
        return ingestion.emit_events(db, validated_events) if validated_events else []

    @operation(roles=(APPLICATION,), retry_safe=True)
    def emit_each(
        self, groups: Sequence[Sequence[ValidatedEvent]], *, is_shared: bool = False
    ) -> list[list[Emitted] | HookctlError]:
        """Insert `groups` in one transaction, for a server. Each group is atomic; a rejected one's result is its error.

        `is_shared` means that the commit serves many accounts, so one that would delay it gets `LockTimeoutError`.
        """
        return ingestion.emit_groups(self._context.db, groups, is_shared=is_shared)

    def emit_file(
        self,
        file: str | os.PathLike[str] | IO[bytes],
        *,
        account: str | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Imported:
        """Emit the events of `file` (JSON Lines or a JSON array) atomically in constant memory, and return the counts.

        `account` is the default for events without one. `progress` is called after each chunk. Raise the errors of
        `emit`, and `InvalidInput` if `file` cannot be read.
        """
        db = self._db
        with closing(EventChunkSpool(self._context.config.max_chunk_events)) as spool:
            try:
                with (
                    expand_path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as source
                ):
                    events = event_file.read_events(source, account, db.get_time)
                    spool.write_events(events, lambda event_count: progress("Checking", event_count, None))
            except OSError as error:
                raise make_read_error(error.filename or "the events", error) from None
            return ingestion.emit_chunks(
                db, spool, spool.accounts, lambda event_count: progress("Emitting", event_count, spool.event_count)
            )

    # Delivering and receiving

    def deliver(
        self,
        *,
        drain: bool = False,
        watch: bool = False,
        timeout: Duration | None = None,
        workers: int = 1,
        proxy: str | None = None,
        keep: Duration | None = None,
        outbox: str | os.PathLike[str] | None = None,
        outbox_table: str = "webhook_outbox",
        outbox_account: str = "default",
        transport: httpx.AsyncBaseTransport | None = None,
        report: WorkerEventHandler | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        stop: threading.Event | None = None,
        config: WorkerConfig | None = None,
    ) -> Summary:
        """Send the deliveries that are due, and return the attempt counts and the remaining backlog.

        `drain` continues through retries until nothing is pending, and `watch` runs until `stop` is set. `timeout`
        limits either. `workers` is the number of processes, and `proxy` is an HTTP or SOCKS5 proxy URL. `keep` prunes
        history older than that duration. `outbox` is a database whose `outbox_table` is relayed, with `outbox_account`
        as the default account.

        `transport` replaces the network and the SSRF check: pass `httpx.ASGITransport(app)` to test a receiver.
        `report` receives each batch of attempts after its commit, and log events. Each responsive worker calls
        `heartbeat` every second. `config` overrides the workers' internal intervals and timeouts. Raise `UsageError`
        for conflicting arguments.
        """
        db = self._db
        if drain and watch:
            raise UsageError("drain and watch are mutually exclusive", "choose one", code="mode_unclear")
        if workers < 1 or (workers > 1 and (transport or db.clock)):
            raise UsageError("there must be at least one worker, and only one with a custom transport or clock")
        check_proxy(proxy)
        counter = delivering.AttemptCounter(report, heartbeat)
        report_events = counter.report_events
        stop = stop or threading.Event()
        max_age_seconds = None if keep is None else parse_duration(keep)
        parse_duration(timeout or 0)  # reject an invalid timeout before the store is created
        db.initialize_store()
        services: list[delivering.BackgroundService] = [
            delivering.BacklogJobRunner(db, self._context.config.backlog_poll_interval_seconds, watch=watch)
        ]
        if watch and checkpointer.is_supported(db):
            services.append(checkpointer.Checkpointer(db))
        if max_age_seconds is not None:
            services.append(delivering.Pruner(db, max_age_seconds, report_events))
        if outbox is not None:
            services.append(OutboxRelay(db, outbox, outbox_table, outbox_account, report_events, watch=watch))
        mode: WorkerMode = "watch" if watch else "drain" if drain else "once"
        with (
            stop_after_timeout(timeout, stop) as expired,
            delivering.run_background_services(services, stop, watch=watch),
        ):
            report_events([LogEvent("worker.started", f"Delivering from {db.location}", {"workers": workers})])
            delivering.run_workers(
                self._context, mode, config or WorkerConfig(), workers, proxy, transport, report_events, stop
            )
        backlog = pending.get_backlog(db)
        return Summary(
            **msgspec.structs.asdict(backlog),
            attempts=counter.status_counts.total(),
            delivered=counter.status_counts["delivered"],
            failed=counter.status_counts["failed"],
            abandoned=counter.status_counts["abandoned"],
            timed_out=expired.is_set() and backlog.pending > 0 and not watch,
        )

    def listen(
        self,
        *,
        host: str = "localhost",
        port: int = 8080,
        secret: str | Sequence[str] | None = None,
        scheme: str | Mapping[str, Any] = "standard",
        endpoint_id: str | None = None,
        tolerance: Duration = "5m",
        public_url: str | None = None,
        respond: Sequence[int] = (200,),
        delay: Duration = 0,
        forward: str | None = None,
        retry_schedule: str | Sequence[Duration] = DEFAULT_SCHEDULE,
        ca_file: str | os.PathLike[str] | None = None,
        count: int | None = None,
        timeout: Duration | None = None,
        report: Callable[[RequestResult | LogEvent], None] = lambda event: None,
        flush: Callable[[], None] = lambda: None,
        stop: threading.Event | None = None,
        server_limits: ServerLimits = DEFAULT_SERVER_LIMITS,
    ) -> Counter[str]:
        """Receive webhooks on `host` and `port` until `count` are accepted, `timeout` expires or `stop` is set.

        `secret`, `scheme`, `endpoint_id` and `tolerance` are as in `hookctl.verify`. Without `secret`, use the secrets
        of the store's endpoints that target this listener. `public_url` is its external URL. `respond` is the sequence
        of response statuses, each sent after `delay`. Accepted requests are forwarded to the URL `forward`, with
        `retry_schedule` and the CA certificates in `ca_file`. `server_limits` bounds each client's time and memory.

        `report` receives the log event `listen.ready` first, then each result. `flush` is called after each batch of
        reports, before the responses are sent. Return the number of requests for each verdict. Raise `InvalidInput`
        for an invalid argument.
        """
        if not respond or not all(200 <= status_code <= 599 for status_code in respond):
            raise UsageError("the responses must be status codes from 200 to 599", code="respond_invalid")
        if ca_file and forward is None:
            raise UsageError("a CA file applies only to the server that is forwarded to", code="forward_missing")
        if public_url is not None:
            urls.parse_input_url(public_url)
        signature_scheme = schemes.get_receiving_scheme(scheme)
        uses_store_secrets = secret is None and scheme == "standard"
        keys = None if uses_store_secrets else parse_keys(signature_scheme, secret or [], endpoint_id)
        listener_config = ListenerConfig(
            scheme=signature_scheme,
            tolerance=parse_duration(tolerance),
            public_url=public_url and public_url.partition("?")[0],
            respond=respond,
            delay=parse_duration(delay),
            limits=server_limits,
        )
        schedule = setting_values.parse_schedule(retry_schedule)
        ca_path = tls_files.validate_ca_file(ca_file) if ca_file else None
        forwarder_config = None
        if forward is not None:
            forwarder_config = ForwarderConfig(urls.parse_input_url(forward), schedule, self._context.random, ca_path)

        def report_events(events: Sequence[RequestResult | LogEvent]) -> None:
            for event in events:
                report(event)
            flush()

        stop = stop or threading.Event()
        db = self._db.with_lock_timeout(self._db.config.short_lock_timeout_seconds)
        with server.bind_sockets(host, port) as sockets, stop_after_timeout(timeout, stop):
            return loop.run(
                listening.run_listener(
                    db,
                    host,
                    sockets,
                    listener_config,
                    keys=keys,
                    forwarding=forwarder_config,
                    count=count,
                    report=report_events,
                    stop=stop,
                )
            )

    def probe(
        self,
        url: str,
        secret: str | Sequence[str],
        *,
        scheme: str | Mapping[str, Any] = "standard",
        endpoint_id: str | None = None,
        data: object = b"{}",
        type: str = "probe.test",
        headers: Mapping[str, str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: Duration = "5s",
        max_latency: Duration = "1s",
    ) -> list[Check]:
        """Send valid and invalid requests to the receiver at `url`, and return each check's result. No store is used.

        `secret`, `scheme` and `endpoint_id` sign an event of `type` with `data`. `headers` are added to each request,
        and `ca_file` holds the trusted CA certificates. Each request is aborted after `timeout`, and fails the latency
        check if it exceeds `max_latency`. Raise `InvalidInput` for an invalid argument.
        """
        signature_scheme = schemes.get_receiving_scheme(scheme)
        extra_headers = setting_values.merge_headers({}, headers or {})
        key = parse_keys(signature_scheme, secret, endpoint_id)[0]
        ca_path = tls_files.validate_ca_file(ca_file) if ca_file else None
        parsed_url = urls.parse_input_url(url)
        cases = ProbeCases(
            parsed_url, signature_scheme, key, payload.to_json(data), check_label("type", type), extra_headers
        )
        return loop.run(
            run_probe(
                cases, ca_path, timeout_seconds=parse_duration(timeout), max_latency_seconds=parse_duration(max_latency)
            )
        )

    # Declarative configuration

    @operation(audit="configuration.applied")
    def apply(self, file: File, *, dry_run: bool = False, prune: bool = False) -> list[Change]:
        """Make the endpoints match the YAML `file` atomically, and return the changes.

        `prune` deletes undeclared endpoints that an earlier `apply` created. `dry_run` saves nothing. Raise
        `InvalidInput`, with the line number, for an invalid declaration.
        """
        return apply_declarations(self._context, endpoint_file.load_endpoints(file), dry_run=dry_run, prune=prune)

    @operation(roles=READERS, retry_safe=True)
    def export(self, *, reveal: bool = False) -> str:
        """Return the endpoints as YAML for `apply`, without signing secrets.

        `reveal` includes unmasked URLs and headers, and raises `Forbidden` for any role but the operator.
        """
        records = self.endpoints.list()
        if reveal:
            self._context.actor.require_role([OPERATOR], "reveal credentials", "reveal")
            endpoint_ids = [record.id for record in records]
            stored_by_id = {endpoint.id: endpoint for endpoint in endpoints.load_endpoints(self._db, endpoint_ids)}
            records = [record for record in records if record.id in stored_by_id]
            for record in records:
                for name in CredentialSettings.__struct_fields__:
                    setattr(record, name, stored_by_id[record.id].get_setting(name))
        return endpoint_file.dump_endpoints(records)

    # Maintenance

    @operation(retry_safe=True)
    def status(self, *, worst: int = 5, quiet: bool = False) -> Status:
        """Return the store's health, with the `worst` least healthy endpoints.

        `quiet` suppresses the message about a missing store, which the result also lists as a problem.
        """
        if quiet:
            self._db.suppress_missing_message()
        return status.get_status(self._db, worst)

    @operation(audit="store.pruned")
    def prune(
        self,
        older_than: Duration,
        *,
        include_dead: bool = False,
        dry_run: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> Pruned:
        """Delete finished history older than the duration `older_than` in short batches, and return the counts.

        Waiting deliveries, idempotency keys and sequences are kept, as are dead letters unless `include_dead`.
        `dry_run` only counts. `progress` is called after each batch. Raise `InvalidInput` for an invalid duration.
        """
        max_age_seconds = parse_duration(older_than)
        with self._db.read(transaction=True):
            cutoff = self._db.get_time() - max_age_seconds
        event_count = pruning.count_events(self._db, cutoff)
        counts = Counter[str]()
        for batch in pruning.prune_history(self._db, cutoff, include_dead=include_dead, dry_run=dry_run):
            counts += batch
            progress("Pruning", counts["events"], event_count)
        return Pruned(
            events=counts["events"],
            deliveries=counts["deliveries"],
            inbox=counts["inbox"],
            endpoints=counts["endpoints"],
            dry_run=dry_run,
        )

    @operation(audit="store.backed_up")
    def backup(self, file: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write a consistent online backup of a SQLite store to `file`, and return its absolute path.

        Raise `NotFound` if there is no store, and `Conflict` on PostgreSQL or if `file` exists and `force` is false.
        """
        self._require_sqlite("backup", "use pg_dump")
        self._require_store()
        path = expand_path(file).absolute()
        store_paths = [
            Path(f"{Path(self._db.address).resolve()}{suffix}") for suffix in ("", *atomic_file.JOURNAL_SUFFIXES)
        ]
        if path.resolve() in store_paths or (path.exists() and not path.is_file()):
            raise Conflict(f"{path} is the store itself, a directory or a device", "name a new file")
        if path.exists() and not force:
            raise Conflict(f"{path} already exists", code="file_exists")
        backups.create_backup(self._db, path, replace=force)
        return path

    @operation(audit="store.restored")
    def restore(self, file: str | os.PathLike[str], *, replace: bool = False, old_key: str | None = None) -> Restored:
        """Restore a SQLite store from the backup `file`, advance its sequences, and return a report.

        With `replace`, an existing store is kept as a copy, and its erasures and revocations are reapplied. `old_key`
        is a second key, for a backup and a store with different keys. Raise `Conflict` on PostgreSQL, if workers are
        running, or if a store exists and `replace` is false.
        """
        db = self._db
        self._require_sqlite("restore", "use pg_restore")
        path = expand_path(file).absolute()
        backups.check_backup(path)
        if backups.is_damaged(Path(db.address)):
            hint = "stop the processes that use it, move it away with its -wal and -shm files, and restore again"
            raise Conflict(f"the store at {db.location} is damaged, so no copy of it can be kept", hint)

        def require_replaceable() -> None:
            if not replace:
                raise Conflict(f"there is already a store at {db.location}", code="store_exists")
            self._require_no_workers()

        if Path(db.address).exists() and db.has_store():
            require_replaceable()
        old_cipher = CredentialCipher(old_key or "", "HOOKCTL_OLD_KEY")
        return backups.restore_backup(db, path, old_cipher, require_replaceable)

    @operation(audit="store.sequences_advanced")
    def lift_sequences(self) -> Restored:
        """Advance the sequences after a restore by another tool, so that receivers do not discard new events as stale.

        Return a report. Raise `NotFound` if there is no store.
        """
        self._require_store()
        with self._db.write() as connection:
            sequences_above = sequences.advance_sequences(connection, self._db.get_time())
        warning = REPEAT_WARNING.format("the backup")
        return Restored(store=self._db.location, sequences_above=sequences_above, warnings=[warning])

    @operation(audit="store.migrated")
    def migrate(self, to: str, *, progress: ProgressCallback = ignore_progress) -> dict[str, int]:
        """Copy a SQLite store to the empty PostgreSQL database `to`, mark it as moved, and return row counts by table.

        `progress` is called after each batch. Raise `UsageError` if `to` is not a postgresql:// URL, `NotFound` if
        there is no store, and `Conflict` if workers are running.
        """
        self._require_sqlite("migrate", "it moves a SQLite store; between servers, use pg_dump and pg_restore")
        with closing(Database(to, key=self._db.cipher.key)) as target_db:
            if not target_db.is_postgres:
                raise UsageError("the new store must be a postgresql:// URL", code="target_not_postgres")
            self._require_store()
            self._require_no_workers()
            return transfer.transfer_store(self._db, target_db, partial(progress, "Copying"))

    generate_key = staticmethod(generate_key)

    @operation(audit="store.encrypted")
    def encrypt(self, *, old_key: str | None = None) -> dict[str, int]:
        """Encrypt all credentials with this client's key, and return the counts. `old_key` is their current key.

        Raise `UsageError` if the client has no key, and `NotFound` if there is no store.
        """
        if not self._db.cipher.key:
            raise UsageError("HOOKCTL_KEY is not set", code="key_missing")
        self._require_store()
        old_cipher = CredentialCipher(old_key or "", "HOOKCTL_OLD_KEY")
        reencrypt_store = partial(reencryption.reencrypt_credentials, old_cipher=old_cipher)
        counts = reencrypt_store(self._db)
        copies = local_copies.find_copies(self._db)
        local_copies.update_copies(self._db, copies, reencrypt_store, "the credentials are encrypted")
        return counts

    @operation(retry_safe=True)
    def outbox_schema(self, dialect: str = "sqlite", table: str = "webhook_outbox") -> str:
        """Return the SQL that creates the outbox `table` in `dialect`. Raise `InvalidInput` if either is invalid."""
        return table_schema.build_schema_sql(dialect, table)

    @operation(audit="outbox.forgotten")
    def outbox_forget(
        self, source: str | os.PathLike[str], *, table: str | None = None, dry_run: bool = False
    ) -> list[Forgotten]:
        """Stop monitoring the outbox `table` (default: all) in `source`, allow its events to be pruned, and return it.

        The table itself is not modified. `dry_run` saves nothing. Raise `NotFound` if the store has no such outbox.
        """
        source_name = get_source_name(source)
        with self._db.read() as connection:
            known_outboxes = outboxes.fetch_outboxes(connection, self._db.get_time())
        table_names = [
            outbox.table for outbox in known_outboxes if outbox.source == source_name and table in (None, outbox.table)
        ]
        if not table_names:
            raise NotFound(f"the store knows no such outbox at {source_name}", code="outbox_not_found")
        return [
            Forgotten(
                source=source_name,
                table=table_name,
                queued_rows=outboxes.delete_outbox(self._db, source_name, table_name, dry_run=dry_run),
            )
            for table_name in table_names
        ]

    @property
    def _db(self) -> Database:
        return self._context.db

    def _require_sqlite(self, command: str, hint: str) -> None:
        if self._db.is_postgres:
            cause = f"{command} is for SQLite stores, and this one is in PostgreSQL"
            raise Conflict(cause, hint, code=f"{command}_in_postgres")

    def _require_store(self) -> None:
        self._db.suppress_missing_message()
        if not self._db.has_store():
            raise NotFound(f"there is no store at {self._db.location}", code="store_not_found")

    def _require_no_workers(self) -> None:
        """Raise `Conflict` if workers are running: their in-flight attempts would be unrecorded and sent again."""
        if workers := status.list_live_workers(self._db):
            pids = ", ".join(str(worker.pid) for worker in workers)
            raise Conflict(f"workers are running on this store (pid {pids})", "stop them first")


def _parse_event_mapping(event: Mapping[str, Any], location: ErrorLocation, clock: Clock) -> ValidatedEvent:
    try:
        if not isinstance(event, Mapping) or "type" not in event:
            raise InvalidInput("an event is a mapping with a type")
        if unknown_fields := event.keys() - _EVENT_FIELDS:
            cause = f"there is no field {min(map(str, unknown_fields))!r}"
            raise InvalidInput(cause, f"use {', '.join(_EVENT_FIELDS)}")
        return parse_event(clock, location, **event)
    except HookctlError as error:
        raise error.with_location(location) from None
