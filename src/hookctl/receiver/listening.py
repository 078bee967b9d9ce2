"""The lifecycle of `listen`: it starts and stops the server, the inbox and the forwarder."""

import asyncio
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.inbox import RequestResult
from hookctl.net import server
from hookctl.receiver.forwarder import Forwarder, ForwarderConfig
from hookctl.receiver.keyring import Keyring
from hookctl.receiver.listener import Listener, ListenerConfig, ListenerEventHandler
from hookctl.store.db.database import Database
from hookctl.store.db.lock_retry import retry_on_lock_timeout
from hookctl.store.inbox import accepting
from hookctl.store.inbox.forwarding import count_pending


async def run_listener(
    db: Database,
    host: str,
    sockets: list[socket.socket],
    config: ListenerConfig,
    *,
    keys: list[Any] | None,
    forwarding: ForwarderConfig | None,
    count: int | None,
    report: ListenerEventHandler,
    stop: threading.Event,
) -> Counter[str]:
    """Serve on `sockets` until `count` requests are accepted or `stop` is set, and return the count of each verdict.

    `db` should have a short lock timeout, so that `retry_on_lock_timeout` checks `stop` regularly.
    """
    port = sockets[0].getsockname()[1]
    url = server.get_server_url(host, sockets)
    verdicts: Counter[str] = Counter()
    report_errors: list[Exception] = []
    # Reaching `count` closes the server and lets work in progress finish. `stop` also interrupts every wait.
    closing = threading.Event()
    stopped = asyncio.Event()

    def handle_events(events: Sequence[RequestResult | LogEvent]) -> None:
        previous_accepted_count = verdicts["accepted"]
        verdicts.update([event.verdict for event in events if isinstance(event, RequestResult)])
        if forwarder and verdicts["accepted"] > previous_accepted_count:
            forwarder.request_poll()
        if count and verdicts["accepted"] >= count:
            closing.set()
        try:
            report(events)
        except Exception as error:  # such as a closed pipe; the request still gets its response
            report_errors.append(error)
            stop.set()

    async def propagate_stop() -> None:
        while not stop.is_set():
            await asyncio.sleep(0.05)
        closing.set()
        stopped.set()
        if forwarder:
            forwarder.stop()

    scheme = config.scheme
    keyring = Keyring(db, host, port, keys, stop, config.limits.key_reload_delay_seconds)
    retry_on_lock_timeout(stop, db.initialize_store)
    pending_counts = retry_on_lock_timeout(stop, count_pending, db, port)
    await keyring.get_keys("")
    forwarder = forwarding and Forwarder(
        db, port, scheme, keyring, forwarding, handle_events, config.limits.forwarder_grace_seconds
    )
    store_requests = partial(
        accepting.store_requests, db, port, scheme.name, forward=bool(forwarder), content=scheme.signed_content
    )
    app = Listener(config, keyring, partial(retry_on_lock_timeout, stop, store_requests), handle_events, stopped)
    stop_task = asyncio.create_task(propagate_stop())
    if forwarder:
        forwarding_task = asyncio.create_task(forwarder.run())
        forwarding_task.add_done_callback(lambda _: stop.set())
    handle_events(
        [LogEvent("listen.ready", f"Listening on {url}, ready", {"url": url, "port": port, "paths": keyring.paths})]
    )
    for scheme_name, pending_count in pending_counts.items():
        if not forwarder or scheme_name != scheme.name:
            message = f"{pending_count:,} pending on this port will wait for a {scheme_name} listener that forwards"
            handle_events([LogEvent("forward.waiting", message, {"scheme": scheme_name, "count": pending_count})])
    await server.run_server(app, sockets, closing, config.limits)
    if forwarder:
        forwarder.start_draining()
        await forwarding_task
    stop_task.cancel()
    if report_errors:
        raise report_errors[0]
    return verdicts
