"""Makes a group's status known: in its files, and as one log line per change of state."""

import contextlib
import time
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent.linux.files import LiveFile, inode_of
from mps_agent.linux.logs import FailureLog, Log
from mps_agent.model.status import HEARTBEAT_INTERVAL, GroupStatus, State
from mps_agent.rundir.gate import Ceiling
from mps_agent.rundir.lock import GroupLock


class Publisher:
    def __init__(self, claim: GroupLock, log: Log) -> None:
        self._claim, self._log = claim, log
        self._file = LiveFile(claim.paths.status)
        self._gate = LiveFile(claim.paths.ceiling)
        self._failure_log = FailureLog(log, "writing status.json")
        self._written: GroupStatus | None = None
        self._written_at = 0.0
        self._said = ""
        self._shm = inode_of(Path("/dev/shm"))

    def publish(self, status: GroupStatus, answering: bool, heartbeat: bool) -> None:
        self._say(status)
        due = heartbeat and time.monotonic() - self._written_at >= HEARTBEAT_INTERVAL / 2
        if not (due or _is_news(status, self._written)) or not self._claim.held:
            return
        stamped = replace(status, updated_at=datetime.now(UTC))
        try:
            self._file.write(msgspec.json.encode(stamped))
            with contextlib.suppress(FileNotFoundError):  # pipe/ is about to be made again
                self._gate.write(msgspec.json.encode(Ceiling.of(stamped, answering, self._shm)))
        except OSError as error:
            self._gate.close()  # what it says may be out of date, so let nobody through on it
            self._failure_log.failed(error.strerror)
        else:
            self._failure_log.worked()
            self._written, self._written_at = status, time.monotonic()

    def close(self) -> None:
        self._file.close()
        self._gate.close()

    def _say(self, status: GroupStatus) -> None:
        line = f"{status.state}: {status.reason}" if status.reason else str(status.state)
        if status.state is State.READY:
            line += f": daemon {status.daemon_pid} gives each client {status.limits}"
        elif status.state is State.DOWN:
            line = line.rstrip(".") + "; retrying"
        if line != self._said:
            self._said = line
            bad = status.state in (State.DOWN, State.DEGRADED)
            (self._log.warning if bad else self._log.info)("%s", line)


def _is_news(status: GroupStatus, written: GroupStatus | None) -> bool:
    """The steps of a launch last milliseconds, and writing each would take as long."""
    if written and status.state is written.state is State.STARTING and not status.probe_seconds:
        return status.reason != written.reason
    return status != written
