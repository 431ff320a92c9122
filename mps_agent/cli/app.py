"""Lists the commands, and turns their errors into messages and exit statuses."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mps_agent import __version__
from mps_agent.cli.options import PREFIX, meaningless
from mps_agent.model.errors import AgentError, is_shortage
from mps_agent.service.stderr import tell

# These are the sections of --help. Each command is a function of its own name, in that module.
SECTIONS = {
    "To look": {
        "status": "status",
        "events": "history",
        "logs": "history",
        "doctor": "diagnose",
        "capacity": "status",
    },
    "To repair and steer": dict.fromkeys(
        ("restart", "stop", "start", "renew", "reap", "limits", "ctl"), "operate"
    ),
    "To run a workload": {"exec": "clients", "simulate-client": "clients"},
    "To set up a host": {
        "run": "services",
        "verify": "diagnose",
        "template": "services",
        "hand-over": "services",
        "slurm-prolog": "clients",
    },
    "Entrypoints, which the chart runs": dict.fromkeys(
        ("reserve", "device-plugin", "dra", "webhook", "node"), "services"
    ),
}
COMMANDS = {name: module for section in SECTIONS.values() for name, module in section.items()}


class _Sectioned(TyperGroup):
    """Lists the commands by who runs them."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in SECTIONS.items():
            found = ((name, self.commands[name]) for name in names if name in self.commands)
            if rows := [(f"{name:15}", each.get_short_help_str(100)) for name, each in found]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mps-agent {__version__}")
        raise typer.Exit


def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Supervise NVIDIA MPS daemons, one per GPU, and keep their limits in force.

    Every option is also a variable: --memory-limit is MPS_AGENT_MEMORY_LIMIT.
    """


def build(commands: Iterable[str] = COMMANDS, completion: bool = True) -> typer.Typer:
    app = typer.Typer(
        cls=_Sectioned,
        callback=_main,
        no_args_is_help=True,
        add_completion=completion,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        identifier = name.replace("-", "_")
        module = importlib.import_module(f"mps_agent.cli.{COMMANDS[name]}")
        parser = module.ExecParser if name == "exec" else None
        # A control command has words such as `-uid`.
        settings = {"auto_envvar_prefix": "MPS_AGENT", "ignore_unknown_options": name == "ctl"}
        command = getattr(module, identifier)
        if hasattr(command, "with_options"):
            command = command.with_options()
        app.command(name, cls=parser, context_settings=settings)(command)
    return app


def _variables_of_commands() -> Iterator[str]:
    group: Any = typer.main.get_command(build())
    for option in (each for command in group.commands.values() for each in command.params):
        if getattr(option, "allow_from_autoenv", False):
            yield option.envvar or PREFIX + option.name.upper()


def dispatch(arguments: Sequence[str]) -> None:
    if "_MPS_AGENT_COMPLETE" not in os.environ:  # it would land in the shell's command line
        for warning in meaningless(_variables_of_commands):
            tell(f"warning: {warning}")
    # Building only the command that was named keeps start-up flat as commands are added.
    app = build(arguments[:1]) if arguments and arguments[0] in COMMANDS else build()
    invoke(app, arguments, "mps-agent")


def invoke(app: typer.Typer, arguments: Sequence[str], program: str) -> None:
    try:
        app(list(arguments), prog_name=program)
    except AgentError as error:
        tell(error, "ERROR")
        sys.exit(error.exit_status)
    except OSError as error:
        if not is_shortage(error):
            raise
        tell(f"out of resources: {error.strerror}.", "ERROR")
        sys.exit(1)
    finally:
        try:
            print(end="", flush=True)
        except BrokenPipeError:  # the reader has seen enough; do not fail again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
