"""Validate certificate files when they are configured, so that errors do not first appear during delivery."""

from pathlib import Path
lazy import ssl

from hookctl.core.endpoints.setting_values import parse_path
from hookctl.core.endpoints.settings import Settings
from hookctl.core.errors import InvalidInput


def resolve_file_path(path: object) -> str:
    """Return `path` as an absolute path. Raise `InvalidInput` if it is not a file."""
    if not Path(absolute_path := parse_path(str(path))).is_file():
        raise InvalidInput(f"there is no file at {absolute_path}", "check the path")
    return absolute_path


def validate_ca_file(path: object) -> str:
    """Return `path` as an absolute path. Raise `InvalidInput` unless the file contains a PEM certificate."""
    absolute_path = resolve_file_path(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(absolute_path)
    except OSError:
        raise InvalidInput(
            f"no PEM certificate can be read from {absolute_path}",
            "use the CA's certificate in PEM format, not DER or UTF-16",
        ) from None
    return absolute_path


def validate_tls_files(settings: Settings) -> None:
    """Raise `InvalidInput` unless the CA file, client certificate and client key in `settings` can be loaded."""
    if settings.ca_file:
        validate_ca_file(settings.ca_file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.client_cert:
            context.load_cert_chain(settings.client_cert, settings.client_key, password=_reject_passphrase)
    except OSError:
        cause = f"cannot load the certificate {settings.client_cert} with its key"
        raise InvalidInput(cause, "both must be PEM, and match", code="client_cert_unusable") from None


def _reject_passphrase() -> str:
    raise InvalidInput("the client key has a passphrase, which a worker cannot ask for", "remove it with: openssl pkey")
