"""Every interface supports every endpoint setting. producing/test_api_roles.py covers HTTP requests."""

import asyncio
import json
import re

import httpx
import msgspec
import pytest

from hookctl import RESET, Hookctl, InvalidInput
from hookctl.core.endpoints.settings import SETTINGS
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.net.memory_budget import MemoryBudget
from hookctl.web.api.app import create_app
from hookctl.web.portal.app import create_portal
from hookctl.web.portal.sessions import CustomerSessions
from hookctl.web.portal.site import PortalConfig
from hookctl.web.threads import RouteExecutor
from support.portal import get_link_token
from support.settings import PREREQUISITES, SAMPLES, URL, write_sample_files

pytestmark = pytest.mark.sqlite_only

parametrize_settings = pytest.mark.parametrize("name", SETTINGS)


@pytest.fixture(autouse=True)
def _create_sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample_files(tmp_path)


def build_base_settings(name):
    return {"url": URL, "name": "first"} | PREREQUISITES.get(name, {})


def build_sample_settings(name):
    return build_base_settings(name) | {name: SAMPLES[name]}


def build_cli_arguments(settings):
    """Return the command-line arguments that set `settings`."""
    arguments = []
    for name, value in settings.items():
        setting = SETTINGS[name]
        option = f"--{setting.option or name.replace('_', '-')}"
        if setting.form == "flag":
            arguments += [option]
        elif setting.form == "headers":
            arguments += [f"--header={key}: {text}" for key, text in value.items()]
        elif setting.form in ("list", "durations"):
            arguments += [option, ",".join(value)]
        else:
            arguments += [option, value if isinstance(value, str) else json.dumps(value)]
    return arguments


def build_endpoint_file(settings):
    return json.dumps({"endpoints": [settings]})


def get_only_endpoint(hooks):
    [endpoint] = hooks.endpoints.list()
    return endpoint


def assert_sample_is_stored(name, hooks):
    """Assert that the sample value of setting `name` is masked in the record and complete in the store."""
    setting = SETTINGS[name]
    value = setting.parse_value(SAMPLES[name], setting.default)
    assert value != setting.default
    assert getattr(get_only_endpoint(hooks), name) == setting.mask_value(value)
    assert msgspec.yaml.decode(hooks.export(reveal=True))["endpoints"][0][name] == setting.to_yaml_value(value)


def test_every_setting_has_a_sample():
    assert SAMPLES.keys() == SETTINGS.keys()


@parametrize_settings
@pytest.mark.parametrize("action", ["create", "update"])
@pytest.mark.parametrize("interface", ["python", "command", "yaml"])
def test_interface_stores_setting(hooks, cli, interface, action, name):
    settings = build_sample_settings(name)
    if action == "update":
        endpoint = hooks.endpoints.create(
            **build_base_settings(name) | ({"name": settings["name"]} if interface == "yaml" else {})
        )

    if interface == "yaml":
        cli("apply", "-", input=build_endpoint_file(settings))
    elif interface == "command":
        cli(
            "endpoints",
            action,
            endpoint.id if action == "update" else settings.pop("url"),
            *build_cli_arguments(settings),
        )
    elif action == "update":
        hooks.endpoints.update(endpoint.id, **{name: SAMPLES[name]})
    else:
        hooks.endpoints.create(**settings)

    assert_sample_is_stored(name, hooks)


def test_openapi_document_includes_every_setting(hooks):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(hooks)))
    schemas = asyncio.run(client.get("http://api/openapi.json")).json()["components"]["schemas"]

    for schema_name in ("NewEndpoint", "EndpointChanges", "Endpoint", "EndpointWithSecret"):
        assert schemas[schema_name]["properties"].keys() >= SETTINGS.keys(), schema_name


