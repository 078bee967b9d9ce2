"""SIGKILL and SIGSTOP: no acknowledged event is lost, and only unrecorded attempts are repeated."""

import json
import random
import signal
import sys
import time

from support.faults import KILLED_IMPORT_SCRIPT, fetch_rows
from support.network import wait_for_value
from support.work import (
    BlockedResponse,
    delay_response,
    find_duplicate_ids,
    get_delivered_ids,
    populate_store,
    wait_for_workers,
    wait_until_drained,
)

EMITTER_SCRIPT = """
import itertools, hookctl
hooks = hookctl.Hookctl()
for n in itertools.count():
    print(hooks.emit("a.b", {"n": n}).id, flush=True)
"""


def test_takeover_from_killed_workers_repeats_only_unrecorded_attempts(db, hooks, receiver, spawn):
    rng = random.Random(1)
    workers = [spawn("deliver", "--watch") for _ in range(3)]
    hooks.emit("nobody.listens")
    wait_for_workers(db, 3)
    receiver.set_responses(delay_response(0.03))
    deliveries = populate_store(hooks, receiver, 6, 80, concurrency=2)

    unrecorded_ids = set()
    for killed_worker in workers[:2]:
        receiver.wait_for(len(receiver.requests) + rng.randrange(10, 60))
        killed_worker.kill()
        killed_worker.wait()
        recorded_ids = get_delivered_ids(db)
        time.sleep(0.2)  # lets the receiver read the requests that were already sent
        unrecorded_ids |= set(receiver.ids) - recorded_ids
    wait_until_drained(hooks)

    assert set(receiver.ids) == get_delivered_ids(db) == set(deliveries)
    assert find_duplicate_ids(receiver) <= unrecorded_ids
    assert "taking over" in workers[2].stop().err


def test_single_deliver_run_resends_the_in_flight_request_of_a_killed_worker(hooks, receiver, spawn):
    receiver.set_responses(receiver.block_until_closed, 200)
    [delivery] = populate_store(hooks, receiver, 1, 1)
    worker = spawn("deliver", "--watch")
    receiver.wait_for(1)
    worker.kill()

    assert hooks.deliver().delivered == 1
    assert receiver.ids == [delivery, delivery]
    assert receiver.requests[0].body == receiver.requests[1].body


def test_worker_suspended_past_its_lease_cannot_overwrite_the_result(hooks, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse(410), 200)
    deliveries = populate_store(hooks, receiver, 1, 5, concurrency=1, timeout="60s")
    suspended_worker = spawn("deliver", "--watch")
    [first_request] = receiver.wait_for(1)
    suspended_worker.send_signal(signal.SIGSTOP)
    blocked_response.open()
    assert hooks.deliver().delivered == 5

    suspended_worker.send_signal(signal.SIGCONT)
    wait_for_value(lambda: len(hooks.deliveries.show(first_request.id).attempts), 2)

    stored_delivery = hooks.deliveries.show(first_request.id)
    assert (stored_delivery.status, stored_delivery.last_status_code, stored_delivery.attempt_count) == (
        "delivered",
        200,
        2,
    )
    assert hooks.endpoints.show("e0").status == "enabled"
    [later_delivery] = hooks.emit("a.b").deliveries
    wait_until_drained(hooks)  # the resumed worker has registered again
    suspended_worker.stop()
    assert sorted(receiver.ids) == sorted(
        [first_request.id, *deliveries, later_delivery]
    )  # no prefetched delivery was sent twice


def test_events_acknowledged_by_a_killed_emitter_are_stored_with_their_deliveries(db, hooks, receiver, spawn):
    rng = random.Random(2)
    acknowledged_ids = set()
    populate_store(hooks, receiver, 2, 0)

    for _ in range(3):
        emitter = spawn("-c", EMITTER_SCRIPT, program=[sys.executable])
        emitter.wait_for_output("evt_")
        time.sleep(rng.uniform(0, 0.03))
        emitter.kill()
        emitter.wait()
        acknowledged_ids.update(emitter.out.split("\n")[:-1])
    acknowledged_ids.add(hooks.emit("a.b").id)
    hooks.deliver()

    events = dict(fetch_rows(db, "SELECT id, sequence FROM events"))
    assert acknowledged_ids <= events.keys()
    assert sorted(events.values()) == list(range(1, len(events) + 1))
    received = sorted((request.json["id"], request.path) for request in receiver.requests)
    assert received == sorted((event, path) for event in events for path in ("/0", "/1"))


def test_killed_import_is_atomic(db, hooks, receiver, spawn, tmp_path):
    rng = random.Random(3)
    event_count = 6000
    file = tmp_path / "events.jsonl"
    file.write_text("".join(json.dumps({"type": "a.b", "data": {}, "key": f"k{n}"}) + "\n" for n in range(event_count)))
    populate_store(hooks, receiver, 1, 0)
    tables = ("events", "event_keys", "deliveries")
    count_query = (
        f"SELECT {', '.join(f'(SELECT count(*) FROM {table})' for table in tables)}, max(sequence) FROM accounts"
    )

    observed_counts = []
    for progress, delay in (
        (event_count // 2, 0),
        (rng.randrange(event_count), 0.002),
        (event_count, rng.uniform(0, 0.005)),
    ):
        importer = spawn("-c", KILLED_IMPORT_SCRIPT, file, progress, delay, program=[sys.executable])
        importer.wait_for_exit(-signal.SIGKILL)
        observed_counts += fetch_rows(db, count_query)

    assert observed_counts[0] == (0,) * 4 and set(observed_counts) <= {(0,) * 4, (event_count,) * 4}
    retry_result = hooks.emit_file(file)
    assert retry_result.emitted + retry_result.duplicates == event_count
    assert fetch_rows(db, count_query) == [(event_count,) * 4]
