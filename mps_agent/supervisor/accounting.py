"""Joins NVML's processes, the daemon's clients and cgroups by pid."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import ViolationKind
from mps_agent.model.gpu import Usage
from mps_agent.model.status import ClientStatus, ContainerUse, TenantStatus, Violation, total
from mps_agent.nvml.device import Sample
from mps_agent.supervisor.desired import Tenant


class TenantUsage(Struct):
    tenant: Tenant
    clients: list[ClientStatus] = []
    others: list[ClientStatus] = []
    cut_off: list[ClientStatus] = []


class Account(Struct, frozen=True):
    """An account sorts a GPU's processes into clients and others, and by tenant."""

    known: bool = False
    clients: list[ClientStatus] = []
    others: list[ClientStatus] = []  # neither clients nor our servers
    cut_off: list[ClientStatus] = []  # their server has ended, or is wedged
    tenants: list[TenantUsage] = []


def account(
    sample: Sample,
    clients: Collection[int],
    servers: Collection[int],
    tenants: Sequence[Tenant],
    cut_off: Collection[int] = (),
) -> Account:
    usage = sample.usage or Usage()
    memory = usage.graphics | usage.others | usage.mps_clients
    by_tenant = [TenantUsage(tenant) for tenant in tenants]
    by_pod = defaultdict(list)
    for use in by_tenant:
        by_pod[use.tenant.uid].append(use)

    def describe(pid: int, among: Callable[[TenantUsage], list[ClientStatus]]) -> ClientStatus:
        used = memory.get(pid), usage.sm_percent.get(pid)
        graphics = pid in usage.graphics
        info = sample.processes.get(pid)
        if info is None:
            return ClientStatus(pid, *used, graphics=graphics)
        process = ClientStatus(
            pid,
            *used,
            info.user,
            info.name,
            container=info.owner.container,
            share_mib=info.share_mib,
            graphics=graphics,
            unit=info.owner.unit,
            started=info.identity.started,
            booking=_booking_of(pid, sample),
        )
        if not (at := info.placement):
            return process
        for use in by_pod.get(at.pod_uid, ()):
            tenant = use.tenant
            container = tenant.containers.get(at.container_id or "")
            if tenant.container in (None, container):
                process = replace(
                    process, namespace=tenant.namespace, pod=tenant.name, container=container
                )
                among(use).append(process)
                return process
        return process

    strangers = sorted({*usage.others, *usage.graphics}.difference(clients, servers))
    return Account(
        known=sample.usage is not None,
        clients=[describe(pid, lambda use: use.clients) for pid in sorted(clients)],
        others=[describe(pid, lambda use: use.others) for pid in strangers],
        cut_off=[describe(pid, lambda use: use.cut_off) for pid in sorted(cut_off)],
        tenants=by_tenant,
    )


def _booking_of(pid: int, sample: Sample) -> str | None:
    """Find a process's booking. Outside containers, it is its own user's or root's."""
    process = sample.processes[pid]
    for each in reversed(sample.bookings):  # the newest first, for a job that another has started
        may_belong = each.uid == 0 or each.user == process.user or process.owner.container
        is_named = process.booking == each.id or (
            not process.booking and each.pid in process.lineage
        )
        if is_named and may_belong and not each.waits:
            return each.id
    return None


_WITHOUT_MPS = (ViolationKind.NO_DAEMON, ViolationKind.WRONG_GPU, ViolationKind.OUTSIDE_MPS)


def tenant_status(
    use: TenantUsage, known: bool, faulted: Collection[int], violations: Iterable[Violation] = ()
) -> TenantStatus:
    tenant = use.tenant
    processes = use.clients + use.others
    by_container = defaultdict(list)
    for process in processes:
        by_container[process.container or ""].append(process)
    # Processes are matched by the pod's UID.
    memory, sm = _use(processes) if known and tenant.uid else (None, None)
    return TenantStatus(
        namespace=tenant.namespace,
        name=tenant.name,
        uid=tenant.uid,
        mps=tenant.mps,
        share=tenant.share,
        container=tenant.container,
        memory_mib=memory,
        sm_percent=sm,
        containers=[ContainerUse(name, *_use(own)) for name, own in sorted(by_container.items())],
        must_restart=bool(use.cut_off) or any(client.pid in faulted for client in use.clients),
        request_mib=tenant.booked_mib,
        claim=tenant.claim,
        mps_observed=_uses_mps(use, violations),
        processes=tenant.options.processes,
        priority=tenant.options.priority,
        workload=tenant.workload,
        pending=tenant.pending,
    )


def _uses_mps(use: TenantUsage, violations: Iterable[Violation]) -> bool | None:
    """Say whether a tenant is seen to use MPS. Without a process on the GPU, nothing shows."""
    own = (each for each in violations if each.pod_uid == use.tenant.uid)
    if any(each.kind in _WITHOUT_MPS for each in own):
        return False
    if use.cut_off or any(not process.graphics for process in use.others):
        return False
    return True if use.clients else None


def _use(processes: Sequence[ClientStatus]) -> tuple[int | None, int | None]:
    return total(p.memory_mib for p in processes), total(p.sm_percent for p in processes)
