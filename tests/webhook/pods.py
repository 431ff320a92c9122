"""Pods and reservations for the admission tests, and what the API server says of them."""

from pathlib import Path
from uuid import uuid4

import yaml

from tests.testbed.cluster import Refused, reservation_pod, tenant_pod

LABEL = "runai-gpu-group"
CHART_SETTINGS = ("nodeSelector.pool=canary",)


def dry_run(api, pod):
    return api.call(
        "POST", f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?dryRun=All", pod
    )


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Refused as error:
        return str(error)
    return ""


def mps_pod(**options):
    return tenant_pod(**{"mps": "true", "gpu_fraction": "0.5", **options})


def reserved(api, state="ready", node="node1", **more):
    pod = api.create(reservation_pod(group := str(uuid4()), node=node))
    if node == "node1":
        said = {"state": state, "reason": "no driver", "gpu-memory-mib": "15360"} | more
        said["takes-work"] = str(state != "down").lower()
        api.patch(pod, annotations={f"mps-agent.io/{key}": text for key, text in said.items()})
    return group


FORGED = {
    "mps-agent.io/group": "other",
    "mps-agent.io/pinned-memory": "0=15360M",
    "mps-agent.io/thread-percentage": "100",
    "mps-agent.io/hami-memory": "99g",
}


def stamps(pod):
    return [pod["metadata"]["annotations"].get(key) for key in FORGED]


KAI_PODS = {
    pod["metadata"]["name"]: pod
    for pod in yaml.safe_load_all(
        Path(__file__).parent.joinpath("inputs/kai-pods.yaml").read_text()
    )
}
REQUEST = "nvidia.com/container.main.gpu-memory.request"
LIMIT = "nvidia.com/container.main.gpu-memory.limit"
PORTION = "kai.scheduler/container.main.gpu-memory.portion.limit"


def kai_pod(name, namespace="default", **more):
    given = KAI_PODS[name]
    return tenant_pod(namespace, given["spec"], **given["metadata"]["annotations"], **more)
