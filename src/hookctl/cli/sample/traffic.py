"""Generates a week of sample history and continuous live traffic, all through the real sender."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Any

from hookctl.cli.sample import fixtures
from hookctl.cli.sample.background import run_in_thread, run_server_in_thread
from hookctl.client.hookctl import Hookctl
from hookctl.core.roles import Actor
from hookctl.net import loop, server
from hookctl.web.serving import run_api_server

HOST = "127.0.0.1"
CUSTOMER = "acme"  # it has an endpoint in each state

_LISTENER_ACCOUNT = "internal"  # the account whose events are sent to the listener
_ACCOUNT_WEIGHTS = {CUSTOMER: 6, "globex": 2, "initech": 2}
_HOURS_AGO = [*range(168, 24, -12), *range(24, 0, -1), 0.1]
_SECONDS_BETWEEN_EVENTS = 2.5


@contextmanager
def open_sample_store(stop: threading.Event | None = None) -> Iterator[Hookctl]:
    """Yield a client of a temporary store with live traffic. A thread that fails sets `stop`; its error is raised."""
    stop = stop or threading.Event()
    random = Random(7)
    clock = _SimulatedClock()
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hookctl-demo-")), "demo.db")
        hooks = stack.enter_context(Hookctl(path, key="")).within(Actor(trust_local=True))
        sockets = stack.enter_context(server.bind_sockets(HOST, 0))
        origin = server.get_server_url(HOST, sockets)
        app = fixtures.create_receiver_app(lambda: clock.hours_ago, Random(7))
        # Start the receivers first, so that they stop after the sender's and listener's in-flight requests finish.
        stack.enter_context(run_in_thread(lambda shutdown: loop.run(server.run_server(app, sockets, shutdown)), stop))
        with Hookctl(path, key="", clock=clock.get_time) as history_hooks:
            _generate_history(history_hooks.within(Actor(trust_local=True)), clock, origin, random, stop)

        def run_listener(shutdown: threading.Event, report: Callable[[Any], None]) -> None:
            hooks.listen(host=HOST, port=0, forward=origin + fixtures.APPLICATION_PATH, report=report, stop=shutdown)

        listener_url = stack.enter_context(run_server_in_thread(run_listener, stop))
        hooks.endpoints.create(f"{listener_url}/webhooks", account=_LISTENER_ACCOUNT, name="listener")
        hooks.emit_many(fixtures.generate_event(random, _LISTENER_ACCOUNT, type) for type in fixtures.EVENT_TYPES)
        stack.enter_context(run_in_thread(lambda shutdown: hooks.deliver(watch=True, keep="8d", stop=shutdown), stop))
        stack.enter_context(run_in_thread(lambda shutdown: _emit_live_events(hooks, random, shutdown), stop))
        yield hooks


@contextmanager
def serve_sample_portal(hooks: Hookctl, stop: threading.Event | None = None) -> Iterator[Callable[[], str]]:
    """Serve the customer portal, and yield a function that creates a sign-in link."""

    def serve_portal(shutdown: threading.Event, report: Callable[[Any], None]) -> None:
        run_api_server(
            hooks, HOST, 0, [f"{HOST}/32"], sender=None, report=lambda events: report(events[0]), stop=shutdown
        )

    with run_server_in_thread(serve_portal, stop or threading.Event()) as url:
        yield lambda: hooks.portal.link(account=CUSTOMER, public_url=url).url


class _SimulatedClock:
    hours_ago: float = _HOURS_AGO[0]

    def get_time(self) -> float:
        return time.time() - self.hours_ago * 3600


def _generate_history(
    hooks: Hookctl, clock: _SimulatedClock, origin: str, random: Random, stop: threading.Event
) -> None:
    for name, event_type in fixtures.EVENT_TYPES.items():
        example = event_type.generate(random)
        hooks.types.add(
            name, description=event_type.description, schema=fixtures.infer_schema(example), example=example
        )
    for receiver in fixtures.RECEIVERS:
        hooks.endpoints.create(
            origin + receiver.path, account=receiver.account, name=receiver.name, **receiver.settings
        )
    for clock.hours_ago in _HOURS_AGO:
        if stop.is_set():
            break
        load_factor = 1 + 0.5 * math.sin(clock.hours_ago * math.tau / 26)
        event_count = round(load_factor * random.uniform(0.8, 1.2) * (45 if clock.hours_ago > 24 else 6))
        accounts = random.choices(list(_ACCOUNT_WEIGHTS), list(_ACCOUNT_WEIGHTS.values()), k=event_count)
        hooks.emit_many(fixtures.generate_event(random, account) for account in accounts)
        hooks.deliver()
    clock.hours_ago = 0


def _emit_live_events(hooks: Hookctl, random: Random, shutdown: threading.Event) -> None:
    weights = _ACCOUNT_WEIGHTS | {_LISTENER_ACCOUNT: 3}
    while not shutdown.wait(random.uniform(0.4, 1.6) * _SECONDS_BETWEEN_EVENTS):
        [account] = random.choices(list(weights), list(weights.values()))
        hooks.emit(**fixtures.generate_event(random, account))
