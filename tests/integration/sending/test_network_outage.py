"""A sender-side network outage fails the health check, but consumes no retries and disables no endpoints."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from hookctl import Conflict
from support.counts import find_count_mismatches
from support.network import find_free_port
from support.proxy import Proxy

HOUR = 3600


class MockNetwork:
    """Simulate public hosts with a mock transport, because tests connect only to loopback."""

    def __init__(self, hooks, clock):
        self.hooks = hooks
        self.clock = clock
        self.is_down = False
        self.down_hosts = set()
        self.requests = []
        self.reports = []
        self.transport = httpx.MockTransport(self.handle_request)

    def handle_request(self, request):
        self.requests.append(request.url.host)
        if request.url.host in self.down_hosts or (self.is_down and request.url.host != "127.0.0.1"):
            raise httpx.ConnectError("Temporary failure in name resolution")
        return httpx.Response(200)

    def add_endpoints(self, host_count, account_count, **settings):
        """Create `host_count` endpoints across `account_count` accounts, each with one successful delivery."""
        for index in range(host_count):
            account = f"account{index % account_count}"
            self.hooks.endpoints.create(f"https://host{index}.example/", account=account, **settings)
        self.accounts = [f"account{index}" for index in range(account_count)]
        self.emit_events()
        assert self.run_worker().delivered == host_count

    def emit_events(self, count=1):
        self.hooks.emit_many([{"type": "a.b", "account": account} for account in self.accounts] * count)

    def run_worker(self, after_seconds=0):
        self.clock.advance_time(after_seconds)
        return self.hooks.deliver(transport=self.transport, report=self.reports.extend)

    def get_problem_codes(self):
        return [problem.code for problem in self.hooks.status().problems(service=True)]

    def list_outage_logs(self):
        return [report.name for report in self.reports if getattr(report, "name", "").startswith("network.")]


@pytest.fixture
def network(timed_hooks, clock):
    return MockNetwork(timed_hooks, clock)


def test_13_hour_outage_fails_service_check_and_loses_no_delivery(network, db, cli):
    hooks = network.hooks
    hooks.endpoints.create("https://pager.example/", account="hookctl")
    network.add_endpoints(6, 3)
    network.is_down = True
    network.emit_events(6)

    for _ in range(14):
        network.run_worker(after_seconds=HOUR)
        assert network.get_problem_codes() == ["network_outage"]

    assert "network outage" in cli("status", "--check", "--service", "--max-lag", "1000d", code=1).stderr
    status = hooks.status()
    assert (status.endpoints["disabled"], status.dead_letters, status.network_outages[0].endpoints) == (0, 0, 6)
    network.is_down = False
    network.run_worker(after_seconds=90)
    assert hooks.status().deliveries["delivered"] == 6 + 36
    assert network.get_problem_codes() == []
    assert network.list_outage_logs() == ["network.outage", "network.restored"]
    assert not find_count_mismatches(db)


def test_affected_endpoints_get_one_probe_and_others_are_attempted_as_usual(network):
    network.add_endpoints(5, 3)
    network.hooks.endpoints.create("http://127.0.0.1/", account="private", allow_network="private")
    network.is_down = True
    network.emit_events(10)
    network.run_worker()
    network.requests.clear()
    network.hooks.emit_many([{"type": "a.b", "account": "private"}] * 3)

    network.run_worker(after_seconds=30)

    assert Counter(network.requests) == {"127.0.0.1": 3} | {f"host{index}.example": 1 for index in range(5)}
    assert network.get_problem_codes() == ["network_outage"]  # a private address's response does not end it


def test_any_public_response_makes_affected_deliveries_due(network):
    network.add_endpoints(5, 3)
    network.is_down = True
    network.emit_events()
    network.run_worker()
    network.is_down = False
    network.hooks.endpoints.create("https://new.example/", account="new")
    network.hooks.emit("a.b", account="new")

    assert network.run_worker().delivered == 6


@pytest.mark.parametrize(
    ("host_count", "account_count", "down_indexes", "is_outage"),
    [
        (9, 3, [0, 1, 2, 3, 4], True),
        (9, 3, [0, 1, 2, 3], False),
        (9, 3, [0, 1, 3, 4, 6, 7], False),  # two accounts
        (2, 1, [0, 1], True),
        (3, 2, [0, 1], False),
        (1, 1, [0], False),
    ],
)
@pytest.mark.sqlite_only
def test_outage_detection_depends_on_failed_host_and_account_counts(
    network, host_count, account_count, down_indexes, is_outage
):
    network.add_endpoints(host_count, account_count)
    for index, endpoint in enumerate(network.hooks.endpoints.list()):
        network.hooks.endpoints.update(endpoint.id, events="a.*" if index in down_indexes else "other")
    network.is_down = True
    network.emit_events()

    network.run_worker()

    assert network.get_problem_codes() == ["network_outage"] * is_outage


def test_failures_consume_retries_while_another_host_responds(network):
    network.add_endpoints(6, 3, retry_schedule="1m")
    network.down_hosts = {f"host{index}.example" for index in range(1, 6)}

    for _ in range(8):
        network.emit_events()
        network.run_worker(after_seconds=70)
        assert network.get_problem_codes() == []

    assert network.hooks.status().deliveries["abandoned"] == 5 * 7


def test_hosts_without_prior_success_do_not_trigger_outage(network):
    for index in range(5):
        network.hooks.endpoints.create(f"https://host{index}.example/", account=f"account{index}")
        network.hooks.emit("a.b", account=f"account{index}")
    network.is_down = True

    network.run_worker()

    assert network.get_problem_codes() == []


def test_attempts_before_outage_detection_do_not_consume_retries(network, db):
    network.add_endpoints(2, 2, retry_schedule="10s")
    network.is_down = True
    [early_id] = network.hooks.emit("a.b", account="account0").deliveries
    network.run_worker()
    assert network.run_worker(after_seconds=20).abandoned == 1
    network.hooks.emit("a.b", account="account1")
    network.run_worker()
    assert network.get_problem_codes() == ["network_outage"]

    network.is_down = False
    network.down_hosts = {"host0.example"}
    network.hooks.deliveries.retry(account="account1")
    network.run_worker()

    early = network.hooks.deliveries.show(early_id)
    assert (early.status, early.attempt_count) == ("pending", 3)
    assert network.run_worker(after_seconds=20).abandoned == 1
    assert not find_count_mismatches(db)


def test_outage_is_detected_when_one_host_fails_later_than_others(network):
    """A cached DNS answer keeps one host responding after the others have begun to fail."""
    network.add_endpoints(5, 3)
    network.down_hosts = {f"host{index}.example" for index in range(1, 5)}
    for _ in range(2):
        network.emit_events()
        network.run_worker(after_seconds=60)
    network.is_down = True

    for _ in range(6):
        network.emit_events()
        network.run_worker(after_seconds=60)

    assert network.get_problem_codes() == ["network_outage"]
    assert network.hooks.status().failing_endpoints == 0


def test_outage_time_does_not_count_toward_disable_after(network):
    network.add_endpoints(3, 3)
    network.down_hosts = {"host0.example"}
    for _ in range(6):
        network.emit_events()
        network.run_worker(after_seconds=400)
    network.is_down = True
    network.emit_events()
    for _ in range(3):
        network.run_worker(after_seconds=7 * HOUR)

    network.is_down = False
    network.run_worker(after_seconds=90)
    network.run_worker(after_seconds=90)

    assert [endpoint.condition for endpoint in network.hooks.endpoints.list()] == ["failing", "healthy", "healthy"]


def test_outage_survives_a_change_of_host_name(network, monkeypatch):
    network.add_endpoints(2, 2)
    network.is_down = True
    network.emit_events()
    network.run_worker()
    monkeypatch.setattr(socket, "gethostname", lambda: "restarted-container")
    network.run_worker(after_seconds=HOUR)
    assert [outage.host for outage in network.hooks.status().network_outages] == ["restarted-container"]

    network.is_down = False

    assert network.run_worker(after_seconds=HOUR).delivered == 2


def test_outage_does_not_consume_challenge_retries(network):
    network.add_endpoints(2, 2)
    network.is_down = True
    network.emit_events()
    network.run_worker()
    network.hooks.endpoints.create("https://new.example/", account="new", challenge=True, retry_schedule="1s")
    network.hooks.emit("a.b", account="new")

    for _ in range(4):
        network.run_worker(after_seconds=HOUR)
    with suppress(Conflict):
        network.hooks.endpoints.verify(network.hooks.endpoints.list(account="new")[0].id, transport=network.transport)

    assert network.requests.count("new.example") == 5
    assert network.hooks.status().unverified_endpoints == 0


def test_unreachable_proxy_is_an_outage_in_status_metrics_and_log(hooks, receiver, spawn, cli):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    [delivery_id] = hooks.emit("a.b").deliveries
    proxy_url = f"http://127.0.0.1:{find_free_port()}"
    worker = spawn("deliver", "--watch", "--json", "--proxy", proxy_url, "--metrics-port", 0)
    worker.wait_for_output("network.outage")

    assert "cannot use their proxy" in cli("status", "--check", "--service", code=1).stderr
    metrics_url = worker.wait_for_output(r"http://[^\s\"]+/metrics")[0]
    assert "hookctl_network_outage 1.0" in httpx.get(metrics_url, trust_env=False).text
    worker.stop()
    assert hooks.deliveries.show(delivery_id).last_error_kind == "proxy_unavailable"

    hooks.deliveries.retry(delivery_id)
    with Proxy() as proxy:
        assert hooks.deliver(proxy=proxy.url).delivered == 1
    assert not hooks.status().network_outages


def test_proxy_that_refuses_one_tunnel_is_not_an_outage(hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    hooks.emit("a.b")

    with Proxy() as proxy:
        proxy.is_refusing = True
        assert hooks.deliver(proxy=proxy.url).abandoned == 1

    assert not hooks.status().network_outages


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("responses", "is_outage"),
    [
        pytest.param([b"\x05\xff"], True, id="no acceptable authentication method"),
        pytest.param([b"\x05\x02", b"\x01\x01"], True, id="wrong password"),
        pytest.param([b"\x05\x00", b"\x05\x05\x00\x01" + bytes(6)], False, id="endpoint refused the connection"),
    ],
)
def test_socks_proxy_that_rejects_credentials_is_an_outage(hooks, receiver, responses, is_outage):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    hooks.emit("a.b")

    def serve_handshake():
        with server.accept()[0] as connection:
            for response in responses:
                connection.recv(1024)
                connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as executor:
        server.settimeout(30)
        executor.submit(serve_handshake)
        summary = hooks.deliver(proxy=f"socks5://user:password@127.0.0.1:{server.getsockname()[1]}")

    assert (summary.pending, len(hooks.status().network_outages)) == (is_outage, is_outage)


def test_outage_is_not_reported_while_no_delivery_can_probe_it(network):
    network.add_endpoints(2, 2)
    network.is_down = True
    network.emit_events()
    network.run_worker()

    network.hooks.deliveries.cancel(all=True)
    assert network.get_problem_codes() == []

    network.emit_events()
    network.run_worker(after_seconds=90)
    assert network.get_problem_codes() == ["network_outage"]
