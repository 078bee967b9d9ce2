"""Calling a `serve` process."""

import json
from urllib.parse import urlsplit

from support.listener import post_request


class Api:
    def __init__(self, process, token):
        self.process = process
        self._port = urlsplit(process.wait_for_url()).port
        self._headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}

    def emit_event(self, **fields):
        """POST an event, and return the status code and the decoded body."""
        response = post_request(self._port, json.dumps({"type": "a.b", **fields}), self._headers, "/webhooks/events")
        return response.status, json.loads(response.body)

    def get_health_status(self):
        return post_request(self._port, None, {}, "/health", method="GET").status
