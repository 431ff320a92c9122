"""Turns declared settings into options and variables, and has the shared arguments."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Context, Option

from mps_agent.model import settings
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths, abbreviates
from mps_agent.model.settings import AgentSettings, ClusterSettings, Setting, Settings
from mps_agent.model.text import listing

PREFIX = "MPS_AGENT_"
# The keeper, `exec`, the webhook and the chart set these, and no option reads them.
_INTERNAL = (
    "ASKED_BY_FRACTION",
    "BOOKING",
    "SLURM_SHARE",
    "DAEMON_LINK",
    "LAST_END",
    "RESERVED_GPU",
    "SETTINGS_CHECKSUM",
)
_TRUE, _FALSE = ("true", "1", "yes", "on", "t", "y"), ("false", "0", "no", "off", "f", "n")


def read_switch(name: str) -> bool | None:
    """Read a switch that is on by default, from its own variable or from its opposite."""
    own, opposite = PREFIX + name.upper(), f"{PREFIX}NO_{name.upper()}"
    on, off = _read_truth(own), _read_truth(opposite)
    if on is not None and on == off:
        raise UsageError(
            f"{own}={os.environ[own]} contradicts {opposite}={os.environ[opposite]}",
            f"Set only {own}.",
        )
    return on if off is None else not off


def _read_truth(variable: str) -> bool | None:
    if not (word := os.getenv(variable, "").strip().lower()):
        return None
    if word not in _TRUE + _FALSE:
        raise UsageError(f"{variable} is {word!r}", "Write true or false.")
    return word in _TRUE


def meaningless(of_commands: Callable[[], Iterable[str]]) -> Iterator[str]:
    """Yield a warning for each variable that no command reads.

    `of_commands` has to import every command, so it is called only if no setting explains one.
    """
    ours = (name for name in os.environ if name.startswith(PREFIX) and not _is_service_link(name))
    if not (given := {name.removeprefix(PREFIX) for name in ours}):
        return
    known = {*_INTERNAL, *(name.upper() for name in _of_settings())}
    if given - known:
        import difflib

        known |= {name.removeprefix(PREFIX) for name in of_commands()}
        for name in sorted(given - known):
            close = difflib.get_close_matches(name.upper(), known - {*_INTERNAL}, 1)
            hint = f" Did you mean {PREFIX}{close[0]}?" if close else ""
            yield f"no command reads {PREFIX}{name}, so it has no effect.{hint}"


def _of_settings() -> Iterator[str]:
    classes = (each for each in vars(settings).values() if isinstance(each, type))
    for name, setting in (item for each in classes for item in vars(each).items()):
        if isinstance(setting, settings.Setting):
            yield setting.repeatable or name
            if setting.default is True:
                yield f"no_{name}"


def _is_service_link(name: str) -> bool:
    """Say whether the kubelet has set this for a Service whose name begins with mps-agent."""
    is_port = name.endswith("_PORT") and "://" in os.environ[name]
    return is_port or bool(re.search(r"_SERVICE_(HOST|PORT)|_PORT_[0-9]+_", name))


def option(setting: Setting[Any], *spellings: str, from_variable: bool = True) -> Any:
    """Describe a setting to typer."""
    help = setting.help
    default = setting.default
    if setting.metavar and not setting.required and default not in (None, [], {}):
        if isinstance(default, list):
            default = listing(default)
        help += f" Default: {default:g}." if isinstance(default, float) else f" Default: {default}."
    return Option(
        *spellings,
        metavar=setting.metavar or None,
        help=help,
        show_default=False,
        readable=False,
        allow_from_autoenv=from_variable,
    )


def _parameter(name: str, setting: Setting[Any]) -> inspect.Parameter:
    """Make the parameter by which typer passes a setting as it was typed, or else None."""
    flag = name.replace("_", "-")
    kind: object
    if setting.repeatable:
        name = setting.repeatable
        kind = Annotated[list[str] | None, option(setting)]
    elif setting.metavar:
        kind = Annotated[str | None, option(setting, f"--{flag}")]
    elif setting.default:
        name = f"no_{name}"
        kind = Annotated[bool | None, option(setting, f"--no-{flag}/--{flag}", from_variable=False)]
    else:
        kind = Annotated[bool | None, option(setting, f"--{flag}")]
    default = inspect.Parameter.empty if setting.required else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _parse(setting: Setting[Any], parameter: str, typed: Any) -> object:
    if not setting.metavar:
        return typed != setting.default  # the flag's presence turns the default over
    try:
        return setting.parse(typed)
    except UsageError as error:
        raise error.within(f"--{parameter.replace('_', '-')}") from None


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option for each setting of its first parameter's class.

    That takes a millisecond, so it is left until the command is known to be the one that runs.
    """
    vars(command)["with_options"] = functools.partial(_with_options, command)
    return command


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    first, *own = inspect.signature(command).parameters.values()
    declared = first.annotation.declared()
    added = {name: _parameter(name, setting) for name, setting in declared.items()}

    @functools.wraps(command)
    def parse_and_run(**arguments: Any) -> None:
        given = {
            name: _parse(declared[name], parameter.name, typed)
            for name, parameter in added.items()
            if (typed := arguments.pop(parameter.name)) not in (None, [])
        }
        for name in (name for name in declared if declared[name].default is True):
            if name not in given and (is_on := read_switch(name)) is not None:
                given[name] = is_on
        command(first.annotation(**given), **arguments)

    parameters = [*own, *added.values()]
    vars(parse_and_run)["__signature__"] = inspect.Signature(parameters)
    parse_and_run.__annotations__ = {each.name: each.annotation for each in parameters}
    return parse_and_run


