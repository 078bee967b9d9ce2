"""The rate limit on a customer's changes to its endpoints."""

import pytest

from hookctl import RateLimited
from hookctl.core import limits
from hookctl.core.roles import APPLICATION, CUSTOMER, Actor

URL = "https://example.com"


def test_customer_endpoint_changes_share_one_rate_limit(timed_hooks, clock):
    customer = timed_hooks.within(Actor(CUSTOMER, "acme")).endpoints
    customer.create(URL, name="a")
    customer.delete(customer.create(URL).id)
    for index in range(limits.ENDPOINT_CHANGES.per_minute - 3):
        customer.update("a", events=f"type{index}")
    endpoints_before = customer.list()

    for change in (
        lambda: customer.create(URL),
        lambda: customer.update("a", events="other"),
        lambda: customer.delete("a"),
        lambda: customer.disable("a"),
        lambda: customer.enable("a"),
        lambda: customer.rotate_secret("a"),
        lambda: customer.expire_secrets("a"),
    ):
        with pytest.raises(RateLimited) as caught:
            change()
        assert (caught.value.code, caught.value.values["retry_after"]) == ("rate_limited", 1)

    assert customer.list() == endpoints_before
    assert timed_hooks.within(Actor(CUSTOMER, "other")).endpoints.create(URL).account == "other"
    assert timed_hooks.within(Actor(APPLICATION)).endpoints.update("acme/a", events="b").events == ("b",)
    clock.advance_time(1)
    assert customer.delete("a") == 0
