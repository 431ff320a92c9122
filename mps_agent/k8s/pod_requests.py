"""The two annotations by which `kubectl mps` asks an agent to restart, stop or start a group.

An annotation outlasts its sender and the agent process. So a request names the daemon that it is
about and has a deadline, and one that is left behind cancels itself. The agent answers before it
acts, in a write that fails if the pod has changed, so it never begins a withdrawn request.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from mps_agent.k8s.api import Api
from mps_agent.k8s.pod import Pod
from mps_agent.model.status import Timestamp

T = TypeVar("T")


class PodRequest(Struct, frozen=True):
    id: str
    request: dict[str, object]  # as on `agent.sock`
    deadline: Timestamp
    daemon: int | None = None  # the pid of the daemon to restart, if the sender could see it


class PodAnswer(Struct, frozen=True):
    """The agent's progress, and with `exit_status` the outcome."""

    id: str
    message: str = ""
    exit_status: int | None = None


def read_annotation(pod: Pod | None, key: str, shape: type[T]) -> T | None:
    """Decode an annotation. One that is malformed counts as absent."""
    try:
        return msgspec.json.decode(pod.metadata.annotations[key], type=shape) if pod else None
    except (KeyError, ValueError, RecursionError):
        return None


async def write_annotation(
    api: Api, pod: Pod, key: str, value: object, if_unchanged: bool = False
) -> Pod:
    """Encode an annotation, or with None remove it."""
    text = None if value is None else msgspec.json.encode(value).decode()
    return await api.annotate(pod.metadata, {key: text}, if_unchanged)
