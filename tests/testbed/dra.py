"""Claims and their pods, and the kubelet's and scheduler's side of DRA for a loopback cluster."""

import contextlib
import json
import os
from pathlib import Path
from uuid import uuid4

import grpc
import yaml

from mps_agent.k8s.protos import dra_pb2 as dra
from mps_agent.k8s.protos.registration_pb2 import RegistrationStatus
from tests.testbed.rig import PROGRAM, uuid
from tests.testbed.waiting import eventually
from tests.testbed.webhook import render

API = "/apis/resource.k8s.io/v1"
GATE = "DRAConsumableCapacity=true"
DRIVER = "mps-agent.io"
CHART_SETTINGS = "kai.enabled=false", "dra.enabled=true"
CLAIMS = {
    claim["metadata"]["name"]: claim
    for claim in yaml.safe_load_all(Path(__file__).with_name("claims.yaml").read_text())
}


def claim_spec(*wishes):
    """One request for each wish, which is a dict of capacities or a request's other fields."""

    def request(number, wish):
        capacity = {key: text for key, text in wish.items() if key in ("memory", "threads")}
        rest = {key: value for key, value in wish.items() if key not in capacity}
        asked = {"capacity": {"requests": capacity}} if capacity else {}
        return {"name": f"r{number}", "exactly": {"deviceClassName": DRIVER, **asked, **rest}}

    return {"devices": {"requests": [request(*each) for each in enumerate(wishes)]}}


def make_claim(kube, namespace, *wishes, parameters=None):
    body = {"metadata": {"generateName": "claim-"}, "spec": claim_spec(*wishes)}
    if parameters:
        body["spec"]["devices"]["config"] = [
            {"opaque": {"driver": DRIVER, "parameters": parameters}}
        ]
    return kube.call("POST", f"{API}/namespaces/{namespace}/resourceclaims", body)


def with_claim(pod, **source):
    """Give a pod's first container a claim, from `resourceClaimName` or a template's name."""
    pod["spec"]["resourceClaims"] = [{"name": "gpu", **source}]
    pod["spec"]["containers"][0].setdefault("resources", {"claims": [{"name": "gpu"}]})
    pod["spec"].pop("schedulerName", None)
    return pod


def offered(kube, node="node1"):
    found = kube.call("GET", f"{API}/resourceslices?fieldSelector=spec.nodeName={node}")["items"]
    return sorted(s["spec"]["devices"][0]["attributes"]["uuid"]["string"] for s in found)


def grant_driver(cluster):
    """The chart's account, permissions and policies for the driver, without its pods."""
    cluster.namespace("mps-agent")
    kinds = "ServiceAccount", "Role", "Binding", "ValidatingAdmissionPolicy", "DeviceClass"
    objects = render(*CHART_SETTINGS, "enforcement.onViolation=evict")
    cluster.apply(*(each for each in objects if each["kind"].endswith(kinds)))


