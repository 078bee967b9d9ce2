"""Baseline no-op servers, on hookctl's HTTP server. Usage: do_nothing.py asgi|starlette PORT"""

import sys
import threading

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from hookctl.net import loop, server


async def handle_request(request):
    return JSONResponse({})


starlette_app = Starlette(routes=[Route("/webhooks/events", handle_request, methods=["POST"])])


async def asgi_app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body", "body": b""})


with server.bind_sockets("127.0.0.1", int(sys.argv[2])) as sockets, loop.tune_garbage_collector():
    print("ready", file=sys.stderr, flush=True)
    loop.run(server.run_server(asgi_app if sys.argv[1] == "asgi" else starlette_app, sockets, threading.Event()))
