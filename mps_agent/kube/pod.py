"""The few fields of a pod that the agent reads, under the API's own names."""

from msgspec import Struct, field


class Metadata(Struct, frozen=True, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_grace_period_seconds: int | None = None


class Spec(Struct, frozen=True, rename="camel"):
    node_name: str = ""
    termination_grace_period_seconds: int = 30


class Status(Struct, frozen=True):
    phase: str = "Pending"


class Pod(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: Spec = Spec()
    status: Status = Status()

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
