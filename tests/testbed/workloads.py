"""Deployments that KAI places on the real kubelet, and the faults that they meet."""

import contextlib
import json

from tests.testbed.cluster import KAI
from tests.testbed.kai import LABEL
from tests.testbed.node import is_leaving
from tests.testbed.waiting import eventually


class Workloads:
    def __init__(self, node):
        self.node = node

    def deploy(self, name, replicas=1, ready_after=0, **annotations):
        """By default, each replica is an MPS pod with half of a GPU. None drops an annotation."""
        annotations = {"mps": "true", "gpu_fraction": "0.5"} | annotations
        pod = self.node.workload(**{key: text for key, text in annotations.items() if text})
        if ready_after:
            probe = {"exec": {"command": ["true"]}, "initialDelaySeconds": ready_after}
            pod["spec"]["containers"][0]["readinessProbe"] = probe | {"periodSeconds": 2}
        metadata = {"labels": {"app": name}, "annotations": pod["metadata"]["annotations"]}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
        spec["template"] = {"metadata": metadata, "spec": pod["spec"]}
        kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
        self.node.apply(kind | {"metadata": {"name": name}, "spec": spec})

    def pods(self, name):
        path = f"/api/v1/namespaces/default/pods?labelSelector=app={name}"
        return [pod for pod in self.node.call("GET", path)["items"] if not is_leaving(pod)]

    def ready(self, name):
        def is_ready(pod):
            conditions = pod["status"].get("conditions", ())
            return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

        return list(filter(is_ready, self.pods(name)))

    def running(self, name, number=1, other_than=()):
        """Wait for this many ready replicas, and return them."""

        def found():
            pods = [pod for pod in self.ready(name) if uid_of(pod) not in map(uid_of, other_than)]
            return len(pods) == number and pods

        return self.until(found)

    def reservations(self):
        pods = self.node.call("GET", f"/api/v1/namespaces/{KAI}/pods")["items"]
        return {pod["metadata"]["labels"][LABEL]: pod for pod in pods}

    def reservation_of(self, pod):
        return self.reservations()[pod["metadata"]["labels"][LABEL]]

    def gpu_of(self, pod):
        return self.reservation_of(pod)["metadata"]["annotations"]["run.ai/reserve_for_gpu_index"]

    def is_closed(self, pod):
        return "gpu-fraction" in self.reservation_of(pod)["metadata"]["annotations"]

    def xid(self, pod, number):
        index = int(self.gpu_of(pod).rpartition("-")[2], 16)
        with (self.node.driver / f"nvml/xids-{index}").open("a") as file:
            file.write(f"{number}\n")

    @contextlib.contextmanager
    def without_the_webhook(self):
        """As before the install."""
        kind = "mutatingwebhookconfigurations"
        saved = json.loads(self.node.kubectl("get", kind, "0-mps-agent", "-o", "json"))
        path = f"/apis/admissionregistration.k8s.io/v1/{kind}/0-mps-agent"
        self.node.call("PATCH", path, {"webhooks": []})
        try:
            yield
        finally:
            self.node.call("PATCH", path, {"webhooks": saved["webhooks"]})

    def clear(self):
        self.node.kubectl("delete", "deployments,jobs,poddisruptionbudgets", "--all")
        self.node.kubectl("delete", "pods", "--all", "--wait=false")
        self.until(lambda: not self.reservations())
        for path in self.node.driver.glob("nvml/xids-*"):
            path.unlink()

    def until(self, condition):
        def story():
            pods = self.node.kubectl("get", "pods", "-A", "-L", LABEL)
            events = self.node.kubectl("get", "events", "-A", "--sort-by=.lastTimestamp")
            return f"{pods}\n{events[-6000:]}"

        return eventually(condition, story, 2 * self.node.patience, 0.2)


def uid_of(pod):
    return pod["metadata"]["uid"]
