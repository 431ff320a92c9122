"""This module keeps one CDI spec for each claim, where the container runtime reads them."""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from mps_agent.inject.cdi import cdi_spec
from mps_agent.inject.edits import ContainerEdits
from mps_agent.k8s import names
from mps_agent.linux import files
from mps_agent.model.errors import UsageError

KIND = f"{names.DRIVER}/claim"
_PREFIX = f"{names.DRIVER}-claim_"


class ClaimSpecs:
    """These are the specs in one directory, by their claims' UIDs. Methods raise OSError."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def uids(self) -> set[str]:
        """List the claims that have a spec, or the draft of one that a killed agent left."""
        found = (re.fullmatch(rf"\.?{_PREFIX}([-\w]+)\.json(\.new)?", p.name) for p in self._all())
        return {match[1] for match in found if match}

    def has(self, uid: str) -> bool:
        return self._path(uid).exists()

    def write(self, uid: str, devices: Mapping[str, ContainerEdits]) -> None:
        self._directory.mkdir(0o755, parents=True, exist_ok=True)
        files.replace(self._path(uid), msgspec.json.encode(cdi_spec(KIND, devices)))

    def remove(self, uid: str) -> None:
        path = self._path(uid)
        for each in (path, files.draft_of(path)):
            files.remove(each)

    def _all(self) -> list[Path]:
        return list(self._directory.glob(f"*{_PREFIX}*"))

    def _path(self, uid: str) -> Path:
        if not re.fullmatch(r"[-\w]{1,64}", uid, re.ASCII):
            raise UsageError(f"{uid!r} is not a claim's UID.")
        return self._directory / f"{_PREFIX}{uid}.json"
