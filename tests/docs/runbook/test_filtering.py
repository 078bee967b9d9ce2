"""The runbook's procedure for filtering an endpoint's events."""


def test_runbook_filter_excludes_orders_up_to_100(run_runbook_block, hooks, receiver):
    small, large = (hooks.emit("order.created", {"total": total}, account="acme") for total in (100, 101))
    hooks.endpoints.create(receiver.url, account="acme", name="billing")

    preview, _ = run_runbook_block("Only send us orders over 100")
    for event_type, total in ("order.created", 99), ("order.created", 100.5), ("invoice.paid", 5):
        hooks.emit(event_type, {"total": total}, account="acme")
    hooks.deliver()

    assert large.id in preview.stdout and small.id not in preview.stdout
    assert sorted(request.json["data"]["total"] for request in receiver.requests) == [5, 100.5]
