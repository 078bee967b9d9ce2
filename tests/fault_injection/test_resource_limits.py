"""File descriptor limits, unresponsive endpoints and large bodies cause no starvation and no wasted attempt."""

import asyncio
import sys

import httpx
import pytest

from support.faults import fetch_rows
from support.network import wait_for_value
from support.work import emit_events, get_delivered_ids, populate_store, run_worker_thread

pytestmark = pytest.mark.sqlite_only

MAX_SIZE_DATA = {"text": "x" * (4 * 1024 * 1024 - 20)}


def build_command_with_file_limit(max_open_files):
    return ["sh", "-c", f'ulimit -n {max_open_files} && exec "$@"', "sh", sys.executable, "-m", "hookctl"]


@pytest.mark.parametrize("max_open_files", [128, 256])
def test_500_endpoints_succeed_on_the_first_attempt_under_a_low_descriptor_limit(
    db, hooks, receiver, spawn, max_open_files
):
    deliveries = populate_store(hooks, receiver, 500, 2)

    spawn("deliver", program=build_command_with_file_limit(max_open_files)).wait_for_exit()

    assert sorted(receiver.ids) == sorted(deliveries)
    assert fetch_rows(db, "SELECT DISTINCT status, attempt_count FROM deliveries") == [("delivered", 1)]


def test_unresponsive_endpoints_do_not_block_a_healthy_endpoint(db, hooks, receiver):
    receiver.set_responses(lambda request: 200 if request.path == "/hooks" else receiver.block_until_closed(request))
    populate_store(hooks, receiver, 20, 200, timeout="10m")
    hooks.endpoints.create(receiver.url, account="healthy")

    with run_worker_thread(hooks):
        receiver.wait_for(20)
        healthy_ids = set(emit_events(hooks, 200, account="healthy"))
        try:
            wait_for_value(lambda: get_delivered_ids(db), healthy_ids)
            assert len(receiver.requests) <= 200 + 20 * 4  # the concurrency window grows only after a success
        finally:
            receiver.set_responses(200)
            receiver.closing.set()


def test_all_endpoints_are_scheduled_when_failing_endpoints_outnumber_the_queues(db, hooks, receiver, spawn):
    receiver.set_responses(lambda request: 200 if request.path == "/hooks" else receiver.block_until_closed(request))
    populate_store(hooks, receiver, 20, 100, timeout="500ms")
    hooks.endpoints.create(receiver.url, account="healthy")
    worker = spawn("deliver", "--watch", program=build_command_with_file_limit(128))

    wait_for_value(lambda: len({request.path for request in receiver.requests}), 20)
    healthy_ids = set(emit_events(hooks, 100, account="healthy"))
    wait_for_value(lambda: get_delivered_ids(db), healthy_ids)

    worker.stop()
    assert all(
        error.startswith("timeout") for (error,) in fetch_rows(db, "SELECT error FROM attempts WHERE error > ''")
    )


def test_max_size_event_fans_out_to_100_endpoints_in_bounded_memory(hooks, receiver, spawn):
    sizes = []

    def record_body_size(request):
        sizes.append(len(request.body))
        request.body = b""
        return 200

    receiver.set_responses(record_body_size)
    populate_store(hooks, receiver, 100, 0)
    hooks.emit("a.b", MAX_SIZE_DATA)
    script = "import hookctl; hookctl.Hookctl().deliver(); print(open('/proc/self/status').read())"

    if sys.platform == "linux":
        worker = spawn("-c", script, program=[sys.executable]).wait_for_exit()
        assert int(worker.wait_for_output(r"VmHWM:\s*(\d+) kB")[1]) < 500_000
    else:
        hooks.deliver()

    assert len(sizes) == 100 and min(sizes) > len(MAX_SIZE_DATA["text"])


def test_memory_budget_for_large_bodies_is_shared_round_robin(hooks, receiver):
    paths = []

    async def handle_request(request):
        paths.append(request.url.path)
        await asyncio.sleep(0.2)
        return httpx.Response(200)

    populate_store(hooks, receiver, 60, 0)
    for _ in range(4):
        hooks.emit("a.b", MAX_SIZE_DATA)

    assert hooks.deliver(transport=httpx.MockTransport(handle_request)).delivered == 240
    assert len(set(paths[:100])) == 60
