"""Lock every rate limit, since format 1 did not record who set it."""

import msgspec

from hookctl.store.db.connection import Connection


def apply_step(connection: Connection) -> None:
    for endpoint_id, settings_json in connection.fetch_all("SELECT id, settings FROM endpoints"):
        if (settings := msgspec.json.decode(settings_json)).get("rate_limit"):
            locked_json = msgspec.json.encode(settings | {"locked": ["rate_limit"]}).decode()
            connection.execute(t"UPDATE endpoints SET settings = {locked_json} WHERE id = {endpoint_id}")
