"""Under DRA, a group's tenants are the node's pods whose claims are allocated on its GPU.

They follow from the API server alone, so a driver that restarts has nothing of its own to recover.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from mps_agent.k8s.api import Api, namespaced, persist
from mps_agent.k8s.pod import Container, Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.model.settings import DraSettings
from mps_agent.model.status import Violation
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import FailureLog, log
from mps_agent.sources.dra.claims import (
    API,
    Claim,
    claim_count,
    claim_names,
    device_name,
    holders,
    missing_device,
    refuse_unfit_pod,
    share_of,
    together,
)
from mps_agent.supervisor.desired import Desired, Tenancy, Tenant
from mps_agent.tenancy.containers import replaced_by_ours
from mps_agent.tenancy.node_agent import NodeAgent
from mps_agent.tenancy.source import (
    SET_SHARED_SHM,
    Findings,
    TenantCache,
    as_tenant,
    kai_only_annotations,
    pod_violation,
    tenancy_of,
)

EXPECT_FOR = 120.0  # until the watch shows a prepared claim's pod. It can be silent for 80 s.


class ClaimTenants:
    """Reads a pod's claim until it is allocated, which then cannot change."""

    shared_shm_cure = SET_SHARED_SHM

    def __init__(self, api: Api, watch: PodWatch, agent: NodeAgent, settings: DraSettings) -> None:
        self._settings = settings
        self._api = api
        self._watch = watch
        self._agent = agent
        self.changes = Changes()
        self.departures = Changes()  # announced when a pod has let go of its claims
        self._claims: dict[str, dict[str, Claim]] = {}  # by the pod's UID, and by its own names
        self._incomplete: dict[str, Pod] = {}  # as each was when one of its claims was not ready
        self._expected: dict[str, tuple[Claim, float]] = {}  # by UID, with when that ends
        self._cache = TenantCache(self._examine)
        self._users: dict[str, set[str]] = defaultdict(set)  # the pods' UIDs, by device
        self._has_read_all = False
        self.stuck: dict[str, AgentError] = {}  # why a claim can get no CDI spec, by its UID

    @property
    def known(self) -> bool:
        return self._watch.known and self._has_read_all

    @property
    def fresh(self) -> bool:
        return self._watch.connected and not any(map(self._is_unread, self._pods()))

    def in_use(self) -> Iterator[tuple[Claim, Pod | None]]:
        """Yield each claim that a pod here has, with that pod, or that one is about to have."""
        for pod in self._pods():
            for claim in self.claims_of(pod).values():
                yield claim, pod
        for claim in self._expected_claims():
            yield claim, None

    def claims_of(self, pod: Pod) -> dict[str, Claim]:
        """Return those of a pod's claims that have been read, by its own names."""
        return self._claims.get(pod.metadata.uid, {})

    def groups(self) -> dict[str, Desired]:
        """Return the node's groups, by the names of their devices."""
        return {device_name(g.desired.gpu): g.desired for g in self._agent.groups.values()}

    def refuse_if_unfit(self, pod: Pod) -> None:
        may_lift = self._settings.thread_limit_opt_out or not self._settings.thread_limit
        refuse_unfit_pod(pod, self.claims_of(pod), self.groups(), may_lift)

    def tenancy(self, group: Desired) -> Tenancy:
        pods = self._users_of(device_name(group.gpu))
        findings = self._cache.findings(pods, group)
        if self.stuck:
            findings += [
                pod_violation(ViolationKind.WRONG_GPU, pod, error)
                for pod in pods
                for claim in self.claims_of(pod).values()
                if (error := self.stuck.get(claim.metadata.uid))
            ]
        if self._agent.reports_for_node(group):
            findings += self._on_missing_gpus()
        return tenancy_of(findings, self.known, self._expected_shares(group))

    def _users_of(self, device: str) -> list[Pod]:
        return list(filter(None, map(self._watch.pods.get, self._users[device])))

    def _on_missing_gpus(self) -> Iterator[Violation]:
        for device in sorted(self._users.keys() - self.groups().keys()):
            for pod in self._users_of(device):
                yield pod_violation(ViolationKind.NOT_A_TENANT, pod, missing_device(device))

    def _expected_shares(self, group: Desired) -> Iterator[Limits]:
        for claim in self._expected_claims():
            for result in claim.results.values():
                with contextlib.suppress(AgentError):
                    if result.device == device_name(group.gpu):
                        yield share_of(result, group)

    def expect(self, claim: Claim) -> None:
        """Cover a claim that is being prepared, until its pod has been seen."""
        self._expected[claim.metadata.uid] = claim, clock() + EXPECT_FOR
        self.changes.announce()

    def forget(self, uid: str) -> None:
        self._expected.pop(uid, None)
        self.changes.announce()

    async def run(self) -> None:
        failure_log = FailureLog(log, "reading the pods' claims")
        while True:
            pods = self._pods()
            if unread := list(filter(self._is_unread, pods)):
                await persist(lambda: asyncio.gather(*map(self.read, unread)), failure_log)
                continue
            if len(self._claims) > len(pods):
                self._keep_only(pods)
            self._has_read_all |= self._watch.known
            self.changes.announce()
            await self._watch.changes.next()

    def _keep_only(self, pods: Sequence[Pod]) -> None:
        self._claims = {pod.metadata.uid: self._claims[pod.metadata.uid] for pod in pods}
        self._incomplete = {u: pod for u, pod in self._incomplete.items() if u in self._claims}
        for users in self._users.values():
            users.intersection_update(self._claims)
        self.departures.announce()

    async def read(self, pod: Pod, known: Claim | None = None) -> dict[str, Claim]:
        """Return a pod's allocated claims by its own names, also those of other drivers."""
        uid = pod.metadata.uid
        found = {}
        for own_name, name in claim_names(pod).items():
            if own_name not in self.claims_of(pod):
                is_known = known and known.metadata.name == name
                claim = known if is_known else await self.get(pod.metadata.namespace, name)
                if claim and claim.is_for(pod):
                    found[own_name] = claim
        claims = self._claims[uid] = self.claims_of(pod) | found
        self._incomplete.pop(uid, None)
        if len(claims) < claim_count(pod):
            self._incomplete[uid] = pod
        if found:
            self._cache.forget(uid)
            for result in (each for claim in claims.values() for each in claim.results.values()):
                self._users[result.device].add(uid)
        return claims

    def _is_unread(self, pod: Pod) -> bool:
        """Say whether a pod is new, or has changed since one of its claims was found unallocated.

        No polling is needed, since a pod cannot start without a change or a call to prepare it.
        """
        uid = pod.metadata.uid
        return uid not in self._claims or self._incomplete.get(uid, pod) is not pod

    async def get(self, namespace: str, name: str) -> Claim | None:
        return await self._api.get(namespaced(API, namespace, "resourceclaims", name), Claim)

    def _pods(self) -> list[Pod]:
        return [p for p in self._watch.pods.values() if claim_count(p) and not p.finished]

    def _expected_claims(self) -> list[Claim]:
        if not self._expected:
            return []
        seen = {c.metadata.uid for p in self._pods() for c in self.claims_of(p).values()}
        self._expected = {
            uid: (claim, until)
            for uid, (claim, until) in self._expected.items()
            if clock() < until and uid not in seen
        }
        return [claim for claim, _ in self._expected.values()]

    def _examine(self, pod: Pod, group: Desired) -> Findings:
        """Return the pod as one tenant, or if it has several shares of this GPU, each container."""
        claims = self.claims_of(pod)
        here = [each for each in holders(pod, claims) if each[2].device == device_name(group.gpu)]
        whole_pod = len({name for _, name, _ in here}) == 1
        shares_shm = self._agent.shares_shm(group.gpu)
        tenants: dict[str | None, Tenant] = {}  # by container
        try:
            # A pod that an older agent has let in keeps its share.
            if pod.status.phase == "Pending" and self._agent.has_found_gpus:
                self.refuse_if_unfit(pod)
            joint = together(pod, claims)
            for container, name, result in here:
                share = share_of(result, group)
                if name in joint:
                    own = as_tenant(pod, False, Limits(share.memory_mib), container, whole_pod)
                    tenants[own.container] = replace(own, claim=name)
                    continue
                own = as_tenant(pod, True, share, container, whole_pod)
                tenant = tenants.get(own.container) or replace(
                    own,
                    shares_shm=shares_shm,
                    claim=name,
                    options=result.options,
                    ignored=kai_only_annotations(pod),
                )
                part = result.options.per_process(share, group.thread_rule.least)
                replaced = {*tenant.replaced, *replaced_by_ours(container, part, shares_shm)}
                tenants[own.container] = replace(tenant, replaced=tuple(sorted(replaced)))
        except AgentError as error:
            return [pod_violation(ViolationKind.NOT_A_TENANT, pod, error)]
        return [*tenants.values(), *_unused(pod, claims, group)]


def _unused(pod: Pod, claims: Mapping[str, Claim], group: Desired) -> Iterator[Tenant | Violation]:
    """Yield what the scheduler has booked of this GPU for the pod, and no container gets."""
    used = {name for _, name, _ in holders(pod, claims)}
    for own_name, claim in claims.items():
        for name, result in claim.results.items():
            if name not in used and result.device == device_name(group.gpu):
                booked = Limits(result.memory_mib or None)
                yield replace(as_tenant(pod, False, booked, Container(), False), claim=name)
                if not used:
                    error = AgentError(
                        f"no container names the claim {own_name}, so it is booked for nothing",
                        "Name it under the container's resources.claims.",
                    )
                    yield replace(
                        pod_violation(ViolationKind.NOT_A_TENANT, pod, error), spared=True
                    )
