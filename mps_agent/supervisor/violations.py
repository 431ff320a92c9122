"""Finds what breaks a shared GPU's rules. The unknown is no violation."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from mps_agent.model.codes import ViolationKind
from mps_agent.model.limits import Limits, highest, lowest
from mps_agent.model.status import (
    BookingRules,
    ClientStatus,
    HostBooking,
    TenantStatus,
    Violation,
    booked_mib,
)
from mps_agent.model.text import count, listing
from mps_agent.nvml.device import Sample
from mps_agent.supervisor.accounting import Account, TenantUsage
from mps_agent.supervisor.desired import Desired, Tenant

SERVER_NAME = "nvidia-cuda-mps"  # as the kernel shortens it
SLOW_START = 3.0  # from missing the daemon to showing on the GPU
_CURES = {
    ViolationKind.OUTSIDE_MPS: "Leave CUDA_MPS_PIPE_DIRECTORY as it is, and restart the process.",
    ViolationKind.SHORT_SHARE: "Restart the process to get all of it.",
    ViolationKind.OVERSUBSCRIBED: "They were booked before a setting changed. Replace one of them.",
    ViolationKind.CLIENT_CAP: "Run fewer processes on this GPU.",
    ViolationKind.FOREIGN_SERVER: "Stop the daemon that started it.",
    ViolationKind.CUT_OFF: "Restart the pod.",
}
_CURED_BY_A_RESTART = (ViolationKind.OUTSIDE_MPS, ViolationKind.CUT_OFF)  # of a process in no pod


class LimitsAtConnect:
    """Remembers what held when each process first showed, since it keeps that for life."""

    def __init__(self, found_by_last_agent: Sequence[Violation] = ()) -> None:
        self.granted: dict[int, Limits | None] = {}  # at most; None if it was there before us
        outside = (each for each in found_by_last_agent if each.kind == ViolationKind.OUTSIDE_MPS)
        self.missed_the_daemon = {pid: True for each in outside for pid in each.pids}
        self._since_last_probe: set[int] = set()  # an outage may have begun before they came
        self._last_probe: object = None
        self._is_up = False
        self._limits: Limits | None = None
        self._most: Limits | None = None  # since the last sample
        self._outage_until = float("-inf")
        self._sampled_at: float | None = None

    def note_daemon(self, is_up: bool, limits: Limits | None, probe: object, now: float) -> None:
        """Note whether a new process would find a daemon, and the limits that `probe` read.

        A daemon that misses a probe is still up: a client waits for it, and does not run without.
        """
        if not self._is_up and self._sampled_at is not None:
            self._outage_until = now
        if not is_up:
            newly_missed = dict.fromkeys(self._since_last_probe, True)
            self.missed_the_daemon = self.missed_the_daemon | newly_missed
        if limits is not None:
            self._most = highest([limits, self._most or limits])
        if not is_up or probe != self._last_probe:
            self._since_last_probe = set()
        self._is_up = is_up
        self._limits = limits
        self._last_probe = probe

    def note_sample(self, sample: Sample, clients: Sequence[int], now: float) -> None:
        self.note_daemon(self._is_up, self._limits, self._last_probe, now)
        most = self._most if self._sampled_at is not None else None
        self.granted = {pid: self.granted.get(pid, most) for pid in clients}
        if sample.usage is None:
            return

        def missed(pid: int) -> bool:
            if self._sampled_at is None or self._outage_until < self._sampled_at - SLOW_START:
                return False
            info = sample.processes.get(pid)
            return info.started_at <= self._outage_until if info else not self._is_up

        known = self.missed_the_daemon
        if self._sampled_at is not None:
            self._since_last_probe |= sample.usage.others.keys() - known.keys()
        self.missed_the_daemon = {
            pid: known[pid] if pid in known else missed(pid) for pid in sample.usage.others
        }
        self._most = self._limits
        self._sampled_at = now


def violations(
    account: Account,
    sample: Sample,
    at_connect: LimitsAtConnect,
    desired: Desired,
    faulted: Collection[int] = (),
    hung: Collection[int] = (),
) -> Iterator[Violation]:
    servers = {pid for pid, info in sample.processes.items() if info.name.startswith(SERVER_NAME)}
    for use in account.tenants:
        if use.tenant.mps:
            yield from _of_tenant(use, at_connect)
    for process in account.others:
        if process.pid in servers:
            holders = (h.tenant for h in account.tenants if process in h.others)
            message = (
                f"MPS server {process.pid} on this GPU is not ours, and its clients have none of "
                "our limits"
            )
            yield _violation(ViolationKind.FOREIGN_SERVER, message, next(holders, None), [process])
        elif not (desired.tenancy or process.booking) and at_connect.missed_the_daemon.get(
            process.pid
        ):
            message = (
                f"process {process.pid} ({process.command}, user {process.user}) appeared while "
                "the daemon was down, and has no limits"
            )
            yield _violation(ViolationKind.OUTSIDE_MPS, message, None, [process])
    yield from _cut_off(account, faulted, hung)
    yield from _of_group(account, desired)
    if desired.tenancy:
        yield from desired.tenancy.violations
    else:
        yield from _shares_of_clients(account, at_connect, desired)
        for booking in sample.bookings:
            yield from _of_booking(booking, account, servers)


def without_daemon(tenants: Iterable[Tenant | TenantStatus]) -> Iterator[Violation]:
    """Yield a violation for each MPS pod of a group that has no daemon."""
    for pod in dict.fromkeys((each.namespace, each.name, each.uid) for each in tenants if each.mps):
        message = (
            f"the GPU of {pod[0]}/{pod[1]} has no MPS daemon, so its containers cannot start, and "
            "a new process in a running one has no limits"
        )
        cure = "Its containers start once the daemon is back. If it stays away, tell an operator."
        yield Violation(ViolationKind.NO_DAEMON.value, message, *pod, cure=cure)


def _cut_off(
    account: Account, faulted: Collection[int], hung: Collection[int]
) -> Iterator[Violation]:
    """Yield the pods, and the processes of no pod, that run on without a working GPU context."""

    def lost(own: Account | TenantUsage) -> list[ClientStatus]:
        return own.cut_off + [client for client in own.clients if client.pid in faulted]

    def cause(processes: Sequence[ClientStatus]) -> str:
        if all(process.pid in hung for process in processes):
            return "hangs on a wedged MPS server"
        hit = all(process.pid in faulted for process in processes)
        return "was hit by a fatal GPU error" if hit else "has lost its MPS server"

    for use in account.tenants:
        if processes := lost(use):
            message = (
                f"{use.tenant} {cause(processes)}, so its CUDA calls fail (pid {_pids(processes)})"
            )
            yield _violation(ViolationKind.CUT_OFF, message, use.tenant, processes)
    for process in lost(account):
        if not process.pod:
            message = f"process {process.pid} {cause([process])}, so its CUDA calls fail"
            yield _violation(ViolationKind.CUT_OFF, message, None, [process])


def _of_tenant(use: TenantUsage, at_connect: LimitsAtConnect) -> Iterator[Violation]:
    tenant = use.tenant
    if outside := [process for process in use.others if not process.graphics]:
        message = f"{tenant} uses the GPU outside MPS, without limits (pid {_pids(outside)})"
        yield _violation(ViolationKind.OUTSIDE_MPS, message, tenant, outside)
    granted = [(client, at_connect.granted.get(client.pid)) for client in use.clients]
    short = [(client, got) for client, got in granted if got and not got.covers(tenant.share)]
    if short and tenant.share.memory_mib:
        clients = [client for client, _ in short]
        message = (
            f"{tenant} connected when the ceiling was {short[0][1]}, below its share of "
            f"{tenant.share} (pid {_pids(clients)})"
        )
        yield _violation(ViolationKind.SHORT_SHARE, message, tenant, clients)


def _of_group(account: Account, desired: Desired) -> Iterator[Violation]:
    gpu = desired.gpu
    staying = [use.tenant for use in account.tenants if not use.tenant.leaving]
    promised = booked_mib(staying)
    if promised > gpu.memory_mib:
        message = (
            f"the requests of {count(len(staying), 'pod')} add up to {promised} MiB, and the GPU "
            f"has {gpu.memory_mib}"
        )
        newest = next((tenant for tenant in reversed(staying) if tenant.mps), None)
        violation = _violation(ViolationKind.OVERSUBSCRIBED, message, newest, [])
        of_kai = (
            f"KAI counts by the node's label. Set nvidia.com/gpu.memory={gpu.memory_mib} there, "
            "and then replace one of these pods."
        )
        yield replace(violation, cure=of_kai) if desired.source == "reserve" else violation

    cap = 60 if (gpu.driver_major or 0) >= 590 else 48  # 590 is the first after CUDA 13.0
    if len(account.clients) >= 0.9 * cap:
        message = f"{len(account.clients)} clients are connected, and MPS takes {cap} per GPU"
        busy = (use for use in account.tenants if use.clients)
        busiest = max(busy, key=lambda use: len(use.clients), default=None)
        yield _violation(ViolationKind.CLIENT_CAP, message, busiest.tenant if busiest else None, [])


def _of_booking(
    booking: HostBooking, account: Account, servers: Collection[int]
) -> Iterator[Violation]:
    job = f"{booking.user}'s job {booking.pid}"
    others = [p for p in account.others if p.booking == booking.id and p.pid not in servers]
    if outside := [process for process in others if not process.graphics]:
        message = f"{job} uses the GPU outside MPS, without limits (pid {_pids(outside)})"
        kind = ViolationKind.OUTSIDE_MPS
        yield replace(_violation(kind, message, None, outside), cure=_CURES[kind])
    own = others + [process for process in account.clients if process.booking == booking.id]
    used = sum(process.memory_mib or 0 for process in own)
    if 0 < booking.memory_mib < used:
        message = f"{job} has booked {booking.memory_mib} MiB, and uses {used} (pid {_pids(own)})"
        cure = f"Book {used} MiB."
        if len(own) > 1:
            cure = (
                f"MPS limits each process alone. Give `exec` --processes {len(own)}, or book more."
            )
        yield Violation(ViolationKind.OVER_SHARE.value, message, pids=[booking.pid], cure=cure)


def _shares_of_clients(
    account: Account, at_connect: LimitsAtConnect, desired: Desired
) -> Iterator[Violation]:
    """A client that names no share books nothing, so the limits can add up to more than the GPU."""
    gpu = desired.gpu
    limits = (
        lowest([Limits(client.share_mib), at_connect.granted.get(client.pid) or Limits()])
        for client in account.clients
    )
    shares = [each.memory_mib for each in limits if each.memory_mib]
    if sum(shares) > gpu.memory_mib * (desired.booking_rules or BookingRules()).factor:
        message = (
            f"the shares of {count(len(shares), 'client')} add up to {sum(shares)} MiB, and the "
            f"GPU has {gpu.memory_mib}, so a client can run out of memory below its limit"
        )
        cure = "Give them smaller shares, or run fewer."
        yield Violation(ViolationKind.OVERSUBSCRIBED.value, message, cure=cure)


def _pids(processes: Sequence[ClientStatus]) -> str:
    return listing(process.pid for process in processes)


def _violation(
    kind: ViolationKind, message: str, tenant: Tenant | None, processes: Sequence[ClientStatus]
) -> Violation:
    pids = [process.pid for process in processes]
    if tenant is None:
        cure = "Restart it." if kind in _CURED_BY_A_RESTART else _CURES[kind]
        return Violation(kind.value, message, pids=pids, cure=cure)
    pod = tenant.namespace, tenant.name, tenant.uid
    return Violation(kind.value, message, *pod, pids, cure=_CURES[kind])
