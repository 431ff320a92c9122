"""This module hands out what a client needs to join a group, while joining would work."""

import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path

from mps_agent.inject.edits import ContainerEdits, needs_shared_shm
from mps_agent.linux import gpu_nodes
from mps_agent.linux.files import inode_of
from mps_agent.model.client_options import ClientOptions
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import least_threads, too_few_sms
from mps_agent.model.limits import (
    MEMORY_VARIABLE,
    PIPE_VARIABLE,
    THREADS_VARIABLE,
    LimitRequest,
    Limits,
    ThreadRule,
    lowest,
    refuse_tiny_share,
)
from mps_agent.model.limits import share as limits_of
from mps_agent.model.paths import SHM_MOUNT, GroupPaths
from mps_agent.model.status import State
from mps_agent.model.text import listing
from mps_agent.rundir.gate import gate_blocker, read_ceiling
from mps_agent.rundir.status import read_all, read_status
from mps_agent.tools.polling import NotYet


def group_on(root: Path, minor: int) -> str:
    """Name the group of the GPU that has this minor number."""
    groups = [group for group in read_all(root) if group.gpu.minor == minor]
    if not groups:
        raise UsageError(
            f"no group in {root} is known to have {gpu_nodes.node(minor)}",
            "Start or upgrade the agent, or name a group that `mps-agent status` shows.",
        )
    if instances := [group.name for group in groups if group.gpu.card_uuid]:
        raise UsageError(
            f"{gpu_nodes.node(minor)} is in MIG mode", f"Name one of {listing(instances)}."
        )
    return min(groups, key=lambda group: group.state is State.UNSUPERVISED).name


def admit(
    paths: GroupPaths,
    request: LimitRequest,
    env: Mapping[str, str],
    warn: Callable[[str], None],
    part: Fraction | None = None,
    processes: int = 1,
    uid: int | None = None,
) -> ContainerEdits:
    """Return the edits for a client with this share, or refuse with the reason.

    `env` is the caller's environment. The client gets no more than a share that is in it.
    A `part` of the GPU gives the limits that the request leaves out. `uid` is the client's user,
    where that is known.
    """
    status = read_status(paths)
    total = status.gpu.memory_mib
    asked = request.on(total) if total else Limits(None, request.thread_percentage)
    if part and total:
        rule = ThreadRule(least=least_threads(status.gpu.sms))
        asked = asked.filled_from(limits_of(part.numerator, part.denominator, total, rule))
    held = _held_share(paths, env)
    if not held.covers(asked.filled_from(held)):
        raise AgentError(
            f"the caller already has a share ({held}), which `exec` does not raise",
            "Ask for no more, or start from a shell that has no CUDA_MPS_ variables.",
        )
    share = asked.filled_from(lowest([held, status.limits, status.wanted_limits]))
    refuse_tiny_share(share.memory_mib, "the share", "Ask for more, or have the limit raised.")
    why: str | None = status.reason
    if status.gpu.uuid:
        why = gate_blocker(paths.pipe, share, for_tenant=False, uid=uid)
    if not why and (request.memory or part) and not total:
        why = "the size of its GPU is unknown"
    if why:
        raise NotYet(
            f"{paths.name} takes no such client now: {why}", f"See `mps-agent status {paths.name}`."
        )
    if few := too_few_sms(share.thread_percentage, status.gpu.sms):
        warn(str(few))
    shm = SHM_MOUNT if needs_shared_shm(status.gpu.driver_version) else None
    variables = share.variables()
    if total:
        if processes > 1:  # without a limit, the share that is divided is the whole GPU
            share = share.filled_from(Limits(total))
        options = ClientOptions(processes)
        variables = options.variables(
            share, total + status.gpu.headroom_mib, least_threads(status.gpu.sms)
        )
    return ContainerEdits(variables, str(paths.pipe), shm, status.gpu.uuid)


def _held_share(paths: GroupPaths, env: Mapping[str, str]) -> Limits:
    """Return the limits of the caller's variables, and of another group that it is a client of."""
    entries = (env.get(MEMORY_VARIABLE) or "").split(",")
    try:
        # Which GPU an entry meant cannot be told here, so the smallest counts.
        limits = [
            Limits.from_variables(f"0={entry.rpartition('=')[2].strip()}", None)
            for entry in filter(None, entries)
        ]
        limits.append(Limits.from_variables(None, env.get(THREADS_VARIABLE) or None))
    except UsageError as error:
        raise UsageError(
            f"the caller's share is unclear: {error.cause}", "Correct or unset it."
        ) from None
    pipe = env.get(PIPE_VARIABLE)
    if pipe and inode_of(Path(pipe)) != inode_of(paths.pipe):
        limits.append(read_ceiling(Path(pipe)).limits)
    return lowest(limits)


def opens_only_its_gpu(paths: GroupPaths, hide_others: bool) -> bool:
    """Say whether this process can open the group's GPU and no other, after hiding them if asked.

    It refuses a GPU that is closed to this process, such as another Slurm job's.
    """
    gpu = read_status(paths).gpu
    minor = gpu.minor
    if gpu.card_uuid:  # the card's other instances have the same device file
        if hide_others:
            raise UsageError("--hide-other-gpus cannot hide MIG instances", "Use --print-docker.")
        return False
    nodes = gpu_nodes.gpu_nodes()
    if minor is None or minor not in nodes:
        if hide_others:
            raise AgentError(
                f"the device file of {paths.name}'s GPU is unknown or missing, so the others "
                "cannot be told from it",
                "Upgrade the agent, or check `ls /dev/nvidia*`.",
            )
        return False
    if not nodes[minor]:
        raise AgentError(
            f"this process may not open {gpu_nodes.node(minor)}, the GPU of {paths.name}",
            "Choose the group of a GPU that was given to it, or check that file's permissions.",
        )
    others = [other for other, is_open in nodes.items() if is_open and other != minor]
    if others and hide_others:
        try:
            gpu_nodes.hide(others)
        except OSError as error:
            raise AgentError(
                f"cannot hide the other GPUs: {error.strerror}",
                "That takes root or user namespaces. Use --print-docker or a device cgroup "
                "instead.",
            ) from None
        return True
    return not others


def client_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment for a command that gets these variables."""
    # An inherited entry for a GPU that the client cannot see would void all its limits.
    kept = {k: v for k, v in os.environ.items() if k not in (MEMORY_VARIABLE, THREADS_VARIABLE)}
    return {**kept, **variables}


def cannot_run(program: str, failure: OSError) -> AgentError:
    """Return the error for a command that does not start, with the exit status of a shell."""
    error = AgentError(f"cannot run {program}: {failure.strerror}.")
    error.exit_status = 127 if isinstance(failure, FileNotFoundError) else 126
    return error
