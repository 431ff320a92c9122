"""Keeps the garbage collector from slowing a command's start and exit.

Imports make many objects and little garbage, and looking through them took a third of their time.
"""

import atexit
import gc

SETTLED_AFTER = 5.0  # seconds, by which a service has imported what it needs
_USUAL = gc.get_threshold()


def skip_needless_collections() -> None:
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # the process's end frees everything anyway


def collect_as_usual() -> None:
    gc.set_threshold(*_USUAL)
