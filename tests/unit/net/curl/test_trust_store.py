"""Selection of the default trust store for each platform and TLS backend."""

import ssl
import sys

import pycurl
import pytest

from hookctl.net.curl import trust_store


@pytest.fixture
def empty_system_trust_store(tmp_path, monkeypatch):
    """Set OpenSSL's default CA bundle and directory to paths that do not exist."""
    paths = ("SSL_CERT_FILE", str(tmp_path / "system.pem"), "SSL_CERT_DIR", str(tmp_path / "system"))
    monkeypatch.setattr(ssl._ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    trust_store.get_default_trust_store.cache_clear()
    yield
    trust_store.get_default_trust_store.cache_clear()


@pytest.mark.parametrize(
    ("platform", "backend", "has_bundle"),
    [("win32", "(OpenSSL/3) Schannel", False), ("win32", "OpenSSL/3 (Schannel)", True), ("darwin", "OpenSSL/3", True)],
)
def test_windows_and_macos_use_native_trust_store(empty_system_trust_store, monkeypatch, platform, backend, has_bundle):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(pycurl, "version", f"libcurl/8 {backend}")
        options = trust_store.get_default_trust_store().get_curl_options()

    assert (options[pycurl.SSL_OPTIONS], bool(options[pycurl.CAINFO])) == (pycurl.SSLOPT_NATIVE_CA, has_bundle)
