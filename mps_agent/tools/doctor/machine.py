"""Works out where `doctor` runs, and checks that machine and its groups."""

import array
import asyncio
import contextlib
import ctypes
import fcntl
import os
import re
import shutil
import stat
import termios
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from mps_agent.inject import needs_shared_shm
from mps_agent.linux.files import socket_inode
from mps_agent.linux.procfs import describe
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import CEILING_FILE, PIPE_MOUNTS, GroupPaths, compute_mode_record
from mps_agent.model.settings import RunSettings
from mps_agent.model.status import GroupStatus, State, driver_has_memory_limits
from mps_agent.model.text import count
from mps_agent.mps.launch import multi_user_flag
from mps_agent.mps.programs import CONTROL, find_programs
from mps_agent.node.resets import groups_and_resets
from mps_agent.nvml.device import abandoned_modes
from mps_agent.nvml.inventory import Inventory, ask
from mps_agent.nvml.library import Nvml
from mps_agent.rundir.lock import check_location
from mps_agent.rundir.status import groups_under, read_all, read_status
from mps_agent.sources.host.config import DEFAULT_PATH, read_config
from mps_agent.sources.kai.names import GROUP_VARIABLE
from mps_agent.tools.doctor import client
from mps_agent.tools.doctor.findings import (
    Diagnosis,
    Finding,
    Place,
    check_status,
    error,
    tally,
    warning,
)


def examine(root: Path, config: Path | None, as_client: bool, pid: int | None) -> Diagnosis:
    wired = PIPE_VARIABLE in os.environ or os.path.exists(f"{PIPE_MOUNTS[1]}/{CEILING_FILE}")
    if as_client or pid or wired:
        limits, findings = client.check(client.ProcessView.of(pid))
        ok = all(each.severity != "error" for each in findings)
        who = f"A CUDA context of process {pid}" if pid else "CUDA here"
        outcome = "run without limits" if limits is None else f"get {limits}"
        doubt = "" if ok or limits is None else " as far as its settings go"
        summary = f"{who} would {outcome}{doubt}."
        return Diagnosis(place="client", ok=ok, summary=summary, limits=limits, findings=findings)

    place = _place()
    if place == "node-service":  # it has no GPU, no driver and no view of the node's processes
        seen = groups_and_resets(root)
        findings = [replace(f, group=group.name) for group in seen for f in check_status(group)]
        checked = f"{count(len(seen), 'group')}, and no driver, which only an agent's pod has"
        return tally(place, checked, findings)
    own = os.environ.get(GROUP_VARIABLE) if place == "reservation" else None
    found = [paths for paths in groups_under(root) if own in (None, paths.name)]
    findings = [*check_machine(root, config, place), *check_groups(root, found)]
    what = "host" if place == "host" else "pod"
    return tally(place, f"this {what} and {count(len(found), 'group')}", findings)


def _place() -> Place:
    """Tell the place by the variables that KAI, or the chart, gives a pod."""
    if {"POD_NAME", "POD_NAMESPACE"} <= os.environ.keys():
        return "reservation"
    if not {"NODE_NAME", "POD_UID"} <= os.environ.keys():
        return "host"
    return "node-service" if "MPS_AGENT_KAI_NAMESPACE" in os.environ else "node-agent"


NVML_DEADLINE = 10.0
HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
CAPABILITY_BITS = {"KILL": 5, "SETUID": 7}


def check_machine(root: Path, config: Path | None, place: Place) -> Iterator[Finding]:
    gpus: list[Gpu] = []
    published = read_all(root)
    if not any(group.simulated for group in published):
        # Opening a stopped GPU would get in the way of its reset.
        if not any(group.state is State.STOPPED for group in published):
            yield from _driver(root, place, gpus)
        yield from _programs()
    yield from _surroundings(root)
    yield from _config(root, config, gpus) if place == "host" else _pod(root, place)


