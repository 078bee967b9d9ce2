import socket
import time


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds=45):
    """Poll `condition` until its result is truthy, and return that. The timeout catches hangs; it measures no speed."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s; the last value was {result!r}"
        time.sleep(0.02)
    return result


def wait_for_value(get_value, expected, timeout_seconds=45):
    """Poll `get_value` until it returns `expected`. Unlike a comparison in `wait_until`, a timeout shows the value."""
    deadline = time.monotonic() + timeout_seconds
    while (value := get_value()) != expected:
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s: {value!r} != {expected!r}"
        time.sleep(0.02)
