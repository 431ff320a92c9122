"""This module declares the annotations by which `kubectl mps` sends a request to a pod.

`tenancy/remote_requests.py` explains the exchange.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from mps_agent.k8s.api import Api
from mps_agent.k8s.pod import Pod

T = TypeVar("T")


LEASE = 10.0  # a request that is not renewed for this long is called off


class PodRequest(Struct, frozen=True):
    """This is the sender's annotation. `request` is a message as on `agent.sock`."""

    id: str
    request: dict[str, object]
    token: str = ""
    renewals: int = 0


class PodAnswer(Struct, frozen=True):
    """This is the agent's annotation: its token, its progress, and at last the outcome."""

    id: str
    token: str = ""
    message: str = ""
    exit_status: int | None = None
    sequence: int = 0  # so that the same message again is a sign of life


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
