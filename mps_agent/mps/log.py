"""Reads and caps the daemon's log, which alone says why a server failed.

It is a file and not a pipe, because an undrained pipe hangs the daemon, and the daemon must
outlive the agent.
"""

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from mps_agent.linux import files
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.text import plain
from mps_agent.mps import protocol

MAX_BYTES = 1 << 20
OLDER_MAX_BYTES = 1 << 18
SPARE_BYTES = 1 << 15
MAX_NOTES = 1000
_DAEMONS_ATTEMPTS = 6  # at a server, before it gives a waiting client an error
_IN_EVERY_PROBE = b"get_server_list"

PREFIX = r"\[[-0-9]+ [:.0-9]+ \w+(?: [A-Za-z]+)? +[0-9]+\] "  # the tag can be two words
_NOISE = re.compile(
    rf"^{PREFIX}(?:Accepting connection\.\.\.|NEW UI|UI closed"
    r"|User did not send valid credentials"
    r"|Cmd: ?(?:get_|set_\w*(?:mem_limit|thread_percentage|client_priority)).*"
    rf'|{protocol.NOISE}|Unknown command "get_server_status"'
    r"|Active Threads Percentage set to .*|Device pinned memory limit for device .* set to .*"
    r"|No default pinned memory limit.*|Server [0-9]+ is <busy>"
    r"|[.0-9]*[MG]?|ACTIVE|INITIALIZING|FAULT) *\n|^\n",
    re.MULTILINE,
)


class ServerFailed(Struct, frozen=True):
    cause: str
    cure: str = ""

    @property
    def reason(self) -> Reason:
        return Code.SERVER_FAILED.reason(self.cause, cure=self.cure)


class ClientQueued(Struct, frozen=True):
    """The log says that a client waits for a server."""

    pid: int
    uid: int


class ClientArrived(Struct, frozen=True):
    """The log says that the daemon has handed a client to its server."""

    pid: int


class GpuFault(Struct, frozen=True):
    """The log says that a client caused a fatal GPU error."""

    text: str
    pid: int | None = None  # of that client, if this line names it


class ClientHit(Struct, frozen=True):
    """The log says that a fatal GPU error has ended this client's GPU work."""

    pid: int


class ClientRefused(Struct, frozen=True):
    text: str


Note = ServerFailed | ClientQueued | ClientArrived | GpuFault | ClientHit | ClientRefused
# A client is `41`, `{41, 1}` or `{PID: 41, Context ID: 1}`, depending on the driver.
_CLIENT = r"(?:process |\{(?:PID: )?)?([0-9]{1,9})\b(?:[^}]*\})?"


def without_noise(text: str) -> str:
    """Drop the lines that our own probes cause."""
    return _NOISE.sub("", text)


class NoteReader:
    """The reader turns log lines into notes. A failure's cause and its exit are two lines."""

    def __init__(self) -> None:
        self._failure: ServerFailed | None = None
        self._in_fault = False  # `terminate_client` makes a client INACTIVE too
        self._exits = 0  # since a server was last ready; a killed one has status 0 too
        self.last_line = ""

    def read(self, text: str) -> list[Note]:
        lines = without_noise(text).split("\n")
        return [note for line in lines if line and (note := self._note(line)) is not None]

    def _note(self, line: str) -> Note | None:
        line = plain(re.sub(f"^{PREFIX}", "", line).strip(), 200)
        if line.startswith(("Starting control daemon", "To connect CUDA")):
            self.last_line = ""
            return None
        self.last_line = line
        return self._of_server(line) or self._of_client(line)

    def _of_server(self, line: str) -> Note | None:
        if line.startswith("Starting new server"):
            self._failure = None
            self._in_fault = False
        elif re.match(r"NEW SERVER [0-9]+: Ready", line):
            self._exits = 0
        elif failure := _failure(line):
            self._failure = self._failure or failure  # later lines tell what followed from it
        elif line.startswith("Failed to start server"):
            self._failure = ServerFailed(line)
            return self._failure
        elif match := re.match(r"Server [0-9]+ (exited with status (.+))", line):
            failure, self._failure = self._failure, None
            self._exits += 1
            if match[2] != "0":
                cure = "Check that nvidia-cuda-mps-server can load libcuda.so.1."
                return failure or ServerFailed(f"it {match[1]}", cure)
            return failure or (_ENDS_EARLY if self._exits >= _DAEMONS_ATTEMPTS else None)
        return None

    def _of_client(self, line: str) -> Note | None:
        if match := re.match(rf"Status of client {_CLIENT} is (IN)?ACTIVE", line):
            self._in_fault = self._in_fault and bool(match[2])
            return ClientHit(int(match[1])) if self._in_fault else None
        if match := re.match(rf"(?:MPS )?Client {_CLIENT} on .* to be torn down", line):
            return ClientHit(int(match[1])) if self._in_fault else None
        if match := _REFUSAL.match(line):
            return ClientRefused(match[1] or line)
        if match := re.match(
            r"NEW CLIENT ([0-9]{1,9}) from user ([0-9]{1,10}): Server (is)?", line
        ):
            pid, uid = int(match[1]), int(match[2])
            return ClientQueued(pid, uid) if match[3] else ClientArrived(pid)
        if re.match(r"(Client|Server|The following).* fatal GPU error", line):
            self._in_fault = True
            culprit = re.match(f"Client {_CLIENT}", line)
            return GpuFault(line.rstrip("."), int(culprit[1]) if culprit else None)
        return None


