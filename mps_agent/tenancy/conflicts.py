"""This module finds where a container's own variables and mounts collide with ours.

Under the device plugin the container's own win. Under DRA and KAI, ours do.
"""

import posixpath
from collections.abc import Iterator

from mps_agent.inject.edits import VISIBLE_DEVICES
from mps_agent.k8s.pod import Container
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE, Limits
from mps_agent.model.paths import PIPE_MOUNTS, SHM_MOUNT
from mps_agent.model.text import plain

LIMIT_VARIABLES = (MEMORY_VARIABLE, THREADS_VARIABLE)


def _own_variables(container: Container) -> dict[str, str]:
    """Return a container's variables. One that takes its value from elsewhere reads as empty."""
    return {variable.name: variable.value for variable in container.env}


def _mounts(container: Container, path: str) -> bool:
    own = (posixpath.normpath(f"/{m.mount_path.lstrip('/')}") for m in container.volume_mounts)
    return path in own


def has_own_shm(container: Container) -> bool:
    return _mounts(container, SHM_MOUNT)


def replaced_by_ours(container: Container, share: Limits, shares_shm: bool) -> tuple[str, ...]:
    """Name the container's own limits and /dev/shm that a CDI spec replaces."""
    own = _own_variables(container)
    variables = [name for name, ours in share.variables().items() if own.get(name, ours) != ours]
    return (*variables, *([SHM_MOUNT] if shares_shm and has_own_shm(container) else []))


def own_pipe(container: Container) -> UsageError | None:
    """Say what keeps a container of the device plugin from finding its daemon."""
    pipe = _own_variables(container).get(PIPE_VARIABLE, PIPE_MOUNTS[0])
    if posixpath.normpath(pipe) not in PIPE_MOUNTS:
        return UsageError(
            f"container {container.name} sets {PIPE_VARIABLE}, so it would find no daemon and run "
            "without limits",
            "Remove that variable.",
        )
    if _mounts(container, posixpath.normpath(pipe)):
        return UsageError(
            f"container {container.name} has a volume at {pipe}, so it would find no daemon and "
            "run without limits",
            "Remove that mount.",
        )
    return None


def overrides(container: Container, share: Limits, gpu_uuid: str) -> Iterator[UsageError]:
    """Yield the settings by which a container of the device plugin defeats its share."""
    if problem := own_pipe(container):
        yield problem
    own = _own_variables(container)
    if own.get(VISIBLE_DEVICES, gpu_uuid) != gpu_uuid:
        yield UsageError(
            f"container {container.name} sets {VISIBLE_DEVICES}, so it may get another GPU than "
            "the one that its daemon serves",
            "Remove that variable.",
        )
    for name in LIMIT_VARIABLES:
        if own.get(name) and not _is_within(name, own[name], share):
            yield UsageError(
                f"container {container.name} sets {name} to {plain(own[name], 40)}, which does not "
                f"keep it within its share of {share}",
                "Lower that variable, or remove it.",
            )


def _is_within(name: str, text: str, share: Limits) -> bool:
    try:
        given = {name: text}
        own = Limits.from_variables(given.get(MEMORY_VARIABLE), given.get(THREADS_VARIABLE))
    except UsageError:
        return False
    return share.covers(own.filled_from(share))
