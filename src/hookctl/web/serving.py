"""`serve`: the API and the portal, in this process or in several children, and an optional delivery worker."""

import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from hookctl.client.hookctl import Hookctl
from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent, WorkerEventHandler
from hookctl.core.errors import StoreUnavailable
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, CustomerLimits, ServerLimits
from hookctl.net import loop, server
from hookctl.net.http_connection import FastPath
from hookctl.process.supervisor import ChildSpec, Supervisor
from hookctl.web.api.app import create_app
from hookctl.web.portal.app import PREFIX, create_portal
from hookctl.web.portal.sessions import CustomerSessions
from hookctl.web.portal.site import PortalConfig
from hookctl.web.request_log import RequestLog

_CHILD_READY_EVENT_NAME = "server.ready"  # for the parent, which logs one `serve.ready` for all children
_RESTART_DELAY_SECONDS = 0.2  # short, because new connections to a dead child's socket wait for its replacement


class ServerProcesses(NamedTuple):
    process_count: int
    open_client: Callable[[], Hookctl]  # called in each process, so it must be picklable


class _AppOptions(NamedTuple):
    networks: tuple[str, ...]
    limits: CustomerLimits
    defaults: Mapping[str, Any] | None
    public_url: str | None
    site: PortalConfig
    server_limits: ServerLimits


def run_api_server(
    hooks: Hookctl,
    host: str,
    port: int,
    networks: Iterable[str],
    *,
    limits: CustomerLimits = CustomerLimits(),  # noqa: B008
    defaults: Mapping[str, Any] | None = None,
    public_url: str | None = None,
    site: PortalConfig | None = None,
    server_limits: ServerLimits = DEFAULT_SERVER_LIMITS,
    processes: ServerProcesses | None = None,
    sender: Callable[[], object] | None,
    report: WorkerEventHandler,
    stop: threading.Event,
) -> None:
    """Serve on `host` and `port` until `stop` is set, in `processes` if given and otherwise in this thread.

    `sender`, the delivery worker, runs on a thread. If it exits, the server stops and re-raises the worker's error.
    """
    options = _AppOptions(tuple(networks), limits, defaults, public_url, site or PortalConfig(), server_limits)
    # With `processes` too, to reject invalid options before a child starts.
    app, fast_path = _create_root_app(hooks, options)
    sender_futures: list[Future[object]] = []

    def announce_and_start_sender() -> None:
        report([LogEvent("serve.ready", f"Serving the API on {url}, ready", {"url": url})])
        if not has_token:
            report([LogEvent("serve.no_token", "It has no token yet")])
        if sender:
            sender_futures.append(sender_executor.submit(sender))
            sender_futures[0].add_done_callback(lambda _: stop.set())

    with server.bind_sockets(host, port) as sockets, ThreadPoolExecutor(1, "hookctl-sender") as sender_executor:
        hooks.initialize_store()
        hooks.with_short_lock_timeout().initialize_store()
        has_token = bool(hooks.tokens.list(limit=1))
        url = server.get_server_url(host, sockets)
        try:
            with RequestLog(report, server_limits.max_queued_log_entries) as request_log:
                if processes:
                    _supervise_servers(processes, options, sockets, request_log, announce_and_start_sender, stop)
                else:
                    announce_and_start_sender()
                    loop.run(server.run_server(app, sockets, stop, server_limits, request_log.add_request, fast_path))
        finally:
            stop.set()
    for future in sender_futures:
        future.result()


def _create_root_app(hooks: Hookctl, options: _AppOptions) -> tuple[ASGIApp, FastPath]:
    api = create_app(
        hooks, options.networks, options.limits, options.defaults, options.public_url, options.server_limits
    )
    sessions = CustomerSessions(hooks, api.authenticator.make_actor)
    portal = create_portal(sessions, api.executor, api.memory_budget, options.site)
    portal_prefix = f"{PREFIX}/"

    def route_request(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope["path"]
        return (portal if path == PREFIX or path.startswith(portal_prefix) else api)(scope, receive, send)

    return route_request, api.fast_path


def _supervise_servers(
    processes: ServerProcesses,
    options: _AppOptions,
    sockets: list[socket.socket],
    request_log: RequestLog,
    on_ready: Callable[[], None],
    stop: threading.Event,
) -> None:
    """Serve in child processes until `stop` is set. Call `on_ready` once, when all of them have started."""
    starting_indexes = set(range(processes.process_count))

    def handle_events(events: Sequence[WorkerEvent]) -> None:
        match events:
            case [LogEvent(name, _, {"index": index})] if name == _CHILD_READY_EVENT_NAME:
                if starting_indexes == {index}:
                    on_ready()
                starting_indexes.discard(index)
            case _:
                request_log.add_events(events)

    # The parent keeps every socket open, so that no connection is refused while a child is being replaced.
    with ExitStack() as open_sockets:
        specs = []
        for index in range(processes.process_count):
            listeners = [server.clone_listener(listener) for listener in sockets] if index else sockets
            descriptors = [open_sockets.enter_context(listener).fileno() for listener in listeners]
            child_main = partial(_serve_in_child, processes.open_client, options, descriptors, index)
            specs.append(ChildSpec(child_main, descriptors))
        supervisor = Supervisor("server", stop, handle_events, _RESTART_DELAY_SECONDS)
        supervisor.run_children(specs, on_shutdown=open_sockets.close)


def _serve_in_child(
    open_client: Callable[[], Hookctl],
    options: _AppOptions,
    descriptors: list[int],
    index: int,
    report: WorkerEventHandler,
    stop: threading.Event,
) -> None:
    sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    limits = options.server_limits
    with (
        loop.tune_garbage_collector(),
        open_client() as hooks,
        RequestLog(report, limits.max_queued_log_entries) as request_log,
    ):
        app, fast_path = _create_root_app(hooks, options)
        for client in (hooks, hooks.with_short_lock_timeout()):
            with suppress(StoreUnavailable):  # a replacement that starts during an outage responds with 503
                client.initialize_store()
        report([LogEvent(_CHILD_READY_EVENT_NAME, "", {"index": index})])
        loop.run(server.run_server(app, sockets, stop, limits, request_log.add_request, fast_path))
