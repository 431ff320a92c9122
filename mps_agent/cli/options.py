"""Options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.model.text import listing
from mps_agent.rundir.status import groups_under


def _groups(context: Context, incomplete: str) -> list[str]:
    root = context.params.get("root") or os.environ.get("MPS_AGENT_ROOT") or DEFAULT_ROOT
    try:
        return [g.name for g in groups_under(Path(root)) if g.name.startswith(incomplete)]
    except UsageError:
        return []


Root = Annotated[Path, Option(metavar="DIR", readable=False, help="Where groups live.")]
Group = Annotated[
    str, Argument(metavar="GROUP", help="A group, as `status` names it.", autocompletion=_groups)
]
OneGroup = Annotated[
    str | None, Argument(metavar="[GROUP]", help="Only this group.", autocompletion=_groups)
]
Config = Annotated[
    Path | None,
    Option(metavar="FILE", readable=False, help="Default: /etc/mps-agent/config.toml, if there."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Memory = Annotated[
    str | None,
    Option(metavar="Q", help="Memory for each client: 2G, 512M, 25% or none."),
]
Threads = Annotated[
    str | None, Option(metavar="P", help="Threads for each client: 1 to 100, or none.")
]
# None is "not given", which leaves the choice to the config file.
NoStartServer = Annotated[
    bool | None,
    Option("--no-start-server/--start-server", help="Leave the first client to start the server."),
]
NoMultiUser = Annotated[
    bool | None,
    Option("--no-multi-user/--multi-user", help="Serve one uid at a time, even on driver 555+."),
]
Gpus = Annotated[
    list[str] | None, Option(metavar="INDEX|UUID", help="Only this GPU; repeatable. Default: all.")
]
Priority = Annotated[
    str | None, Option(metavar="normal|below-normal", help="A hint to the GPU's scheduler.")
]
DrainTimeout = Annotated[
    str | None, Option(metavar="SECONDS", help="On SIGTERM, serve clients on. Default: 0.")
]
SimulatedGpus = Annotated[
    int, Option(min=1, max=128, metavar="N", help="How many GPUs --simulate has.")
]
Simulate = Annotated[
    bool, Option("--simulate", help="Use a simulated GPU and MPS. Nothing real is limited.")
]


class ComputeMode(StrEnum):
    KEEP = "keep"
    EXCLUSIVE = "exclusive"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class ViolationAction(StrEnum):
    REPORT = "report"
    EVICT = "evict"


Mode = Annotated[
    ComputeMode | None,
    Option(help="`exclusive` shuts processes without MPS out. Default: keep."),
]
Logs = Annotated[LogFormat | None, Option(help="One line per event. Default: text.")]
HoldDown = Annotated[
    float, Option(min=0, metavar="SECONDS", help="How long the ceiling waits before it falls.")
]
OnViolation = Annotated[ViolationAction, Option(help="For a pod over its share, or outside MPS.")]
ViolationGrace = Annotated[
    float, Option(min=0, metavar="SECONDS", help="How long a violation lasts before an eviction.")
]
TerminateClients = Annotated[
    bool, Option("--terminate-clients", help="End a pod's GPU work first. Can hang the daemon.")
]
DriverTotals = Annotated[
    bool, Option("--driver-totals", help="Have the driver (615+) cap each container's total.")
]
CgroupRoot = Annotated[Path, Option(metavar="DIR", help="The node's cgroups, for --driver-totals.")]
MetricsPort = Annotated[
    int | None, Option(min=1, max=65535, metavar="N", help="Serve Prometheus metrics here.")
]
Address = Annotated[str | None, Option(metavar="IP", help="Listen here only. Default: everywhere.")]
GroupLabel = Annotated[str, Option(metavar="KEY", help="The label by which KAI names a group.")]
KaiNamespace = Annotated[str, Option(metavar="NAME", help="Where KAI keeps reservation pods.")]
SelinuxLabel = Annotated[
    str | None, Option(metavar="LABEL", help="SELinux context for what containers mount.")
]


def existing_group(root: Path, name: str) -> GroupPaths:
    wanted, known = GroupPaths(root, name), [paths.name for paths in groups_under(root)]
    if name not in known:
        cure = f"The groups are {listing(known)}." if known else "Start an agent, or check --root."
        raise UsageError(f"there is no group {name} in {wanted.root}. {cure}")
    return wanted
