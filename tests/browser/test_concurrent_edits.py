"""Saving an endpoint's Edit form after someone else has changed the endpoint."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html.parser import HTMLParser

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from hookctl import RESET, Conflict
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.net.memory_budget import MemoryBudget
from hookctl.web.portal.app import create_portal
from hookctl.web.portal.sessions import CustomerSessions
from hookctl.web.portal.site import PortalConfig
from hookctl.web.threads import RouteExecutor
from support.portal import click_button, click_link, expect_text, get_field

URL = "https://one.example/hook"
OAUTH2 = {"token_url": "https://auth.example/token", "client_id": "id", "client_secret": "first"}
FILTER = {"data": {"total": {"$gte": 100}}}


class FormParser(HTMLParser):
    """Collect the values that a browser would submit."""

    def __init__(self, html):
        super().__init__()
        self.fields = {}
        self._control_name = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "option" and "selected" in attributes:
            self.fields[self._control_name] = attributes["value"]
        elif "name" in attributes and (attributes.get("type") not in ("radio", "checkbox") or "checked" in attributes):
            self._control_name = attributes["name"]
            self.fields[self._control_name] = attributes.get("value") or ""

    def handle_data(self, data):
        if self.lasttag == "textarea" and data.strip():
            self.fields[self._control_name] += data


@pytest.fixture
def customer(hooks):
    return hooks.within(Actor(CUSTOMER, "acme"))


@pytest.fixture
def open_form(hooks):
    """Open an endpoint's form as its customer, and return a function that saves it with some fields replaced."""
    session, _ = hooks.portal.sign_in(hooks.portal.link(account="acme").url.partition("#link=")[2])
    portal = create_portal(
        CustomerSessions(hooks, Actor.from_token),
        RouteExecutor(hooks, hooks.with_short_lock_timeout()),
        MemoryBudget(),
        PortalConfig(),
    )

    async def send_request(method, path, data=None):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(portal), base_url="http://x/portal/pages") as client:
            return await client.request(method, path, data=data, headers={"authorization": f"Bearer {session}"})

    def request_page(*arguments):
        with ThreadPoolExecutor(1) as executor:  # Playwright may be running an event loop in this thread
            return executor.submit(asyncio.run, send_request(*arguments)).result()

    def load_form(endpoint):
        fields = FormParser(request_page("GET", f"/endpoints/{endpoint.id}/edit").raise_for_status().text).fields
        return lambda **changes: request_page("POST", f"/endpoints/{endpoint.id}", fields | changes)

    return load_form


def export_settings(cli):
    [settings] = yaml.safe_load(cli("export", "--reveal").stdout)["endpoints"]
    return settings


@pytest.mark.parametrize("changes", [{"name": "renamed"}, {"url": f"{URL}/v2"}])
def test_settings_saved_by_another_user_are_preserved(cli, customer, open_form, changes):
    endpoint = customer.endpoints.create(URL, name="orders")
    save = open_form(endpoint)
    customer.endpoints.update(
        endpoint.id, headers={"X-Key": "k"}, oauth2=OAUTH2, filter=FILTER, events=["a.*"], body="data", rate_limit=2
    )
    expected = export_settings(cli) | changes

    save(**changes).raise_for_status()

    assert export_settings(cli) == expected


def test_settings_removed_by_another_user_stay_removed(cli, customer, open_form):
    oauth2 = OAUTH2 | {"resource": ["urn:a", "urn:b"], "params": {"tenant": "t"}}
    settings = {"oauth2": oauth2, "filter": FILTER, "events": ["b", "a.*"], "body": {"t": "{type}"}, "rate_limit": 2.5}
    endpoint = customer.endpoints.create(URL, name="orders", headers={"X-Key": "k"}, **settings)
    save = open_form(endpoint)
    customer.endpoints.update(endpoint.id, url=f"{URL}/v2", **dict.fromkeys([*settings, "headers"], RESET))
    expected = export_settings(cli) | {"name": "renamed"}

    save(name="renamed").raise_for_status()

    assert export_settings(cli) == expected


@pytest.mark.parametrize(
    ("saved_changes", "form_changes", "expected_field"),
    [
        ({"name": "theirs"}, {"name": "mine"}, "name"),
        ({"headers": {"X-Key": "theirs"}}, {"headers": "X-Key: mine"}, "headers"),
        ({"oauth2": OAUTH2 | {"client_secret": "theirs"}}, {"client_secret": "mine"}, "oauth2"),
        # Changing the origin would remove the other user's credential.
        ({"headers": {"X-New": "theirs"}}, {"url": "https://two.example/"}, "headers"),
    ],
)
def test_field_changed_by_both_users_is_a_conflict(
    cli, customer, open_form, saved_changes, form_changes, expected_field
):
    endpoint = customer.endpoints.create(URL, name="orders", headers={"X-Key": "k"}, oauth2=OAUTH2)
    save = open_form(endpoint)
    customer.endpoints.update(endpoint.id, **saved_changes)
    expected = export_settings(cli)

    problem = save(rate_limit="5", **form_changes).json()

    assert (problem["status"], problem["code"], problem["field"]) == (409, "edit_conflict", expected_field)
    assert export_settings(cli) == expected


def test_a_credential_is_not_saved_for_an_origin_that_the_form_did_not_show(customer, open_form):
    endpoint = customer.endpoints.create(URL)
    save = open_form(endpoint)
    customer.endpoints.update(endpoint.id, url="https://two.example/")

    assert save(headers="X-Key: mine").json()["code"] == "edit_conflict"


def test_the_same_change_is_not_a_conflict(customer, open_form):
    save = open_form(customer.endpoints.create(URL))

    assert [save(name="same").status_code for _ in range(2)] == [200, 200]


def test_editing_oauth2_keeps_its_resource_and_params(cli, customer, open_form):
    oauth2 = OAUTH2 | {"resource": ["urn:a", "urn:b"], "params": {"tenant": "t"}}
    save = open_form(customer.endpoints.create(URL, name="orders", oauth2=oauth2))

    assert save(params="tenant=t").json()["field"] == "oauth2"
    save(scope="write").raise_for_status()

    assert export_settings(cli)["oauth2"] == oauth2 | {"scope": "write"}


def test_one_of_several_concurrent_updates_succeeds(customer):
    endpoint = customer.endpoints.create(URL)
    revision = customer.endpoints.get_revision(endpoint.id)

    with ThreadPoolExecutor(6) as executor:
        update = partial(executor.submit, customer.endpoints.update, endpoint.id, base_revision=revision)
        updates = [update(name=f"name{number}") for number in range(6)]

    assert Counter(type(future.exception()) for future in updates) == {Conflict: 5, type(None): 1}


def test_conflict_is_shown_at_its_field(installation, account, endpoint, open_tab):
    page = open_tab(installation.create_portal_link(account))
    click_link(page, "orders")
    click_link(page, "Edit")
    get_field(page, "Name").fill("mine")
    installation.hooks.endpoints.update(endpoint.id, name="theirs", headers={"X-Key": "k"})

    click_button(page, "Save changes")
    expect(page.locator("[data-field=name] .error")).to_contain_text("Someone else changed")
    expect(get_field(page, "Name")).to_have_value("mine")

    get_field(page, "Name").fill("orders")
    click_button(page, "Save changes")
    expect_text(page, "Your changes were saved")
    saved_endpoint = installation.hooks.endpoints.show(endpoint.id)
    assert (saved_endpoint.name, saved_endpoint.headers) == ("theirs", {"X-Key": "***"})
