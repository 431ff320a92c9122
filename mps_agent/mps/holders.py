"""This module looks for whoever holds the control pipe. It can block, so call it in a thread."""

import contextlib
import os
from pathlib import Path

from mps_agent.linux import procfs
from mps_agent.linux.cgroups import placement_of
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.mps.programs import Programs
from mps_agent.mps.protocol import FrontEnd


def find_front_ends(programs: Programs, pipe: Path) -> list[FrontEnd]:
    """List the front ends that are, or as far as we may look could be, on this pipe."""
    name, last_word = (os.path.basename(programs.control[at]) for at in (0, -1))
    found = []
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_bytes()[:-1] != os.fsencode(name)[:15]:
                continue
            words = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").split(b"\0")
            if os.path.basename(words[-1]) != os.fsencode(last_word):
                continue  # a daemon or a server
            on_our_pipe = _is_on(pid, pipe)
            if on_our_pipe is not False:
                placement = placement_of(pid)
                pod_uid = placement.pod_uid if placement else None
                found.append(FrontEnd(procfs.describe(pid), pod_uid, bool(on_our_pipe)))
    return found


def _is_on(pid: int, pipe: Path) -> bool | None:
    """Return None for another user's process, which only CAP_SYS_PTRACE lets us read."""
    try:
        theirs = procfs.variable_of(pid, PIPE_VARIABLE) or PIPE_MOUNTS[1]
        return os.path.samefile(f"/proc/{pid}/root/{theirs}", pipe)
    except PermissionError:
        return None
