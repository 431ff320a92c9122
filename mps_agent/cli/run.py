"""The commands that run supervisors."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from mps_agent.cli.options import (
    Address,
    CgroupRoot,
    Config,
    DrainTimeout,
    DriverTotals,
    Gpus,
    GroupLabel,
    HoldDown,
    Logs,
    Memory,
    MetricsPort,
    Mode,
    NoMultiUser,
    NoStartServer,
    OnViolation,
    Priority,
    Root,
    SelinuxLabel,
    Simulate,
    SimulatedGpus,
    TerminateClients,
    Threads,
    ViolationAction,
    ViolationGrace,
)
from mps_agent.k8s.names import GROUP_LABEL
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import PRIORITIES, LimitRequest
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.text import plain


def run(
    context: Context,
    gpu: Gpus = None,
    group: Annotated[
        str | None, Option(metavar="NAME", help="Name for a single GPU's group. Default: gpuN.")
    ] = None,
    memory_limit: Memory = None,
    thread_percentage: Threads = None,
    client_priority: Priority = None,
    no_start_server: NoStartServer = None,
    no_multi_user: NoMultiUser = None,
    compute_mode: Mode = None,
    metrics_port: MetricsPort = None,
    address: Address = None,
    drain_timeout: DrainTimeout = None,
    config: Config = None,
    check: Annotated[
        bool, Option("--check", help="Print what would be supervised, and start nothing.")
    ] = False,
    log_format: Logs = None,
    simulate: Simulate = False,
    simulated_gpus: SimulatedGpus = 1,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Supervise this host's GPUs, one MPS daemon each.

    SIGHUP reads the config file again. Flags and variables beat it.

    \b
    Examples:
      mps-agent run --memory-limit 25% --thread-percentage 25
      mps-agent run --gpu 0 --group inference --memory-limit 4G
      mps-agent run --config new.toml --check
      mps-agent run --simulate
    """
    import asyncio

    from mps_agent.cli import wiring
    from mps_agent.linux.service import serve
    from mps_agent.sources.host import config as file
    from mps_agent.sources.host.plan import Settings
    from mps_agent.sources.host.run import Host, make_plan
    from mps_agent.supervisor.manager import GroupManager

    if simulate and root == DEFAULT_ROOT and os.geteuid() != 0:
        root = Path(f"/tmp/mps-agent-simulated-{os.geteuid()}")
        print(f"For the other commands: export MPS_AGENT_ROOT={root}", file=sys.stderr)
    flags = file.parse_flags(context.params)
    # Once there, the default file must stay: its loss would lift every limit at the next reload.
    path = config

    def read() -> Settings:
        nonlocal path
        path = path or (
            file.DEFAULT_PATH if os.path.lexists(file.DEFAULT_PATH) and not simulate else None
        )
        return Settings(root, flags, file.read_config(path) if path else file.Config())

    settings, driver = read(), wiring.driver(root, simulated_gpus if simulate else 0)
    if not check:
        serve(Host(settings, read, GroupManager(driver)).run, settings["log_format"])
        return
    for spec in asyncio.run(make_plan(settings, driver))[0]:
        priority = PRIORITIES[spec.options.client_priority]
        print(plain(f"{spec.paths.name}: {spec.gpu}, {spec.limits}, {priority} priority"))


def reserve(
    memory_limit: Memory = None,
    thread_percentage: Threads = None,
    no_start_server: NoStartServer = None,
    no_multi_user: NoMultiUser = None,
    compute_mode: Mode = None,
    on_violation: OnViolation = ViolationAction.REPORT,
    violation_grace: ViolationGrace = 60,
    terminate_clients: TerminateClients = False,
    driver_totals: DriverTotals = False,
    cgroup_root: CgroupRoot = Path("/sys/fs/cgroup"),
    hold_down: HoldDown = 10,
    resync: Annotated[
        int,
        Option(min=1, metavar="SECONDS", help="Renew the watch on tenants at least this often."),
    ] = 45,
    selinux_label: SelinuxLabel = None,
    group_label: GroupLabel = GROUP_LABEL,
    log_format: Logs = None,
    simulate: Simulate = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Be the entrypoint of a KAI reservation pod.

    Takes POD_NAME, POD_NAMESPACE, and in-cluster credentials or KUBECONFIG.
    """
    from mps_agent.cli import wiring
    from mps_agent.linux.service import serve
    from mps_agent.rundir.lock import ContainerMounts
    from mps_agent.sources.kai.reserve import Reservation, Settings
    from mps_agent.supervisor.desired import Options

    if missing := [name for name in ("POD_NAME", "POD_NAMESPACE") if not os.environ.get(name)]:
        raise UsageError(
            f"`reserve` needs {' and '.join(missing)}, as KAI sets for a reservation pod. "
            "On a plain host, use `mps-agent run`."
        )
    settings = Settings(
        root=root,
        namespace=os.environ["POD_NAMESPACE"],
        pod_name=os.environ["POD_NAME"],
        group_label=group_label,
        limits=LimitRequest.parse(memory_limit, thread_percentage),
        options=Options(
            not no_start_server, not no_multi_user, compute_mode == "exclusive", "reserve"
        ),
        mounts=ContainerMounts(selinux_label),
        rules=wiring.rules(
            hold_down,
            on_violation,
            violation_grace,
            terminate_clients,
            cgroup_root if driver_totals else None,
        ),
        resync=resync,
    )
    serve(Reservation(settings, wiring.driver(root, int(simulate))).run, log_format)
