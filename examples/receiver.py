"""A correct webhook receiver: verify, store, respond immediately, and then process each event exactly once.

    pip install uvicorn
    WEBHOOK_SECRET=whsec_… uvicorn receiver:app --app-dir examples --port 3000

It keeps the latest data of each resource. Put your own logic in `handle_event`.
"""

import asyncio
import json
import logging
import os
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from hookctl import VerificationError, answer_challenge, verify

SECRETS = os.environ["WEBHOOK_SECRET"].split()  # during a rotation: the new one, then the old
DATABASE = os.environ.get("RECEIVER_DB", "receiver.db")
MAX_BODY_BYTES = 5 * 1024 * 1024
SCHEMA = """
CREATE TABLE IF NOT EXISTS inbox (id TEXT PRIMARY KEY, body BLOB NOT NULL, done INTEGER NOT NULL DEFAULT 0);
CREATE INDEX IF NOT EXISTS waiting ON inbox (done) WHERE done = 0;
CREATE TABLE IF NOT EXISTS latest (account, resource, sequence, data, PRIMARY KEY (account, resource));
"""

log = logging.getLogger("receiver")


async def receive_webhook(request):
    if challenge := request.headers.get("webhook-challenge"):  # the ownership handshake, not a delivery
        return Response(status_code=204, headers={"webhook-challenge-response": answer_challenge(challenge, SECRETS)})
    body = bytearray()  # the raw bytes: JSON that is parsed and written again does not verify
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            return Response(status_code=413)
    try:
        verify(body, request.headers, SECRETS)
    except VerificationError as error:
        log.warning("refused: %s", error)  # the reason is for your log, not for the sender
        return Response(status_code=401)
    await asyncio.to_thread(store_request, request.headers["webhook-id"], body)
    return Response(status_code=204)  # only after the commit, also for a duplicate


def store_request(webhook_id, body):
    with open_transaction() as db:  # the primary key drops a duplicate, even one that arrives at the same moment
        db.execute("INSERT INTO inbox (id, body) VALUES (?, ?) ON CONFLICT DO NOTHING", (webhook_id, body))


def handle_event(db, event):
    if "resource" in event:  # events arrive in any order, so an older one must not overwrite a newer one
        db.execute(
            """INSERT INTO latest VALUES (?, ?, ?, ?) ON CONFLICT (account, resource)
               DO UPDATE SET sequence = excluded.sequence, data = excluded.data WHERE excluded.sequence > sequence""",
            (event["account"], event["resource"], event["sequence"], json.dumps(event["data"])),
        )


def process_inbox():
    with open_transaction() as db:
        pending_rows = db.execute("SELECT id FROM inbox WHERE done = 0").fetchall()
    for [webhook_id] in pending_rows:
        try:
            with open_transaction() as db:  # The changes and the `done` flag commit atomically, for crash safety.
                cursor = db.execute("UPDATE inbox SET done = 1 WHERE id = ? AND done = 0 RETURNING body", [webhook_id])
                for [body] in cursor.fetchall():
                    handle_event(db, json.loads(body))
        except Exception:
            log.exception("%s failed, and will be tried again", webhook_id)


@contextmanager
def open_transaction():
    with closing(sqlite3.connect(DATABASE, timeout=30)) as db, db:
        yield db


async def run_worker():
    while True:
        try:
            await asyncio.to_thread(process_inbox)
        except sqlite3.Error:
            log.exception("the inbox cannot be read")
        await asyncio.sleep(0.5)


@asynccontextmanager
async def lifespan(app):
    with open_transaction() as db:
        db.executescript("PRAGMA journal_mode = WAL;" + SCHEMA)
    worker = asyncio.create_task(run_worker())
    yield
    worker.cancel()


app = Starlette(routes=[Route("/webhooks", receive_webhook, methods=["POST"])], lifespan=lifespan)
