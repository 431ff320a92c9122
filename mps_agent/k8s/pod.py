"""This module declares the few fields of a pod that the agent reads, under the API's names."""

from msgspec import Struct, field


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


class Mount(Struct, frozen=True, rename="camel"):
    """This is the API's VolumeMount."""

    name: str = ""
    mount_path: str = ""


class Security(Struct, frozen=True, rename="camel"):
    """This is the API's SecurityContext, of a pod or of a container."""

    run_as_user: int | None = None


class Container(Struct, frozen=True, rename="camel"):
    """This is one container in a pod's spec."""

    name: str = ""
    volume_mounts: list[Mount] = []
    security_context: Security = Security()


class Spec(Struct, frozen=True, rename="camel"):
    """This is the API's PodSpec."""

    node_name: str = ""
    service_account_name: str = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    security_context: Security = Security()
    termination_grace_period_seconds: int = 30


class ContainerStatus(Struct, frozen=True):
    """This is what the kubelet reports of one container."""

    name: str = ""
    id: str = field(default="", name="containerID")
    state: dict[str, object] = {}


class Status(Struct, frozen=True, rename="camel"):
    """This is the API's PodStatus."""

    phase: str = "Pending"
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Struct, frozen=True):
    """This is a pod, with the questions that the agent asks of it."""

    metadata: Metadata = field(default_factory=Metadata)
    spec: Spec = field(default_factory=Spec)
    status: Status = field(default_factory=Status)

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def deleted(self) -> bool:
        return self.metadata.deletion_grace_period_seconds is not None

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def grace_period(self) -> int:
        deletion = self.metadata.deletion_grace_period_seconds
        return self.spec.termination_grace_period_seconds if deletion is None else deletion


class PodList(Struct, frozen=True):
    """This is one page of pods, or all of them."""

    metadata: Metadata = field(default_factory=Metadata)
    items: list[Pod] = []
