"""A throwaway PgBouncer in transaction mode, from the installed binary."""

import os
import shutil
import subprocess
from urllib.parse import unquote, urlsplit

from support.network import find_free_port, wait_until
from support.postgres import USER, create_server_directory

_SETTINGS = """[databases]
* = host={host} port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
; A small round-robin pool, so that each transaction reuses another client's session.
default_pool_size = 3
server_round_robin = 1
"""


def find_binary():
    return shutil.which("pgbouncer", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


class PgBouncer:
    def __init__(self, url):
        parts = urlsplit(url)
        port = find_free_port()
        self.url = f"postgresql://{parts.username}@127.0.0.1:{port}{parts.path}"
        self._directory = create_server_directory("pgbouncer")
        (self._directory / "users").write_text(f'"{parts.username}" "{unquote(parts.password or "")}"\n')
        settings = _SETTINGS.format(host=parts.hostname, server_port=parts.port or 5432, port=port)
        (self._directory / "settings.ini").write_text(settings)

    @property
    def log(self):
        return (self._directory / "log").read_text()

    def __enter__(self):
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [find_binary(), "settings.ini"], user=USER, cwd=self._directory, stderr=log
            )
        wait_until(lambda: "process up" in self.log or self._process.poll() is not None)
        assert self._process.poll() is None, self.log
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory)
