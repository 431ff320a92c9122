"""Runs a user's own agent for one GPU, for as long as any of their jobs needs it.

It is an ordinary agent in a private directory. Each job inherits a shared lock on `jobs` there,
and the agent ends once it gets that lock for itself.
"""

import asyncio
import contextlib
import fcntl
import os
import shutil
import signal
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from mps_agent.linux import cgroups, files, procfs
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import RunSettings
from mps_agent.model.status import State
from mps_agent.nvml.device import abandoned_modes
from mps_agent.rundir.gate import read_ceiling
from mps_agent.rundir.status import groups_under, read_all, read_status
from mps_agent.service.lifecycle import Signals, serve
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.host.run import Host
from mps_agent.supervisor.root import Backend
from mps_agent.tools.polling import NotYet, poll

START_DEADLINE = 120.0  # NVML alone may take a minute
LOOK_INTERVAL = 0.2
JOBS, AGENT, LOG = ".jobs", ".agent", ".log"
# systemd and Slurm send these to every process of a job, and its command needs the daemon while it
# saves its work. So agent, daemon and server block them.
FOR_THE_COMMAND = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
}
# These go into each job's variables, since the jobs of one daemon can differ in them.
_OF_A_JOB = "memory_limit", "thread_percentage", "client_priority"


def join(settings: RunSettings, gpu: Gpu, backend: Callable[[RunSettings], Backend]) -> GroupPaths:
    """Become a job of the user's agent for this GPU, and return its group once that is ready."""
    root = _root_for(gpu, settings.root)
    of_the_daemon = {key: value for key, value in vars(settings).items() if key not in _OF_A_JOB}
    place = {"root": root, "gpus": [gpu.uuid], "config": Path(os.devnull)}
    own = RunSettings(**{"group": "job"} | of_the_daemon | place)
    try:
        _remove_abandoned(root)
        files.bequeath(poll(lambda: _sign_in(root), START_DEADLINE))
        lock = os.open(root / AGENT, os.O_RDWR | os.O_CREAT, 0o600)
        if files.try_lock(lock):
            _start(own, backend, lock)
        os.close(lock)
    except OSError as error:
        raise AgentError(
            f"cannot start a daemon in {root}: {error.strerror}",
            "Make /tmp writable, or set TMPDIR to a short path on a local disk.",
        ) from None
    try:
        return poll(lambda: _ready_group(root), START_DEADLINE)
    except AgentError:
        if _is_spent(root):
            shutil.rmtree(root, ignore_errors=True)
        raise


def _root_for(gpu: Gpu, hosts_root: Path) -> Path:
    """Name the directory. A service or Slurm step has its own, since its end kills all it began."""
    unit = cgroups.parse_owner(cgroups.cgroups_of(os.getpid()))
    scope = gpu.uuid, hosts_root, unit, os.getenv("SLURM_JOB_ID"), os.getenv("SLURM_STEP_ID")
    # $TMPDIR may be too long for a socket, or on a network file system.
    base = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(base, f"mps-agent-{os.geteuid()}-{zlib.crc32(repr(scope).encode()):08x}")


def _is_ours(root: Path) -> bool:
    found = root.lstat()  # only once, since a stranger could swap theirs between two looks
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def _is_spent(root: Path) -> bool:
    """Say whether it has no agent, and nothing for the next one to take over."""
    has_daemon = any(files.is_listening(each.control_socket) for each in groups_under(root))
    return not (files.has_live_writer(root / AGENT) or has_daemon or abandoned_modes(root))