class DaemonLog:
    """The file that daemon and servers write to, read as it grows."""

    def __init__(self, paths: GroupPaths, on_text: Callable[[str], None]) -> None:
        self._paths = paths
        self._on_text = on_text
        self._notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self._fd: int | None = None
        self._offset = 0
        self._reader = NoteReader()

    @property
    def last_line(self) -> str:
        return self._reader.last_line

    def open(self) -> int:
        """Return the descriptor for a new daemon. With O_APPEND it survives truncation."""
        return self._open(self._paths.log, os.O_CREAT | os.O_NOFOLLOW)

    def make_room(self) -> None:
        """Keep some space aside, or give it up: a daemon exits if it cannot write its pid file."""
        spare = self._paths.spare
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._paths.logs)
            if disk.f_bfree * disk.f_frsize >= 2 * SPARE_BYTES:
                if not spare.exists():
                    files.replace(spare, bytes(SPARE_BYTES))
            elif self._fd is not None:
                spare.unlink(missing_ok=True)
                os.ftruncate(self._fd, 0)  # it has grown into what was freed last time
                self._offset = 0

    def follow(self, pid: int) -> None:
        """Read what an adopted daemon writes, even if its file has been deleted."""
        output = Path(f"/proc/{pid}/fd/1")
        if not self._paths.log.exists() and output.is_file():
            self._open(output, 0)
        else:
            self.open()

    def catch_up(self) -> None:
        """Read what has been written since the last agent's last probe."""
        with contextlib.suppress(OSError):
            fd = self._open(self._paths.log, os.O_NOFOLLOW)
            start = max(0, self._offset - MAX_BYTES)
            self._offset = start + max(0, os.pread(fd, MAX_BYTES, start).rfind(_IN_EVERY_PROBE))
            self.read()

    def notes(self) -> list[Note]:
        """Return what has happened since the last call."""
        self.read()
        notes = list(self._notes)
        self._notes.clear()
        return notes

    def read(self) -> None:
        """Read the new lines, and keep the file under its cap."""
        if self._fd is None:
            return
        size = os.fstat(self._fd).st_size
        start = max(self._offset if self._offset <= size else 0, size - MAX_BYTES)
        data = os.pread(self._fd, size - start, start)
        whole = data[: data.rfind(b"\n") + 1]
        self._offset = start + len(whole)
        if size > MAX_BYTES:
            whole += self._rotate(self._fd, size)
        text = without_noise(whole.decode(errors="replace"))
        self._on_text(text)
        self._notes.extend(self._reader.read(text))

    def cap(self) -> None:
        """Keep the file under its cap while no probe reads it: orphans still write to it."""
        if self._fd is not None and os.fstat(self._fd).st_size > 2 * MAX_BYTES:
            self.read()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open(self, path: Path, flags: int) -> int:
        self.read()
        fd = os.open(path, os.O_RDWR | os.O_APPEND | flags, 0o644)
        self.close()
        self._fd = fd
        self._offset = os.fstat(fd).st_size
        self._reader = NoteReader()
        return fd

    def _rotate(self, fd: int, size: int) -> bytes:
        """Empty the log, keep its real events in the older one, and return any unread tail."""
        text = os.pread(fd, 2 * MAX_BYTES, max(0, size - MAX_BYTES * 3 // 2))
        unread = os.pread(fd, MAX_BYTES, self._offset)
        os.ftruncate(fd, 0)
        self._offset = 0
        kept = without_noise(text.decode(errors="replace")).encode()
        with contextlib.suppress(OSError):
            kept = files.read_live(self._paths.older_log, OLDER_MAX_BYTES)[0] + kept
        if len(kept) > OLDER_MAX_BYTES:
            kept = kept[-OLDER_MAX_BYTES:].partition(b"\n")[2]
        with contextlib.suppress(OSError):  # a full disk costs history, nothing more
            files.replace(self._paths.older_log, kept)
        return unread


# A pattern for the server's line, to what it means and what to do.
_CAUSES = {
    r"version mismatch": ServerFailed(
        "the driver and NVIDIA's MPS programs differ in version",
        "Install the MPS programs of the loaded driver. After a driver upgrade, restart the agent.",
    ),
    r"shared memory": ServerFailed(
        "it cannot allocate shared memory in /dev/shm",
        "Free space there, or give the agent's container a larger /dev/shm that every uid can "
        "write to.",
    ),
    r"Could not start the mps server: 2$|out of memory": ServerFailed(
        "CUDA reports that it is out of memory (error 2)",
        "Look at `nvidia-smi` for what fills the GPU, and raise a memory limit that is too small "
        "for a context.",
    ),
    r"operation not supported": ServerFailed(
        "the operation is not supported, so this GPU or platform offers no MPS, as under most vGPU "
        "profiles and WSL",
        "Use a whole or passed-through GPU.",
    ),
    r"no CUDA-capable device is detected": ServerFailed(
        "no CUDA-capable device is detected",
        "Check `nvidia-smi -L`, and that the agent may open the GPU's device files.",
    ),
    r"busy or unavailable": ServerFailed(
        "the GPU is busy or unavailable",
        "End the process that holds it in exclusive mode, or raise a thread percentage that is "
        "worth under two SMs.",
    ),
}
_FAILURE = re.compile(
    r"Failed to start ?: (.+)|(Could not start the mps server.*|Driver/MPS controller version.*"
    r"|Failed to (?:allocate|map|create anonymous|change permission of) shared memory.*)"
)
_ENDS_EARLY = ServerFailed(
    "it keeps ending before it is ready", "Look for the OOM killer in `dmesg`."
)
_REFUSAL = re.compile(
    r"Failed to accept new client(?:\.| -) (.+)|Failed to accept client \{"
    r"|Number of active client contexts reached limit|MPS Client unable to allocate"
)


def _failure(line: str) -> ServerFailed | None:
    if not (match := _FAILURE.match(line)):
        return None
    known = (failure for pattern, failure in _CAUSES.items() if re.search(pattern, line))
    other = ServerFailed((match[1] or match[2]).rstrip("."), "Check `nvidia-smi` and `dmesg`.")
    return next(known, other)


class Transcript:
    """A transcript yields each line of a group's log once."""

    def __init__(self, paths: GroupPaths, raw: bool) -> None:
        self._paths = paths
        self._raw = raw
        self._seen: dict[Path, tuple[int, int]] = {}  # inode and offset

    @property
    def position(self) -> str:
        """How far the log has been read, so that another transcript can go on from there."""
        return "{}:{}".format(*self._seen.get(self._paths.log, (0, 0)))

    @position.setter
    def position(self, text: str) -> None:
        if not (match := re.fullmatch(r"([0-9]{1,20}):([0-9]{1,18})", text)):
            raise UsageError(f"{text!r} is not a position in a log.")
        self._seen[self._paths.log] = int(match[1]), int(match[2])

    def history(self) -> list[str]:
        return self._unread(self._paths.older_log) + self.news()

    def news(self) -> list[str]:
        return self._unread(self._paths.log)

    def _unread(self, path: Path) -> list[str]:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                found = os.fstat(file.fileno())
                inode, offset = self._seen.get(path, (0, 0))
                offset = offset if inode == found.st_ino and offset <= found.st_size else 0
                offset = file.seek(max(offset, found.st_size - 16 * MAX_BYTES))
                data = file.read(found.st_size - offset)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise AgentError(f"cannot read {path}: {error.strerror}.") from error
        whole = data[: data.rfind(b"\n") + 1]
        self._seen[path] = found.st_ino, offset + len(whole)
        text = whole.decode(errors="replace")
        return (text if self._raw else without_noise(text)).split("\n")[:-1]
