"""python -m tests.benchmarks [WORD...]: run the benchmarks whose names contain any of the words."""

import importlib
import inspect
import os
import platform
import sys

from tests.benchmarks.measure import HEADING

MODULES = (
    "supervision",
    "bookings",
    "admission",
    "accounting",
    "plugin",
    "cluster",
    "delivery",
    "bad_days",
    "dra",
    "upgrade",
)


def main(words):
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}\n\n{HEADING}")
    missed = 0
    for module in (importlib.import_module(f"tests.benchmarks.{name}") for name in MODULES):
        for name, benchmark in vars(module).items():
            wanted = not words or any(word in f"{module.__name__}.{name}" for word in words)
            if inspect.isgeneratorfunction(benchmark) and name.startswith("bench_") and wanted:
                for figure in benchmark():
                    print(figure, flush=True)
                    missed += not figure.met
    return 1 if missed else 0


sys.exit(main(sys.argv[1:]))
