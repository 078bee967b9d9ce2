"""A WSGI application with one module-level client, for gunicorn's gevent worker."""

import os
import time

from hookctl import Hookctl

hooks = Hookctl(lock_timeout="20s")
if os.environ.get("PREPARE_ON_IMPORT"):
    hooks.initialize_store()  # With --preload, this imports psycopg before gevent patches `select`.


def application(environ, start_response):
    event_id = ""
    if environ["PATH_INFO"] == "/emit":
        event_id = hooks.emit("order.stored").id
    else:
        try:
            with hooks.atomic():
                hooks.emit("order.rolled_back")
                time.sleep(0.02)
                raise ZeroDivisionError
        except ZeroDivisionError:
            pass
    start_response("200 OK", [])
    return [event_id.encode()]
