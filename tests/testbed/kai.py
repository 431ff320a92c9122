"""KAI's scheduler and binder for one node, as far as they choose GPUs and keep reservations.

As the real ones do, they pick the fullest group that has room, dead or alive, and remember no
failure. They know no queues, priorities or gangs, and no pod with several GPUs.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict
from uuid import uuid4

from tests.testbed.cluster import KAI, Refused, define_kind, reservation_pod
from tests.testbed.node import is_leaving
from tests.testbed.rig import uuid

LABEL = "runai-gpu-group"
GPU = "run.ai/reserve_for_gpu_index"
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
GPU_MIB = 15300  # KAI rounds the label down to hundreds
API = "scheduling.run.ai/v1alpha2"


def define_bind_requests(cluster):
    define_kind(cluster, "BindRequest", *API.split("/"), "Namespaced")


@contextlib.contextmanager
def bind_request(cluster, pod, group):
    """The scheduler's word to the binder, which lasts for one attempt."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    path = f"/apis/{API}/namespaces/{namespace}/bindrequests"
    request = {"apiVersion": API, "kind": "BindRequest", "metadata": {"name": name}}
    cluster.call("POST", path, request | {"spec": {"selectedGPUGroups": [group]}})
    try:
        yield
    finally:
        cluster.call("DELETE", f"{path}/{name}")


def _asks_mib(pod):
    annotations = pod["metadata"].get("annotations", {})
    fraction = float(annotations.get("gpu-fraction", 0))
    return int(annotations.get("gpu-memory", fraction * GPU_MIB))


def _is_active(pod):
    return pod["status"]["phase"] in ("Pending", "Running")


def play_kais_own_program(node):
    """Have each running reservation without mps-agent name its GPU, as KAI's program does."""
    for pod in node.call("GET", f"/api/v1/namespaces/{KAI}/pods")["items"]:
        is_plain = "command" not in pod["spec"]["containers"][0]
        is_due = GPU not in pod["metadata"].get("annotations", {})
        if is_plain and is_due and pod["status"]["phase"] == "Running":
            given = json.loads(node.run("cat", CHECKPOINT))["Data"]["PodDeviceEntries"]
            (own,) = (each for each in given if each["PodUID"] == pod["metadata"]["uid"])
            ((index,),) = own["DeviceIDs"].values()
            node.patch(pod, annotations={GPU: uuid(int(index))})


class Kai:
    def __init__(self, node):
        self._node = node
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        define_bind_requests(node)
        node.kubectl("label", "--overwrite", "node", "node1", "nvidia.com/gpu.memory=15360")
        self._thread.start()

    def close(self):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        while not self._stopping.wait(0.5):
            with contextlib.suppress(Refused):  # a pod has gone meanwhile
                self._delete_unused_reservations()
                for pod in filter(self._waits, self._pods()):
                    if group := self._choose(pod):
                        with contextlib.suppress(Refused), bind_request(self._node, pod, group):
                            self._bind(pod, group)
                        self._delete_unused_reservations()

    def _pods(self, query=""):
        return self._node.call("GET", f"/api/v1/pods?{query}")["items"]

    @staticmethod
    def _waits(pod):
        spec = pod["spec"]
        is_ours = spec["schedulerName"] == "kai-scheduler" and _asks_mib(pod)
        return is_ours and "nodeName" not in spec and not is_leaving(pod)

    def _groups(self):
        """Return each group's reservation, in whatever phase, and its active other pods."""
        reservations, holders = {}, defaultdict(list)
        for pod in self._pods(f"labelSelector={LABEL}"):
            if pod["metadata"]["namespace"] == KAI:
                reservations[pod["metadata"]["labels"][LABEL]] = pod
            elif _is_active(pod):
                holders[pod["metadata"]["labels"][LABEL]].append(pod)
        return reservations, holders

    def _choose(self, pod):
        """Any active pod with a group's label and a fraction counts, even a reservation."""
        reservations, counted = self._groups()
        for group, reservation in reservations.items():
            if _is_active(reservation) and _asks_mib(reservation):
                counted[group].append(reservation)
        used = {group: sum(map(_asks_mib, pods)) for group, pods in counted.items()}
        fitting = [
            group
            for group, pods in counted.items()
            if used[group] + _asks_mib(pod) <= GPU_MIB and not all(map(is_leaving, pods))
        ]
        if fitting:
            return max(fitting, key=used.get)
        offered = self._node.call("GET", "/api/v1/nodes/node1")["status"]["allocatable"]
        return str(uuid4()) if len(used) < int(offered["nvidia.com/gpu"]) else None

    def _bind(self, pod, group):
        node = self._node
        reservations, holders = self._groups()
        for lost in holders.keys() - reservations.keys():
            for each in holders[lost]:
                if each["status"]["phase"] == "Running":
                    node.call("DELETE", node.path(each))
        name = f"gpu-reservation-{group[:16]}"
        reservation = reservations.get(group) or node.create(reservation_pod(group, name))
        deadline = time.monotonic() + 40
        while GPU not in node.annotations(reservation):
            play_kais_own_program(node)
            if time.monotonic() > deadline or self._stopping.wait(0.2):
                node.delete(reservation)
                return
        node.label_and_bind(pod, group)

    def _delete_unused_reservations(self):
        reservations, holders = self._groups()
        for group in reservations.keys() - holders.keys():
            self._node.delete(reservations[group])
