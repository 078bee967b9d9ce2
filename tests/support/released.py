"""The release that wrote each earlier store format, from this repository's history."""

import subprocess
from pathlib import Path

COMMITS = {1: "c8cd827ab67ece297dab0255c1f17d225009b06b", 2: "6d567703375ea7eb5fb9fcc34a61cef80b28844a"}


def unpack_release(directory, store_format=1):
    """Return the environment in which Python imports that release, or None if the history is missing."""
    command = ["git", "archive", COMMITS[store_format], "src"]
    try:
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    except OSError, subprocess.CalledProcessError:
        return None
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    # An empty value enables the bytecode cache, so that only the first process compiles the release.
    return {"PYTHONPATH": str(Path(directory, "src")), "PYTHONDONTWRITEBYTECODE": ""}
