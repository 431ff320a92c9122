"""Names every path of a group, on the node and in containers."""

import os
import re
from pathlib import Path

from msgspec import Struct

from mps_agent.model.errors import UsageError

DEFAULT_ROOT = Path("/run/mps-agent")
MAX_PIPE_PATH = 87  # at 88 bytes NVIDIA's daemon exits without a word
CEILING_FILE = "ceiling.json"
# Where a container gets its group's pipe/. The second is where CUDA looks without being told.
PIPE_MOUNTS = ("/run/nvidia-mps", "/tmp/nvidia-mps")
SHM_MOUNT = "/dev/shm"
# A container mounts the link of `rundir/gate.py` here, only so that it cannot start without.
DAEMON_LINK_MOUNT = "/run/mps-agent-gate"
DAEMON_LINK_PREFIX = "live-daemon-on-"  # the runtime's error names the link, so it says what for
_PLAIN_FILES = ("control_lock", "nvidia-cuda-mps-control.pid")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def is_group_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and ".." not in name


def abbreviates(typed: str, name: str) -> bool:
    """Say whether a word is the start of a UUID. No other name counts, or `gpu1` could be gpu10."""
    is_start = name.lower().startswith(typed.lower()) and len(name) >= 36
    return is_start and bool(re.fullmatch(r"(gpu-|mig-)?[0-9a-f]{4}[-0-9a-f]*", typed.lower()))


def check_group_name(name: str) -> str:
    if not is_group_name(name):
        raise UsageError(
            f"{name!r} cannot name a group",
            "Use up to 63 letters, digits, '-', '_' and single dots, starting with a letter or "
            "digit.",
        )
    return name


class ContainerMounts(Struct, frozen=True):
    """Containers will mount a group's `pipe/`, and on older drivers its servers' /dev/shm."""

    selinux_label: str | None = None
    shm: Path | None = None  # that /dev/shm as the agent sees it, if tenants may get it
    shm_volume: Path | None = None  # the same on the node, where it is a volume of the agent's pod
    launcher: tuple[str, ...] = ()  # a command that sets up the daemon's process, and becomes it


class GroupPaths:
    def __init__(self, root: Path, name: str) -> None:
        self.name = check_group_name(name)
        self.root = Path(os.path.abspath(root))
        self.directory = self.root / name
        self.lock = self.directory / "agent.lock"
        self.admin_socket = self.directory / "agent.sock"
        self.status = self.directory / "status.json"
        self.processes = self.directory / "processes.json"
        self.overrides = self.directory / "orders.json"
        self.binding = self.directory / "gpu.json"
        self.bookings = self.directory / "bookings"
        self.history = histories(self.root) / f"{name}.json"
        self.logs = self.directory / "log"
        self.log = self.logs / "control.log"
        self.older_log = self.logs / "control.log.1"
        self.spare = self.logs / ".spare"
        self.pipe = self.directory / "pipe"
        # The daemon's own directory. Its `control_privileged` lets any root process end the daemon,
        # so clients get `pipe/`, which has only a hard link to `control`.
        self.private = self.directory / "mps"
        self.private_socket = self.private / "control"
        self.shm_link = self.directory / "shm.link"
        self.control_socket = self.pipe / "control"
        self.ceiling = self.pipe / CEILING_FILE
        self.pipe_link = self.directory / "pipe.link"
        self.unattended = self.directory / "unattended.json"

    def daemon_link(self, uuid: str) -> Path:
        """Return the link that leads to `pipe/` only while a daemon of this GPU lives."""
        return self.directory / f"{DAEMON_LINK_PREFIX}{uuid}"

    def daemon_plain_files(self) -> list[Path]:
        """List the regular files that NVIDIA's daemon keeps in its directory."""
        return [self.private / name for name in _PLAIN_FILES]

    @property
    def daemon_directories(self) -> tuple[Path, Path]:
        """Where a daemon may work. A running one from version 0.3 has `pipe/` itself."""
        return self.private, self.pipe

    def daemon_files(self) -> list[Path]:
        """List what NVIDIA's daemon makes, and leaves behind when it is killed."""
        names = "control", "control_privileged", "log", *_PLAIN_FILES
        return [directory / name for directory in self.daemon_directories for name in names]


def compute_mode_record(root: Path, uuid: str = "") -> Path:
    """Return where a GPU's old compute mode is kept, for whichever group comes next."""
    return root / ".compute-mode" / uuid


def reset_record(root: Path, uuid: str) -> Path:
    """Return where a card's need of a reset is kept, for whichever group comes next."""
    return root / ".reset-due" / uuid


def proof_record(root: Path, uuid: str) -> Path:
    return root / ".proofs" / uuid


def fixed_limits_record(root: Path) -> Path:
    return root / ".fixed-limits" / "node"


def histories(root: Path) -> Path:
    return root / ".events"


def published_volumes(root: Path) -> Path:
    return root.absolute() / ".volumes"


def prepared_claims(root: Path) -> Path:
    return root.absolute() / ".claims"


def succession_lock(root: Path, source: str, role: str) -> Path:
    """Return one of the locks by which a DaemonSet's pods pass a node on."""
    return root.absolute() / ".succession" / f"{source}.{role}"


def gpu_shm(root: Path, uuid: str) -> Path:
    """Return a GPU's /dev/shm under a node agent. The chart mounts a tmpfs on its parent."""
    return root.absolute() / ".dev-shm" / uuid
