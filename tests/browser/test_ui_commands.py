"""`ui`, `demo --ui` and the portal's options of `serve`, as real processes."""

import html
import os
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import pytest

from hookctl import Hookctl
from support.network import wait_for_value, wait_until

pytestmark = pytest.mark.sqlite_only
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="requires a shell script or a pseudo-terminal")


def sign_in(link):
    base, _, token = link.partition("#link=")
    return httpx.post(f"{base}sign-in", headers={"authorization": f"Bearer {token}"}, trust_env=False).status_code


@pytest.fixture
def browser_environment(tmp_path):
    """Return an environment whose `BROWSER` appends its arguments to the file `opened`."""
    script = tmp_path / "browser"
    script.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/opened\n')
    script.chmod(0o700)
    return {"BROWSER": str(script)}


@posix_only
def test_ui_opens_the_browser_with_no_link_in_its_arguments(db, spawn, browser_environment, tmp_path):
    ui = spawn("ui", "--port", 0, env=browser_environment)
    arguments_file = tmp_path / "opened"
    printed_link = ui.wait_for_output(r"(http://localhost:\d+/portal/#link=\S+)\n")[1]
    wait_until(lambda: arguments_file.exists() and arguments_file.read_text())
    page = Path(url2pathname(urlsplit(arguments_file.read_text().strip()).path))
    link = html.unescape(re.search(r'url=([^"]+)', page.read_text())[1])

    assert "link=" not in arguments_file.read_text() + ui.err and page.parent.stat().st_mode & 0o077 == 0
    assert [sign_in(url) for url in (link, printed_link, printed_link)] == [200, 200, 401]
    assert ui.stop().out == f"{printed_link}\n" and not page.exists()


@posix_only
def test_enter_in_a_terminal_prints_a_new_link(db, spawn, browser_environment, tmp_path):
    master_fd, slave_fd = os.openpty()
    ui = spawn("ui", "--port", 0, "--no-open", "--json", stdin=slave_fd, env=browser_environment)
    ui.wait_for_output("Press Enter")

    os.write(master_fd, b"\n")

    wait_for_value(lambda: len(ui.lines), 2)
    assert [sign_in(line["url"]) for line in ui.lines] == [200, 200]
    ui.stop()
    assert not (tmp_path / "opened").exists()
    os.close(master_fd)
    os.close(slave_fd)


def test_demo_has_history_and_live_traffic_and_removes_its_files(db, spawn, tmp_path):
    (temporary_directory := tmp_path / "temporary").mkdir()
    demo = spawn("demo", "--ui", "--port", 0, "--no-open", "--json", env={"TMPDIR": str(temporary_directory)})
    demo.wait_for_output(r"ui\.ready.*\n")
    [ready] = demo.lines

    assert sign_in(ready["url"]) == sign_in(ready["portal_url"]) == 200
    with Hookctl(next(temporary_directory.glob("*/demo.db")), key="") as demo_hooks:
        endpoints = {endpoint.name: endpoint for endpoint in demo_hooks.endpoints.list(account="acme")}
        assert endpoints["production"].failing_since is None and endpoints["staging"].failing_since
        assert endpoints["accounting"].paused_until and endpoints["old-crm"].disabled_reason == "410 Gone"
        assert demo_hooks.deliveries.list(until="6d", status="delivered")
        assert not demo_hooks.events.list(type="type.mismatch")
        wait_until(lambda: {item.status for item in demo_hooks.inbox.list()} >= {"processed", "failed"})
        newest = demo_hooks.events.list(limit=1)
        wait_until(lambda: demo_hooks.events.list(limit=1) != newest)
    demo.stop()
    assert not list(temporary_directory.iterdir()) and not Path(db).exists()


def test_console_options_require_the_ui_flag(cli):
    assert "add --ui" in cli("demo", "--no-open", code=2).stderr


def test_serve_applies_brand_and_frame_origin_options(db, spawn, tmp_path):
    (logo := tmp_path / "logo.svg").write_text("<svg/>")
    brand_options = ["--brand-name", "Parcel", "--brand-logo", logo, "--brand-color", "#0a7d55"]
    frame_options = ["--frame-origin", "https://a.example", "--frame-origin", "https://b.example"]
    url = spawn("serve", "--port", 0, *brand_options, *frame_options).wait_for_url()

    with httpx.Client(base_url=f"{url}/portal/", trust_env=False) as client:
        shell = client.get("")
        assert "Parcel" in shell.text
        assert "frame-ancestors https://a.example https://b.example" in shell.headers["content-security-policy"]
        assert client.get("static/logo").text == "<svg/>" and "#0a7d55" in client.get("static/portal.css").text


@pytest.mark.parametrize(
    ("option", "value", "expected_error"),
    [
        ("--brand-color", "teal", "not a colour"),
        ("--brand-logo", "missing.png", "cannot read"),
        ("--frame-origin", "https://a.example/page", "no path"),
        ("--public-url", "example.com", "must start with http"),
    ],
)
def test_serve_rejects_an_invalid_option_before_creating_a_store(db, cli, option, value, expected_error):
    assert expected_error in cli("serve", "--port", "0", option, value, code=1).stderr
    assert not Path(db).exists()
