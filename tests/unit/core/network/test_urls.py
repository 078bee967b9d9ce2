"""URL parsing and credential masking."""

import random
from contextlib import suppress
from string import ascii_letters, ascii_lowercase, digits

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookctl import InvalidInput
from hookctl.core.network import urls

SECRET_VALUES = st.text("=:@/%*a", max_size=4).map("SECRET{}".format)
USERINFO = st.one_of(
    st.just(""),
    st.builds(str.format, st.sampled_from(["me:{}@", ":{}@", "{}:@", "{}@"]), st.sampled_from(["SECRET", "SECRET@x"])),
)
FIELD = st.builds(
    str.format, st.sampled_from(["a={}", "b={}", "a=", "", "SECRET", "to=http://me:{}@host"]), SECRET_VALUES
)
TOKEN = "k3JxQ9vTz81LmNpW4yHbC7dE"
UUID = "3f2b8c1e-9a47-4d05-b6e3-71c0d94a5f28"


def test_unmask_restores_only_masked_part_of_userinfo():
    assert urls.unmask_url("http://***:new@host/", "http://token:@host/") == "http://token:new@host/"
    assert urls.unmask_url("http://you:***@host/", "http://me:pw@host/") == "http://you:pw@host/"


@given(USERINFO, st.sampled_from(["", "/", "/a//b@c"]), st.lists(FIELD, max_size=4))
def test_mask_hides_every_credential_and_unmask_restores_url(userinfo, path, fields):
    url = f"https://{userinfo}host.test{path}" + ("?" + "&".join(fields) if fields else "")

    masked = urls.mask_url(url)

    assert "SECRET" not in masked and f"host.test{path}" in masked
    assert urls.unmask_url(masked, url) == url


@pytest.mark.parametrize(
    ("url_template", "tokens"),
    [
        ("/services/T024BE7LD/B01ABCDE2FG/{}", [TOKEN]),
        ("/api/webhooks/{}/{}/slack", ["1187654321098765432", f"{TOKEN}-_{TOKEN}_x-{TOKEN[:15]}"]),
        ("/webhookb2/{}/IncomingWebhook/{}/{}", [f"{UUID}@{UUID}", UUID.replace("-", ""), UUID]),
        ("/{}/sendMessage", [f"bot123456:AA{TOKEN}"]),
        ("/hooks/catch/1234567/{}/", ["bo4ynet"]),
        ("/trigger/door_opened/with/key/{}", ["dQ7x-Lm2_vRk9TzWp4HbYc"]),
        ("/hooks/{}", ["qzhvkwpxnrtbmjdyfgclsuae"]),
        ("/hooks/{}", ["wKqTzHbNxRvLpMdYcGfJ"]),
        ("/hooks/{}", [f"{TOKEN}.json"]),
        ("/hooks/{}", [f"order-status-notifications-for-the-warehouse-{TOKEN[:14]}"]),
        ("/hooks/{}", ["k3Jx%2BQ9vTz81Lm%2FNpW4%3D%3D"]),
        ("/hooks;key={};v={}/new", ["hunter2", "1"]),
        ("/hooks?{}&a={}", [f"{TOKEN}==", "1"]),
    ],
)
@pytest.mark.parametrize("origin", ["https://host.test", ""])
def test_path_token_is_masked_as_credential(origin, url_template, tokens):
    url = origin + url_template.format(*tokens)

    masked = urls.mask_url(url)

    assert masked == origin + url_template.format(*["***"] * len(tokens)) == urls.mask_url(masked)
    assert urls.extract_credentials(url) == tokens and urls.extract_credentials(masked) == []
    assert urls.unmask_url(masked, url) == url


def test_token_user_name_is_masked_with_password():
    url = f"https://{TOKEN}:x-oauth-basic@host.test/"
    assert urls.mask_url(url) == "https://***:***@host.test/" and urls.unmask_url(urls.mask_url(url), url) == url


@pytest.mark.parametrize(
    "path",
    [
        "/hooks/order-status-notifications",
        "/api/v2/webhooks2024",
        "/OrderStatusNotifications",
        "/stripe_webhook_handler_v2",
        "/orderstatuswebhookhandler",
        "/ORDER_STATUS_WEBHOOK",
        "/api/2024-01-15/customers/48213/events.json",
        "/oauth2-callback",
        "/wp-json/wc/v3/webhook-receiver.php",
        "/bestellbestaetigung",
        "/notificaciones-de-pedidos",
        "/github-webhook/",
        "/k8s-prod-us-east-1",
        "/HttpTriggerCSharp1",
        "/%E6%B3%A8%E6%96%87%E9%80%9A%E7%9F%A5",
        "/.netlify/functions/onPaymentSucceeded",
    ],
)
def test_path_of_words_is_not_masked(path):
    assert urls.mask_url(f"https://host.test{path}") == f"https://host.test{path}"


@pytest.mark.parametrize(
    "alphabet",
    [
        digits,
        "0123456789abcdef",
        ascii_lowercase,
        ascii_letters,
        ascii_lowercase + digits,
        ascii_letters + digits + "-_",
    ],
)
@pytest.mark.parametrize(("length", "max_misses"), [(16, 20), (24, 3), (32, 0)])
def test_random_tokens_are_masked_within_false_negative_limit(alphabet, length, max_misses):
    rng = random.Random(0)
    paths = ["/" + "".join(rng.choices(alphabet, k=length)) for _ in range(1000)]
    assert sum(urls.mask_url(path) != "/***" for path in paths) <= max_misses


def test_unmask_restores_tokens_in_changed_path_unless_ambiguous():
    stored_url = f"http://host/a/{UUID}/{TOKEN}"
    assert urls.unmask_url("http://host/v2/a/***/b/***", stored_url) == f"http://host/v2/a/{UUID}/b/{TOKEN}"
    assert urls.unmask_url("http://host/a/new/***", stored_url) == f"http://host/a/new/{TOKEN}"
    for path, cause in [("/a/***", "more than one"), ("/***/b/c", "more than one"), ("/***/***/***", "no stored")]:
        with pytest.raises(InvalidInput, match=cause):
            urls.unmask_url(f"http://host{path}", stored_url)


@given(st.lists(st.sampled_from([*"/;=?&@:#a", "//", "***", TOKEN, "/hooks/catch/1/"]), max_size=12).map("".join))
def test_masking_is_idempotent(text):
    assert urls.mask_url(urls.mask_url(text)) == urls.mask_url(text)


@given(st.lists(st.sampled_from([*"/.:@[]%?#_-09a", "xn--", "ß", "。", "１", "🙂", "[::1]", "host"]), max_size=6))
def test_accepted_url_has_same_host_in_httpx(fragments):
    with suppress(InvalidInput):
        url = urls.parse_url("http://" + "".join(fragments))

        assert httpx.URL(url.origin + url.target).raw_host.decode() == url.host
