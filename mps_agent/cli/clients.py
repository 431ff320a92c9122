"""These commands start a client of a group."""

import contextlib
import itertools
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from mps_agent.cli.options import Group, Memory, Root, Threads, complete_group, existing_group
from mps_agent.inject import docker_options, process_env
from mps_agent.linux.gpu_nodes import minor_of
from mps_agent.model import parsing
from mps_agent.model.client_options import ClientOptions, parse_processes
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import LimitRequest, parse_memory
from mps_agent.model.paths import DEFAULT_ROOT, check_group_name
from mps_agent.model.status import GroupStatus
from mps_agent.rundir.status import read_status
from mps_agent.service.stderr import tell
from mps_agent.tools.booking import Booker
from mps_agent.tools.exec import Ask, become, die_of_interrupts, group_on, opens_only_its_gpu

# `docker run $(...) IMAGE` ignores our exit status, but stops at an option that it does not know.
REFUSED_OPTION = "--mps-agent-refused-this-container"


def exec(
    group: Annotated[
        str,
        Argument(
            metavar="[GROUP]",
            help="A group, or a GPU's device file. Default: the GPU that has the most room.",
            autocompletion=complete_group,
            show_default=False,
        ),
    ] = "",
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
        str,
        Option(
            metavar="[SECONDS]",
            help="Queue until a GPU is ready and has room, or for at most this long.",
            show_default=False,
        ),
    ] = "0",
    print_env: Annotated[bool, Option("--print-env", help="Print `export` lines instead.")] = False,
    print_docker: Annotated[
        bool, Option("--print-docker", help="Print options for `docker run` instead.")
    ] = False,
    hide_other_gpus: Annotated[
        bool, Option("--hide-other-gpus", help="Make the GPU device 0, for vLLM before 0.24.")
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Run a command as a client, with a share of its own.

    Any user may. The memory that it asks for is booked for as long as the command runs. Where the
    command would not get exactly its share, it is not run. A limit that is not given is the
    group's, or the caller's own if that is lower.

    \b
    Examples:
      mps-agent exec --memory-limit 6G --wait -- python train.py
      mps-agent exec gpu0 --share 1/4 -- python serve.py
      options=$(mps-agent exec gpu0 --memory-limit 2G --print-docker) &&
        docker run $options IMAGE
    """
    with _stopping_docker(print_docker):
        if [bool(command), print_env, print_docker].count(True) != 1:
            raise UsageError("give one of: a command after `--`, --print-env, --print-docker.")
        if hide_other_gpus and print_env:
            raise UsageError("variables cannot hide a GPU", "Give --hide-other-gpus a command.")
        die_of_interrupts()
        ask = Ask(
            LimitRequest.parse(memory_limit, thread_percentage),
            None if share is None else parsing.part(share),
            ClientOptions(parse_processes(processes)),
            None if print_docker else os.geteuid(),  # a container may run as anyone
        )
        if (minor := minor_of(group)) is None and group:
            check_group_name(group)

        def named(groups: Sequence[GroupStatus]) -> GroupStatus:
            if minor is not None:
                return group_on(root, groups, minor)
            try:
                return read_status(existing_group(root, group))
            except UsageError as error:
                hint = " To name none, put `--` before the command." if shutil.which(group) else ""
                raise UsageError(error.cause, error.cure + hint) from None

        booker = Booker(root, ask, os.environ, named if group else None)
        grant = booker.book(parsing.seconds()(wait))
        if print_docker:
            print(shlex.join(docker_options(grant.edits)))
            return
    env = process_env(grant.edits, opens_only_its_gpu(grant, hide_other_gpus))
    if command:
        become(command, env | booker.hand_down())
    for name, value in env.items():
        print(f"export {name}={shlex.quote(value)}")


class ExecParser(TyperCommand):
    """Lets the group and the time of --wait be left out.

    It also explains a forgotten `--`, which gives the command's options to `exec`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = args[: args.index("--")] if "--" in args else list(args)
        rest = args[len(ours) :]
        ours = [
            "--wait=inf" if word == "--wait" and following.startswith("--") else word
            for word, following in itertools.pairwise([*ours, "--"])
        ]
        takes_value = {
            spelling: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for spelling in option.opts
            if spelling.startswith("-")
        }
        with _stopping_docker("--print-docker" in ours):
            no_group = [] if _positional(ours, takes_value) or not rest else [""]
            return super().parse_args(ctx, no_group + ours + rest)


def _positional(words: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """Return the words that are no options. Refuse one after the command that is not ours."""
    positional: list[str] = []
    seen = set()
    remaining = iter(words)
    for word in remaining:
        if word == "-" or not word.startswith("-"):
            positional.append(word)
            continue
        option, equals, _ = word.partition("=")
        if len(positional) > 1:
            hint = "Put `--` before the command: mps-agent exec [GROUP] [OPTIONS] -- COMMAND"
            if option not in takes_value or option in seen:
                raise UsageError(f"{option} seems to be meant for the command", hint)
            tell(f"{option} does not go to the command. {hint}")
        elif option not in takes_value:
            break  # it is misspelt, and the parser suggests the right one
        seen.add(option)
        if takes_value[option] and not equals:
            next(remaining, None)
    return positional


@contextlib.contextmanager
def _stopping_docker(for_docker: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if for_docker and not isinstance(error, Exit):  # which is how --help ends
            print(REFUSED_OPTION)
        raise


def slurm_prolog(root: Root = DEFAULT_ROOT) -> None:
    """Be Slurm's TaskProlog, which turns a task's shards into limits.

    examples/slurm-task-prolog calls this. It prints lines for Slurm to act on, and exits 1 if a
    task with shards cannot get its share.

    \b
    Example, to see what a task with 2 shards of GPU 0 would get:
      SLURM_JOB_GPUS=0 SLURM_SHARDS_ON_NODE=2 mps-agent slurm-prolog
    """
    from mps_agent.tools.slurm import prolog

    lines, may_start = prolog(root, os.environ)
    for line in lines:
        print(line)
    raise Exit(0 if may_start else 1)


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
