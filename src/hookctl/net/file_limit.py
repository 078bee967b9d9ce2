"""The process's limit on open files."""

import sys
from contextlib import suppress
lazy import resource

_MAX_OPEN_FILES = 16384


def raise_file_limit() -> int:
    """Raise the soft limit on open files as far as allowed, and return the resulting limit."""
    if sys.platform == "win32":
        return 500  # select() on Windows is limited to 512 sockets

    soft_limit, hard_limit = (
        _MAX_OPEN_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for new_limit in (min(hard_limit, _MAX_OPEN_FILES), min(hard_limit, 10240)):  # macOS rejects a limit above 10,240
        if new_limit <= soft_limit:
            break
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return new_limit
    return min(soft_limit, _MAX_OPEN_FILES)
