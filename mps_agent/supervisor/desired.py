"""What a caller tells a supervisor."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from mps_agent.model.gpu import Gpu, Gpus
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.mps.programs import Programs


class Backend(Struct, frozen=True):
    """NVIDIA's side of things, real or simulated."""

    gpus: Gpus
    find_programs: Callable[[], Programs]
    simulated: bool = False


class Options(Struct, frozen=True):
    start_server: bool = True
    multi_user: bool = True
    exclusive: bool = False  # the compute mode
    source: str = "run"
    client_priority: int = 0


class Tenant(Struct, frozen=True):
    """A pod on the group's GPU."""

    namespace: str
    name: str
    uid: str
    mps: bool
    share: Limits
    container: str | None = None  # where the share is one container's, not the pod's
    containers: dict[str, str] = {}  # the running ones: id to name
    run_as_user: int | None = None
    shares_shm: bool = False
    leaving: bool = False

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def key(self) -> tuple[str, str | None]:
        return self.uid or str(self), self.container


class Rules(Struct, frozen=True):
    """For a group with tenants."""

    hold_down: float
    evict_after: float | None  # None: report only
    terminate_clients: bool
    cgroup_root: Path | None  # None: no driver-enforced totals


class GroupSpec(Struct, frozen=True):
    paths: GroupPaths
    gpu: Gpu
    limits: Limits
    options: Options
    blocker: str | None = None  # why no daemon may run; the group is then `down` with this reason
