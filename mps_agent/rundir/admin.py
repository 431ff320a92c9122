"""The messages on `agent.sock`, one JSON line each, and sends them."""

import contextlib
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths

MAX_REQUEST_BYTES = 1 << 14
SILENCE_LIMIT = 5.0  # a working agent sends a line every second
Progress = Callable[[str], None]


class _Request(
    Struct, tag=str.lower, tag_field="command", frozen=True, omit_defaults=True, kw_only=True
):
    version: Literal[1] = 1


class Interruption(_Request, frozen=True):
    """This request would disturb clients. With neither `force` nor `drain`, it is refused."""

    force: bool = False
    drain: bool = False
    timeout: float | None = None  # of the drain


class Restart(Interruption, frozen=True):
    """Replaces the daemon."""


class Stop(Interruption, frozen=True):
    """Ends daemon and servers, and closes the GPU."""


class Start(_Request, frozen=True):
    """Undoes a `Stop`."""


class Limit(_Request, frozen=True):
    """Overrides limits, as typed. None keeps one, or with `reset` restores it."""

    memory: str | None = None
    threads: str | None = None
    reset: bool = False


class Control(_Request, frozen=True):
    """Passes one command to the daemon."""

    line: str


class Reap(_Request, frozen=True):
    """Goes to a node service, and removes a group that has no agent."""

    force: bool = False
    dry_run: bool = False


Request = Restart | Stop | Start | Limit | Control


class Reply(Struct, frozen=True):
    """A line of progress, a sign of life, or with `exit_status` the answer."""

    message: str = ""
    exit_status: int | None = None  # None until the last line


def agent_pid(paths: GroupPaths) -> int:
    """Return the pid of the group's agent, on the kernel's word."""
    with _connected(paths) as connection:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
    if not (pid := int.from_bytes(credentials, sys.byteorder)):
        raise AgentError(
            f"the agent of {paths.name} is in another PID namespace", "Run this there."
        )
    return pid


def ask(paths: GroupPaths, request: Request, progress: Progress) -> str:
    """Send a request, and return the agent's answer. A refusal is raised."""
    message = msgspec.json.encode(request) + b"\n"
    if len(message) > MAX_REQUEST_BYTES:
        raise UsageError(f"the request is larger than {MAX_REQUEST_BYTES} bytes.")
    # An open file would keep the connection, and so the request, alive after an interruption.
    with _connected(paths) as connection, connection.makefile("rb") as lines:
        # Wait for the greeting, or a hung agent would act on this long after we gave up.
        lines.readline()
        connection.sendall(message)
        for line in lines:
            reply = msgspec.json.decode(line, type=Reply)
            if reply.exit_status == 0:
                return reply.message
            if reply.exit_status is not None:
                raise (UsageError if reply.exit_status == 2 else AgentError)(reply.message)
            if reply.message:
                progress(reply.message)
    raise AgentError(
        f"the agent of group {paths.name} went away before it answered", "See `mps-agent status`."
    )


@contextlib.contextmanager
def _connected(paths: GroupPaths) -> Iterator[socket.socket]:
    """Connect to the group's agent, and turn each failure to talk to it into its cure."""
    group = f"group {paths.name}"
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(SILENCE_LIMIT)
            connection.connect(str(paths.admin_socket))
            yield connection
    except PermissionError:
        raise AgentError(f"only the agent's user may change {group}", "Use sudo.") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise AgentError(
            f"no agent supervises {group}", "Start one; it adopts a daemon that still runs."
        ) from None
    except (TimeoutError, BlockingIOError):
        raise AgentError(
            f"the agent of {group} does not answer",
            "It is hung. systemd replaces it within 30 s, and its clients keep running. To do that "
            "now, run `systemctl restart mps-agent`.",
        ) from None
    except (OSError, ValueError) as error:
        raise AgentError(f"cannot talk to the agent of {group}: {error}") from None
