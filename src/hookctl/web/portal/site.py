"""Portal configuration: the brand name, logo and colour, and the origins that may embed it in an iframe."""

import re
from collections.abc import Iterable
from pathlib import Path

from hookctl.client.files.reading import read_file
from hookctl.core import paths
from hookctl.core.errors import InvalidInput, parse_field
from hookctl.core.network import addresses, urls

_LOGO_TYPES = {
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".webp": "image/webp",
    **dict.fromkeys((".jpg", ".jpeg"), "image/jpeg"),
}
_WILDCARD_HINT = "write it like 'https://*.shop.example' or 'http://localhost:*'"
_MAX_LOGO_BYTES = 256 * 1024
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'none'; base-uri 'none'; frame-ancestors {}"
)

Rgb = tuple[float, ...]
_WHITE = (255.0,) * 3
_BLACK = (0.0,) * 3
# The lowest-contrast backgrounds of the style sheet's light and dark themes.
_LIGHT_THEME_BACKGROUND = (240.0, 241.0, 244.0)
_DARK_THEME_BACKGROUND = (38.0, 42.0, 51.0)
_MIN_CONTRAST_RATIO = 4.6  # WCAG AA requires 4.5


class PortalConfig:
    def __init__(
        self,
        name: str | None = None,
        logo: str | Path | None = None,
        color: str | None = None,
        frame_origins: Iterable[str] = (),
    ) -> None:
        self.name = (name or "").strip()
        self.logo = None if logo is None else _read_logo(paths.expand_path(logo))
        self._color = _parse_color(color or "#4353d9")
        origins = [parse_field("frame_origin", _parse_origin, origin) for origin in frame_origins]
        self.headers = {
            "content-security-policy": _CONTENT_SECURITY_POLICY.format(" ".join(origins) or "'none'"),
            "referrer-policy": "no-referrer",
            "x-content-type-options": "nosniff",
        }

    def build_brand_css(self) -> str:
        """Return the brand's CSS variables. The link colour is darkened or lightened to reach `_MIN_CONTRAST_RATIO`."""
        on_brand = max(_WHITE, _BLACK, key=lambda text: _compute_contrast_ratio(text, self._color))
        light = _adjust_for_contrast(self._color, _LIGHT_THEME_BACKGROUND, _BLACK)
        dark = _adjust_for_contrast(self._color, _DARK_THEME_BACKGROUND, _WHITE)
        return (
            f":root {{ --brand: {_to_hex(self._color)}; "
            f"--on-brand: {_to_hex(on_brand)}; --link: {_to_hex(light)}; }}\n"
            f"@media (prefers-color-scheme: dark) {{ :root {{ --link: {_to_hex(dark)}; }} }}\n"
        )


def _read_logo(path: Path) -> tuple[bytes, str]:
    if path.suffix.lower() not in _LOGO_TYPES:
        raise InvalidInput(f"the logo {path} is not an SVG, PNG, WebP or JPEG file", field="brand_logo")
    return parse_field("brand_logo", read_file, path, _MAX_LOGO_BYTES), _LOGO_TYPES[path.suffix.lower()]


def _parse_origin(raw_value: str) -> str:
    """Accept the wildcards of a CSP host source: `*.` before a domain, and `*` as the port."""
    text, has_subdomain_wildcard = re.subn(r"^(\w+://|)\*\.", r"\1", raw_value.strip())
    text, has_port_wildcard = re.subn(r"^(\w+://[^:/]+):\*(?=/|$)", r"\1", text)
    if "*" in text:
        raise InvalidInput("a frame origin's wildcard must be the first label or the port", _WILDCARD_HINT)
    url = urls.parse_url(text)
    if has_subdomain_wildcard and addresses.parse_ip_literal(url.host):
        raise InvalidInput("a frame origin's wildcard needs a domain, not an IP address", _WILDCARD_HINT)
    origin = url.origin.replace("://", "://*.") if has_subdomain_wildcard else url.origin
    origin += ":*" if has_port_wildcard else ""
    if url.target != "/" or url.authorization:
        raise InvalidInput("a frame origin has no path or credentials", f"give {origin}")
    return origin


def _parse_color(raw_value: str) -> Rgb:
    if not re.fullmatch(r"[0-9a-fA-F]{3}|[0-9a-fA-F]{6}", digits := raw_value.strip().removeprefix("#")):
        raise InvalidInput(f"{raw_value[:40]!r} is not a colour", "write it like '#0a7d55'", field="brand_color")
    return tuple(map(float, bytes.fromhex(digits if len(digits) == 6 else "".join(2 * digit for digit in digits))))


def _adjust_for_contrast(color: Rgb, background: Rgb, target_color: Rgb) -> Rgb:
    while _compute_contrast_ratio(color, background) < _MIN_CONTRAST_RATIO:
        color = tuple(
            channel + (target_channel - channel) / 20
            for channel, target_channel in zip(color, target_color, strict=True)
        )
    return color


def _compute_contrast_ratio(first_color: Rgb, second_color: Rgb) -> float:
    darker, lighter = sorted(map(_compute_luminance, (first_color, second_color)))
    return (lighter + 0.05) / (darker + 0.05)


def _compute_luminance(color: Rgb) -> float:
    linear = (channel / 3294.6 if channel <= 10.3 else ((channel / 255 + 0.055) / 1.055) ** 2.4 for channel in color)
    return float(sum(weight * channel for weight, channel in zip((0.2126, 0.7152, 0.0722), linear, strict=True)))


def _to_hex(color: Rgb) -> str:
    return "#" + bytes(map(round, color)).hex()
