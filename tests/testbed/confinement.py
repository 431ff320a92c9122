"""This module runs a command where it cannot harm the machine, and leaves nothing of it behind.

The command gets its own PID and mount namespaces, a scratch directory, and a cgroup that caps CPU,
pids and memory. Killing the namespace's first process ends every process and mount in it.

`python -m tests.testbed.confinement COMMAND...` does that for a whole suite.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.testbed import cgroups, parts
from tests.testbed.waiting import eventually


class Caps(NamedTuple):
    pids: int  # with threads; the kubelet's sandbox takes about 500
    memory: int
    cpu_share: float | None  # of the cores, so that the machine can still be reached
    weight: int  # on a busy machine, it gets as much CPU as this many processes


MEMORY = psutil.virtual_memory().total
# The suite has no CPU quota, since cgroup v1 would then refuse every pod that has a higher limit.
SUITE = Caps(pids=16384, memory=MEMORY * 3 // 4, cpu_share=None, weight=8)
PROGRAM = Caps(pids=4096, memory=min(8 << 30, MEMORY // 2), cpu_share=0.9, weight=4)
SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT
RECORD = "confined-cgroups"  # a file in the scratch directory, locked for as long as its run lasts


def is_confined():
    """Say whether this program has a PID namespace to itself. A suite's does not count."""
    return parts.CONFINED in os.environ


def run_confined(argv, **options):
    """Run a command to its end, and return its `CompletedProcess`."""
    parts.need_root()
    return _run(argv, PROGRAM, {parts.CONFINED: "1"}, start_new_session=True, **options)


def confine_this_program():
    """Return only in a confined copy of this program. The first copy waits, and cleans up."""
    if not is_confined():
        _exit_on(*SIGNALS)
        sys.exit(run_confined([sys.executable, *sys.orig_argv[1:]]).returncode)


def run_suite(argv):
    if os.geteuid() != 0:
        os.execvp(argv[0], argv)
    _exit_on(signal.SIGTERM, signal.SIGHUP)
    signal.signal(signal.SIGINT, lambda *_: None)  # pytest gets Ctrl-C too, and prints its summary
    sys.exit(_run(argv, SUITE, {}).returncode)


def _exit_on(*numbers):
    def end(number, _):
        for each in SIGNALS:  # a second signal must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, end)


def _run(argv, caps, env, **options):
    _sweep()
    with _scratch() as (scratch, own):
        leaves = [_make_cgroup(each, caps) for each in own]
        enter = "".join(f"echo $$ >{each}/cgroup.procs && " for each in leaves) + 'exec "$@"'
        # Even our own SIGKILL ends the namespace. Its first process, bash, collects the orphans.
        words = "setpriv", "--pdeathsig=KILL", "sh", "-c", enter, "-"
        words += "unshare", "--pid", "--mount", "--mount-proc", "--fork", "--kill-child"
        words += "bash", "-c", '"$@"; exit $?', "-"
        env = os.environ | env | {parts.SCRATCH_VARIABLE: str(scratch)}
        return subprocess.run([*words, *argv], env=env, **options)


@contextlib.contextmanager
def _scratch():
    """Yield a new directory and the paths for its cgroups, and remove them all in the end."""
    scratch = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))  # short, since sockets go in it
    scratch.chmod(0o755)
    own = [parent / f"confined-{scratch.name}" for parent in cgroups.parents()]
    with (draft := scratch / "draft").open("w") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # before a sweep can find it
        print(*own, sep="\n", file=record, flush=True)
        draft.rename(scratch / RECORD)
        try:
            yield scratch, own
        finally:
            eventually(lambda: _remove(scratch, own), f"the end of {own}", timeout=60)
            _sweep()  # the confined tests of a suite have directories of their own


def _sweep():
    """Remove the cgroups and directories of runs that were killed before they could."""
    for path in Path("/tmp").glob(f"c*/{RECORD}"):
        with contextlib.suppress(BlockingIOError, FileNotFoundError):  # it runs, or has just ended
            if path.parent.lstat().st_uid == 0:
                with path.open() as record:
                    fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path.parent, [*map(Path, record.read().splitlines())])


def _remove(scratch, own):
    """Remove a run's cgroups and then its directory, unless its processes are still dying."""
    for directory, _, files in (each for top in own for each in os.walk(top, topdown=False)):
        with contextlib.suppress(OSError):
            if "freezer.state" in files:  # in version 1, not even SIGKILL ends a frozen process
                Path(directory, "freezer.state").write_text("THAWED")
            os.rmdir(directory)
    if any(map(Path.exists, own)):
        return False
    subprocess.run(["rm", "-rf", "--one-file-system", scratch])
    return True


def _make_cgroup(cgroup, caps):
    """Make a cgroup with the caps that its hierarchy has, and return where its processes go."""
    cgroup.mkdir()
    settings = {
        "pids.max": caps.pids,
        "memory.max": caps.memory,
        "memory.limit_in_bytes": caps.memory,
        "cpu.weight": 100 * caps.weight,
        "cpu.shares": 1024 * caps.weight,
    }
    for name, value in settings.items():
        if (cgroup / name).exists():
            (cgroup / name).write_text(str(value))
    for name in ("cpu.max", "cpu.cfs_quota_us"):
        if caps.cpu_share and (cgroup / name).exists():
            quota = 100_000 * len(os.sched_getaffinity(0)) * caps.cpu_share  # of the default period
            with contextlib.suppress(OSError):  # version 1 refuses it where a lower cap holds
                (cgroup / name).write_text(str(int(quota)))
    if cgroups.PURE_V2:  # a cgroup that hands controllers down can hold no process
        controllers = (cgroup / "cgroup.controllers").read_text().split()
        (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
        (cgroup / "main").mkdir()
        return cgroup / "main"
    for name in ("cpuset.cpus", "cpuset.mems"):  # a new cpuset of version 1 is empty
        if (cgroup / name).exists():
            (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroup


if __name__ == "__main__":
    run_suite(sys.argv[1:])