def build_form_fields(settings):
    """Return the form fields that a browser submits for `settings`."""
    fields = {}
    for name, value in settings.items():
        if name == "events":
            fields |= {name: "some", "patterns": ", ".join(value)}
        elif name == "body":
            fields |= {name: "template", "template": json.dumps(value)}
        elif name == "oauth2":
            fields |= {name: "", **value}
        elif name == "headers":
            fields[name] = "\r\n".join(f"{key}: {text}" for key, text in value.items())
        else:
            fields[name] = "on" if value is True else value if isinstance(value, str) else json.dumps(value)
    return fields


@parametrize_settings
@pytest.mark.parametrize("action", ["create", "update"])
def test_portal_form_stores_only_customer_settings(hooks, action, name):
    is_customer_setting = CUSTOMER in SETTINGS[name].roles
    path = "/endpoints" if action == "create" else f"/endpoints/{hooks.endpoints.create(URL).id}"
    session, _ = hooks.portal.sign_in(get_link_token(hooks.portal.link(account="default").url))
    portal = create_portal(
        CustomerSessions(hooks, Actor.from_token), RouteExecutor(hooks, hooks), MemoryBudget(), PortalConfig()
    )
    fields = build_form_fields({name: SAMPLES[name]})

    async def submit_form():
        options = {"base_url": "http://api/portal/pages", "headers": {"authorization": f"Bearer {session}"}}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(portal), **options) as client:
            form = await client.get(path + ("/new" if action == "create" else "/edit"))
            (await client.post(path, data={"url": URL} | fields)).raise_for_status()
            return set(re.findall(r' name="(\w+)"', form.raise_for_status().text))

    control_names = asyncio.run(submit_form())

    if is_customer_setting:
        assert control_names >= fields.keys()
        assert_sample_is_stored(name, hooks)
    else:
        assert name not in control_names
        assert getattr(get_only_endpoint(hooks), name) == SETTINGS[name].default


@parametrize_settings
def test_show_command_prints_setting(hooks, cli, name):
    endpoint = hooks.endpoints.create(**build_base_settings(name))
    before = cli("endpoints", "show", endpoint.id).stdout.splitlines()
    value = getattr(hooks.endpoints.update(endpoint.id, **{name: SAMPLES[name]}), name)

    after = cli("endpoints", "show", endpoint.id).stdout.splitlines()

    setting = SETTINGS[name]
    expected = {"flag": name.replace("_", " ").capitalize(), "headers": "X-A: ***"}
    assert any(expected.get(setting.form, setting.format_value(value)) in line for line in after if line not in before)
    assert cli.run_json("endpoints", "show", endpoint.id)[name] == json.loads(msgspec.json.encode(value))


@parametrize_settings
def test_setting_round_trips_through_export_and_apply(hooks, cli, name):
    hooks.endpoints.create(**build_sample_settings(name))

    [change] = cli.run_json("apply", "-", input=cli("export").stdout)
    cli("--db", "other.db", "apply", "-", input=cli("export", "--reveal").stdout)

    assert change["action"] == "unchanged"
    with Hookctl("other.db") as other:
        assert_sample_is_stored(name, other)
        assert other.export(reveal=True) == hooks.export(reveal=True)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "url"])
def test_update_ignores_none_and_reset_restores_default(hooks, name):
    endpoint = hooks.endpoints.create(**build_sample_settings(name))

    hooks.endpoints.update(endpoint.id, **{name: None})
    assert_sample_is_stored(name, hooks)

    assert getattr(hooks.endpoints.update(endpoint.id, **{name: RESET}), name) == SETTINGS[name].default


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("url", "name")])
def test_apply_resets_omitted_setting(hooks, cli, name):
    hooks.endpoints.create(**build_sample_settings(name))

    [change] = cli.run_json("apply", "-", input=build_endpoint_file(build_base_settings(name)))

    assert change["action"] == "update"
    assert getattr(get_only_endpoint(hooks), name) == SETTINGS[name].default


def test_url_cannot_be_reset(hooks):
    endpoint = hooks.endpoints.create(URL)

    with pytest.raises(InvalidInput):
        hooks.endpoints.update(endpoint.id, url=RESET)

    assert get_only_endpoint(hooks).url == endpoint.url
