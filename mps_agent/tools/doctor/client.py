"""Works out, as libcuda would, whether CUDA here is limited and to what."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
from msgspec import Struct

from mps_agent.inject import needs_shared_shm
from mps_agent.linux.files import inode_of, is_listening
from mps_agent.linux.procfs import uid_of
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE, Limits, lowest
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.status import driver_major
from mps_agent.rundir.gate import Ceiling, read_ceiling
from mps_agent.tools.doctor.findings import Finding, error, warning


class ProcessView(Struct, frozen=True):
    """The world as one process sees it."""

    env: Mapping[str, str]
    root: Path
    uid: int | None
    libcuda: str | None = None  # its version

    @classmethod
    def of(cls, pid: int | None) -> "ProcessView":
        if pid is None:
            with contextlib.suppress(OSError):  # loading it finds the one that CUDA here would use
                ctypes.CDLL("libcuda.so.1")
            return cls(os.environ, Path("/"), os.geteuid(), _loaded_libcuda(psutil.Process()))
        try:
            process = psutil.Process(pid)
            return cls(
                process.environ(), Path(f"/proc/{pid}/root"), uid_of(pid), _loaded_libcuda(process)
            )
        except psutil.NoSuchProcess:
            raise UsageError(f"there is no process {pid}.") from None
        except psutil.AccessDenied:
            raise AgentError(f"process {pid} is another user's", "Use sudo, on its host.") from None

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")


def _loaded_libcuda(process: psutil.Process) -> str | None:
    names = " ".join(each.path for each in process.memory_maps())
    match = re.search(r"/libcuda\.so\.([0-9]{3,4}\.[0-9.]+)", names)
    return match[1] if match else None


def check(view: ProcessView) -> tuple[Limits | None, list[Finding]]:
    name = view.env.get(PIPE_VARIABLE) or PIPE_MOUNTS[1]
    if not is_listening(view.path(name) / "control"):
        return None, [_unreachable(view.path(name), name)]
    ceiling = read_ceiling(view.path(name))
    own, findings = _own_limits(view.env)
    limits = lowest([own, ceiling.limits])
    if not ceiling.open:
        message = f"a daemon listens, but no agent vouches for its limits: {ceiling.reason}"
        findings.append(error("no-ceiling", message, "Run `mps-agent doctor` on the node."))
    elif limits.normal() != own.filled_from(limits).normal():
        message = f"its variables ask for {own}, above the ceiling of {ceiling.limits}"
        findings.append(warning("above-ceiling", message, "Ask for less, or raise the limits."))
    if limits.memory_mib is None:
        cure = f"Set {MEMORY_VARIABLE}, as `mps-agent exec --memory-limit` does."
        findings.append(warning("no-limit", "it can take all of the GPU's memory", cure))
    return limits, [*findings, *_surroundings(view, name, ceiling)]


def _unreachable(pipe: Path, name: str) -> Finding:
    try:
        (pipe / "control").lstat()
    except PermissionError:
        cure = "Make it and its parents searchable by all; under SELinux, label it."
        return error("pipe-closed", f"this user may not reach {name}", cure)
    except OSError:
        if os.path.isdir(pipe) and pipe.stat().st_nlink == 0:
            message = f"{name} was deleted on the node"
            return error("pipe-deleted", message, "Restart the container.")
    cure = f"Check {PIPE_VARIABLE} and `mps-agent status`, or start through `mps-agent exec`."
    return error("no-daemon", f"no daemon listens in {name}", cure)


def _own_limits(env: Mapping[str, str]) -> tuple[Limits, list[Finding]]:
    memory = env.get(MEMORY_VARIABLE)
    threads = env.get(THREADS_VARIABLE)
    findings = []
    if memory and (by_uuid := re.fullmatch(r"(GPU-[^,=]+)(=[^,]*)", memory)):
        visible = env.get("CUDA_VISIBLE_DEVICES", "")
        if visible.startswith("GPU-") and (
            visible.startswith(by_uuid[1]) or by_uuid[1].startswith(visible)
        ):  # either may be shortened
            memory = f"0{by_uuid[2]}"
        else:
            message = f"{MEMORY_VARIABLE} names a UUID, and another GPU's can void every limit"
            findings.append(warning("unseen-gpu", message, "Name device 0 instead: 0=2048M."))
            memory = None
    if memory and re.search(r"(^|,) *[1-9][0-9]*=|,", memory):
        message = f"{MEMORY_VARIABLE} names a GPU that MPS hides, which can void every limit"
        findings.append(error("unseen-gpu", message, "Give one entry, for device 0: 0=2048M."))
        memory = None
    parts = []
    for values in ((memory, None), (None, threads)):
        try:
            parts.append(Limits.from_variables(*values))
        except UsageError as failure:
            cure = "CUDA misreads or ignores it. Let `mps-agent exec` set it."
            findings.append(error("bad-variable", failure.cause, cure))
    return lowest(parts), findings


def _surroundings(view: ProcessView, name: str, ceiling: Ceiling) -> Iterator[Finding]:
    visible = view.env.get("CUDA_VISIBLE_DEVICES", "0")
    if not re.fullmatch(r"0|(GPU|MIG)-[^,]+", visible):
        message = f"CUDA_VISIBLE_DEVICES is {visible!r}, but a group has one GPU, which is device 0"
        yield error("visible-devices", message, "Give the GPU's UUID, or unset it.")
    if needs_shared_shm(ceiling.driver_version) and inode_of(view.path("/dev/shm")) != ceiling.shm:
        message = f"driver {ceiling.driver_version} needs the server's /dev/shm, and this is not it"
        cure = 'Use --ipc=host, or the annotation mps-agent.io/shared-shm: "true".'
        yield error("shared-shm", message, cure)
    if (driver_major(view.libcuda) or 0) > (driver_major(ceiling.driver_version) or math.inf):
        message = (
            f"its libcuda is {view.libcuda}, but the driver and its MPS server are "
            f"{ceiling.driver_version}, so CUDA may fail or hang"
        )
        cure = "Remove /usr/local/cuda/compat from the image, or upgrade the node's driver."
        yield warning("newer-libcuda", message, cure)
    if ceiling.busy_uid not in (None, view.uid):
        message = f"CUDA calls would wait until the clients of uid {ceiling.busy_uid} have left"
        yield error("uid-waiting", message, "Run as that uid, or use driver 555.")
    if inode_of(view.path(PIPE_MOUNTS[1])) != inode_of(view.path(name)):
        message = "a child process with a cleared environment would run without limits"
        cure = f"In a container, mount the pipe at {PIPE_MOUNTS[1]} too."
        yield warning("cleared-environment", message, f"{cure} On a host, use exclusive mode.")
    if view.uid == 0:
        message = "root can change the daemon's limits, or end it"
        yield warning("root-client", message, "Run as another user.")
