"""Serves Prometheus metrics, read from status files at each scrape.

Any pod can reach the port. So whatever names a pod, a namespace or a user goes only to callers
that have its key. That is in the query, since the API server's pod proxy passes on no credentials.
"""

import functools
import hmac
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct
from prometheus_client import Metric
from prometheus_client.registry import Collector

from mps_agent import __version__
from mps_agent.model.codes import ViolationKind
from mps_agent.model.limits import MIB
from mps_agent.model.settings import KEY_PARAMETER, ServiceSettings
from mps_agent.model.status import GroupStatus, State, TenantStatus, Violation, booked_mib
from mps_agent.model.text import plain
from mps_agent.rundir.status import heartbeat_age, read_all
from mps_agent.service import http
from mps_agent.service.tasks import Tasks

Groups = Callable[[Path], Sequence[GroupStatus]]  # reads those under a root

RESTART_CAUSES = ("died", "hung", "unreachable", "cannot_fork", "requested")
# These are shown from 0, or `increase` would miss each one's first event.
ALERTING_CODES = (
    *("DaemonDied", "DaemonHung", "SocketGone", "AgentRestarted", "ServerFailed", "ServerLost"),
    *("GpuFault", "LimitRepaired", "CutOff", "Evicted", "ServerWedged", "DaemonCannotFork"),
)
# Name, without `mps_agent_`, to help text.
METRICS = {
    "group_info": "The group's GPU and the agent's version.",
    "state": "1 for the group's present state.",
    "reason": "1 for the code of the reason why the group is not ready.",
    "takes_work": "0 while the GPU takes no new work.",
    "heartbeat_age_seconds": "Time since the agent last wrote the group's status.",
    "restarts_total": "Daemons replaced, by cause. An agent's crash does not reset it.",
    "events_total": "Events, by code, over all of the group's agents.",
    "probe_duration_seconds": "How long the last answered probe took.",
    "gpu_memory_bytes": "The GPU's memory.",
    "gpu_memory_booked_bytes": "The part of the GPU's memory that the scheduler has booked.",
    "gpu_memory_used_bytes": "GPU memory that all processes hold, without the MPS server.",
    "workloads": "MPS pods, and clients outside pods. Without an agent, those last known.",
    "agent_outdated": "1 while the agent has another version than the service that reports this.",
    "memory_limit_bytes": "The memory limit in force for each client. Absent for none.",
    "thread_limit_ratio": "The thread limit in force for each client. Absent for none.",
    "limits_proof": "1 for whether limits are proved, unproved or ignored, and on which driver.",
    "limits_proof_timestamp_seconds": "When the canary showed that limits hold, or are ignored.",
    "clients": "MPS clients.",
    "usage_known": "0 while NVML does not answer, and so use and violations are unknown.",
    "violations": "Present violations, by kind.",
    "pod_violation": "1 for each kind of violation that a pod has.",
    "pod_memory_share_bytes": "A pod's share of memory, which is its limit.",
    "pod_memory_request_bytes": "The part of that share which the scheduler has booked.",
    "pod_thread_share_ratio": "A pod's share of threads.",
    "pod_memory_used_bytes": "GPU memory that a pod's processes hold.",
    "pod_sm_utilization_ratio": "A pod's use of the GPU's SMs.",
    "pod_pending": "1 for an MPS pod that has its share, but has not started.",
    "namespace_memory_booked_bytes": "What a namespace has booked, with a shared claim once.",
    "workload_memory_share_bytes": "The largest share among a workload's pods.",
    "workload_memory_used_bytes": "The most GPU memory that one of a workload's pods holds.",
    "container_memory_used_bytes": "GPU memory that a container's processes hold.",
    "container_sm_utilization_ratio": "A container's use of the GPU's SMs.",
    "user_memory_used_bytes": "GPU memory that a user's processes hold outside any tenant.",
}


class Point(Struct, frozen=True):
    """One value of one metric. It is left out where the value is None."""

    name: str
    labels: dict[str, str]
    value: float | None


