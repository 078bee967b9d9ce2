"""Run the named benchmarks, or list them if no name is passed. This needs an otherwise idle Linux machine."""

import sys

import commands  # noqa: F401
import end_to_end  # noqa: F401
import fairness  # noqa: F401
import intake  # noqa: F401
import pages  # noqa: F401
import sending  # noqa: F401
import upgrade  # noqa: F401
from bench import BENCHMARKS

from hookctl.net.file_limit import raise_file_limit

raise_file_limit()
names = list(BENCHMARKS) if sys.argv[1:] == ["all"] else sys.argv[1:]
if not names or set(names) - BENCHMARKS.keys():
    sys.exit(
        "\n".join(
            [
                "usage: run.py all | NAME...",
                *(f"  {name:<20} {function.__doc__}" for name, function in BENCHMARKS.items()),
            ]
        )
    )
for name in names:
    print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()
