"""`probe` and `listen --forward` with a server whose certificate is not in the system trust store."""

import ssl

import pytest
import trustme

from hookctl import Hookctl, HookctlError
from hookctl.cli import hints
from support.listener import SECRET, post_request, sign_headers
from support.receiver import Receiver

CERTIFICATE_AUTHORITY = trustme.CA()


@pytest.fixture
def tls_receiver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CERTIFICATE_AUTHORITY.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CERTIFICATE_AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    with Receiver(tls=context) as receiver:
        yield receiver


def test_probe_suggests_and_accepts_ca_file(cli, tls_receiver, tmp_path):
    for options in ([], ["--ca-file", "other.pem"]):
        assert "--ca-file" in cli("probe", tls_receiver.url, "--secret", SECRET, *options, code=1).stderr
    assert tls_receiver.requests == []

    assert (
        cli.run_json("probe", tls_receiver.url, "--secret", SECRET, "--ca-file", "ca.pem", code=1)[0]["result"]
        == "pass"
    )
    assert Hookctl().probe(tls_receiver.url, SECRET, ca_file=tmp_path / "ca.pem")[0].result == "pass"


def test_hostname_mismatch_is_not_reported_as_untrusted_certificate(tls_receiver):
    with pytest.raises(HookctlError, match="check the URL's scheme and host"):
        Hookctl().probe(tls_receiver.url.replace("127.0.0.1", "localhost"), SECRET, ca_file="ca.pem")


def test_forwarder_suggests_and_accepts_ca_file(listen, spawn, tls_receiver):
    default_listener = listen(forward=tls_receiver.url, count=1)
    default_listener.send(id="msg_a")
    default_listener.run.result(45)
    assert "--ca-file" in hints.get_failure_hint(default_listener.log_events[-1].details["error_kind"])

    ca_file_listener = spawn(
        "listen",
        "--port",
        default_listener.port,
        "--secret",
        SECRET,
        "--forward",
        tls_receiver.url,
        "--ca-file",
        "ca.pem",
    )
    ca_file_listener.wait_for_url()
    post_request(default_listener.port, b"{}", sign_headers(b"{}", id="msg_b"))

    tls_receiver.wait_for(2)
    assert sorted(tls_receiver.ids) == ["msg_a", "msg_b"]


@pytest.mark.parametrize(("file", "message"), [("missing.pem", "there is no file"), (__file__, "no PEM certificate")])
def test_invalid_ca_file_is_rejected_at_startup(cli, tls_receiver, file, message):
    for command in (
        ["probe", tls_receiver.url],
        ["listen", "--port", 0, "--timeout", "1s", "--forward", tls_receiver.url],
    ):
        assert message in cli(*command, "--secret", SECRET, "--ca-file", file, code=1).stderr


def test_listen_rejects_ca_file_without_forward(cli, tls_receiver):
    assert "--forward" in cli("listen", "--port", 0, "--timeout", "1s", "--ca-file", "ca.pem", code=2).stderr
