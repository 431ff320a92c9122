"""`mps-agent exec` runs a command as a client of a group."""

import os
import shlex
import signal
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import Group, Memory, Root, Threads, existing_group
from mps_agent.inject.edits import ContainerEdits
from mps_agent.inject.host import docker_options, process_env
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, THREADS_VARIABLE, LimitRequest
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.text import plain
from mps_agent.tools.exec import admit


def exec(
    group: Group,
    command: Annotated[list[str] | None, Argument(metavar="-- CMD...", help="What to run.")] = None,
    memory_limit: Memory = None,
    thread_percentage: Threads = None,
    print_env: Annotated[
        bool, Option("--print-env", help="Print `export` lines instead, for a Slurm prolog.")
    ] = False,
    print_docker: Annotated[
        bool, Option("--print-docker", help="Print options for `docker run` instead.")
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Run a command as a client, with a share of its own.

    Any user may. Where the command would not get exactly that share, it is not run. A limit
    that is not given is the group's.

    \b
    Examples:
      mps-agent exec gpu0 --memory-limit 2G -- python train.py
      docker run $(mps-agent exec gpu0 --memory-limit 2G --print-docker) IMAGE
    """
    if [bool(command), print_env, print_docker].count(True) != 1:
        raise UsageError("give one of: a command after `--`, --print-env, --print-docker.")
    edits = admit(existing_group(root, group), LimitRequest.parse(memory_limit, thread_percentage))
    if command:
        _become(command, edits)
    elif print_docker:
        print(shlex.join(docker_options(edits)))
    else:
        for name, value in process_env(edits).items():
            print(f"export {name}={shlex.quote(value)}")


def _become(command: list[str], edits: ContainerEdits) -> None:
    # An inherited entry for a GPU that the client cannot see would void all its limits.
    kept = {k: v for k, v in os.environ.items() if k not in (MEMORY_VARIABLE, THREADS_VARIABLE)}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", command, kept | process_env(edits))
    except OSError as error:
        print(plain(f"mps-agent: cannot run {command[0]}: {error.strerror}."), file=sys.stderr)
        raise Exit(127 if isinstance(error, FileNotFoundError) else 126) from None  # as a shell
