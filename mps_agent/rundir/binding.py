"""`gpu.json` ties a group to its GPU for as long as the directory lasts.

NVML's indexes shift when a GPU falls off the bus, but containers keep `pipe/` mounted.
"""

import contextlib
import re
from pathlib import Path

from mps_agent.linux.documents import BadFile, read_document
from mps_agent.linux.logs import log
from mps_agent.model.gpu import Binding
from mps_agent.model.paths import GroupPaths
from mps_agent.rundir.status import groups_under, read_status


def read_binding(paths: GroupPaths) -> Binding | None:
    """Return the GPU that a directory is for. Older agents say so only in their status."""
    try:
        with contextlib.suppress(FileNotFoundError):
            return read_document(paths.binding, Binding, 4096)[0]
    except BadFile as error:
        log.warning("%s; going by status.json", error)
    status = read_status(paths)
    if not status.gpu.uuid:
        return None
    numbered = re.fullmatch(r"gpu([0-9]{1,4})", paths.name)
    index = int(numbered[1]) if numbered else None
    return Binding(uuid=status.gpu.uuid, index=index, simulated=status.simulated)


def read_bindings(root: Path, simulated: bool) -> dict[str, Binding]:
    """Return the bindings under a root, by group, that are to GPUs of this kind."""
    found = {paths.name: read_binding(paths) for paths in groups_under(root)}
    return {name: each for name, each in found.items() if each and each.simulated == simulated}