def _bytes(mib: int | None) -> float | None:
    return None if mib is None else mib * MIB


def _ratio(percent: int | None) -> float | None:
    return None if percent is None else percent / 100


def _of_group(group: GroupStatus) -> Iterator[Point]:
    info = {"gpu_uuid": group.gpu.uuid, "gpu_name": group.gpu.name, "version": group.agent_version}
    info["simulated"] = str(group.simulated).lower()
    yield Point("group_info", {key: plain(text or "") for key, text in info.items()}, 1)
    for state in State:
        if state is not State.UNKNOWN:  # only `--cluster` can lack a group's status
            yield Point("state", {"state": state.value}, group.state is state)
    if group.reason_code:
        yield Point("reason", {"code": plain(group.reason_code)}, 1)
    yield Point("takes_work", {}, group.takes_work)
    if group.updated_at:
        age = heartbeat_age(group.updated_at, group.updated_monotonic)
        yield Point("heartbeat_age_seconds", {}, age)
    for cause, number in (dict.fromkeys(RESTART_CAUSES, 0) | group.restart_causes).items():
        yield Point("restarts_total", {"cause": plain(cause)}, number)
    for code, number in (dict.fromkeys(ALERTING_CODES, 0) | group.event_counts).items():
        yield Point("events_total", {"code": plain(code)}, number)
    yield Point("gpu_memory_bytes", {}, _bytes(group.gpu.memory_mib))
    outside_pods = [client for client in group.clients if not client.pod]
    yield Point("workloads", {}, sum(each.mps for each in group.tenants) + len(outside_pods))
    if group.state is not State.UNSUPERVISED or group.present_violations:
        yield from _of_violations(group.present_violations)
    if group.state is State.UNSUPERVISED:
        return  # the rest would be old news
    yield Point("probe_duration_seconds", {}, group.probe_seconds)
    yield Point("memory_limit_bytes", {}, _bytes(group.limits.memory_mib))
    yield Point("thread_limit_ratio", {}, _ratio(group.limits.thread_percentage))
    if proof := group.proof:
        labels = {"verdict": plain(proof.verdict), "driver": plain(group.gpu.driver_version or "")}
        yield Point("limits_proof", labels, 1)
        yield Point(
            "limits_proof_timestamp_seconds", {}, proof.at.timestamp() if proof.at else None
        )
    yield Point("clients", {}, len(group.clients))
    yield Point("usage_known", {}, group.usage_known)
    yield Point("agent_outdated", {}, group.agent_version != __version__)
    yield Point("gpu_memory_booked_bytes", {}, _bytes(booked_mib(group.tenants)))
    yield Point("gpu_memory_used_bytes", {}, _bytes(group.used_mib))
    yield from _of_tenants(group)
    yield from _of_teams(group.tenants)
    for process in group.clients + group.other_processes:
        if process.user and not process.pod:
            yield Point(
                "user_memory_used_bytes", {"user": plain(process.user)}, _bytes(process.memory_mib)
            )


def _pod(namespace: str, name: str) -> dict[str, str]:
    return {"namespace": plain(namespace), "pod": plain(name)}


def _of_violations(violations: Sequence[Violation]) -> Iterator[Point]:
    kinds = Counter(violation.kind for violation in violations)
    for kind, number in ({kind.value: 0 for kind in ViolationKind} | kinds).items():
        yield Point("violations", {"kind": plain(kind)}, number)
    for namespace, pod, kind in {(v.namespace, v.pod, v.kind) for v in violations}:
        if namespace and pod:
            yield Point("pod_violation", _pod(namespace, pod) | {"kind": plain(kind)}, 1)


