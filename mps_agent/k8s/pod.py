"""This module declares the few fields of a pod that the agent reads, under the API's names."""

import re
from typing import Generic, TypeVar

from msgspec import Struct, field

T = TypeVar("T")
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


class Owner(Struct, frozen=True):
    """This is the API's OwnerReference."""

    kind: str = ""
    name: str = ""


class Metadata(Struct, frozen=True, rename="camel"):
    """This is the API's ObjectMeta, or on a list its ListMeta."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    next_page: str = field(default="", name="continue")  # on a list
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_grace_period_seconds: int | None = None
    owner_references: tuple[Owner, ...] = ()


class Mount(Struct, frozen=True, rename="camel"):
    """This is the API's VolumeMount."""

    name: str = ""
    mount_path: str = ""


class Security(Struct, frozen=True, rename="camel"):
    """This is the API's SecurityContext, of a pod or of a container."""

    run_as_user: int | None = None


class FieldReference(Struct, frozen=True, rename="camel"):
    """This is the API's ObjectFieldSelector."""

    field_path: str = ""


class VariableSource(Struct, frozen=True, rename="camel"):
    """This is the API's EnvVarSource."""

    field_ref: FieldReference = FieldReference()


class Variable(Struct, frozen=True, rename="camel"):
    """This is the API's EnvVar."""

    name: str = ""
    value: str = ""
    value_from: VariableSource = VariableSource()


class Port(Struct, frozen=True, rename="camel"):
    """This is the API's ContainerPort."""

    container_port: int = 0


class ClaimReference(Struct, frozen=True, rename="camel"):
    """This names one of a pod's claims: in a container, in the pod's spec, or in its status."""

    name: str = ""
    request: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Resources(Struct, frozen=True):
    """This is the API's ResourceRequirements."""

    claims: tuple[ClaimReference, ...] = ()
    limits: dict[str, object] = {}


class Container(Struct, frozen=True, rename="camel"):
    """This is one container in a pod's spec."""

    name: str = ""
    env: tuple[Variable, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()
    security_context: Security = Security()
    image: str = ""
    ports: tuple[Port, ...] = ()
    resources: Resources = field(default_factory=Resources)


class CsiSource(Struct, frozen=True, rename="camel"):
    volume_attributes: dict[str, str] = {}


class Volume(Struct, frozen=True):
    name: str = ""
    csi: CsiSource | None = None


class Spec(Struct, frozen=True, rename="camel"):
    """This is the API's PodSpec."""

    node_name: str = ""
    scheduler_name: str = ""
    service_account_name: str = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    volumes: tuple[Volume, ...] = ()
    security_context: Security = Security()
    termination_grace_period_seconds: int = 30
    resource_claims: tuple[ClaimReference, ...] = ()


class ContainerStatus(Struct, frozen=True):
    """This is what the kubelet reports of one container."""

    name: str = ""
    id: str = field(default="", name="containerID")
    state: dict[str, object] = {}


class Condition(Struct, frozen=True):
    """This is the API's PodCondition."""

    type: str = ""
    status: str = ""
    message: str = ""


class RequestMapping(Struct, frozen=True, rename="camel"):
    """This is the API's ContainerExtendedResourceRequest."""

    container_name: str = ""
    request_name: str = ""


class ExtendedResourceClaim(Struct, frozen=True, rename="camel"):
    """This is the claim that the scheduler makes for a pod that asks by extended resource."""

    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class Status(Struct, frozen=True, rename="camel"):
    """This is the API's PodStatus."""

    phase: str = "Pending"
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    conditions: tuple[Condition, ...] = ()
    resource_claim_statuses: tuple[ClaimReference, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim = ExtendedResourceClaim()
    message: str = ""


class Pod(Struct, frozen=True):
    """This is a pod, with the questions that the agent asks of it."""

    metadata: Metadata = field(default_factory=Metadata)
    spec: Spec = field(default_factory=Spec)
    status: Status = field(default_factory=Status)

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def all_containers(self) -> list[Container]:
        return [*self.spec.containers, *self.spec.init_containers]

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


class Subject(Struct, frozen=True):
    """This is the API's ObjectReference."""

    namespace: str = ""
    name: str = ""
    uid: str = ""


class PodEvent(Struct, frozen=True, rename="camel"):
    """This is the API's Event."""

    reason: str = ""
    message: str = ""
    last_timestamp: str = ""
    involved_object: Subject = Subject()


class Page(Struct, Generic[T], frozen=True):
    """This is one page of a list, or all of it."""

    metadata: Metadata = field(default_factory=Metadata)
    items: list[T] = []
