"""What a caller tells a supervisor."""

from collections.abc import Callable

from msgspec import Struct

from mps_agent.gpu.model import Gpu, Gpus
from mps_agent.groups.paths import GroupPaths
from mps_agent.limits import Limits
from mps_agent.mps.programs import Programs


class Driver(Struct, frozen=True):
    """NVIDIA's side of things, real or simulated."""

    gpus: Gpus
    find_programs: Callable[[], Programs]
    simulated: bool = False


class Options(Struct, frozen=True):
    start_server: bool = True
    multi_user: bool = True


class Tenant(Struct, frozen=True):
    """A pod on the group's GPU."""

    namespace: str
    name: str
    uid: str
    mps: bool
    share: Limits


class GroupSpec(Struct, frozen=True):
    paths: GroupPaths
    gpu: Gpu
    limits: Limits
    options: Options
    veto: str | None = None  # why no daemon may run; the group is then `down` with this reason
