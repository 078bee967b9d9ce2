"""Record one real failure for each case of `support.failures`. It runs under any release.

As a program, it reads the cases as JSON from its argument.
"""

import json
import os
import socket
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import httpx

from hookctl import Hookctl


def resolve_offline(getaddrinfo, host, *args, **options):
    """Resolve names under `.test` to loopback and no other names, without a DNS query."""
    if os.fsdecode(host).endswith((".test", "127.0.0.1")):
        return getaddrinfo("127.0.0.1", *args, **options)
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


def make_failing_transport(error_name):
    def raise_error(request):
        raise getattr(httpx, error_name)("injected")

    return httpx.MockTransport(raise_error)


def record_failure(
    hooks, name, settings, proxy=None, transport_error=None, role=None, networks=(), data_size=0, corrupt_file=None
):
    client = hooks
    if role:
        from hookctl.core.roles import Actor, Role

        client = hooks.within(Actor(Role(role), networks=tuple(networks)))
    else:
        settings = {"allow_network": "private"} | settings
    client.endpoints.create(name=name, account=name, retry_schedule="none", **settings)
    if corrupt_file:
        Path(corrupt_file).write_text("not PEM")
    if not settings.get("challenge"):
        hooks.emit("a.b", {"text": "x" * data_size}, account=name)
    hooks.deliver(proxy=proxy, transport=transport_error and make_failing_transport(transport_error))
    hooks.endpoints.disable(name)  # so that it is not retried with a later case's proxy or transport


def record_failures(hooks, cases):
    with mock.patch("socket.getaddrinfo", partial(resolve_offline, socket.getaddrinfo)):
        for name, case in cases.items():
            record_failure(hooks, name, **case)


if __name__ == "__main__":
    record_failures(Hookctl(), json.loads(sys.argv[1]))
