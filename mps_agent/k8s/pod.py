"""The few fields of a pod that the agent reads, under the API's names, and its quantities."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Generic, TypeVar

from msgspec import Struct, field


def parse_quantity(text: str) -> Fraction | None:
    """Return a quantity's value, which for memory is in bytes, or None if it is no quantity."""
    from kubernetes.utils import parse_quantity  # here, since the package is slow to load

    try:
        amount = parse_quantity(text)
        # An annotation can have any exponent, and its fraction would take for ever to compute.
        return Fraction(amount) if abs(amount.adjusted()) < 100 else None
    except (ValueError, ArithmeticError):
        return None


T = TypeVar("T")
_CANNOT_START = (
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
    "StartError",
)
MAX_DEPTH = 100


def drop_nulls(document: T, depth: int = 0) -> T:
    """Delete a JSON document's null fields, which mean the same as absent ones, and return it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(document, dict):
        for key in [key for key, item in document.items() if item is None]:
            del document[key]
    if isinstance(document, dict | list):
        for item in document.values() if isinstance(document, dict) else document:
            drop_nulls(item, depth + 1)
    return document


class OwnerReference(Struct, frozen=True):
    kind: str = ""
    name: str = ""


class Metadata(Struct, frozen=True, rename="camel"):
    """The API's ObjectMeta, or on a list its ListMeta."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    next_page: str = field(default="", name="continue")  # on a list
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_grace_period_seconds: int | None = None
    owner_references: tuple[OwnerReference, ...] = ()


class VolumeMount(Struct, frozen=True, rename="camel"):
    name: str = ""
    mount_path: str = ""


class SecurityContext(Struct, frozen=True, rename="camel"):
    run_as_user: int | None = None


class ObjectFieldSelector(Struct, frozen=True, rename="camel"):
    field_path: str = ""


class EnvVarSource(Struct, frozen=True, rename="camel"):
    field_ref: ObjectFieldSelector = ObjectFieldSelector()


class EnvVar(Struct, frozen=True, rename="camel"):
    name: str = ""
    value: str = ""
    value_from: EnvVarSource = EnvVarSource()


class ContainerPort(Struct, frozen=True, rename="camel"):
    container_port: int = 0


class ClaimReference(Struct, frozen=True, rename="camel"):
    """Names one of a pod's claims: in a container, in the pod's spec, or in its status."""

    name: str = ""
    request: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class ResourceRequirements(Struct, frozen=True):
    claims: tuple[ClaimReference, ...] = ()
    limits: dict[str, object] = {}


class Container(Struct, frozen=True, rename="camel"):
    name: str = ""
    env: tuple[EnvVar, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()
    security_context: SecurityContext = SecurityContext()
    image: str = ""
    ports: tuple[ContainerPort, ...] = ()
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)


class CsiSource(Struct, frozen=True, rename="camel"):
    volume_attributes: dict[str, str] = {}


class Volume(Struct, frozen=True):
    name: str = ""
    csi: CsiSource | None = None


class PodSpec(Struct, frozen=True, rename="camel"):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    scheduler_name: str = ""
    service_account_name: str = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    volumes: tuple[Volume, ...] = ()
    security_context: SecurityContext = SecurityContext()
    termination_grace_period_seconds: int = 30
    resource_claims: tuple[ClaimReference, ...] = ()


class ContainerStatus(Struct, frozen=True, rename="camel"):
    name: str = ""
    restart_count: int = 0
    id: str = field(default="", name="containerID")
    state: dict[str, object] = {}
    last_state: dict[str, object] = {}


class Condition(Struct, frozen=True):
    type: str = ""
    status: str = ""
    message: str = ""


class ContainerExtendedResourceRequest(Struct, frozen=True, rename="camel"):
    container_name: str = ""
    request_name: str = ""


class ExtendedResourceClaim(Struct, frozen=True, rename="camel"):
    """The claim that the scheduler makes for a pod that asks by extended resource."""

    resource_claim_name: str = ""
    request_mappings: tuple[ContainerExtendedResourceRequest, ...] = ()


class PodStatus(Struct, frozen=True, rename="camel"):
    phase: str = "Pending"
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    conditions: tuple[Condition, ...] = ()
    resource_claim_statuses: tuple[ClaimReference, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim = ExtendedResourceClaim()
    reason: str = ""
    message: str = ""


class Pod(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def all_containers(self) -> list[Container]:
        return [*self.spec.containers, *self.spec.init_containers]

    def uid_of(self, container: Container) -> int | None:
        """Return the user that a container runs as, or None if only its image says that."""
        own = container.security_context.run_as_user
        return self.spec.security_context.run_as_user if own is None else own

    @property
    def workload(self) -> str:
        """The name of what made the pod, which stays the same over rollouts and scheduled runs."""
        owner = next(iter(self.metadata.owner_references), None)
        if owner is None:
            return self.metadata.name
        if owner.kind == "Job":  # a CronJob adds the minute since 1970
            return re.sub(r"-[0-9]{8}$", "", owner.name)
        return owner.name.removesuffix(f"-{self.metadata.labels.get('pod-template-hash')}")

    @property
    def cannot_start_again(self) -> Iterator[tuple[str, str, str]]:
        """The containers of a running pod that the runtime refuses: name, reason and message."""
        if self.status.phase != "Running":
            return
        for container in self.status.container_statuses:
            if not (waiting := container.state.get("waiting")):
                continue
            last = container.last_state.get("terminated")
            for state in (waiting, last):  # it may be in its back-off
                if isinstance(state, dict) and state.get("reason") in _CANNOT_START:
                    yield container.name, state["reason"], state.get("message", "")
                    break

    @property
    def deleted(self) -> bool:
        return self.metadata.deletion_grace_period_seconds is not None

    @property
    def is_ready(self) -> bool:
        return any((each.type, each.status) == ("Ready", "True") for each in self.status.conditions)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def grace_period(self) -> int:
        deletion = self.metadata.deletion_grace_period_seconds
        return self.spec.termination_grace_period_seconds if deletion is None else deletion


class ObjectReference(Struct, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class PodEvent(Struct, frozen=True, rename="camel"):
    reason: str = ""
    message: str = ""
    last_timestamp: str = ""
    involved_object: ObjectReference = ObjectReference()


class Page(Struct, Generic[T], frozen=True):
    """One page of a list, or all of it."""

    metadata: Metadata = field(default_factory=Metadata)
    items: list[T] = []
