"""Keeps each prepared claim's CDI spec in step with the claim's present allocation.

The kubelet prepares a claim once, and remembers the names of its CDI devices. But after a forced
deletion, a claim can be allocated anew for the next pod before the kubelet has let go of it. That
pod is not prepared, and gets whatever the spec of the old name then says.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mps_agent.inject import ContainerEdits, GpuAccess, cdi_spec
from mps_agent.k8s import names
from mps_agent.k8s.pod import Pod
from mps_agent.linux import files
from mps_agent.model.client_options import ClientOptions
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import Limits
from mps_agent.model.paths import prepared_claims
from mps_agent.rundir.gate import gate_blocker
from mps_agent.service.logs import FailureLog, log
from mps_agent.sources.dra.claim_tenants import ClaimTenants
from mps_agent.sources.dra.claims import (
    Claim,
    DeviceResult,
    holders,
    missing_device,
    share_of,
    together,
)
from mps_agent.supervisor.desired import Desired
from mps_agent.tenancy.node_agent import NodeAgent

KIND = f"{names.DRIVER}/claim"
SWEEP_INTERVAL = 2.0
_PREFIX = f"{names.DRIVER}-claim_"
_SPEC = re.compile(rf"\.?{_PREFIX}([-\w]+)\.json(\.new)?")


class ClaimShare(Struct, frozen=True):
    """What one of a claim's results gives a container."""

    group: Desired
    share: Limits
    options: ClientOptions
    whole_gpus: Sequence[Desired] = ()  # all of the container's, if it has several and so no MPS


Shares = Mapping[str, ClaimShare]  # by the name of the claim's result


class Prepared(Struct, frozen=True):
    """What the kubelet was told of one result, and keeps until it unprepares the claim."""

    gpu_uuid: str
    access: GpuAccess


class ClaimFiles:
    """The claims' specs, and what the kubelet was told of each. Methods raise OSError."""

    def __init__(self, cdi_directory: Path, root: Path) -> None:
        self._specs = cdi_directory
        self._records = prepared_claims(root)

    def with_a_spec(self) -> set[str]:
        """List the claims that have a spec, or the draft of one that a killed agent left."""
        try:
            return {match[1] for match in map(_SPEC.fullmatch, os.listdir(self._specs)) if match}
        except FileNotFoundError:
            return set()

    def has_spec(self, uid: str, devices: Mapping[str, ContainerEdits]) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._spec(uid).read_bytes() == msgspec.json.encode(cdi_spec(KIND, devices))
        return False

    def write_spec(self, uid: str, devices: Mapping[str, ContainerEdits]) -> None:
        self._specs.mkdir(0o755, parents=True, exist_ok=True)
        files.replace(self._spec(uid), msgspec.json.encode(cdi_spec(KIND, devices)))

    def remove_spec(self, uid: str) -> None:
        for path in (self._spec(uid), files.draft_of(self._spec(uid))):
            files.remove(path)

    def record(self, uid: str) -> dict[str, Prepared] | None:
        """Return what the kubelet was told. An older agent has kept no record."""
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._record(uid).read_bytes(), type=dict[str, Prepared])
        return None

    def write_record(self, uid: str, prepared: Mapping[str, Prepared]) -> None:
        self._records.mkdir(0o755, parents=True, exist_ok=True)
        files.replace(self._record(uid), msgspec.json.encode(prepared))

    def remove_record(self, uid: str) -> None:
        files.remove(self._record(uid))

    def _spec(self, uid: str) -> Path:
        return self._specs / f"{_PREFIX}{_checked(uid)}.json"

    def _record(self, uid: str) -> Path:
        return self._records / f"{_checked(uid)}.json"


def _checked(uid: str) -> str:
    if not re.fullmatch(r"[-\w]{1,64}", uid, re.ASCII):
        raise UsageError(f"{uid!r} is not a claim's UID.")
    return uid


def as_prepared(edits: ContainerEdits, gpu_uuid: str, told: Prepared | None) -> ContainerEdits:
    """Fit the edits to the GPU's own CDI devices, which the kubelet adds as it was once told."""
    if told is None:
        return edits
    # The strategy may have changed since. Of several whole GPUs, another may have moved.
    if told.gpu_uuid == gpu_uuid and (edits.pipe or edits.access == told.access):
        return replace(edits, access=told.access)
    if told.access.cdi_devices or edits.access.cdi_devices:
        raise AgentError(
            f"the claim has moved to {gpu_uuid}, but the kubelet still has it prepared for "
            f"{told.gpu_uuid}, so the pod is not started",
            "Delete the pod without --force, and create it again once it has gone.",
        )
    return edits


