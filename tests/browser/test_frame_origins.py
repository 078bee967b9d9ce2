"""Wildcards in `serve --frame-origin`."""

import httpx
import pytest

from support.portal import expect_text
from support.receiver import Response


def test_wildcard_origin_allows_framing_from_a_subdomain(installation, account, endpoint, open_tab):
    origins = ["https://*.Shop.example/", "https://*.bücher.example:8443", "http://*.shop.localhost:*"]
    url = installation.start_server(*(f"--frame-origin={origin}" for origin in origins)).wait_for_url()
    iframe = f'<iframe src="{installation.create_portal_link(account, public_url=url)}"></iframe>'
    installation.site.set_responses(Response(headers={"content-type": "text/html"}, body=iframe.encode()))

    page = open_tab(f"http://tenant.shop.localhost:{installation.site.port}", url)

    expect_text(page.frame_locator("iframe"), "orders")
    policy = httpx.get(f"{url}/portal/").headers["content-security-policy"]
    assert policy.endswith("https://*.shop.example https://*.xn--bcher-kva.example:8443 http://*.shop.localhost:*")


@pytest.mark.parametrize(
    ("origin", "expected_error"),
    [
        ("*", "wildcard"),
        ("https://*", "wildcard"),
        ("https://app*.shop.example", "wildcard"),
        ("https://*.*.shop.example", "wildcard"),
        ("https://*.127.0.0.1", "wildcard"),
        ("*.shop.example", "https://"),
        ("https://*.shop.example/settings", "https://*.shop.example"),
        ("https://*.shop.example;script-src", "not a valid name"),
    ],
)
def test_invalid_wildcard_origin_is_rejected(cli, origin, expected_error):
    assert expected_error in cli("serve", "--frame-origin", origin, code=1).stderr
