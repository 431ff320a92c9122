"""The agent logs one line for each event, in a way that a stuck reader cannot stall."""

import contextlib
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, MutableMapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from mps_agent.model.errors import is_shortage
from mps_agent.model.events import Event
from mps_agent.model.text import plain
from mps_agent.service.deadlines import start_thread
from mps_agent.service.stderr import priority_prefix

log = logging.getLogger("mps_agent")
Log = logging.LoggerAdapter[logging.Logger] | logging.Logger


def group_log(name: str) -> Log:
    return _GroupLog(log, {"group": name})


class _GroupLog(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **kwargs.get("extra", {})}}


class _Handler(logging.Handler):
    """Gives lines to a thread, and drops them when standard error stays full."""

    def __init__(self) -> None:
        super().__init__()
        self.as_json = False
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(1000)
        self._is_writing: Callable[[], bool] = lambda: False

    def emit(self, record: logging.LogRecord) -> None:
        # A log call must never raise, whether the queue is full or the process is out of memory.
        with contextlib.suppress(Exception):
            if not self._is_writing():  # without a thread to be had, the line waits for the next
                self._is_writing = start_thread(self._write)
            priority = priority_prefix(record.levelname)
            self._lines.put_nowait(f"{priority}{_line(record, self.as_json)}\n".encode())

    def flush(self) -> None:
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(0.1)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            with contextlib.suppress(OSError):
                os.write(2, line)


def _line(record: logging.LogRecord, as_json: bool) -> str:
    time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    time = time.replace("+00:00", "Z")
    level = record.levelname.lower()
    message = record.getMessage()
    if record.exc_info:
        try:
            message += ": " + logging.Formatter().formatException(record.exc_info)
        except OSError:  # formatting imports modules, which takes a descriptor
            message += f": {record.exc_info[1]!r}"
    group = getattr(record, "group", None)
    event: Event | None = getattr(record, "event", None)
    if as_json:
        fields = {"time": time, "level": level, "group": group, "message": plain(message, 4000)}
        about = {"code": event.code, "pods": event.pods, "pids": event.pids} if event else {}
        return msgspec.json.encode(fields | about).decode()
    if event:
        message = f"{event.code}: {event.text}"
    return f"{time} {level:7} " + plain(f"{group}: {message}" if group else message, 4000)


def start_logging() -> None:
    logging.basicConfig(level=logging.ERROR, handlers=[_Handler()], force=True)
    logging.captureWarnings(True)
    "".encode("unicode_escape")  # loads the codec for `plain` while descriptors are to be had
    log.setLevel(logging.INFO)


def set_log_format(name: str | None) -> None:
    for handler in logging.root.handlers:
        if isinstance(handler, _Handler):
            handler.as_json = name == "json"


def flush_log() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class FailureLog:
    """Says once that something keeps failing, and once that it works again."""

    def __init__(self, to: Log, subject: str) -> None:
        self._log = to
        self._subject = subject
        self._said: deque[str] = deque(maxlen=4)  # one outage can alternate between causes

    def failed(self, cause: object) -> None:
        if str(cause) not in self._said:
            self._said.append(str(cause))
            self._log.warning("%s fails: %s", self._subject, cause)

    def crashed(self, error: BaseException) -> None:
        """Record an exception that nobody expected: a shortage, or else a bug."""
        if is_shortage(error):
            self.failed(getattr(error, "strerror", None) or "out of memory")
        elif repr(error) not in self._said:
            self._said.append(repr(error))
            self._log.error("internal error while %s", self._subject, exc_info=error)

    def about(self, failures: Sequence[object]) -> None:
        """Record the outcome of one round of attempts."""
        if failures:
            self.failed(failures[0])
        else:
            self.worked()

    def worked(self) -> None:
        if self._said:
            self._said.clear()
            self._log.info("%s works again", self._subject)