class SpecKeeper:
    def __init__(self, agent: NodeAgent, tenants: ClaimTenants, claim_files: ClaimFiles) -> None:
        self._agent = agent
        self._tenants = tenants
        self._files = claim_files
        self._current: dict[str, object] = {}  # what each spec was last made from, by claim's UID

    def shares(self, claim: Claim, pods: Sequence[Pod]) -> Shares:
        groups = self._tenants.groups()

        def group_of(result: DeviceResult) -> Desired:
            if result.device not in groups:
                raise missing_device(result.device)
            return groups[result.device]

        joint: dict[str, Sequence[DeviceResult]] = {}
        for pod in pods:
            joint = together(pod, self._tenants.claims_of(pod)) | joint
        return {
            name: ClaimShare(
                group_of(result),
                share_of(result, group_of(result)),
                result.options,
                [group_of(each) for each in joint.get(name, ())],
            )
            for name, result in claim.results.items()
        }

    def _edits_of(self, grant: ClaimShare) -> ContainerEdits:
        if grant.whole_gpus:
            return self._agent.whole_gpu_edits(grant.whole_gpus)
        return self._agent.edits(grant.group, grant.share, grant.options)

    def used_shares(self, claim: Claim, pods: Sequence[Pod]) -> Shares:
        """Return the shares that a container uses. The ceiling does not follow the others."""
        used = {name for pod in pods for _, name, _ in holders(pod, self._tenants.claims_of(pod))}
        return {
            name: each
            for name, each in self.shares(claim, pods).items()
            if name in used or not pods
        }

    def uids(self, pods: Sequence[Pod]) -> dict[str, int | None]:
        """Return, by the name of a share, the user of a container that has it."""
        return {
            name: pod.uid_of(container)
            for pod in pods
            for container, name, _ in holders(pod, self._tenants.claims_of(pod))
        }

    def prepare(self, claim: Claim, pods: Sequence[Pod]) -> dict[str, ContainerEdits]:
        """Write the spec of a claim that the kubelet prepares, and return its edits."""
        uid = claim.metadata.uid
        shares = self.shares(claim, pods)
        edits = {name: self._edits_of(each) for name, each in shares.items()}
        told = {name: Prepared(shares[name].group.gpu.uuid, edits[name].access) for name in shares}
        self._files.write_record(uid, told)
        self._files.write_spec(uid, edits)
        self._current[uid] = self._inputs(claim)
        return edits

    def unprepare(self, uid: str) -> None:
        self._files.remove_spec(uid)
        self._files.remove_record(uid)

    async def run(self) -> None:
        """Sweep at once when a pod has left, since the kubelet may give its spec to the next."""
        failure_log = FailureLog(log, "keeping the CDI specs")
        while True:
            if self._agent.has_found_gpus and self._tenants.known and self._tenants.fresh:
                failure_log.about(self._converge())
            await self._tenants.departures.next(SWEEP_INTERVAL)

    def _inputs(self, claim: Claim) -> object:
        """Return all that a spec follows from, for as long as this agent runs."""
        group_names = [group.desired.name for group in self._agent.groups.values()]
        return claim.status.allocation, group_names

    def _converge(self) -> list[Exception]:
        """Remove the specs that no pod needs and renew the others. Return what failed."""
        claims: dict[str, Claim] = {}
        users: dict[str, list[Pod]] = defaultdict(list)
        for claim, pod in self._tenants.in_use():
            claims.setdefault(claim.metadata.uid, claim)
            users[claim.metadata.uid] += [pod] if pod else []
        self._current = {uid: made for uid, made in self._current.items() if uid in claims}
        self._tenants.stuck = {}
        failures: list[Exception] = []
        present = self._files.with_a_spec()
        for uid in present | claims.keys():
            try:
                if uid not in claims:
                    self._files.remove_spec(uid)
                elif uid not in present or self._current.get(uid) != self._inputs(claims[uid]):
                    self._renew(claims[uid], users[uid], uid in present)
            except (AgentError, OSError) as error:  # the other claims must still get theirs
                failures.append(error)
        return failures

    def _renew(self, claim: Claim, pods: Sequence[Pod], has_a_spec: bool) -> None:
        """Give a prepared claim the spec of its present allocation, once its gate is open."""
        uid = claim.metadata.uid
        told = self._files.record(uid)
        runs = any(pod.status.phase == "Running" and not pod.deleted for pod in pods)
        if not (claim.results and pods and (told or has_a_spec or runs)):
            return  # the kubelet has yet to prepare it
        try:
            for pod in (pod for pod in pods if pod.status.phase == "Pending" and not runs):
                self._tenants.refuse_if_unfit(pod)  # the kubelet does not ask about this one
            edits = self._edits(claim, pods, told or {})
        except AgentError:
            self._files.remove_spec(uid)
            raise
        if not self._files.has_spec(uid, edits):
            self._files.remove_spec(uid)
            uids = self.uids(pods) if not runs else {}
            for name, each in self.used_shares(claim, pods).items():
                pipe = each.group.paths.pipe
                if not each.whole_gpus and gate_blocker(pipe, each.share, uid=uids.get(name)):
                    return
            self._files.write_spec(uid, edits)
        self._current[uid] = self._inputs(claim)

    def _edits(
        self, claim: Claim, pods: Sequence[Pod], told: Mapping[str, Prepared]
    ) -> dict[str, ContainerEdits]:
        shares = self.shares(claim, pods)
        try:
            return {
                name: as_prepared(self._edits_of(each), each.group.gpu.uuid, told.get(name))
                for name, each in shares.items()
            }
        except AgentError as error:
            self._tenants.stuck[claim.metadata.uid] = error
            raise
