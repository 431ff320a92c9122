"""This target gives admission reviews to the webhook, in front of a pretended API server."""

import asyncio
import base64
import re

import jsonpatch
import msgspec

from mps_agent.k8s.api import Page
from mps_agent.k8s.pod import Pod
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai import names
from mps_agent.sources.kai.webhook.decoding import BadReview, read_request
from mps_agent.sources.kai.webhook.review import REQUIRED_PATH, Reviewer
from tests.testbed.cluster import reservation_pod, tenant_pod

TOTAL = 15360
_RESERVATION = reservation_pod("g", name="reservation")


class Api:
    """This server has one reservation, of group `g`, and takes any Event."""

    def __init__(self):
        annotations = {names.GPU_MEMORY: str(TOTAL), names.VERSION: "1", names.STATE: "down"}
        pod = admitted(_RESERVATION)
        pod["metadata"] = pod["metadata"] | {"annotations": annotations}
        self._reservation = msgspec.convert(pod, Pod)

    async def list_pods(self, path, **query):
        found = [self._reservation] if query["labelSelector"].endswith("=g") else []
        return msgspec.convert({"metadata": {}, "items": found}, Page[Pod])

    async def get_pod(self, namespace, name):
        return self._reservation

    async def call(self, *request, **options):
        return Pod()


def answer(body, api, required=False):
    reviewer = Reviewer(WebhookSettings(image="agent:1", hami=True, thread_factor=1.5), api)
    request = read_request(body)
    answered = asyncio.run(reviewer.answer(request, REQUIRED_PATH if required else "/mutate"))
    response = msgspec.json.decode(msgspec.json.encode(answered))["response"]
    assert response["uid"] == request.uid
    return request, response


def patched(request, response):
    operations = msgspec.json.decode(base64.b64decode(response.get("patch", "")) or b"[]")
    return jsonpatch.apply_patch(msgspec.json.decode(request.object) or {}, operations)


def review(pod, old=None):
    operation, namespace = "UPDATE" if old else "CREATE", pod["metadata"]["namespace"]
    request = {"uid": "u", "operation": operation, "namespace": namespace, "object": pod}
    return msgspec.json.encode({"request": request | {"oldObject": old}})


def admitted(pod):
    return patched(*answer(review(pod), None))


def check(data):
    required = len(data) % 2 == 0
    try:
        request, response = answer(data, API, required)
    except BadReview:
        return
    assert all(text.isprintable() for text in response.get("warnings", []))
    if not response["allowed"]:
        assert response["status"]["message"].isprintable() and "patch" not in response
        return
    pod = patched(request, response)
    if request.operation == "CREATE":
        # The API server calls again after other webhooks, and nothing may change then.
        again = msgspec.structs.replace(request, object=msgspec.Raw(msgspec.json.encode(pod)))
        _, second = answer(msgspec.json.encode({"request": again}), API, required)
        assert second["allowed"] and "patch" not in second
    elif "patch" in response:
        stamps = msgspec.convert(pod["metadata"].get("annotations") or {}, dict[str, str | None])
        if memory := stamps.get(names.MEMORY_STAMP):
            assert 1 <= int(re.fullmatch("0=([0-9]+)M", memory)[1]) <= TOTAL
            assert 1 <= int(stamps.get(names.THREADS_STAMP) or 100) <= 100
            assert stamps[names.GROUP_STAMP] == "g"


def _tenant(spec=None, **annotations):
    pod = tenant_pod(spec=spec, **annotations)
    pod["metadata"]["name"] = "tenant"  # not a random one, so that a seed replays
    return pod


def _labelling(pod):
    old = admitted(pod)
    return review(old | {"metadata": old["metadata"] | {"labels": {"runai-gpu-group": "g"}}}, old)


_BUSY = {
    "name": "main",
    "env": [{"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/x"}, {"name": "GPU_MEMORY_LIMIT"}],
    "volumeMounts": [{"name": "own", "mountPath": "/dev/shm"}, {"name": "mps-agent"}],
    "securityContext": {"runAsUser": 7},
    "resources": {"limits": {"cpu": "100m"}},
}
_GATE = {
    "name": names.WAIT_CONTAINER,
    "restartPolicy": "Always",
    "securityContext": {"runAsUser": 0},
}
_REQUEST = names.CONTAINER_REQUEST.format("main")
_LIMIT = names.CONTAINER_LIMIT.format("main")
_PORTION = names.CONTAINER_FRACTION_LIMIT.format("main")
_TENANTS = [
    _tenant(mps="true", gpu_fraction="0.5"),
    _tenant({"containers": [_BUSY], "initContainers": [_GATE]}, mps="true", gpu_memory="2000"),
    _tenant({"containers": [_BUSY]}, gpu_fraction="0.25", gpu_fraction_num_devices="1"),
    _tenant(
        {"initContainers": [{"name": "first"}], "volumes": [{"name": "mps-agent"}]},
        mps="true",
        gpu_fraction="1e-2",
        gpu_fraction_container_name="first",
    ),
    _tenant(mps="true", **{_REQUEST: "3Gi", _LIMIT: "7.5e9"}),
    _tenant(gpu_memory="4096", **{_REQUEST: "4Gi", names.MEMORY_LIMIT: "6G", _LIMIT: "6G"}),
    _tenant(mps="true", gpu_fraction=".25", **{names.FRACTION_LIMIT: "0.75", _PORTION: "0.75"}),
]
API = Api()
SEEDS = [
    *map(review, [*_TENANTS, _RESERVATION, admitted(_RESERVATION)]),
    *map(_labelling, _TENANTS),
]
FOUND = []
