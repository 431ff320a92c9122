import time

import psutil


def eventually(condition, what=None, timeout=30, pause=0.02):
    """The condition's first true value. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(
                f"never happened: {what() if callable(what) else what or condition}"
            )
        time.sleep(pause)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
