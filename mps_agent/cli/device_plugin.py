"""The device plugin's command."""

import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from mps_agent.cli import options as shared
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import parse_memory
from mps_agent.model.paths import DEFAULT_ROOT


def device_plugin(
    context: Context,
    vgpu: Annotated[  # MPS takes 48 clients
        int | None, Option(min=1, max=48, metavar="N", help="Slices for each GPU. Default: 10.")
    ] = None,
    vgpu_memory: Annotated[
        bool, Option("--vgpu-memory", help="Offer chunks of memory, and not slices.")
    ] = False,
    chunk: Annotated[
        str | None, Option(metavar="SIZE", help="A unit of --vgpu-memory, from 128M. Default: 1G.")
    ] = None,
    by_model: Annotated[
        bool, Option("--by-model", help="Name the resource after each GPU's model.")
    ] = False,
    resource_name: Annotated[
        str | None, Option(metavar="NAME", help="Default: mps-agent.io/vgpu or vgpu-memory.")
    ] = None,
    shared_shm: Annotated[
        bool, Option("--shared-shm", help="Give tenants our /dev/shm, for drivers before 580.")
    ] = False,
    kubelet_dir: Annotated[
        Path, Option(metavar="DIR", help="It has device-plugins/ and pod-resources/.")
    ] = Path("/var/lib/kubelet"),
    gpu: shared.Gpus = None,
    memory_limit: shared.Memory = None,
    thread_percentage: shared.Threads = None,
    client_priority: shared.Priority = None,
    no_start_server: shared.NoStartServer = None,
    no_multi_user: shared.NoMultiUser = None,
    compute_mode: shared.Mode = None,
    drain_timeout: shared.DrainTimeout = None,
    on_violation: shared.OnViolation = shared.ViolationAction.REPORT,
    violation_grace: shared.ViolationGrace = 60,
    terminate_clients: shared.TerminateClients = False,
    driver_totals: shared.DriverTotals = False,
    cgroup_root: shared.CgroupRoot = Path("/sys/fs/cgroup"),
    hold_down: shared.HoldDown = 10,
    selinux_label: shared.SelinuxLabel = None,
    metrics_port: shared.MetricsPort = None,
    address: shared.Address = None,
    log_format: shared.Logs = None,
    simulate: shared.Simulate = False,
    simulated_gpus: shared.SimulatedGpus = 1,
    root: shared.Root = DEFAULT_ROOT,
) -> None:
    """Offer this node's GPUs to the kubelet, in shares.

    The chart runs this. With NODE_NAME and credentials it also accounts by pod.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log bypasses ours, and can block
    from mps_agent.cli import wiring
    from mps_agent.linux.service import serve
    from mps_agent.rundir.lock import ContainerMounts
    from mps_agent.sources.deviceplugin.service import Plugin, PluginSettings
    from mps_agent.sources.deviceplugin.units import ResourceLayout
    from mps_agent.sources.host.config import Config, parse_flags
    from mps_agent.sources.host.plan import Settings

    if vgpu is not None and (vgpu_memory or chunk):
        raise UsageError("a GPU is offered in slices or in memory. Give --vgpu or --vgpu-memory.")
    if chunk and not vgpu_memory:
        raise UsageError("--chunk sizes the units of --vgpu-memory. Add that.")
    size = parse_memory(chunk or "1G")
    if size.of_gpu:
        raise UsageError(f"--chunk is a size such as 1G, not {chunk}. For shares, use --vgpu.")
    chunk_mib = size.numerator // size.denominator if vgpu_memory else None
    flags = parse_flags(context.params)
    cgroups = cgroup_root if driver_totals else None
    settings = PluginSettings(
        Settings(root, flags, Config(), "device-plugin"),
        ResourceLayout(vgpu or 10, chunk_mib, by_model, resource_name),
        wiring.rules(hold_down, on_violation, violation_grace, terminate_clients, cgroups),
        ContainerMounts(selinux_label),
        kubelet_dir,
        shared_shm,
    )
    driver = wiring.driver(root, simulated_gpus if simulate else 0)
    serve(lambda signals: Plugin(settings, driver).run(signals), log_format)
