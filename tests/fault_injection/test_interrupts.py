"""A signal handler that raises or emits, run at each interruption point of a call.

A profile function simulates the handler. Python runs handlers when a function starts or resumes and when a C
function returns, and the profiler reports those points deterministically.
"""

import itertools
import signal
import sys
from contextlib import contextmanager, suppress

import pytest

from hookctl import Hookctl, KeyConflict, StoreUnavailable
from hookctl.store.db.config import StoreConfig

pytestmark = [
    # An interrupt can abandon a generator or an idle connection, which the garbage collector then finalizes.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


class Interrupt(Exception):
    pass


def raise_interrupt():
    raise Interrupt


@contextmanager
def run_handler_at(point_index, handler):
    """Call `handler` at the distinct code location `point_index`. Yield a list that is empty if none was reached."""
    locations = set()
    reached = []

    def handle_profile_event(frame, event, argument):
        module = frame.f_globals["__name__"]
        caller = frame.f_back
        if not module.startswith(("hookctl.store.db", "hookctl.client")):
            # Elsewhere, only the context managers and the driver calls that hookctl itself makes.
            is_library = module.startswith(("contextlib", "psycopg"))
            if not (is_library and caller.f_globals["__name__"].startswith("hookctl")):
                return
        if event != "c_call":
            locations.add((frame.f_code, frame.f_lasti, event, module == "contextlib" and caller.f_lasti))
        if len(locations) > point_index:
            sys.setprofile(None)
            reached.append(True)
            handler()

    sys.setprofile(handle_profile_event)
    try:
        yield reached
    finally:
        sys.setprofile(None)


@pytest.fixture
def client(db):
    """Yield a client with `pool_size=1`, so that a single leaked connection makes a later call time out."""
    config = StoreConfig(pool_size=1, self_deadlock_timeout_seconds=0.001)
    with Hookctl(db, lock_timeout="10s", store_config=config) as hooks:
        hooks.emit("order.first", key="first")
        yield hooks


def emit_event(hooks):
    return [hooks.emit("order.interrupted").id]


def emit_conflict(hooks):
    with suppress(KeyConflict):
        hooks.emit("order.conflict", key="first")
    return []


def emit_in_atomic(hooks):
    with hooks.atomic():
        return emit_event(hooks)


def get_stored_ids(db):
    with Hookctl(db) as reader:
        return {event.id for event in reader.events.stream()}


@pytest.mark.parametrize("operation", [emit_event, emit_conflict, emit_in_atomic])
def test_emit_in_except_block_is_stored_and_no_pool_slot_leaks(db, client, operation):
    acknowledged_ids = []
    for point_index in itertools.count():
        try:
            with run_handler_at(point_index, raise_interrupt) as reached:
                acknowledged_ids += operation(client)
        except Interrupt:
            assert client._db._pool._queue == []
            acknowledged_ids.append(client.emit("order.retried").id)
        if not reached:
            break

    assert point_index > 100
    assert set(acknowledged_ids) <= get_stored_ids(db)


def test_atomic_block_that_catches_an_interrupt_commits_every_acknowledged_event_or_raises(db, client):
    acknowledged_ids = []
    for point_index in itertools.count():
        with suppress(StoreUnavailable):
            with client.atomic():
                block_ids = emit_event(client)
                try:
                    with run_handler_at(point_index, raise_interrupt) as reached:
                        block_ids += emit_event(client)
                except Interrupt:
                    block_ids += emit_event(client)
            acknowledged_ids += block_ids
        if not reached:
            break

    assert len(acknowledged_ids) > 100
    assert set(acknowledged_ids) <= get_stored_ids(db)


def test_emit_in_handler_is_stored_or_rejected_and_never_joins_the_interrupted_call(db, client):
    acknowledged_ids = []
    error_codes = set()

    def emit_and_raise():
        try:
            acknowledged_ids.append(client.emit("process.stopping").id)
        except StoreUnavailable as error:
            error_codes.add(error.code)
        raise Interrupt

    for point_index in itertools.count():
        with suppress(Interrupt), run_handler_at(point_index, emit_and_raise) as reached:
            client.emit("order.interrupted")
        if not reached:
            break

    assert acknowledged_ids and error_codes == {"transaction_deadlock"}
    assert set(acknowledged_ids) <= get_stored_ids(db)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")
def test_emit_after_a_real_signal_is_stored(db, client):
    acknowledged_ids = []
    previous_handler = signal.signal(signal.SIGVTALRM, lambda *_: raise_interrupt())
    try:
        for _ in range(20):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                for _ in range(100):
                    acknowledged_ids += emit_event(client)
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except Interrupt:
                acknowledged_ids += emit_event(client)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)

    assert set(acknowledged_ids) <= get_stored_ids(db)