def complete_group(context: Context, incomplete: str) -> list[str]:
    from mps_agent.rundir.status import groups_under

    root = context.params.get("root") or os.environ.get("MPS_AGENT_ROOT") or DEFAULT_ROOT
    try:
        return [g.name for g in groups_under(Path(root)) if g.name.startswith(incomplete)]
    except UsageError:
        return []


Group = Annotated[
    str,
    Argument(metavar="GROUP", help="A group, as `status` names it.", autocompletion=complete_group),
]
AnyGroup = Annotated[
    str | None,
    Argument(
        metavar="[GROUP]",
        help="Only this group. With --cluster also NODE/GROUP, a GPU's UUID or NAMESPACE/POD.",
        autocompletion=complete_group,
    ),
]
Namespace = Annotated[
    str | None,
    Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="With --cluster: look only at this namespace's pods. It needs no other rights.",
        allow_from_autoenv=False,
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Root = Annotated[Path, option(Settings.root)]
Memory = Annotated[str | None, option(AgentSettings.memory_limit)]
Threads = Annotated[str | None, option(AgentSettings.thread_percentage)]


def existing_group(root: Path, name: str) -> GroupPaths:
    """Return the group that a name or its start means, or say which groups there are."""
    from mps_agent.rundir.status import groups_under

    wanted = GroupPaths(root, name)
    known = [paths.name for paths in groups_under(root)]
    found = [name] if name in known else [each for each in known if abbreviates(name, each)]
    if len(found) > 1:
        raise UsageError(f"{name} could be any of {listing(found)}", "Type more of it.")
    if not found:
        cure = f"The groups are {listing(known)}." if known else "Start an agent, or check --root."
        raise UsageError(f"there is no group {name} in {wanted.root}", cure)
    return GroupPaths(root, found[0])


def in_namespace(
    settings: ClusterSettings, namespace: str | None, name: str | None
) -> tuple[str, str | None] | None:
    """Return the namespace and the pod that `-n NS [POD]` or `pod/NAME` means, as for kubectl."""
    pod = name and re.sub(r"^pods?/", "", name)
    if namespace is None and (pod == name or not settings.cluster):
        return None
    if not settings.cluster:
        raise UsageError("--namespace looks at a cluster", "Add --cluster, or use `kubectl mps`.")
    from mps_agent.k8s.api import current_namespace

    namespace = namespace or current_namespace(settings.kubeconfig, settings.context)
    for each in filter(None, [namespace, pod]):
        if not re.fullmatch(r"[a-z0-9][-.a-z0-9]*", each):
            raise UsageError(
                f"{each!r} cannot name a namespace or a pod", "Write -n NAMESPACE POD."
            )
    return namespace, pod


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
