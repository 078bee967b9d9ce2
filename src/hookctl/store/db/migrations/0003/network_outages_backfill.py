"""Record which endpoints have public hosts, so that an outage is detected before each has responded again."""

from urllib.parse import urlsplit

import msgspec

from hookctl.store.db.connection import Connection


def apply_step(connection: Connection) -> None:
    rows = []
    for endpoint_id, settings_json, shown_json in connection.fetch_all(
        "SELECT id, settings, shown FROM endpoints WHERE successes > 0 AND state != 'deleted'"
    ):
        settings = msgspec.json.decode(settings_json)
        # With no allowed network, the SSRF check allowed only public addresses.
        if not settings.get("allow_network") and not settings.get("allow_loopback"):
            rows.append((endpoint_id, urlsplit(msgspec.json.decode(shown_json)["url"]).hostname))
    update = "UPDATE endpoints SET public_host = batch.host FROM batch WHERE endpoints.id = batch.id"
    connection.fetch_batch({"id": "TEXT", "host": "TEXT"}, rows, update)
