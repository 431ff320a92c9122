"""Installs the device plugin on the real kubelet, and runs its pods."""

import json

from tests.testbed.images import IMAGE
from tests.testbed.node import RESTRICTED
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually

VGPU = "mps-agent.io/vgpu"
T4 = "15360 7 0 Tesla T4"


def install(node, gpus, *settings):
    lines = (f"{uuid(index)} {kind}\n" for index, kind in enumerate(gpus))
    (node.driver / "nvml/gpus").write_text("".join(lines))
    own = "enabled=true", f"driverDir={node.driver}", "env.MPS_AGENT_HOLD_DOWN=1"
    node.helm("kai.enabled=false", *(f"devicePlugin.{each}" for each in own), *settings)
    node.add_restricted_namespace()


def offered(node, **wanted):
    def ours():
        found = node.allocatable().items()
        return {k.split("/")[1]: int(n) for k, n in found if "mps-agent" in k and n != "0"}

    eventually(lambda: ours() == wanted, ours, 120, 0.2)


def restricted_spec(node, units, resource=VGPU):
    """No variable, annotation or host path."""
    command = ["sh", "-c", "sleep infinity & sleep infinity & wait"]
    main = {"name": "main", "image": IMAGE, "command": command}
    main["resources"] = {"limits": {resource: units}}
    pod = {"spec": {"containers": [main], "terminationGracePeriodSeconds": 1}}
    return node.restricted(pod)["spec"]


def start(node, units, resource=VGPU):
    metadata = {"generateName": "tenant-", "namespace": RESTRICTED}
    node.running(
        pod := node.create({"metadata": metadata, "spec": restricted_spec(node, units, resource)})
    )
    return pod


def pods(node):
    return node.call("GET", f"/api/v1/namespaces/{RESTRICTED}/pods")["items"]


def clear(node):
    node.call("DELETE", f"/api/v1/namespaces/{RESTRICTED}/pods")
    eventually(lambda: not pods(node), timeout=120, pause=0.2)


def wait(node, group, condition):
    def status():
        return json.loads((node.root / group / "status.json").read_text())

    def story():
        return f"{status()}\n{node.logs(node.ours('device-plugin'), 'device-plugin')}"

    return eventually(lambda: condition(status()), story, 60, 0.1)
