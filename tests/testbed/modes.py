"""One way to install any Kubernetes mode on the real kubelet, and to run halves of its two T4s."""

import json
from uuid import uuid4

from tests.testbed import dra
from tests.testbed.cluster import reservation_pod
from tests.testbed.node import RESTRICTED, group_of, is_leaving
from tests.testbed.rollout import SECTIONS
from tests.testbed.waiting import eventually

MODES = "kai", *SECTIONS


class Mode:
    """With `simulated`, each pod is a client that has a server, and exits if it loses that."""

    def __init__(self, node, name, simulated=False):
        self.node, self.name, self._simulated = node, name, simulated
        self._reservations = []  # only under KAI
        node.offer_gpus(2)
        node.add_restricted_namespace()

    def helm(self, *settings, wait=True, **options):
        if section := SECTIONS.get(self.name):
            own = f"{section}.enabled=true", f"{section}.driverDir={self.node.driver}"
            settings = "kai.enabled=false", *own, *settings
        if self._simulated:
            own = "SIMULATE=1", "NO_START_SERVER=0"
            settings += tuple(f"{section or 'reservation'}.env.MPS_AGENT_{each}" for each in own)
        flags = *options.pop("flags", ()), *(["--wait", "--timeout=120s"] if wait else [])
        return self.node.helm(*settings, defaults=True, flags=flags, **options)

    def uninstall(self):
        node = self.node
        if self.name == "dra":  # its pods cannot end without it
            for namespace in ("default", RESTRICTED):
                node.kubectl("delete", "pods,resourceclaims", "--all", "-n", namespace)
        node.uninstall()

    def start(self, own_shm=None, namespace=RESTRICTED):
        """Run a pod with half of the fullest GPU that has room."""
        node = self.node
        pod = node.workload(namespace=namespace)
        if namespace == RESTRICTED:
            node.restricted(pod)
        main = pod["spec"]["containers"][0]
        if self._simulated:
            group = "${MPS_AGENT_GROUP:-gpu0}"
            main["command"] = ["sh", "-c", f"exec mps-agent simulate-client {group}"]
            main["volumeMounts"].append({"name": "root", "mountPath": "/run/mps-agent"})
            pod["spec"]["volumes"].append({"name": "root", "hostPath": {"path": "/run/mps-agent"}})
            pod["spec"]["hostPID"] = True
        if own_shm:
            shm = {"medium": "Memory", "sizeLimit": own_shm}
            pod["spec"]["volumes"].append({"name": "shm", "emptyDir": shm})
            main["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
        if self.name == "kai":
            pod["metadata"]["annotations"] = {"gpu-fraction": "0.5", "mps": "true"}
            node.place(pod, self._reservation_with_room())
        else:
            pod["spec"]["schedulerName"] = "default-scheduler"
            if self.name == "dra":
                claim = dra.make_claim(node, namespace, {"memory": "7423Mi"})
                dra.with_claim(pod, resourceClaimName=claim["metadata"]["name"])
            else:
                main["resources"] = {"limits": {"mps-agent.io/vgpu": 5}}
            node.create(pod)
        node.running(pod)
        return pod

    def start_beside(self, pod, **options):
        """Run another half on this pod's GPU. DRA's scheduler takes any GPU that has room."""
        group, elsewhere = self.group_of(pod)["name"], []
        while self.group_of(new := self.start(**options))["name"] != group:
            elsewhere.append(new)
            assert len(elsewhere) <= 2, "the other GPU has taken more than two halves"
        for each in elsewhere:
            self.end(each)
        return new

    def start_without_mps(self, beside):
        """Run such a pod on another's GPU, if the mode has such pods."""
        group = self.group_of(beside)["name"]
        for reservation in (pod for pod in self._reservations if group_of(pod) == group):
            self.node.place(self.node.workload(gpu_fraction="0.01"), reservation)

    def _reservation_with_room(self):
        def halves(reservation):
            path = f"/api/v1/pods?labelSelector=runai-gpu-group={group_of(reservation)}"
            pods = (pod for pod in self.node.call("GET", path)["items"] if not is_leaving(pod))
            return sum(pod["metadata"]["annotations"].get("gpu-fraction") == "0.5" for pod in pods)

        if with_room := [each for each in self._reservations if halves(each) < 2]:
            return max(with_room, key=halves)
        self._reservations.append(pod := self.node.create(reservation_pod(str(uuid4()))))
        self.node.annotated(pod, "ready", timeout=self.node.patience)
        return pod

    def end(self, pod):
        meta = pod["metadata"]
        self.node.kubectl("delete", "pod", "-n", meta["namespace"], meta["name"])

    def group_of(self, pod):
        def groups():
            found = (json.loads(path.read_text()) for path in self.node.root.glob("*/status.json"))
            return [each for each in found if pod["metadata"]["name"] in str(each["tenants"])]

        return self.until(groups)[0]

    def daemon_of(self, pod):
        return self.until(lambda: self.group_of(pod)["daemon_pid"])

    def until(self, condition):
        def story():
            return self.node.kubectl("get", "pods,events", "-A")[-6000:]

        return eventually(condition, story, self.node.patience, 0.2)