def _of_tenants(group: GroupStatus) -> Iterator[Point]:
    for tenant in group.tenants:
        pod = _pod(tenant.namespace, tenant.name)
        share = tenant.share
        labelled = pod | {"mps": str(tenant.mps).lower()}
        yield Point("pod_memory_share_bytes", labelled, _bytes(share.memory_mib))
        yield Point("pod_memory_request_bytes", labelled, _bytes(tenant.booked_mib))
        yield Point("pod_thread_share_ratio", labelled, _ratio(share.thread_percentage))
        yield Point("pod_memory_used_bytes", labelled, _bytes(tenant.memory_mib))
        yield Point("pod_sm_utilization_ratio", labelled, _ratio(tenant.sm_percent))
        if tenant.mps and tenant.pending:
            yield Point("pod_pending", pod, 1)
        for container in tenant.containers:
            labels = pod | {"container": plain(container.name)}
            yield Point("container_memory_used_bytes", labels, _bytes(container.memory_mib))
            yield Point("container_sm_utilization_ratio", labels, _ratio(container.sm_percent))


def _of_teams(tenants: Sequence[TenantStatus]) -> Iterator[Point]:
    """Yield each workload's largest pod and not their sum, which a rollout would double."""
    by_namespace, by_workload = defaultdict(list), defaultdict(list)
    for tenant in tenants:
        by_namespace[tenant.namespace].append(tenant)
        by_workload[tenant.namespace, tenant.workload or tenant.name].append(tenant)
    for namespace, own in by_namespace.items():
        labels = {"namespace": plain(namespace)}
        yield Point("namespace_memory_booked_bytes", labels, _bytes(booked_mib(own)))
    for (namespace, workload), own in by_workload.items():
        labels = {"namespace": plain(namespace), "workload": plain(workload)}
        share = max(each.share.memory_mib or 0 for each in own)
        used = max((each.memory_mib for each in own if each.memory_mib is not None), default=None)
        yield Point("workload_memory_share_bytes", labels, _bytes(share or None))
        yield Point("workload_memory_used_bytes", labels, _bytes(used))


class GroupCollector(Collector):
    """The collector turns the groups' status into metrics, with or without those of tenants."""

    def __init__(self, read: Callable[[], Sequence[GroupStatus]], with_names: bool) -> None:
        self._read = read
        self._withheld = () if with_names else ("namespace", "user")  # a pod has its namespace

    def collect(self) -> Iterator[Metric]:
        # Points with the same labels add up: a pod's containers, or a user's processes.
        series: dict[str, dict[object, tuple[dict[str, str], float]]] = defaultdict(dict)
        for group in self._read():
            for point in _of_group(group):
                if point.value is not None and point.labels.keys().isdisjoint(self._withheld):
                    labels = {"group": group.name, **point.labels}
                    key, sums = tuple(labels.values()), series[point.name]
                    sums[key] = labels, point.value + (sums[key][1] if key in sums else 0)
        for name, text in METRICS.items():
            full = f"mps_agent_{name}"
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(full.removesuffix("_total"), text, kind)
            for labels, value in series[name].values():
                metric.add_sample(full, labels, value)
            yield metric


def serve_group_metrics(
    settings: ServiceSettings,
    port: int,
    tasks: Tasks,
    groups: Groups = read_all,
    routes: Mapping[str, Handler] | None = None,
) -> None:
    """Serve the routes, and at any other path the groups' metrics."""
    read = functools.partial(groups, settings.root)
    public = http.metrics_handler(GroupCollector(read, with_names=False))
    whole = http.metrics_handler(GroupCollector(read, with_names=True))

    async def metrics(request: web.Request) -> web.StreamResponse:
        if not request.query.get(KEY_PARAMETER):
            return await public(request)
        require_key(request, settings)  # or a scraper with a wrong one would silently get less
        return await whole(request)

    http.serve_routes({**(routes or {}), http.ANY_PATH: metrics}, settings.address, port, tasks)


def require_key(request: web.Request, settings: ServiceSettings) -> None:
    given = request.query.get(KEY_PARAMETER, "")
    if not (settings.port_key and hmac.compare_digest(ascii(given), ascii(settings.port_key))):
        raise web.HTTPUnauthorized(text=f"this needs the port's key, as ?{KEY_PARAMETER}=KEY")
