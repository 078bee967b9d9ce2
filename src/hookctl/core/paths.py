"""Expansion of user-supplied paths."""

import os
from pathlib import Path


def expand_path(file: str | os.PathLike[str]) -> Path:
    """Expand `~` in `file` as a shell does: an unknown `~name` is left unchanged, whereas pathlib raises."""
    return Path(os.path.expanduser(file))  # noqa: PTH111
