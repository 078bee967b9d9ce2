"""One module-level client under gunicorn's gevent worker, and under other orders of monkey patching."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs fork")

GREENLETS_PROGRAM = """
import gevent, gevent.monkey, hookctl, os
hooks = hookctl.Hookctl(lock_timeout="20s")
hooks.initialize_store()
gevent.monkey.patch_all(thread=False)

def roll_back():
    try:
        with hooks.atomic():
            hooks.emit("order.rolled_back")
            gevent.sleep(0.1)
            raise ZeroDivisionError
    except ZeroDivisionError:
        pass

def emit_with_timeout():
    with gevent.Timeout(0.02, False):
        hooks.emit("order.timed_out")

def fork():
    if not os.fork():  # Not awaited: gevent's waitpid hangs if the child exits before its SIGCHLD handler is set.
        os._exit(0)

first = gevent.spawn(roll_back)
gevent.sleep(0.01)
timeouts = [gevent.spawn(emit_with_timeout) for _ in range(25)]
emits = [gevent.spawn(hooks.emit, "order.stored") for _ in range(30)]
gevent.joinall([first, *timeouts, *emits, gevent.spawn(fork)], raise_error=True)
print(*(greenlet.value.id for greenlet in emits))
"""


@pytest.mark.parametrize(
    ("options", "prepare_on_import"),
    [(["--preload"], ""), (["--preload"], "1"), ([], "")],
    ids=["lazy", "eager", "late"],
)
def test_gunicorn_stores_every_acknowledged_event(hooks, spawn, tmp_path, options, prepare_on_import):
    server = spawn(
        *("--worker-class=gevent", "--bind=127.0.0.1:0", f"--pythonpath={Path(__file__).parents[1]}", *options),
        *("--no-control-socket", "support.gevent_app:application"),
        program=[sys.executable, "-m", "gunicorn"],
        env={"PREPARE_ON_IMPORT": prepare_on_import},
        cwd=tmp_path,
    )
    paths = ["/emit" if index % 20 else "/rollback" for index in range(120)]
    try:
        url = server.wait_for_output(r"Listening at: (\S+)")[1]
        with httpx.Client(base_url=url, timeout=30, trust_env=False) as client, ThreadPoolExecutor(30) as threads:
            responses = list(threads.map(client.post, paths))
    finally:
        server.terminate()
        server.wait(45)

    assert {response.status_code for response in responses} == {200}, server.err
    assert {event.id for event in hooks.events.stream()} == {response.text for response in responses} - {""}


def test_greenlets_wait_cooperatively_on_connections_opened_before_patching(hooks, spawn):
    program = spawn("-c", GREENLETS_PROGRAM, program=[sys.executable]).wait_for_exit()

    assert {event.id for event in hooks.events.stream(type="order.stored")} == set(program.out.split())
    assert hooks.events.list(type="order.rolled_back") == []
