"""TLS server verification and client certificates, with real handshakes."""

import hashlib
import os
import ssl

import pycurl
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from hookctl.net.curl import trust_store
from support.network import wait_until
from support.proxy import Proxy
from support.receiver import Receiver
from support.sending import deliver_event, get_error_output
from support.work import run_worker_thread

pytestmark = pytest.mark.sqlite_only

SERVER_CA = trustme.CA()
UNRELATED_CA = trustme.CA()
CLIENT_CERTIFICATE = SERVER_CA.issue_cert("sender.test")


def create_server_context(host="127.0.0.1", *, client_ca=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    SERVER_CA.issue_cert(host).configure_cert(context)
    if client_ca:
        client_ca.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


@pytest.fixture(autouse=True)
def certificate_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SERVER_CA.cert_pem.write_to_path("ours.pem")
    UNRELATED_CA.cert_pem.write_to_path("theirs.pem")
    CLIENT_CERTIFICATE.cert_chain_pems[0].write_to_path("client.crt")
    CLIENT_CERTIFICATE.private_key_pem.write_to_path("client.key")
    CLIENT_CERTIFICATE.private_key_and_cert_chain_pem.write_to_path("client.pem")
    UNRELATED_CA.private_key_pem.write_to_path("other.key")
    encrypted_key = serialization.load_pem_private_key(CLIENT_CERTIFICATE.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pw")
    )
    (tmp_path / "locked.key").write_bytes(encrypted_key)


@pytest.fixture
def system_trust_store(tmp_path, monkeypatch):
    """Create a hashed directory per CA, and set the default CA bundle to `system.pem` and directory to `system`."""
    for name, authority in ("ours", SERVER_CA), ("theirs", UNRELATED_CA):
        # OpenSSL looks up a certificate by the hash of its lower-cased subject.
        subject = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
        canonical = x509.Name([x509.NameAttribute(part.oid, part.value.lower()) for part in subject]).public_bytes()
        (tmp_path / name).mkdir()
        authority.cert_pem.write_to_path(f"{name}/{hashlib.sha1(canonical[2:]).digest()[3::-1].hex()}.0")
    paths = ("SSL_CERT_FILE", "system.pem", "SSL_CERT_DIR", "system")
    monkeypatch.setattr(ssl._ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    clear_trust_store_cache()
    yield
    clear_trust_store_cache()


def clear_trust_store_cache():
    trust_store.get_default_trust_store.cache_clear()
    trust_store._supports_ca_directories.cache_clear()


@pytest.fixture(params=[("SSL_CERT_FILE", "ours.pem"), ("SSL_CERT_DIR", "ours")])
def trusted_server_ca(request, system_trust_store, monkeypatch):
    monkeypatch.setenv(*request.param)


def test_relative_ca_file_is_independent_of_worker_directory(cli, hooks, monkeypatch):
    with Receiver(tls=create_server_context()) as receiver:
        cli("endpoints", "create", receiver.url, "--ca-file", "ours.pem")
        monkeypatch.chdir("..")

        delivery = deliver_event(hooks)

    assert delivery.status == "delivered"
    assert "TLS" in cli("deliveries", "show", delivery.id).stdout


@pytest.mark.parametrize(
    ("host", "ca_file"), [("127.0.0.1", None), ("127.0.0.1", "theirs.pem"), ("another.test", "ours.pem")]
)
def test_untrusted_certificate_sends_no_request_and_is_retried(hooks, host, ca_file):
    with Receiver(tls=create_server_context(host)) as receiver:
        hooks.endpoints.create(receiver.url, ca_file=ca_file)

        delivery = deliver_event(hooks)

    assert (delivery.status, receiver.requests) == ("pending", [])
    assert delivery.last_error.startswith("TLS error")


def test_ca_file_overrides_system_trust_store(hooks, trusted_server_ca):
    with Receiver(tls=create_server_context()) as receiver:
        endpoint = hooks.endpoints.create(receiver.url)
        assert deliver_event(hooks).status == "delivered"

        hooks.endpoints.update(endpoint.id, ca_file="theirs.pem")

        assert deliver_event(hooks).last_error.startswith("TLS error")


@pytest.mark.parametrize(
    ("system_ca", "bundle", "directories", "status"),
    [
        ("theirs", "theirs.pem", ["ours"], "delivered"),
        ("theirs", "ours.pem", ["theirs"], "delivered"),
        ("theirs", None, ["missing", "theirs", "", "ours"], "delivered"),
        ("theirs", "missing.pem", ["ours"], "delivered"),
        ("theirs", None, None, "pending"),
        ("ours", None, None, "delivered"),
        ("ours", "theirs.pem", None, "delivered"),
        ("ours", None, ["theirs"], "delivered"),
        ("ours", "theirs.pem", ["theirs"], "pending"),
    ],
)
def test_ssl_cert_file_and_ssl_cert_dir_override_defaults_independently(
    hooks, system_trust_store, tmp_path, monkeypatch, system_ca, bundle, directories, status
):
    (tmp_path / "system").symlink_to(system_ca)
    (tmp_path / "system.pem").symlink_to(f"{system_ca}.pem")
    if bundle:
        monkeypatch.setenv("SSL_CERT_FILE", bundle)
    if directories:
        monkeypatch.setenv("SSL_CERT_DIR", os.pathsep.join(directories))
    with Receiver(tls=create_server_context()) as receiver:
        hooks.endpoints.create(receiver.url)

        assert deliver_event(hooks).status == status


@pytest.mark.sqlite_only
def test_ca_bundle_and_directory_are_merged_without_memfd_create(hooks, system_trust_store, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", "theirs.pem")
    monkeypatch.setenv("SSL_CERT_DIR", "ours")
    with Receiver(tls=create_server_context()) as receiver:
        hooks.endpoints.create(receiver.url)

        assert deliver_event(hooks).status == "delivered"


@pytest.mark.parametrize("ca_file", [None, "ours.pem"])
def test_backend_without_capath_support_uses_ca_bundle(hooks, system_trust_store, tmp_path, monkeypatch, ca_file):
    class CurlWithoutCaPath(pycurl.Curl):
        def setopt(self, option, value):
            if option in (pycurl.CAPATH, pycurl.PROXY_CAPATH):
                raise pycurl.error(pycurl.E_NOT_BUILT_IN, "")
            super().setopt(option, value)

    monkeypatch.setattr(pycurl, "Curl", CurlWithoutCaPath)
    (tmp_path / "system").symlink_to("ours")
    (tmp_path / "system.pem").symlink_to("ours.pem")
    with Receiver(tls=create_server_context()) as receiver, Proxy(tls=create_server_context()) as proxy:
        endpoint = hooks.endpoints.create(receiver.url, ca_file=ca_file)

        assert hooks.endpoints.test(endpoint.id, proxy=proxy.url).error is None


@pytest.mark.parametrize(
    ("certificate_options", "status"),
    [
        (["--client-cert", "client.crt", "--client-key", "client.key"], "delivered"),
        (["--client-cert", "client.pem"], "delivered"),
        ([], "pending"),
    ],
)
def test_client_certificate_is_presented(cli, hooks, certificate_options, status):
    with Receiver(tls=create_server_context(client_ca=SERVER_CA)) as receiver:
        cli("endpoints", "create", receiver.url, "--ca-file", "ours.pem", *certificate_options)

        assert deliver_event(hooks).status == status


def test_pem_files_with_bom_and_crlf_are_accepted(hooks, tmp_path):
    for file in tmp_path / "ours.pem", tmp_path / "client.pem":
        file.write_text(file.read_text("ascii"), "utf-8-sig", newline="\r\n")
    with Receiver(tls=create_server_context(client_ca=SERVER_CA)) as receiver:
        hooks.endpoints.create(receiver.url, ca_file="ours.pem", client_cert="client.pem")

        assert deliver_event(hooks).status == "delivered"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ca-file", "missing.pem"], "missing.pem"),
        (["--ca-file", "client.key"], "no PEM certificate"),
        (["--client-key", "client.key"], "--client-cert"),
        (["--client-cert", "client.crt"], "--client-key"),
        (["--client-cert", "client.crt", "--client-key", "other.key"], "its key"),
        (["--client-cert", "client.crt", "--client-key", "locked.key"], "passphrase"),
    ],
)
def test_create_rejects_unusable_tls_files(cli, options, cause):
    assert cause in get_error_output(cli("endpoints", "create", "https://127.0.0.1:9/", *options, code=1))


def test_proxied_tls_verifies_url_host_name(hooks):
    with Receiver(tls=create_server_context("localhost")) as receiver, Proxy() as proxy:
        hooks.endpoints.create(f"https://localhost:{receiver.port}/named", ca_file="ours.pem")
        hooks.endpoints.create(receiver.url, ca_file="ours.pem")
        hooks.emit("invoice.paid")

        hooks.deliver(proxy=proxy.url)

    assert proxy.destinations == [f"127.0.0.1:{receiver.port}"] * 2
    assert [request.path for request in receiver.requests] == ["/named"]


def test_https_proxy_is_verified_with_system_trust_store(hooks, receiver, trusted_server_ca):
    endpoint = hooks.endpoints.create(receiver.url)

    with (
        Proxy(tls=create_server_context()) as proxy,
        Proxy(tls=create_server_context("another.test")) as mismatched_proxy,
    ):
        assert hooks.endpoints.test(endpoint.id, proxy=proxy.url).error is None
        assert hooks.endpoints.test(endpoint.id, proxy=mismatched_proxy.url).error.startswith("TLS error")


@pytest.mark.parametrize("omitted_setting", ["client_cert", "ca_file", "allow_network"])
def test_connection_is_not_shared_across_tls_or_network_settings(hooks, omitted_setting):
    all_settings = {"client_cert": "client.pem", "ca_file": "ours.pem", "allow_network": "private"}
    with (
        Receiver(tls=create_server_context("app.localhost", client_ca=SERVER_CA)) as receiver,
        run_worker_thread(hooks),
    ):
        for account, settings in ("configured", all_settings), ("unconfigured", all_settings | {omitted_setting: None}):
            hooks.endpoints.create(f"https://app.localhost:{receiver.port}", account=account, **settings)
            [delivery_id] = hooks.emit("a.b", account=account).deliveries
            [attempt] = wait_until(lambda: hooks.deliveries.show(delivery_id).attempts)  # noqa: B023
            assert (attempt.error is None) == (account == "configured")

    assert len(receiver.requests) == 1


def test_running_worker_reloads_changed_ca_file(hooks, tmp_path):
    with Receiver(tls=create_server_context()) as receiver, run_worker_thread(hooks):
        hooks.endpoints.create(receiver.url, ca_file="theirs.pem", retry_schedule=["100ms"] * 100)
        [delivery_id] = hooks.emit("a.b").deliveries
        wait_until(lambda: hooks.deliveries.show(delivery_id).attempts)
        (tmp_path / "theirs.pem").write_bytes(SERVER_CA.cert_pem.bytes())
        receiver.wait_for(1)
