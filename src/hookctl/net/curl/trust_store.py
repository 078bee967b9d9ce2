"""Select the CA certificates that libcurl trusts."""

import os
import re
import ssl
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import certifi
import pycurl

_NATIVE_BACKEND = re.compile(r"(?<!\()(Schannel|SecureTransport)")  # libcurl lists inactive backends in parentheses


class TrustStore(NamedTuple):
    bundle: str | None
    directories: str | None = None
    native: bool = False  # also trust the Windows or macOS certificate store

    def get_curl_options(self, *, proxy: bool = False) -> dict[int, Any]:
        """Return the CA options for the endpoint, or for the `proxy`. None clears libcurl's built-in default."""
        options: dict[int, Any] = {pycurl.PROXY_CAINFO if proxy else pycurl.CAINFO: self.bundle}
        if _supports_ca_directories():
            options[pycurl.PROXY_CAPATH if proxy else pycurl.CAPATH] = self.directories
        if self.native:
            options[pycurl.PROXY_SSL_OPTIONS if proxy else pycurl.SSL_OPTIONS] = pycurl.SSLOPT_NATIVE_CA
        return options


@cache
def get_default_trust_store() -> TrustStore:
    """Return the default CAs. As in OpenSSL, SSL_CERT_FILE and SSL_CERT_DIR override the system's paths."""
    system_paths = ssl.get_default_verify_paths()
    has_env_bundle = "SSL_CERT_FILE" in os.environ
    has_env_directories = "SSL_CERT_DIR" in os.environ
    uses_system = not (has_env_bundle and has_env_directories)
    # Prefer the system's CA directory to its bundle, which would be fully parsed before the first request.
    system_directories = _filter_hashed_directories([system_paths.openssl_capath]) if uses_system else []
    directories = _filter_hashed_directories(os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)) + system_directories
    if has_env_bundle:
        bundle = system_paths.cafile
    elif system_directories or _NATIVE_BACKEND.search(pycurl.version):  # there a bundle would replace the native store
        bundle = None
    else:
        bundle = system_paths.cafile or certifi.where()
    if bundle and directories and sys.platform == "linux":
        bundle = _merge_certificates(bundle, directories)
        directories = []
    return TrustStore(bundle, os.pathsep.join(directories) or None, uses_system and sys.platform in ("win32", "darwin"))


def _merge_certificates(bundle: str, directories: list[str]) -> str:
    """Merge `bundle` and `directories` into one file, and return its path.

    With CAPATH also set, libcurl would parse the bundle again for every connection.
    """
    paths = [Path(bundle), *(path for directory in directories for path in Path(directory).glob("*.[0-9]"))]
    descriptor = _create_anonymous_file()
    with open(descriptor, "wb", closefd=False) as merged:
        for path in paths:
            with suppress(OSError):
                merged.write(path.read_bytes() + b"\n")
    return f"/proc/self/fd/{descriptor}"


def _create_anonymous_file() -> int:
    """Return an unlinked file's descriptor. Prefer memfd (absent in conda) for read-only file systems."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("hookctl-authorities")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _filter_hashed_directories(directories: list[str]) -> list[str]:
    return [
        directory
        for directory in directories
        if directory and _supports_ca_directories() and any(Path(directory).glob("*.0"))
    ]


@cache
def _supports_ca_directories() -> bool:
    curl = pycurl.Curl()
    try:
        curl.setopt(pycurl.CAPATH, os.curdir)
    except pycurl.error:
        return False
    finally:
        curl.close()
    return True
