"""The few fields of a pod that the agent reads, under the API's own names."""

from msgspec import Struct, field


class Metadata(Struct, frozen=True, rename="camel"):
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
    name: str = ""
    mount_path: str = ""


class Security(Struct, frozen=True, rename="camel"):
    run_as_user: int | None = None


class Container(Struct, frozen=True, rename="camel"):
    name: str = ""
    volume_mounts: list[Mount] = []
    security_context: Security = Security()


class Spec(Struct, frozen=True, rename="camel"):
    node_name: str = ""
    service_account_name: str = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    security_context: Security = Security()
    termination_grace_period_seconds: int = 30


class ContainerStatus(Struct, frozen=True):
    name: str = ""
    id: str = field(default="", name="containerID")
    state: dict[str, object] = {}


class Status(Struct, frozen=True, rename="camel"):
    phase: str = "Pending"
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Struct, frozen=True):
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
    metadata: Metadata = field(default_factory=Metadata)
    items: list[Pod] = []
