import pytest

from hookctl import Hookctl
from orders.models import Order


@pytest.fixture
def customer(client, django_user_model):
    user = django_user_model.objects.create_user("ada")
    client.force_login(user)
    return user


def test_order_emits_event_to_customer_account(client, customer, webhooks):
    client.post("/", {"item": "teapot", "quantity": 2})

    [event] = webhooks.events()
    assert (event.type, event.account) == ("order.placed", f"customer_{customer.pk}")
    assert event.data == {"order": Order.objects.get().pk, "item": "teapot", "quantity": 2, "total": "49.80"}


def test_failed_order_emits_no_event(client, customer, webhooks):
    assert "We do not have that many" in client.post("/", {"item": "teapot", "quantity": 11}).text
    client.post("/", {"item": "cup", "quantity": 1})

    assert [event.data["item"] for event in webhooks.events()] == ["cup"]


def test_event_matches_catalogue_schema(client, customer, webhooks, settings):
    client.post("/", {"item": "cup", "quantity": 1})
    [event] = webhooks.events()

    with Hookctl() as hooks:  # the fixture's throwaway store
        hooks.types.import_(settings.BASE_DIR / "webhooks.yaml")
        assert not hooks.emit(event.type, event.data).warnings


def test_portal_link_requires_login(client, customer, webhooks):
    assert "/portal/#link=" in client.post("/webhooks/").url
    client.logout()
    assert "Sign in" in client.post("/webhooks/", follow=True).text
