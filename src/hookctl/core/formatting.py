"""Human-readable formatting of counts, durations and characters, for the terminal and the portal."""

lazy import unicodedata

from hookctl.core.times import format_duration

# A regular expression for characters that render as a space or as nothing, but are not white space in JSON or YAML.
INVISIBLE_CHARACTER = "[\xa0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000]"


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_delivery_count(count: int) -> str:
    return format_count(count, "delivery", "deliveries")


def format_span(seconds: float, parts: int = 2) -> str:
    return format_duration(round(seconds) if seconds >= 1 else seconds, parts=parts)


def format_milliseconds(milliseconds: float) -> str:
    return (
        f"{milliseconds:.1f} ms"
        if milliseconds < 10
        else f"{milliseconds:,.0f} ms"
        if milliseconds < 10_000
        else f"{milliseconds / 1000:,.0f} s"
    )


def format_percent(rate: float) -> str:
    """Format `rate` as a percentage, rounded down so that 100% means no failures."""
    return f"{int(round(rate * 100, 6))}%"


def describe_character(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character)}"
