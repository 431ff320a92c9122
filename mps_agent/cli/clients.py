"""These commands start a client of a group."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from mps_agent.cli.options import Group, Memory, Root, Threads, existing_group
from mps_agent.inject.edits import ContainerEdits
from mps_agent.inject.render import docker_options, process_env
from mps_agent.linux.gpu_nodes import minor_of
from mps_agent.model import parsing
from mps_agent.model.client_options import parse_processes
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest, parse_memory
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.model.text import plain
from mps_agent.tools.exec import admit, cannot_run, client_environment, group_on, opens_only_its_gpu
from mps_agent.tools.polling import NotYet, poll

# `docker run $(...) IMAGE` ignores our exit status, but stops at an option that it does not know.
REFUSED_OPTION = "--mps-agent-refused-this-container"


def exec(
    group: Group,
    command: Annotated[list[str] | None, Argument(metavar="-- CMD...", help="What to run.")] = None,
    memory_limit: Memory = None,
    thread_percentage: Threads = None,
    share: Annotated[
        str | None,
        Option(metavar="N/M", help="Take this part of both memory and threads, such as 1/4."),
    ] = None,
    processes: Annotated[
        str, Option(metavar="N", help="Divide the share among this many processes.")
    ] = "1",
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Wait this long for the group to be ready.")
    ] = 0,
    print_env: Annotated[
        bool, Option("--print-env", help="Print `export` lines instead, for a Slurm prolog.")
    ] = False,
    print_docker: Annotated[
        bool, Option("--print-docker", help="Print options for `docker run` instead.")
    ] = False,
    hide_other_gpus: Annotated[
        bool, Option("--hide-other-gpus", help="Make the GPU device 0, for vLLM before 0.24.")
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Run a command as a client, with a share of its own.

    Any user may. Where the command would not get exactly that share, it is not run. A limit
    that is not given is the group's, or the caller's own if that is lower. GROUP may also be a
    GPU's device file, such as /dev/nvidia1.

    \b
    Examples:
      mps-agent exec gpu0 --memory-limit 2G -- python train.py
      options=$(mps-agent exec gpu0 --memory-limit 2G --print-docker) &&
        docker run $options IMAGE
    """
    with _stopping_docker(print_docker):
        if [bool(command), print_env, print_docker].count(True) != 1:
            raise UsageError("give one of: a command after `--`, --print-env, --print-docker.")
        if hide_other_gpus and print_env:
            raise UsageError("variables cannot hide a GPU", "Give --hide-other-gpus a command.")
        minor = minor_of(group)
        request = LimitRequest.parse(memory_limit, thread_percentage)
        part = None if share is None else parsing.part(share)
        parts = parse_processes(processes)

        def enter() -> tuple[GroupPaths, ContainerEdits]:
            try:
                paths = existing_group(root, group if minor is None else group_on(root, minor))
            except AgentError as error:
                if wait:  # The agent may not have made the group yet, as when both start at boot.
                    raise NotYet(error.cause, error.cure) from None
                raise
            uid = None if print_docker else os.geteuid()  # a container may run as anyone
            return paths, admit(paths, request, os.environ, _tell, part, parts, uid)

        paths, edits = poll(enter, wait, pause=0.1)
    if print_docker:
        print(shlex.join(docker_options(edits)))
        return
    env = process_env(edits, opens_only_its_gpu(paths, hide_other_gpus))
    if command:
        _become(command, env)
    else:
        for name, value in env.items():
            print(f"export {name}={shlex.quote(value)}")


class ExecParser(TyperCommand):
    """This parser explains a forgotten `--`, which gives the command's options to `exec`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = args[: args.index("--")] if "--" in args else list(args)
        takes_value = {
            spelling: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for spelling in option.opts
            if spelling.startswith("-")
        }
        with _stopping_docker("--print-docker" in ours):
            _check_separator(ours, takes_value)
            return super().parse_args(ctx, args)


def _check_separator(words: list[str], takes_value: Mapping[str, bool]) -> None:
    """Refuse an option that follows the command's name, unless it can be one of ours."""
    positional: list[str] = []
    seen = set()
    remaining = iter(words)
    for word in remaining:
        if word == "-" or not word.startswith("-"):
            positional.append(word)
            continue
        option, equals, _ = word.partition("=")
        if len(positional) > 1:
            group, program = positional[:2]
            hint = f"Put `--` before the command: mps-agent exec {group} [OPTIONS] -- {program} ..."
            if option not in takes_value or option in seen:
                raise UsageError(f"{option} seems to be meant for {program}", hint)
            _tell(f"{option} does not go to {program}. {hint}")
        elif option not in takes_value:
            return  # it is misspelt, and the parser suggests the right one
        seen.add(option)
        if takes_value[option] and not equals:
            next(remaining, None)


@contextlib.contextmanager
def _stopping_docker(for_docker: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if for_docker and not isinstance(error, Exit):  # which is how --help ends
            print(REFUSED_OPTION)
        raise


def _tell(message: str) -> None:
    print(plain(f"mps-agent: {message}"), file=sys.stderr)


def _become(command: list[str], env: Mapping[str, str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", command, client_environment(env))
    except OSError as error:
        raise cannot_run(command[0], error) from None


def simulate_client(
    group: Group,
    allocate: Annotated[str, Option(metavar="Q", help="Hold this much simulated memory.")] = "256M",
    uid: Annotated[int | None, Option(metavar="N", help="Pretend to be this user.")] = None,
    fault: Annotated[bool, Option("--fault", help="Cause a fatal GPU error.")] = False,
    wedge: Annotated[bool, Option("--wedge", help="Wedge the server when killed.")] = False,
    linger: Annotated[
        bool, Option("--linger", help="Keep running when the server is gone.")
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Be a CUDA process on a simulated group, until killed.

    \b
    Example:
      mps-agent simulate-client gpu0 --allocate 1G
    """
    from mps_agent.simulator.client import hold

    hold(
        existing_group(root, group),
        parse_memory(allocate),
        os.geteuid() if uid is None else uid,
        fault,
        wedge,
        linger,
        lambda line: print(line, flush=True),
    )
