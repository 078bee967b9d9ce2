"""Rejection of URLs that contain a second scheme."""

import pytest

from hookctl import InvalidInput

pytestmark = pytest.mark.sqlite_only


@pytest.mark.parametrize(
    "url",
    [
        "https://http://example.com/",
        "http://HTTPS://user:password@example.com",
        "https://https//example.com",
        "https://https:/example.com",
        "https://ftp://example.com",
        "https://example.comhttps://example.com/",
    ],
)
def test_url_with_second_scheme_is_refused(hooks, url):
    created = hooks.endpoints.create("https://example.com")
    client = {"token_url": url, "client_id": "id", "client_secret": "secret"}

    for field, call in (
        ("url", lambda: hooks.endpoints.create(url)),
        ("url", lambda: hooks.endpoints.update(created.id, url=url)),
        ("oauth2", lambda: hooks.endpoints.update(created.id, oauth2=client)),
    ):
        with pytest.raises(InvalidInput, match="second scheme") as caught:
            call()
        assert caught.value.field == field and "password" not in str(caught.value)


@pytest.mark.parametrize("url", ["https://example.com/https://example.org", "http://http:8080/", "https://a.test//b"])
def test_similar_valid_url_is_accepted(hooks, url):
    assert hooks.endpoints.create(url).url == url


def test_probe_and_forward_urls_with_second_scheme_are_refused(cli):
    url = "http://http://127.0.0.1/"
    secret = "whsec_" + "A" * 32

    for command in (["probe", url], ["listen", "--port", "0", "--forward", url]):
        assert "second scheme" in cli(*command, "--secret", secret, code=1).stderr
