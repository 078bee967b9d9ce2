"""Apply the rate limits of Slack and Discord incoming webhooks, selected by body format or, for a template, by host."""

import re
from collections.abc import Iterable

from hookctl.core.deliveries.outcome import parse_retry_after
from hookctl.core.endpoints.settings import Settings

_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_SLACK_MESSAGES_PER_SECOND = 1.0  # in a faster burst, Slack may accept a message and not show it
_DISCORD_HOST = re.compile(r"(?:\w+\.)?discord(?:app)?\.com")
_DISCORD_API_VERSION = re.compile(r"/api/v([0-9]{1,4})/")
_FIRST_VERSION_WITH_SECONDS = 8  # a URL without a version gets version 6
_MAX_MILLISECOND_DIGITS = 12


def get_rate_limit(settings: Settings, host: str | None) -> float | None:
    """Return `settings.rate_limit` in requests per second, or else the chat service's limit, if any."""
    is_slack = settings.body == "slack" or host in _SLACK_HOSTS
    return settings.rate_limit or (_SLACK_MESSAGES_PER_SECOND if is_slack else None)


def is_discord(settings: Settings, host: str) -> bool:
    return settings.body == "discord" or _DISCORD_HOST.fullmatch(host) is not None


def parse_discord_wait(target: str, retry_after: Iterable[str], reset_after: Iterable[str], now: float) -> float | None:
    """Return the seconds to wait after a 429 from Discord's API, from its `Retry-After` and `X-RateLimit-Reset-After`.

    The longer delay applies, because a limit shared with other senders can reset later than the webhook's limit.
    """
    version = _DISCORD_API_VERSION.match(target)
    if not version or int(version[1]) < _FIRST_VERSION_WITH_SECONDS:
        retry_after = [f"{int(value) / 1000:.3f}" if _is_millisecond_count(value) else value for value in retry_after]
    return parse_retry_after([*retry_after, *reset_after], now)


def _is_millisecond_count(value: str) -> bool:
    return value.isdecimal() and len(value) <= _MAX_MILLISECOND_DIGITS
