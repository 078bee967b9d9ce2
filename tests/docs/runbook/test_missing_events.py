"""The runbook's procedures for undelivered events."""


def test_runbook_finds_and_replays_the_delivery_of_one_resource(run_runbook_block, hooks, receiver):
    hooks.endpoints.create(receiver.url, account="acme")
    receiver.set_responses(404)
    [failed_id], [other_id] = (
        hooks.emit("a.b", account="acme", resource=f"order_{n}").deliveries for n in (1234, 1235)
    )
    hooks.deliver()
    receiver.set_responses(200)

    list_result, _ = run_runbook_block("We never got order 1234")
    hooks.deliver()

    assert failed_id in list_result.stdout and "404" in list_result.stdout and other_id not in list_result.stdout
    assert [request.json["resource"] for request in receiver.requests[2:]] == ["order_1234"]


def test_runbook_resends_events_since_a_start_time(run_runbook_block, hooks, timed_hooks, clock, receiver):
    def emit_and_deliver(event_type, data, status_code=200):
        receiver.set_responses(status_code)
        timed_hooks.emit(event_type, data, account="acme")
        timed_hooks.deliver()

    def run_block_and_get_sent_data(block_index):
        receiver.requests.clear()
        run_runbook_block("Send us everything since Tuesday", block_index)
        hooks.deliver()
        return sorted(request.json["data"] for request in receiver.requests)

    hooks.endpoints.create(receiver.url, account="acme", name="billing", events=["invoice.*"])
    clock.advance_time(-5 * 86400)
    emit_and_deliver("order.paid", "too old")
    emit_and_deliver("invoice.paid", "died too long ago", 404)
    clock.advance_time(4 * 86400)
    emit_and_deliver("invoice.paid", "dead", 404)
    emit_and_deliver("invoice.paid", "accepted")
    emit_and_deliver("order.paid", "never had")
    hooks.endpoints.update("billing", events=["*"])

    assert run_block_and_get_sent_data(0) == ["dead", "never had"]
    assert run_block_and_get_sent_data(0) == []
    assert run_block_and_get_sent_data(1) == ["accepted", "dead", "never had"]
