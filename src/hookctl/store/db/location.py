"""Parsing database paths and URLs, including frameworks' variants, and masking their passwords."""

import os
import re
from urllib.parse import unquote
lazy import difflib

lazy import platformdirs

from hookctl.core.errors import InvalidInput, StoreError
from hookctl.core.network.urls import MASK
from hookctl.core.paths import expand_path

_POSTGRES_URL = re.compile(
    r"""(?P<jdbc>jdbc:)? (?:postgres|postgresql|postgis|pgsql) (?:\+\w+)? ://
        (?P<address> [\w.,-]* (?::\d+)? (?=\?\w+=) | (?:[^@/]*@)? [^?]* )  (?:\? (?P<query>.*))?""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# The path is relative after sqlite:/// (SQLAlchemy, Django), and absolute after file:// or sqlite3:// (Rails).
_SQLITE_URL = re.compile(
    r"""(?: (?:jdbc:)? sqlite (?:\+\w+)? : (?:///?)? | (?:file|sqlite3): (?://(?:localhost)?(?=/) (?:/(?=[a-z]:))?)? )
        (?!//) (?P<path>[^?]*) (?:\? (?P<query>.*))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_NAME = r"\w*(?:pass(?:w\w*)?|pwd|secret|token|scram\w+)\s*="
# If one of these were treated as a path, its password would be printed and used in a file name.
_CONNECTION_STRING = re.compile(
    rf"""(?:^|[\s;:?&,'"]) (?:{_SECRET_NAME} | (?:host|hostaddr|server|dbname|database|user|service|data\ source)\s*=)
        | ^(?![a-z]:[/\\]) [^/\\]* : .* @""",
    re.IGNORECASE | re.VERBOSE,
)
_SCHEMA_PARAMETERS = ("schema", "currentSchema", "schema_search_path", "search_path")
# Ignored options of a framework's pool and driver. None may affect security, so an unknown parameter is rejected.
_FRAMEWORK_PARAMETER = re.compile(
    r"pool(_\w+)?|connection_limit|pgbouncer|(socket_|checkout_|idle_|command_)?timeout|reaping_frequency|reconnect"
    r"|(prepared_)?statement_cache_size|prepared_statements|prepareThreshold|advisory_locks|conn_max_age"
    r"|encoding|charset|serverVersion|[Tt]ime[Zz]one|ApplicationName|uselibpqcompat|supa"
)

type _Parameters = list[tuple[str, str]]


def resolve_location(location: str | os.PathLike[str] | None, subject: str = "the store") -> str:
    """Return `location` as a libpq URL or an absolute path. It defaults to HOOKCTL_DB, then to the user's store.

    Errors refer to the database as `subject`.
    """
    text = (os.environ.get("HOOKCTL_DB") or _get_default_path()) if location is None else os.fspath(location)
    if url := _POSTGRES_URL.fullmatch(_strip_quotes(text)):
        return _build_libpq_url(url)
    if url := _SQLITE_URL.fullmatch(_strip_quotes(text)):
        text = "" if "mode=memory" in (url["query"] or "") else unquote(url["path"])
    if "://" in text or text.strip() in ("", ":memory:"):
        raise InvalidInput(f"{subject} must be a file path or a postgresql:// URL")
    if not expand_path(text).is_absolute() and _CONNECTION_STRING.search(text):
        hint = "write it as postgresql://user:password@host/database; for a file, give its absolute path"
        raise InvalidInput(f"{subject} must be a file path or a postgresql:// URL, not a connection string", hint)
    return str(expand_path(text).absolute())


def get_schema(location: str | os.PathLike[str]) -> str | None:
    """Return the PostgreSQL schema that a framework's URL specifies, if any."""
    url = _POSTGRES_URL.fullmatch(_strip_quotes(os.fspath(location)))
    schemas = [value for name, value in _parse_parameters(url) if name in _SCHEMA_PARAMETERS] if url else []
    return unquote(schemas[0]).partition(",")[0].strip() or None if schemas else None


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def mask_location(location: str) -> str:
    if not is_postgres(location):
        return location
    # Mask up to the next parameter and the last @, which also covers a password that is not percent-encoded.
    location = re.sub(rf"(?is)({_SECRET_NAME}).*?(?=&\w+=[^&]|\Z)", rf"\1{MASK}", location)
    return re.sub(r"(?s)(?<=://)([^:/]*):.*@", rf"\1:{MASK}@", location, count=1)


def require_postgres(url: str) -> None:
    """Raise `InvalidInput` if `url` is malformed, or `StoreError` if psycopg is not installed."""
    # libpq would parse the rest of an unencoded password as a host or a database, and quote it in its errors.
    parts = _POSTGRES_URL.fullmatch(url)
    if not parts or not re.fullmatch(r"[a-z]+://([^@/]*@)?[^@?]*(\?[^@]*|\?(.*&)?\w*(user|password)=.*)?", url):
        raise InvalidInput("the database URL is malformed", "percent-encode any @ / % or space in its password")
    parameters = _parse_parameters(parts)
    values = [unquote(value) for name, value in parameters if not re.match(_SECRET_NAME, f"{name}=")]
    if re.search(_SECRET_NAME, " ".join([parts["address"].rpartition("@")[2], *values]), re.IGNORECASE):
        raise InvalidInput("the database URL is malformed", "put ? before its first parameter, and & between them")
    try:
        from psycopg import pq
    except ImportError:
        hint = "install hookctl with its postgres extra, or run: pip install 'psycopg[binary]'"
        raise StoreError("PostgreSQL needs the psycopg package", hint) from None
    _check_parameter_names(
        [name for name, _ in parameters], [option.keyword.decode() for option in pq.Conninfo.parse(b"")]
    )


def _check_parameter_names(names: list[str], known_names: list[str]) -> None:
    for index, name in enumerate(names):
        if name in (*known_names, "requiressl"):
            continue
        suggestions = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0.8)
        if not re.fullmatch(r"[\w.-]+", name) or (index and "password" in names[index - 1] and not suggestions):
            # It may be the rest of a password.
            raise InvalidInput("the database URL has an unknown parameter", "percent-encode any & in its password")
        hint = f"did you mean {suggestions[0]}?" if suggestions else "leave it out"
        raise InvalidInput(f"the database URL has the unknown parameter {name!r}", hint)


def _strip_quotes(text: str) -> str:
    """Strip the surrounding quotes and spaces that some .env parsers keep."""
    return re.sub(r"""\A(['"])(.*)\1\Z""", r"\2", text.strip()).strip()


def _parse_parameters(url: re.Match[str]) -> _Parameters:
    """Return the query parameters of `url`. Their values stay percent-encoded."""
    fields = (field.partition("=") for field in (url["query"] or "").split("&") if field)
    return [(unquote(name), value) for name, _, value in fields]


def _build_libpq_url(url: re.Match[str]) -> str:
    parameters = _parse_parameters(url)
    libpq_parameters = {
        name: value
        for name, value in parameters
        if name not in _SCHEMA_PARAMETERS and not _FRAMEWORK_PARAMETER.fullmatch(name)
    }
    if (ssl := libpq_parameters.pop("ssl", None)) is not None:
        enabled_mode = "verify-full" if url["jdbc"] else "require"
        libpq_parameters.setdefault(
            "sslmode",
            {"true": enabled_mode, "1": enabled_mode, "": enabled_mode, "false": "disable", "0": "disable"}.get(
                ssl.lower(), ssl
            ),
        )
    hosts = [re.fullmatch(r"(?s)(.*?)(?:(?<!:):(\d+))?", value) for name, value in parameters if name == "host"]
    if len(hosts) > 1:  # SQLAlchemy repeats `host` to list several, and libpq would keep only the last.
        libpq_parameters["host"] = ",".join(host[1] for host in hosts if host)
        libpq_parameters.setdefault("port", ",".join(host[2] or "" for host in hosts if host))
    query = "&".join(f"{name}={value.replace('=', '%3D')}" for name, value in libpq_parameters.items())
    # Without the slash, libpq would parse a query that contains @ as a user name.
    slash = "/" if "@" in query and "/" not in url["address"] else ""
    return f"postgresql://{url['address']}{slash}{'?' if query else ''}{query}"


def _get_default_path() -> str:
    return str(platformdirs.user_data_path("hookctl", appauthor=False) / "hookctl.db")