def _driver(root: Path, place: Place, gpus: list[Gpu]) -> Iterator[Finding]:
    nvml = Nvml()
    findings = []

    async def look() -> None:
        inventory = Inventory(nvml, NVML_DEADLINE)
        await inventory.look()
        if inventory.total == 0 or (place == "reservation" and inventory.total != 1):
            cure = "Check `nvidia-smi -L`. A reservation needs one nvidia.com/gpu, unprivileged."
            findings.append(error("gpu-count", f"NVML shows {inventory.total} GPUs", cure))
        for lookup in inventory.lookups.values():
            try:
                gpus.append(gpu := await lookup)
                mode = 0  # MIG has no compute modes
                if not gpu.mig:
                    mode = await ask(nvml.compute_mode, gpu.uuid, deadline=NVML_DEADLINE)
                findings.extend(_gpu(root, gpu, mode))
            except AgentError as failure:
                findings.append(error("nvml", failure.cause, failure.cure))

    try:
        asyncio.run(look())
    except AgentError as failure:
        yield error("nvml", failure.cause, failure.cure)
    yield from findings
    if place == "node-agent" and not gpus:
        cure = "Install the chart with this platform's values, as docs/install/platforms.md says."
        yield error("own-gpus", "the container runtime has given this pod no usable GPU", cure)
    if gpus and (major := gpus[0].driver_major):
        yield from _driver_age(major, place)


def _gpu(root: Path, gpu: Gpu, mode: int) -> Iterator[Finding]:
    has_groups = any(group.gpu.card_uuid == gpu.uuid for group in read_all(root))
    if gpu.blocker and not has_groups:
        yield warning("unsuitable-gpu", gpu.blocker.cause, gpu.blocker.cure)
    if gpu.uuid in abandoned_modes(root):
        message = f"a dead agent left {gpu} in exclusive compute mode"
        yield error("compute-mode", message, "Start an agent, or run `mps-agent reap`.")
    elif mode and not compute_mode_record(root, gpu.uuid).exists():
        message = f"{gpu} is not in the default compute mode, so it may shut processes out"
        cure = f"Unless that is meant, run `nvidia-smi -i {gpu.index} -c DEFAULT`."
        yield warning("compute-mode", message, cure)


def _driver_age(major: int, place: Place) -> Iterator[Finding]:
    if not driver_has_memory_limits(str(major)):
        message = f"driver {major} is older than CUDA 11.5, and has no memory limits"
        yield error("old-driver", message, "Use a newer driver.")
    elif major < 550:
        message = f"on driver {major}, any user can change the daemon's default limits"
        yield warning("open-defaults", message, "The agent repairs them; driver 550 prevents it.")
    if place == "host" and needs_shared_shm(str(major)):  # the chart sees to it for pods
        message = f"on driver {major}, a client in a container needs its server's /dev/shm"
        yield warning("shared-shm", message, "Use Docker's --ipc=host, or driver 580.")


def _programs() -> Iterator[Finding]:
    try:
        programs = find_programs()
        if not asyncio.run(multi_user_flag(programs)):
            message = "this MPS serves one uid at a time; other users' CUDA calls wait"
            yield warning("one-uid", message, "Run all clients as one uid, or use driver 555.")
    except AgentError as failure:
        yield error("programs", failure.cause, failure.cure)
    except OSError as failure:
        message = f"nvidia-cuda-mps-control does not run: {failure.strerror}"
        yield error("programs", message, "It needs glibc; in a container, use such an image.")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as failure:
        cure = "Install it; in a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES."
        yield error("libcuda", f"no MPS server can start: {failure}", cure)


def _surroundings(root: Path) -> Iterator[Finding]:
    try:
        check_location(GroupPaths(root, "gpu0"))
    except UsageError as failure:
        yield error("root", failure.cause, failure.cure)
    if os.readlink("/proc/self/ns/pid") != HOST_PID_NAMESPACE:
        message = "this is not the host's PID namespace, so clients cannot be told apart"
        yield warning("pid-namespace", message, "Use hostPID, or Docker's --pid=host.")
    if os.path.lexists(PIPE_MOUNTS[1]):
        message = f"{PIPE_MOUNTS[1]} exists, and NVIDIA's toolkit mounts it over our clients' own"
        yield warning("default-pipe", message, "Stop any daemon that uses it, and remove it.")


