"""DNS caching and repeated lookups. A preloaded resolver library returns only loopback addresses."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import support
from support.proxy import Proxy
from support.receiver import Response
from support.sending import emit_deliveries

pytestmark = [pytest.mark.sqlite_only, pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")]

CURRENT_ADDRESS = "127.0.0.1"
STALE_ADDRESS = "127.0.0.2"
NOT_FOUND = "none"


@pytest.fixture
def drain_with_resolver(require_dependency, spawn, tmp_path):
    """Return a function that runs the worker with one DNS answer per lookup; further lookups fail."""
    library = tmp_path / "resolver.so"
    answers_path = tmp_path / "answers"
    source = Path(support.__file__).with_name("resolver.c")
    subprocess.run(
        [require_dependency(shutil.which("cc"), "a C compiler"), "-shared", "-fPIC", "-o", library, source], check=True
    )

    def run_worker(answers, *options):
        answers_path.write_text("\n".join(answers))
        spawn(
            "deliver", "--drain", *options, env={"LD_PRELOAD": str(library), "ANSWERS": str(answers_path)}
        ).wait_for_exit()

    return run_worker


def create_endpoint(hooks, receiver, **options):
    hooks.endpoints.create(f"http://receiver.test:{receiver.port}/", allow_network="private", **options)


def list_error_prefixes(hooks, delivery_id):
    return [
        attempt.error and attempt.error.partition(":")[0] for attempt in hooks.deliveries.show(delivery_id).attempts
    ]


@pytest.mark.parametrize("schedule", ["0s,0s", "1200ms,1200ms"])
@pytest.mark.parametrize(("first_answer", "error"), [(NOT_FOUND, "DNS error"), (STALE_ADDRESS, "connection error")])
def test_each_retry_resolves_host_again(hooks, receiver, drain_with_resolver, first_answer, error, schedule):
    create_endpoint(hooks, receiver, retry_schedule=schedule)
    [delivery_id] = emit_deliveries(hooks, 1)

    drain_with_resolver([first_answer, first_answer, CURRENT_ADDRESS])

    assert list_error_prefixes(hooks, delivery_id) == [error, error, None]


def test_retry_resolves_proxy_host_again(hooks, receiver, drain_with_resolver):
    hooks.endpoints.create(receiver.url, retry_schedule="50ms")
    [delivery_id] = emit_deliveries(hooks, 1)

    with Proxy() as proxy:
        drain_with_resolver([NOT_FOUND, CURRENT_ADDRESS], "--proxy", f"http://proxy.test:{proxy.server_port}")

    assert list_error_prefixes(hooks, delivery_id) == ["DNS error", None]


def test_working_address_is_cached(hooks, receiver, drain_with_resolver):
    create_endpoint(hooks, receiver, concurrency=1, retry_schedule="none")
    receiver.set_responses(Response(200, {"connection": "close"}))
    emit_deliveries(hooks, 5)

    drain_with_resolver([CURRENT_ADDRESS])

    assert len(receiver.requests) == 5


def test_hanging_lookups_block_neither_other_hosts_nor_exit(hooks, receiver, drain_with_resolver):
    for index in range(50):
        hooks.endpoints.create(f"http://slow{index}.test/", account="noisy", timeout="2s", retry_schedule="none")
    [blocked_id, *_] = hooks.emit("a.b", account="noisy").deliveries
    create_endpoint(hooks, receiver, timeout="2s", retry_schedule="none")
    [delivery_id] = emit_deliveries(hooks, 1)

    drain_with_resolver([CURRENT_ADDRESS])

    assert (list_error_prefixes(hooks, delivery_id), list_error_prefixes(hooks, blocked_id)) == ([None], ["timeout"])


def test_host_with_leading_hyphen_is_resolved(hooks, receiver, drain_with_resolver):
    hooks.endpoints.create(f"http://-a.test:{receiver.port}/", allow_network="private", retry_schedule="none")
    [delivery_id] = emit_deliveries(hooks, 1)

    drain_with_resolver([CURRENT_ADDRESS])

    assert list_error_prefixes(hooks, delivery_id) == [None]
