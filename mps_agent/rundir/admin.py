"""`agent.sock`: its messages, and the asking side. One JSON line each way, after any progress."""

import socket
from collections.abc import Callable

import msgspec
from msgspec import Struct

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths

MAX_REQUEST_BYTES = 1 << 14
SILENCE_LIMIT = 5.0  # a working agent sends a line every second
Progress = Callable[[str], None]


class _Request(Struct, tag=str.lower, tag_field="command", frozen=True, omit_defaults=True):
    pass


class Interruption(_Request, frozen=True):
    """What to do about clients. With neither `force` nor `drain`, refuse."""

    force: bool = False
    drain: bool = False
    timeout: float | None = None  # of the drain


class Restart(Interruption, frozen=True):
    pass


class Stop(Interruption, frozen=True):
    pass


class Start(_Request, frozen=True):
    pass


class Limit(_Request, frozen=True):
    """As typed. None leaves a limit as it is, or with `reset` as it is configured."""

    memory: str | None = None
    threads: str | None = None
    reset: bool = False


class Control(_Request, frozen=True):
    line: str


Request = Restart | Stop | Start | Limit | Control


class Reply(Struct, frozen=True):
    message: str = ""
    exit_status: int | None = None  # None until the last line


def ask(paths: GroupPaths, request: Request, progress: Progress) -> str:
    """The agent's answer. A refusal is raised."""
    group, message = f"group {paths.name}", msgspec.json.encode(request) + b"\n"
    if len(message) > MAX_REQUEST_BYTES:
        raise UsageError(f"the request is larger than {MAX_REQUEST_BYTES} bytes.")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(SILENCE_LIMIT)
            connection.connect(str(paths.admin_socket))
            lines = connection.makefile("rb")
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
    except PermissionError:
        raise AgentError(f"only the agent's user may change {group}. Use sudo.") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise AgentError(
            f"no agent supervises {group}. Start one; it adopts a daemon that still runs."
        ) from None
    except (TimeoutError, BlockingIOError):
        raise AgentError(
            f"the agent of {group} does not answer. Kill it and start another, which adopts "
            "its daemon."
        ) from None
    except (OSError, ValueError) as error:
        raise AgentError(f"cannot talk to the agent of {group}: {error}") from None
    raise AgentError(f"the agent of {group} went away before it answered. See `mps-agent status`.")
