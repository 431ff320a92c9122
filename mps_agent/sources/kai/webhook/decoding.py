"""Reads an admission review, and refuses one that is malformed or too intricate.

Whatever the pure functions edit is checked here, so that an exception in them is a bug of ours.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from mps_agent.k8s.pod import Pod, drop_nulls
from mps_agent.sources.kai.webhook.patch import PodPatch

# Parsed, each object or list can take 400 bytes. Those in strings count too, which is simpler.
MAX_BRACKETS = 160_000
MAX_CONTAINERS = 20_000  # each takes three times that, however empty it is


class BadReview(Exception):
    """The review cannot be answered, and gets this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class AdmissionRequest(Struct, frozen=True, rename="camel"):
    """The API's AdmissionRequest, with its pods not parsed yet."""

    uid: Annotated[str, Meta(max_length=253)]
    operation: str
    namespace: str = ""
    dry_run: bool = False
    object: Raw = Raw(b"null")
    old_object: Raw = Raw(b"null")


class _Review(Struct):
    request: AdmissionRequest


class _Named(Struct, rename="camel"):
    name: str = ""
    value: str = ""
    value_from: dict[str, Any] | None = None


class _Resources(Struct):
    limits: dict[str, Any] = {}


class _Container(Struct):
    env: tuple[_Named, ...] = ()
    resources: _Resources | None = None


class _EditedSpec(Struct, rename="camel"):
    containers: Annotated[tuple[_Container, ...], Meta(max_length=MAX_CONTAINERS)] = ()
    init_containers: Annotated[tuple[_Container, ...], Meta(max_length=MAX_CONTAINERS)] = ()
    image_pull_secrets: tuple[_Named, ...] = ()
    node_selector: dict[str, str] = {}


class _EditedFields(Struct):
    """The fields that the webhook edits, beyond those that `Pod` checks."""

    spec: _EditedSpec | None = None


def read_request(body: bytes) -> AdmissionRequest:
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        message = (
            f"the review has over {MAX_BRACKETS} brackets. Move the pod's data to a ConfigMap."
        )
        raise BadReview(413, message)
    try:
        return msgspec.json.decode(body, type=_Review).request
    except (ValueError, RecursionError) as error:
        raise _malformed(error) from None


def read_pods(request: AdmissionRequest) -> tuple[PodPatch, Pod]:
    """Return a patch for the request's pod, and the pod as it was before."""
    try:
        document = _document(request.object)
        msgspec.convert(document, _EditedFields)
        old = msgspec.convert(_document(request.old_object), Pod)
        pod = msgspec.convert(document, Pod)
    except (ValueError, RecursionError) as error:
        raise _malformed(error) from None
    if request.namespace:  # a new pod need not name it
        pod = replace(pod, metadata=replace(pod.metadata, namespace=request.namespace))
    return PodPatch(document, pod), old


def _document(raw: Raw) -> dict[str, Any]:
    return drop_nulls(msgspec.json.decode(raw, type=dict[str, Any] | None) or {})


def _malformed(error: Exception) -> BadReview:
    return BadReview(400, f"this is not an AdmissionReview of a pod: {error}")
