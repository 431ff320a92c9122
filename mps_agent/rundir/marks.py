"""A mark is a small file with one thing that is known of a GPU or the node, until a reboot.

Marks outlast groups and agents. Several groups may share one, such as those of a MIG card.
"""

import contextlib
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct, field

from mps_agent.linux import files, procfs
from mps_agent.model.gpu import Gpu
from mps_agent.model.paths import reset_record
from mps_agent.model.status import Proof
from mps_agent.service.logs import log


class OfThisBoot(Struct, frozen=True, kw_only=True):
    version: int = 1
    boot: str = field(default_factory=procfs.boot_id)


class ResetDue(OfThisBoot, frozen=True, kw_only=True):
    """Records an Xid after which the card needs a reset."""

    xid: int
    damage_shown: bool = False  # by NVML, which will therefore show the reset too


class KeptProof(OfThisBoot, frozen=True, kw_only=True):
    proof: Proof


class FixedLimits(OfThisBoot, frozen=True, kw_only=True):
    """Records that a live server of this driver has refused a new limit."""

    driver_version: str | None


T = TypeVar("T", bound=OfThisBoot)


def read_mark(path: Path, kind: type[T]) -> T | None:
    """Read a mark, unless it is from before a reboot. Raises OSError."""
    try:
        found = files.read_if_there(path, kind, 4096)
    except files.BadFile as error:
        log.warning("going on without a mark, since %s", error)
        files.set_aside(path)
        return None
    return found if found and found.boot == procfs.boot_id() else None


class Mark(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        self._kind = kind
        procfs.boot_id()  # read now, so that making a mark needs no descriptor
        self.value = self._saved = read_mark(path, kind)

    def keep(self, value: T | None) -> None:
        """Set or clear the mark. If the file cannot be written, the next call tries again."""
        self.value = value
        if value != self._saved:
            with contextlib.suppress(OSError):
                if value:
                    self._path.parent.mkdir(exist_ok=True)
                    files.replace(self._path, msgspec.json.encode(value))
                else:
                    self._path.unlink(missing_ok=True)
                self._saved = value

    def refresh(self) -> T | None:
        """Follow what other groups have written or cleared, and return the mark."""
        with contextlib.suppress(OSError):
            if self.value and not self._path.parent.exists():  # deleted with the root
                self._saved = None
            if self.value == self._saved:
                self.value = self._saved = read_mark(self._path, self._kind)
        self.keep(self.value)
        return self.value


def reset_mark(root: Path, gpu: Gpu) -> Mark[ResetDue]:
    """Return the mark of a GPU's card. Version 0.3 kept one for each MIG instance instead."""
    of_card = reset_record(root, gpu.card_uuid)
    if gpu.instance and read_mark(of_instance := reset_record(root, gpu.uuid), ResetDue):
        of_instance.replace(of_card)
    return Mark(of_card, ResetDue)
