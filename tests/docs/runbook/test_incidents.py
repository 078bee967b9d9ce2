"""The procedures under "Incidents" in docs/runbook.md."""

import re
from pathlib import Path

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from support.manual import find_code_blocks, parse_commands

HOUR = 3600


class TestIncidents:
    """Each test simulates an incident on a clock that starts in the past, then runs the runbook's commands."""

    @pytest.fixture(autouse=True)
    def _set_up(self, timed_hooks, hooks, clock, receiver, cli, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        self.timed_hooks = timed_hooks
        self.hooks = hooks
        self.clock = clock
        self.receiver = receiver
        self.cli = cli
        self.secret = hooks.endpoints.create(receiver.url, account="acme", name="billing").secret

    def simulate_traffic(self, seconds, status_code, event_count=12):
        self.receiver.set_responses(status_code)
        self.clock.advance_time(-seconds)
        for _ in range(event_count):
            self.timed_hooks.emit("a.b", account="acme")
            self.timed_hooks.deliver()
            self.clock.advance_time(seconds / event_count)
        self.receiver.set_responses(200)
        self.receiver.requests.clear()

    def run_runbook_commands(self, heading):
        block = find_code_blocks("docs/runbook.md", "sh", f"### {heading}")[0]
        commands = parse_commands(block.replace("https://acme.example.com/hooks", self.receiver.url))
        assert 0 < len(commands) <= 3
        output = "".join(self.cli(*command, input=self.secret).stdout for command in commands)
        self.hooks.deliver()
        assert self.cli("status", "--check").stdout == "ok\n" and self.hooks.deliveries.backlog().pending == 0
        return output

    def get_received_sequences(self):
        return sorted(request.json["sequence"] for request in self.receiver.requests if request.json["type"] == "a.b")

    def test_runbook_recovers_from_a_six_hour_outage(self):
        self.simulate_traffic(6 * HOUR, 503, event_count=20)
        assert self.hooks.status().deliveries["delivered"] == 0
        self.run_runbook_commands("A customer was down")
        assert self.get_received_sequences() == list(range(1, 21))

    def test_runbook_replays_deliveries_that_failed_with_404(self):
        self.simulate_traffic(600, 404)
        self.run_runbook_commands("A bad deploy")
        assert self.get_received_sequences() == list(range(1, 13))

    def test_runbook_replaces_a_leaked_secret(self):
        self.hooks.emit("a.b", account="acme")
        [new_secret] = re.findall(r"whsec_\S+", self.run_runbook_commands("A secret leaked"))

        [request] = self.receiver.requests
        Webhook(new_secret).verify(request.body, dict(request.headers))
        with pytest.raises(WebhookVerificationError):
            Webhook(self.secret).verify(request.body, dict(request.headers))

    def test_runbook_recovers_an_automatically_disabled_endpoint(self):
        self.simulate_traffic(20 * HOUR, 500, event_count=20)
        assert "disabled itself" in self.cli("status", "--check", code=1).stderr
        self.run_runbook_commands("An endpoint disabled itself")
        assert self.get_received_sequences() == list(range(1, 21))

    def test_runbook_recreates_a_deleted_endpoint(self):
        self.simulate_traffic(9 * HOUR, 200, event_count=3)
        self.hooks.endpoints.delete("billing")
        self.hooks.emit("a.b", account="acme")
        self.run_runbook_commands("An endpoint was deleted")

        [request] = self.receiver.requests
        assert Webhook(self.secret).verify(request.body, dict(request.headers))["sequence"] == 4

    @pytest.mark.sqlite_only
    def test_runbook_restores_the_store_after_a_disk_failure(self, db, monkeypatch, tmp_path):
        self.hooks.emit("a.b", 1, account="acme", key="1")
        self.cli("backup", "last-night.db")
        lost_event = self.hooks.emit("a.b", 2, account="acme", key="2")
        Path("since-last-night.jsonl").write_text(
            "".join(f'{{"type": "a.b", "account": "acme", "key": "{n}", "data": {n}}}\n' for n in (1, 2))
        )
        self.hooks.close()
        for file in tmp_path.glob("hooks.db*"):
            file.unlink()

        self.run_runbook_commands("The disk died")

        assert sorted(request.json["data"] for request in self.receiver.requests) == [1, 2]
        assert self.get_received_sequences()[1] > lost_event.sequence