class DraNode(contextlib.ExitStack):
    """A node of its own with `mps-agent dra` on it, under the chart's permissions."""

    def __init__(self, rig, cluster, *words, port=None, register=True, program=PROGRAM, prefix=()):
        super().__init__()
        self._prefix, self._program = prefix, program
        self.rig, self.cluster, self.name = rig, cluster, f"node-{uuid4().hex[:8]}"
        self.specs, self._kubelet = rig.dir / "cdi", rig.dir / "kubelet"
        (self._kubelet / "plugins_registry").mkdir(parents=True)
        cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": self.name}})
        token = cluster.token("mps-agent-dra", "mps-agent")
        config = cluster.kubeconfig(rig.dir / "kubeconfig", token, port)
        self._env = {"KUBECONFIG": str(config), "NODE_NAME": self.name}
        quiet = [] if rig.simulated else ["--no-start-server"]
        self._words = *quiet, f"--kubelet-dir={self._kubelet}", f"--cdi-dir={self.specs}", *words
        socket = self._kubelet / f"plugins_registry/{DRIVER}-DRAPlugin.sock"
        options = [
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self._channel = self.enter_context(grpc.insecure_channel(f"unix:{socket}", options))
        self.start(register)

    def start(self, register=True):
        self.agent = self.rig.start(
            "dra",
            "--hold-down=0.2",
            *self._words,
            env=self._env,
            program=self._program,
            prefix=self._prefix,
        )
        if register:
            self.register()

    def register(self):
        method = "/pluginregistration.Registration/NotifyRegistrationStatus"
        status = RegistrationStatus(plugin_registered=True).SerializeToString()

        def told():
            with contextlib.suppress(grpc.RpcError):  # the channel may lead to the last agent
                self._channel.unary_unary(method)(status, timeout=60, wait_for_ready=True)
                return True

        eventually(told, lambda: self.agent.output)

    def offers(self, *indexes):
        wanted = [uuid(index) for index in indexes]
        eventually(lambda: offered(self.cluster, self.name) == wanted, lambda: self.agent.output)

    def allocate(self, *shares, pods=1, config=(), **container):
        """As the scheduler would. Each share is a GPU's index and its consumed capacity."""
        claim = make_claim(self.cluster, "default", *({} for _ in shares))
        made = [self.pod(claim, **container) for _ in range(pods)]
        self.reserve(claim, made, {f"r{n}": each for n, each in enumerate(shares)}, config)
        for pod in made:
            self.cluster.bind(pod, self.name)
        return claim, made

    def reserve(self, claim, pods, shares, config=()):
        """Allocate a claim to pods, with `shares` by request. Without pods, deallocate it."""
        results = []
        for request, (index, capacity) in shares.items():
            device = uuid(index).lower()
            if self.rig.simulated:
                device = self.rig.status(f"gpu{index}")["gpu"]["uuid"].lower()
            where = {"driver": DRIVER, "pool": f"{self.name}/{device}", "device": device}
            used = {"shareID": str(uuid4()), "consumedCapacity": capacity} if capacity else {}
            results.append({"request": request, **where, **used})
        users = [
            {"resource": "pods", **{k: p["metadata"][k] for k in ("name", "uid")}} for p in pods
        ]
        allocation = {"devices": {"results": results, "config": config}} if pods else None
        path = f"{API}/namespaces/default/resourceclaims/{claim['metadata']['name']}/status"
        self.cluster.call(
            "PATCH", path, {"status": {"allocation": allocation, "reservedFor": users}}
        )

    def pod(self, claim, **container):
        """An unbound pod of the claim, with these fields in its container."""
        pod = {"metadata": {"generateName": "tenant-", "namespace": "default"}}
        pod["spec"] = {"containers": [{"name": "main", "image": "workload", **container}]}
        pod["spec"]["volumes"] = [{"name": "own", "emptyDir": {}}]
        return self.cluster.create(with_claim(pod, resourceClaimName=claim["metadata"]["name"]))

    def set_running(self, pod):
        """As the kubelet would, with a new container."""
        container = {"name": "main", "containerID": f"containerd://{os.urandom(32).hex()}"}
        container |= {"image": "x", "imageID": "x", "state": {"running": {}}}
        status = {"phase": "Running", "containerStatuses": [container]}
        return self.cluster.call("PATCH", f"{self.cluster.path(pod)}/status", {"status": status})

    def edits(self, claim):
        """The edits of the claim's first device, or None without a spec."""
        for path in self.specs.glob(f"*{claim['metadata']['uid']}.json"):
            with contextlib.suppress(FileNotFoundError):
                return json.loads(path.read_text())["devices"][0]["containerEdits"]
        return None

    def prepare(self, claim):
        return self._call("Prepare", claim, dra.NodePrepareResourcesResponse)

    def unprepare(self, claim):
        return self._call("Unprepare", claim, dra.NodeUnprepareResourcesResponse)

    def _call(self, verb, claim, response):
        meta = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        request = dra.NodePrepareResourcesRequest(claims=[meta])  # both have this one field
        path = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/Node{verb}Resources"
        call = self._channel.unary_unary(path)
        reply = call(request.SerializeToString(), timeout=60, wait_for_ready=True)
        return dict(response.FromString(reply).claims)[meta["uid"]]


def install(node):
    """Put the driver on the real kubelet's node, with two T4s."""
    node.set_gpus(2)
    own = f"dra.driverDir={node.driver}", "dra.env.MPS_AGENT_HOLD_DOWN=1", "dra.mig=true"
    node.helm(*CHART_SETTINGS, *own, "tenants.threadLimitOptOut=true")
    node.add_restricted_namespace()
    eventually(
        lambda: len(offered(node)) == 2, lambda: node.logs(node.ours("dra"), "dra"), 120, 0.2
    )
