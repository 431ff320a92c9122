import time

import psutil


def eventually(condition, what=None, timeout=30, pause=None):
    """The condition's first true value. The timeout only keeps a failing test from hanging.

    Without a `pause`, a long wait asks less often, which leaves the cores to what it waits for. So
    does a costly condition, such as one that runs a program.
    """
    start = asked = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - start) > timeout:
            raise AssertionError(
                f"never happened: {what() if callable(what) else what or condition}"
            )
        least = min(0.15, max(0.02, waited / 10)) if pause is None else pause
        time.sleep(least and max(least, min(time.monotonic() - asked, 1)))
        asked = time.monotonic()
    return value


def alive(pid):
    """A process shows as a zombie once its first thread has ended, while others hold its files."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
