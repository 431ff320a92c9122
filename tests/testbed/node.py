"""A one-node cluster with a real kubelet and containerd, our image and our chart.

Only KAI is played, by `kai.py` or step by step, and the GPU, by the NVML stand-in and
`gpu_plugin.py`. NVIDIA's real daemon and libcuda are mounted where GKE has them, beside a stand-in
for its server.
"""

import contextlib
import http.client
import json
import re
import shutil
import socket
from pathlib import Path
from uuid import uuid4

from tests.testbed import parts
from tests.testbed.cluster import (
    KAI,
    Kube,
    Refused,
    as_kai_admits,
    kai_objects,
    reservation_pod,
    tenant_pod,
)
from tests.testbed.images import IMAGE, build_image
from tests.testbed.rig import MPS_AGENT, STAND_IN_SERVER, uuid
from tests.testbed.sandbox import TESTBED, Sandbox
from tests.testbed.waiting import eventually

CHART = parts.REPO / "charts/mps-agent"
DRIVER = "/usr/local/nvidia"
SHARE = 'echo "$CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"'
RESTRICTED = "restricted"


def restrict(pod):
    """Make a pod one that Pod Security's `restricted` level admits."""
    user = {"runAsUser": 1000, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod["spec"]["securityContext"] = user
    for container in pod["spec"]["containers"]:
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        container["securityContext"] = confined
    return pod


class Node(Kube):
    patience = 120  # seconds, for whatever must happen

    def __init__(self, retries_after="1m"):
        """By default, the kubelet takes a minute or more to repeat a call to a DRA driver."""
        parts.kubernetes()
        self.box = Sandbox("buildah", "curl", "iptables", "jq", "mmdebstrap", "runc")
        self.box.env["PATH"] = f"{parts.containerd()}:{self.box.env['PATH']}"
        self.box.env["SYNC_FREQUENCY"] = retries_after

    def start(self):
        box, image = self.box, build_image(self.box)
        self.install_driver(box.work / "driver")
        box.up()
        self.root = box.files / "run/mps-agent"
        box.inside(TESTBED / "control-plane.sh")
        box.inside(TESTBED / "node.sh")
        self.import_image(image)
        self.apply(*kai_objects())

    def install_driver(self, directory):
        self.driver = directory
        shutil.copytree(parts.nvidia("550") / "bin", self.driver / "bin")
        (self.driver / "bin/nvidia-cuda-mps-server").write_text(f"#!/bin/sh\n{STAND_IN_SERVER}\n")
        ignore = shutil.ignore_patterns("libnvidia-ml*")
        shutil.copytree(parts.nvidia("550") / "lib", self.driver / "lib64", True, ignore)
        shutil.copy(parts.nvml_stand_in(), self.driver / "lib64")
        shutil.copy(parts.cuinit(), self.driver / "bin")
        (self.driver / "nvml").mkdir()
        self.set_gpus(1)

    def run(self, *argv, check=True):
        """Run a command as the node's root, and return its output."""
        return self.box.inside(*argv, check=check).stdout.strip()

    def group(self, name):
        """A group's status, as its agent last wrote it."""
        return json.loads((self.root / name / "status.json").read_text())

    def parent_of(self, pid):
        return self.run("ps", "-o", "ppid=", "-p", pid).strip()

    def import_image(self, archive):
        self.box.inside("ctr", "-n", "k8s.io", "images", "import", archive)

    def close(self):
        self.box.close()

    def connect(self):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(60)
        connection.sock.connect(str(self.box.work / "api.sock"))
        return connection

    def kubectl(self, *words, **options):
        return self.box.inside("kubectl", *words, **options).stdout

    def mps(self, *words):
        """`kubectl mps`, with the working tree's plugin."""
        path = f"PATH={Path(MPS_AGENT).parent}:{parts.kubernetes()}"
        return self.box.inside("env", path, "kubectl", "mps", *words, check=False)

    def helm(self, *settings, check=True, chart=CHART, flags=(), defaults=False):
        """Install, or upgrade to exactly these settings."""
        agents = "reservation", "devicePlugin", "dra"
        own = [f"{each}.env.MPS_AGENT_NO_START_SERVER=1" for each in agents]
        if not defaults:  # quicker, and with round numbers
            own += "reservation.env.MPS_AGENT_HOLD_DOWN=1", "tenants.headroom=none"
        settings = "image.tag=test", *own, *settings
        words = ["upgrade", "--install", "mps-agent", chart, "-n", "mps-agent"]
        words += ["--create-namespace", "--reset-values", *flags, *(f"--set={s}" for s in settings)]
        result = self.box.inside("helm", *words, check=check)
        if check and "kai.enabled=false" not in settings:
            rollout = "rollout", "status", "--timeout=120s", "deployment/mps-agent-webhook"
            self.kubectl("-n", "mps-agent", *rollout)
            self.kubectl("-n", "mps-agent", *rollout[:3], "daemonset/mps-agent-node")
            # The API server keeps its connection to an old webhook for as long as that lives.
            eventually(lambda: not any(map(is_leaving, self.pods_of("webhook"))), None, 60, 0.2)
        return result

    def scrape(self, with_key=True):
        """The node service's metrics, as Prometheus gets them, or as any pod does."""
        pod = self.ours("node")
        key = pod["metadata"]["annotations"]["mps-agent.io/port-key"] if with_key else ""
        return self.run("curl", "-sf", f"{pod['status']['podIP']}:9450/metrics?key={key}") + "\n"

    def uninstall(self):
        """Leave nothing for the next test."""
        for namespace in ("default", RESTRICTED):
            self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
        if self.pods_of("node"):  # the kubelet needs the CSI driver to clean up after them
            volumes = "var/lib/kubelet/pods/*/volumes/kubernetes.io~csi/*"
            eventually(lambda: not list(self.box.files.glob(volumes)), None, self.patience, 0.2)
        self.box.inside("helm", "uninstall", "-n", "mps-agent", "mps-agent", "--ignore-not-found")
        for namespace in (KAI, "mps-agent"):
            self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
        self.remove_csi_driver()

        def agents_are_gone():
            # An agent outstays its pod, for minutes, in case a successor comes.
            self.kill_containers(KAI, "mps-agent")
            return "mps-agent" not in self.run("ps", "-eo", "comm")

        eventually(agents_are_gone, lambda: self.run("ps", "-ef"), self.patience, 0.2)
        self.run("sh", "-c", "umount /run/mps-agent/.dev-shm; rm -rf /run/mps-agent")
        self.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices")  # its driver no longer may
        self.gpu_processes()
        self.set_gpus(1)

    def kill_containers(self, *namespaces):
        ctr = "ctr", "-n", "k8s.io"
        filters = (f'labels."io.kubernetes.pod.namespace"=={each}' for each in namespaces)
        theirs = set(self.run(*ctr, "containers", "list", "-q", *filters).split())
        for container in theirs.intersection(self.run(*ctr, "tasks", "list", "-q").split()):
            self.run(*ctr, "tasks", "kill", "--all", "--signal=KILL", container, check=False)

    def remove_csi_driver(self):
        """As the manual says."""
        page = (parts.REPO / "docs/install/chart.md").read_text()
        commands = re.search(r"```sh\n(kubectl delete csidriver,.*?)```", page, re.S)[1]
        self.box.inside("sh", "-c", commands)

    def set_gpus(self, number):
        lines = (f"{uuid(index)} 15360 7 0 Tesla T4\n" for index in range(number))
        (self.driver / "nvml/gpus").write_text("".join(lines))

    def offer_gpus(self, number):
        """Have this many, and wait until the kubelet would admit a reservation for each."""
        self.set_gpus(number)
        eventually(lambda: self.allocatable().get("nvidia.com/gpu") == str(number), None, 120, 0.2)

    def allocatable(self):
        return self.call("GET", "/api/v1/nodes")["items"][0]["status"]["allocatable"]

    def gpu_processes(self, *lines):
        (self.driver / "nvml/draft").write_text("".join(f"{line}\n" for line in lines))
        (self.driver / "nvml/draft").replace(self.driver / "nvml/processes")

    def pids(self, pod, program="sleep"):
        """The pod's processes of this program, as the node and NVML number them."""
        uid = self.get(pod)["metadata"]["uid"]
        rows = self.run("ps", "-ww", "-C", program, "-o", "pid=,cgroup:9999=", check=False)
        # The systemd cgroup driver writes a UID with underscores.
        return [int(r.split()[0]) for r in rows.splitlines() if uid in r.replace("_", "-")]

    def pods_of(self, component):
        query = f"labelSelector=app.kubernetes.io/component={component}"
        return self.call("GET", f"/api/v1/namespaces/mps-agent/pods?{query}")["items"]

    def ours(self, component):
        """A ready pod of the chart."""

        def ready():
            for pod in self.pods_of(component):
                containers = pod["status"].get("containerStatuses", [])
                if not is_leaving(pod) and any(each["ready"] for each in containers):
                    return pod
            return None

        def story():
            return self.kubectl("describe", "pods", "-n", "mps-agent")

        return eventually(ready, story, self.patience, 0.2)

    def with_driver(self, pod):
        """What the container toolkit would do."""
        pod["spec"]["volumes"] = [{"name": "driver", "hostPath": {"path": str(self.driver)}}]
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            container["volumeMounts"] = [{"name": "driver", "mountPath": DRIVER, "readOnly": True}]
        return pod

    def add_restricted_namespace(self):
        """With a claim on the driver's directory, which stands in for the container toolkit."""
        query = f"fieldSelector=metadata.name={RESTRICTED}"
        if self.call("GET", f"/api/v1/namespaces?{query}")["items"]:
            return
        self.namespace(RESTRICTED, **{"pod-security.kubernetes.io/enforce": "restricted"})
        size = {"storage": "1Gi"}
        both = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        volume = both | {"capacity": size, "hostPath": {"path": str(self.driver)}}
        claim = both | {"resources": {"requests": size}}
        named = {"metadata": {"name": "driver"}}
        self.call("POST", "/api/v1/persistentvolumes", named | {"spec": volume})
        claims = f"/api/v1/namespaces/{RESTRICTED}/persistentvolumeclaims"
        self.call("POST", claims, named | {"spec": claim})
        eventually(lambda: self.kubectl("get", "serviceaccounts", "-n", RESTRICTED), pause=0.2)

    def restricted(self, pod):
        """Fit a pod to that namespace."""
        claim = {"name": "driver", "persistentVolumeClaim": {"claimName": "driver"}}
        restrict(self.with_driver(pod))["spec"]["volumes"] = [claim]
        return pod

    def until_answered(self, condition):
        """Wait for a condition that cannot be asked while the kubelet is away."""

        def answered():
            with contextlib.suppress(Refused):
                return condition()

        return eventually(answered, timeout=120, pause=0.2)

    def reserve(self, group=None):
        """The binder's first two steps."""
        pod = self.create(self.with_driver(reservation_pod(group or str(uuid4()))))
        self.until(
            pod, lambda p: "run.ai/reserve_for_gpu_index" in p["metadata"].get("annotations", {})
        )
        return pod

    def workload(self, uid=0, namespace="default", **annotations):
        main = {"name": "main", "image": IMAGE, "command": ["sleep", "infinity"]}
        spec = {"containers": [main], "securityContext": {"runAsUser": uid}}
        spec["terminationGracePeriodSeconds"] = 1
        return self.with_driver(tenant_pod(namespace, spec, **annotations))

    def place(self, pod, reservation):
        """Create the pod, and make the binder's other steps."""
        self.create(as_kai_admits(pod))
        self.label_and_bind(pod, group_of(reservation))
        return pod

    def place_first(self, pod):
        """Create the pod and then its reservation, as KAI does on a free GPU. Return the latter."""
        self.create(as_kai_admits(pod))
        reservation = self.reserve()
        self.label_and_bind(pod, group_of(reservation))
        return reservation

    def until(self, pod, condition):
        def story():
            meta = pod["metadata"]
            words = "-n", meta["namespace"], meta["name"]
            logs = self.kubectl("logs", "--all-containers", *words, check=False)
            return self.kubectl("describe", "pod", *words, check=False)[-3000:] + logs

        return eventually(lambda: condition(self.get(pod)), story, self.patience, 0.1)

    def running(self, *pods):
        for pod in pods:
            self.until(pod, lambda found: found["status"]["phase"] == "Running")

    def restarts(self, pod):
        return self.get(pod)["status"]["containerStatuses"][0]["restartCount"]

    def until_restarted(self, pod, more_than=0):
        def restarted():
            container = self.get(pod)["status"]["containerStatuses"][0]
            return container["restartCount"] > more_than and container["ready"]

        eventually(restarted, lambda: self.kubectl("get", "events", "-A")[-3000:], 300, 0.2)

    def sh(self, pod, script):
        meta = pod["metadata"]
        words = "exec", "-n", meta["namespace"], meta["name"], "--", "sh", "-c", script
        return self.kubectl(*words).strip()

    def logs(self, pod, container):
        return self.call("GET", f"{self.path(pod)}/log?container={container}")

    def status(self, reservation):
        return self.group(group_of(reservation))

    def wait(self, reservation, condition):
        def reached():
            return condition(status := self.status(reservation)) and status

        return eventually(reached, lambda: self.status(reservation), 120, 0.1)


def group_of(reservation):
    return reservation["metadata"]["labels"]["runai-gpu-group"]


def is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]