def _pod(root: Path, place: Place) -> Iterator[Finding]:
    maker = "the webhook" if place == "reservation" else "the chart's DaemonSet"
    cure = f"Delete the pod, and let {maker} make its successor."
    match = re.search(r"\nCapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    held = int(match[1], 16) if match else 0
    lacking = [name for name, bit in CAPABILITY_BITS.items() if not held >> bit & 1]
    if os.geteuid() != 0:
        lacking.insert(0, "uid 0")
    if lacking:
        yield error("privileges", f"the pod lacks {', '.join(lacking)}", cure)
    if f" {os.path.realpath(root)} " not in Path("/proc/self/mountinfo").read_text():
        yield error("host-path", f"{root} is not the node's, so no tenant can reach it", cure)


def _config(root: Path, path: Path | None, gpus: list[Gpu]) -> Iterator[Finding]:
    try:
        if path or os.path.lexists(DEFAULT_PATH):
            config = read_config(path or DEFAULT_PATH)
            flags = RunSettings(root=root)
            named = set(flags.over(config.defaults).gpus)
            chosen = [gpu for gpu in gpus if not named or named & {gpu.index, gpu.uuid}]
            config.desired(flags, [gpu for gpu in chosen if not gpu.blocker])
            every = (each for gpu in gpus for each in (gpu, *gpu.instances))
            there = {name for gpu in every for name in (gpu.index, gpu.uuid)}
            if gpus and (absent := {*named, *config.tables} - there):
                cause = f"the config names no present GPU: {absent.pop()}"
                raise UsageError(cause, "See `nvidia-smi -L`.")
    except UsageError as failure:
        yield error("config", failure.cause, failure.cure)


LOW_DISK_BYTES = 4 << 20


class ControlProcess(Struct, frozen=True):
    """A running `nvidia-cuda-mps-control`: a daemon or a front end."""

    pid: int
    pipe: str
    is_daemon: bool


def check_groups(root: Path, groups: Sequence[GroupPaths]) -> Iterator[Finding]:
    # Two looks, so that what a probe does in passing is not reported.
    first = _control_processes()
    queued = {paths.name: _log_backlog(paths) for paths in groups}
    time.sleep(0.3 if first else 0)
    processes = [each for each in _control_processes() if each in first]
    statuses = [read_status(paths) for paths in groups]
    for paths, status in zip(groups, statuses, strict=True):
        here = [each for each in processes if Path(each.pipe) in paths.daemon_directories]
        jammed = 0 < queued[paths.name] <= _log_backlog(paths)
        for finding in (*check_status(status), *_pipe(paths, status, here, jammed)):
            yield replace(finding, group=paths.name)
    for process in processes:
        if process.is_daemon and Path(process.pipe).parents[1:2] != (root.absolute(),):
            message = f"daemon {process.pid} on {process.pipe} is not this root's, nor its limits"
            cure = (
                f"If it is not meant to run: echo quit | {PIPE_VARIABLE}={process.pipe} {CONTROL}"
            )
            yield warning("foreign-daemon", message, cure)
    if not groups:
        yield warning("no-groups", f"no agent has run in {root}", "Start one, or check --root.")
    elif shutil.disk_usage(root).free < LOW_DISK_BYTES:
        yield error("disk-full", f"{root} is full, so status and logs are lost", "Free some space.")


def _pipe(
    paths: GroupPaths, status: GroupStatus, processes: Sequence[ControlProcess], jammed: bool
) -> Iterator[Finding]:
    restart = f"Run `mps-agent restart {paths.name}`."
    with contextlib.suppress(FileNotFoundError):
        if (mode := stat.S_IMODE(paths.pipe.lstat().st_mode)) != 0o755:
            message = f"{paths.pipe} has mode {mode:o}, so clients could miss or replace the daemon"
            yield error("pipe-mode", message, f"Run `chmod 755 {paths.pipe}`.")
    if any(each.is_daemon for each in processes) and not socket_inode(paths.control_socket):
        yield error("socket-gone", "the daemon runs, but new clients cannot reach it", restart)
    if jammed:
        yield error("log-jammed", "stray text in the log FIFO will hang the daemon", restart)
    for process in processes:
        # While the daemon hangs, the front end that waits is the agent's own.
        if not process.is_daemon and status.reason_code != Code.DAEMON_NOT_ANSWERING:
            message = f"{describe(process.pid)} holds the control pipe, so limits go unchecked"
            yield error("pipe-held", message, "End it, and use `mps-agent ctl` instead.")


def _control_processes() -> list[ControlProcess]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, IndexError):
            if os.path.basename((argv := process.cmdline())[0]) == CONTROL:
                pipe = process.environ().get(PIPE_VARIABLE, PIPE_MOUNTS[1])
                found.append(ControlProcess(process.pid, pipe, not {"-d", "-f"}.isdisjoint(argv)))
    return found


def _log_backlog(paths: GroupPaths) -> int:
    """Count the bytes that wait in the daemon's FIFO, without reading any."""
    size = array.array("i", [0])
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    for directory in paths.daemon_directories:
        with contextlib.suppress(OSError), open(os.open(directory / "log", flags), "rb") as fifo:
            fcntl.ioctl(fifo, termios.FIONREAD, size)
    return size[0]