def _remove_abandoned(root: Path) -> None:
    """Remove what is left of this user's agents that were killed, as Slurm does at a step's end."""
    for other in root.parent.glob(f"mps-agent-{os.geteuid()}-{'[0-9a-f]' * 8}"):
        with contextlib.suppress(OSError):
            if _is_ours(other):
                with (other / JOBS).open() as jobs:
                    fcntl.flock(jobs, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_spent(other) and files.is_at(jobs.fileno(), other / JOBS):
                        _remove(other)


def _remove(root: Path) -> None:
    """Move it away first, so that a job which is just arriving makes a new one."""
    shutil.rmtree(root.rename(f"{root}.{os.getpid()}"), ignore_errors=True)


def _sign_in(root: Path) -> int:
    """Return a descriptor that keeps the agent alive."""
    with (
        contextlib.ExitStack() as unless_kept,
        contextlib.suppress(FileNotFoundError, BlockingIOError),
    ):
        with contextlib.suppress(FileExistsError):
            root.mkdir(0o700)
        if not _is_ours(root):
            raise AgentError(f"{root} is not a directory of yours", "Have it removed.")
        if os.geteuid() == 0:
            root.chmod(0o755)  # root's command may change its user
        jobs = os.open(root / JOBS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        unless_kept.callback(os.close, jobs)
        fcntl.flock(jobs, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if files.is_at(jobs, root / JOBS) and (me := procfs.identify(os.getpid())):
            os.write(jobs, f"{me.pid} {me.started}\n".encode())  # for one that closes all it got
            unless_kept.pop_all()
            return jobs
    raise NotYet(f"the last agent in {root} is still ending", "Try again.")


def _start(settings: RunSettings, backend: Callable[[RunSettings], Backend], lock: int) -> None:
    """Start the agent as a grandchild, since the command must find no child of ours."""
    log = os.open(settings.root / LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FOR_THE_COMMAND)
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                _be_the_agent(settings, backend, lock, log)
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(log)
    with contextlib.suppress(ChildProcessError):  # our parent has made us ignore SIGCHLD
        os.waitpid(child, 0)


def _be_the_agent(
    settings: RunSettings, backend: Callable[[RunSettings], Backend], lock: int, log: int
) -> NoReturn:
    async def main(signals: Signals) -> None:
        all_tasks.spawn(_stop_after_the_last_job(settings.root, signals))
        await Host(settings, backend(settings)).run(signals)

    try:
        # Whoever reads a job's output, or waits for its locks, must not wait for the agent.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.closerange(3, lock)
        os.closerange(lock + 1, os.sysconf("SC_OPEN_MAX"))
        os.chdir("/")
        os.environ.pop("NOTIFY_SOCKET", None)  # a unit around this waits for the command
        serve(main, settings.log_format, FOR_THE_COMMAND)
        _remove(settings.root)
    except AgentError as error:
        print(error, file=sys.stderr, flush=True)
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


async def _stop_after_the_last_job(root: Path, signals: Signals) -> None:
    jobs = os.open(root / JOBS, os.O_RDONLY)  # never closed, so that a new job waits for our end
    while True:
        await asyncio.sleep(LOOK_INTERVAL)
        with contextlib.suppress(OSError):  # a job holds it, or there is a shortage
            fcntl.flock(jobs, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                if not _is_in_use(root, jobs):
                    signals.stop()
                    return
            finally:
                if not signals.stops:
                    fcntl.flock(jobs, fcntl.LOCK_UN)


def _is_in_use(root: Path, jobs: int) -> bool:
    """Look for a command or a client that has lost the lock, as Python's subprocesses do."""
    lines = os.pread(jobs, os.fstat(jobs).st_size, 0).splitlines()
    commands = (procfs.Identity(*map(int, line.split())) for line in lines)
    clients = (client for group in read_all(root) for client in group.clients)
    return any(map(procfs.Identity.is_running, commands)) or any(
        procfs.exists(client.pid) for client in clients
    )


def _ready_group(root: Path) -> GroupPaths:
    if not files.has_live_writer(root / AGENT):
        last_words = "it has left no log"
        with contextlib.suppress(OSError):
            last_words = (root / LOG).read_text(errors="replace").strip().rpartition("\n")[2]
        raise AgentError(f"the command was not run, since its agent has ended: {last_words}")
    for paths in groups_under(root):
        status = read_status(paths)
        if read_ceiling(paths.pipe).open and status.state is not State.STARTING:
            return paths
        if status.state in (State.DOWN, State.DEGRADED):
            raise AgentError(
                f"the command was not run, since MPS is {status.state}: {status.reason}"
            )
    raise NotYet(
        "the command was not run, since its daemon is still starting", f"See {root / LOG}."
    )
