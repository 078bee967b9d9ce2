"""Run the CLI in this process for speed, or as a subprocess."""

import json
import os
import re
import subprocess
import sys

from typer.testing import CliRunner

from hookctl.cli.app import app
from support.network import wait_until


class Cli:
    def __call__(self, *args, input=None, env=None, code=0):
        """Run the command, and assert that its exit code is `code`."""
        result = CliRunner().invoke(app, [str(arg) for arg in args], input=input, env=env, catch_exceptions=False)
        assert result.exit_code == code, f"exit {result.exit_code}: {result.output}"
        return result

    def run_json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)


class Process(subprocess.Popen):
    """A subprocess that writes its output to files, so that it never blocks on a full pipe."""

    def __init__(self, args, logs, *, env=None, program=(sys.executable, "-m", "hookctl"), **options):
        self._out = logs.with_suffix(".out")
        self._err = logs.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options
            super().__init__([*program, *map(str, args)], env=os.environ | (env or {}), **options)

    @property
    def out(self):
        return self._out.read_text("utf-8")

    @property
    def err(self):
        return self._err.read_text("utf-8")

    @property
    def lines(self):
        """The JSON lines printed so far, decoded."""
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    def wait_for_output(self, pattern):
        wait_until(lambda: self.poll() is not None or re.search(pattern, self.err + self.out))
        match = re.search(pattern, self.err + self.out)
        assert match, f"the process exited with {self.returncode}: {self.err}"
        return match

    def wait_for_url(self):
        """Wait until the server prints its URL, and return it."""
        return self.wait_for_output(r"on (http://[^\s,]+)")[1]

    def wait_for_exit(self, code=0):
        assert self.wait(90) == code, f"exit {self.returncode}: {self.err}"
        assert "Traceback" not in self.err, self.err
        return self

    def stop(self):
        self.terminate()
        return self.wait_for_exit()
