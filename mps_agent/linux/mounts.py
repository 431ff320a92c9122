"""This module finds out whether a container has a directory mounted."""

import os
from pathlib import Path

from mps_agent.linux import procfs
from mps_agent.linux.shortage import is_shortage


def is_mounted(directory: Path) -> bool:
    """Say whether it, or anything below it, is mounted in a namespace that we can see."""
    try:
        device = directory.stat().st_dev
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    seen = set()
    # A mount's source is given from the top of its file system, which may be the parent itself.
    top = next(path for path in directory.resolve().parents if path.is_mount())
    wanted = "/" + str(directory.resolve().relative_to(top)).replace(" ", "\\040") + "/"
    for pid in procfs.pids():
        try:
            table = Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
        except OSError as error:
            if is_shortage(error):
                return True
            continue
        if table not in seen:
            seen.add(table)
            for _, _, found, source, *_ in (line.split(" ") for line in table.split("\n")[:-1]):
                if found == number and wanted in f"{source}/":
                    return True
    return False
