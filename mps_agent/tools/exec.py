"""Works out what a client gets from a group, and becomes that client."""

import os
import signal
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from mps_agent.inject import ContainerEdits, needs_shared_shm
from mps_agent.linux import gpu_nodes
from mps_agent.linux.files import inode_of
from mps_agent.model.client_options import ClientOptions
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import least_threads, too_few_sms
from mps_agent.model.limits import (
    BOOKING_VARIABLE,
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
from mps_agent.model.status import GpuStatus, GroupStatus, State
from mps_agent.model.text import listing
from mps_agent.model.visibility import VISIBLE_VARIABLE, VisibleGpu, ordinals, own_share
from mps_agent.rundir.gate import gate_blocker, read_ceiling
from mps_agent.rundir.status import read_binding
from mps_agent.tools.polling import NotYet


class Ask(Struct, frozen=True):
    """What a job asks for. A `part` of the GPU gives the limits that `limits` lacks."""

    limits: LimitRequest = LimitRequest()
    part: Fraction | None = None
    options: ClientOptions = ClientOptions()
    uid: int | None = None  # the client's user, where that is known

    def on(self, gpu: GpuStatus) -> Limits:
        if not (total := gpu.memory_mib):
            return Limits(None, self.limits.thread_percentage)
        asked = self.limits.on(total)
        if part := self.part:
            rule = ThreadRule(least=least_threads(gpu.sms))
            asked = asked.filled_from(limits_of(part.numerator, part.denominator, total, rule))
        return asked


class Grant(Struct, frozen=True):
    """The share that a group would give a job now."""

    paths: GroupPaths
    gpu: GpuStatus
    share: Limits
    ask: Ask

    @property
    def booked_mib(self) -> int:
        """Only memory that was asked for is booked."""
        return self.ask.on(self.gpu).memory_mib or 0

    @property
    def edits(self) -> ContainerEdits:
        gpu, share, options = self.gpu, self.share, self.ask.options
        variables = share.variables()
        if gpu.whole_mib:
            if options.processes > 1:  # without a limit, the share that is divided is the whole GPU
                share = share.filled_from(Limits(gpu.memory_mib))
            variables = options.variables(share, gpu.whole_mib, least_threads(gpu.sms))
        shm = SHM_MOUNT if needs_shared_shm(gpu.driver_version) else None
        return ContainerEdits(variables, str(self.paths.pipe), shm, gpu.uuid)

    @property
    def warning(self) -> UsageError | None:
        return too_few_sms(self.share.thread_percentage, self.gpu.sms)


def admit(paths: GroupPaths, status: GroupStatus, ask: Ask, held: Limits) -> Grant:
    """Return a job's share, which is no more than the one that it holds, or refuse and say why."""
    asked = ask.on(status.gpu)
    if not held.covers(asked.filled_from(held)):
        raise AgentError(
            f"the caller already has a share ({held}), which `exec` does not raise",
            "Ask for no more, or start from a shell that has no CUDA_MPS_ variables.",
        )
    share = asked.filled_from(lowest([held, status.limits, status.wanted_limits]))
    refuse_tiny_share(share.memory_mib, "the share", "Ask for more, or have the limit raised.")
    if status.state is State.READY and not status.limits.covers(share):
        raise NotYet(
            f"{paths.name} allows each process {status.limits}, and this job asks for {share}",
            "Ask for less, or have `memory_limit` or `thread_percentage` raised.",
        )
    why: str | None = status.reason
    if status.gpu.uuid:
        why = gate_blocker(paths.pipe, share, for_tenant=False, uid=ask.uid)
    if not why and (ask.limits.memory or ask.part) and not status.gpu.memory_mib:
        why = "the size of its GPU is unknown"
    if why:
        cure = f"See `mps-agent status {paths.name}`."
        raise NotYet(f"{paths.name} cannot take this job now: {why}", cure)
    return Grant(paths, status.gpu, share, ask)


def group_on(root: Path, groups: Sequence[GroupStatus], minor: int) -> GroupStatus:
    """Return the group of the GPU that has this minor number."""
    found = [group for group in groups if group.gpu.minor == minor]
    if not found:
        raise UsageError(
            f"no group in {root} is known to have {gpu_nodes.node(minor)}",
            "Start or upgrade the agent, or name a group that `mps-agent status` shows.",
        )
    if instances := [group.name for group in found if group.gpu.card_uuid]:
        raise UsageError(
            f"{gpu_nodes.node(minor)} is in MIG mode", f"Name one of {listing(instances)}."
        )
    return min(found, key=lambda group: group.state is State.UNSUPERVISED)


class Caller:
    """Knows which of a root's GPUs this process was given, and its share of each."""

    def __init__(self, root: Path, groups: Sequence[GroupStatus], env: Mapping[str, str]) -> None:
        self._env = env
        self._nodes = gpu_nodes.gpu_nodes()
        needs_numbers = VISIBLE_VARIABLE in env or MEMORY_VARIABLE in env
        numbers = self._numbers(root, groups) if needs_numbers else {}
        self._devices = {
            g.name: VisibleGpu(numbers.get(g.name), g.gpu.uuid, g.gpu.name, g.gpu.card_uuid)
            for g in groups
            if g.gpu.uuid and self._may_open(g.gpu)
        }
        self._ordinals = ordinals(list(self._devices.values()), env)

    def was_given(self, group: GroupStatus) -> bool:
        return self._devices.get(group.name) in self._ordinals

    def share_of(self, paths: GroupPaths, group: GroupStatus) -> Limits:
        """Return the limits of its variables, and of another group that it is a client of.

        It refuses a GPU that the caller was not given, such as another Slurm job's.
        """
        if not group.gpu.uuid:
            return Limits()
        if not self._may_open(group.gpu):
            raise AgentError(
                f"this process may not open {gpu_nodes.node(group.gpu.minor or 0)}, the GPU of "
                f"{group.name}",
                "Choose the group of a GPU that was given to it, or check that file's permissions.",
            )
        if not self.was_given(group):
            raise AgentError(
                f"{VISIBLE_VARIABLE}={self._env.get(VISIBLE_VARIABLE)} leaves out the GPU of "
                f"{group.name}",
                "Name no group, to get one of the GPUs that it has, or unset it.",
            )
        device = self._devices[group.name]
        limits = [own_share(self._env, device, self._ordinals[device])]
        pipe = self._env.get(PIPE_VARIABLE)
        if pipe and inode_of(Path(pipe)) != inode_of(paths.pipe):
            limits.append(read_ceiling(Path(pipe)).limits)
        return lowest(limits)

    def _may_open(self, gpu: GpuStatus) -> bool:
        return gpu.minor is None or self._nodes.get(gpu.minor, True)

    def _numbers(self, root: Path, groups: Sequence[GroupStatus]) -> dict[str, int | None]:
        """Number the groups' cards as CUDA does, which skips those that it cannot open."""
        bindings = {group.name: read_binding(GroupPaths(root, group.name)) for group in groups}
        numbers = {name: each.index if each else None for name, each in bindings.items()}
        if all(self._nodes.values()):
            return numbers
        by_minor = {g.gpu.minor: n for g in groups if (n := numbers[g.name]) is not None}
        is_open = [minor for minor in self._nodes if self._nodes[minor]]
        is_open.sort(key=lambda minor: by_minor.get(minor, minor))
        return {g.name: is_open.index(g.gpu.minor) for g in groups if g.gpu.minor in is_open}


def opens_only_its_gpu(grant: Grant, hide_others: bool = False) -> bool:
    """Say whether this process can open no other GPU, after hiding the others if asked."""
    minor = grant.gpu.minor
    if grant.gpu.card_uuid:  # the card's other instances have the same device file
        if hide_others:
            raise UsageError("--hide-other-gpus cannot hide MIG instances", "Use --print-docker.")
        return False
    nodes = gpu_nodes.gpu_nodes()
    if minor is None or not nodes.get(minor):
        if hide_others:
            raise AgentError(
                f"the device file of {grant.paths.name}'s GPU is unknown or missing, so the others "
                "cannot be told from it",
                "Upgrade the agent, or check `ls /dev/nvidia*`.",
            )
        return False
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


def die_of_interrupts() -> None:
    """Let Ctrl-C kill this process, since only then does a shell end its loop too."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Run the command in this process, or raise an error with the exit status of a shell."""
    # An inherited entry for a GPU that the client cannot see would void all its limits.
    stale = MEMORY_VARIABLE, THREADS_VARIABLE, BOOKING_VARIABLE
    env = {name: value for name, value in os.environ.items() if name not in stale}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", list(command), {**env, **variables})
    except OSError as failure:
        error = AgentError(f"cannot run {command[0]}: {failure.strerror}.")
        error.exit_status = 127 if isinstance(failure, FileNotFoundError) else 126
        raise error from None
