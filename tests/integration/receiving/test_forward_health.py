"""`status --check` fails on failed and overdue forwards."""

import pytest

from support.network import wait_for_value, wait_until


def get_problem_codes(hooks):
    return [problem.code for problem in hooks.status().problems(300, service=True)]


def store_failed_forward(hooks, listener, webhook_id):
    listener.send(id=webhook_id)
    wait_for_value(lambda: hooks.inbox.show(webhook_id).status, "failed")


def test_status_check_reports_failed_forward_until_replayed(hooks, listen, receiver, cli):
    receiver.set_responses(404, 200)
    listener = listen(forward=receiver.url)
    store_failed_forward(hooks, listener, "msg_lost")

    message = cli("status", "--check", "--service", code=1).stderr

    for expected in ("1 forward failed", "msg_lost", f"port {listener.port}", "404", "inbox replay --failed"):
        assert expected in message
    assert cli.run_json("status")["failed_forwards"]["count"] == 1
    cli("inbox", "replay", "--failed")
    assert cli("status", "--check").stdout == "ok\n"


def test_failed_forward_is_reported_for_24_hours_after_last_failure(timed_hooks, clock, listen, receiver):
    receiver.set_responses(404)
    store_failed_forward(timed_hooks, listen(timed_hooks, forward=receiver.url), "msg_lost")
    clock.advance_time(86401)
    assert get_problem_codes(timed_hooks) == []

    timed_hooks.inbox.replay(failed=True)

    wait_for_value(lambda: get_problem_codes(timed_hooks), ["forwards_failed"])


def test_status_check_reports_overdue_forwards_per_port(timed_hooks, clock, listen, receiver, cli):
    receiver.set_responses(503)
    clock.advance_time(-4200)
    listeners = [listen(timed_hooks, forward=receiver.url, retry_schedule="1h") for _ in range(2)]
    for index, listener in enumerate(listeners):
        listener.send(id=f"msg_{index}")
        wait_until(lambda: timed_hooks.inbox.list()[0].attempt_count)
    for listener in listeners:
        listener.stop()
    assert get_problem_codes(timed_hooks) == []

    stderr = cli("status", "--check", "--service", code=1).stderr

    for expected in ("overdue by 10m", "msg_0", "msg_1", *(f"port {listener.port}" for listener in listeners)):
        assert expected in stderr
    assert cli("status", "--check", "--max-lag", "1h").stdout == "ok\n"


@pytest.mark.sqlite_only
def test_status_instruction_count_is_independent_of_inbox_size(hooks):
    def add_requests(first_number, row_count):
        with hooks._db.write() as connection:
            for status, due_at, failed_at in (("pending", 1.0, None), ("failed", None, hooks._db.get_time())):
                connection.insert_rows(
                    "inbox",
                    "id, webhook_id, port, path, scheme, verdict, status, received_at, next_attempt_at, failed_at, "
                    "head, body",
                    [
                        (f"in_{status}{n}", "msg", 80, "/", "github", "accepted", status, 1, due_at, failed_at, "", "")
                        for n in range(first_number, first_number + row_count)
                    ],
                )

    def count_instructions():
        instructions = []
        with hooks._db.read() as connection:  # `status` reuses this connection, the only one in the pool.
            connection.raw.set_progress_handler(lambda: instructions.append(1), 100)
        causes = [problem.cause for problem in hooks.status().problems()]
        assert len(causes) == 2 and all("1,000 or more" in cause for cause in causes)
        return len(instructions)

    add_requests(0, 1000)
    baseline = count_instructions()
    add_requests(1000, 9000)

    assert 0 < count_instructions() < 1.1 * baseline
