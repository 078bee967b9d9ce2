"""A real PgBouncer in transaction mode, between hookctl and both its store and its outbox."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hookctl import Hookctl
from support.api import Api
from support.faults import Relay
from support.outbox import Outbox, get_row_numbers
from support.pgbouncer import PgBouncer, find_binary
from support.work import emit_events, populate_store, wait_for_workers, wait_until_drained

pytestmark = pytest.mark.postgres_only


def test_delivery_works_through_pgbouncer_and_leaves_no_session_settings(db, require_dependency, receiver, spawn):
    require_dependency(find_binary(), "PgBouncer")
    sent_chunks = []
    with Relay(db) as proxy, PgBouncer(proxy.url) as pooler, Hookctl(pooler.url) as hooks:
        proxy.rewrite = lambda data: sent_chunks.append(data) or data
        populate_store(hooks, receiver, 2, 0, allow_network="private")  # also creates the store
        outbox = Outbox(pooler.url)
        workers = [spawn("deliver", "--watch", "--db", pooler.url, "--outbox", pooler.url) for _ in range(2)]
        api = Api(spawn("serve", "--port", 0, "--db", pooler.url), hooks.tokens.create(all_accounts=True).token)
        wait_for_workers(db, 2)

        def produce_events(number):
            emit_events(hooks, 3)
            outbox.insert([number])
            return api.emit_event()[0]

        with ThreadPoolExecutor(4) as executor:
            assert set(executor.map(produce_events, range(20))) == {201}
        outbox.wait_for(processed=20)
        wait_until_drained(hooks)

        assert len(receiver.ids) == len(set(receiver.ids)) == 2 * 100
        assert get_row_numbers(receiver.requests) == sorted([*range(20)] * 2)
        assert sorted(event.sequence for event in hooks.events.stream(account="default")) == list(range(1, 101))
        assert api.get_health_status() == 200
        assert not any("Waiting for" in process.stop().err for process in [*workers, api.process])
        assert not any(b"LISTEN" in data for data in sent_chunks)
        assert [line for line in pooler.log.splitlines() if " LOG " not in line] == []
        for _ in range(3):  # once for each pooled session
            assert (
                outbox.run("SELECT name FROM pg_settings WHERE source = 'session' AND name ~ '_(timeout|seqscan)'")
                == []
            )
