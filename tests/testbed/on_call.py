"""The chart's roles and pods on the loopback cluster, and `kubectl mps` as each kind of user."""

import copy
import json
from pathlib import Path
from uuid import uuid4

from mps_agent.k8s.names import PORT_KEY
from tests.testbed.cluster import KAI, Refused, free_port
from tests.testbed.pod_network import POD_IP
from tests.testbed.rig import MPS_AGENT
from tests.testbed.waiting import eventually
from tests.testbed.webhook import grant, render

NAMESPACE = "mps-agent"
KEY = "open-sesame"
KUBECTL_MPS = str(Path(MPS_AGENT).with_name("kubectl-mps"))


def chart_pod(cluster, component, node, port=9450, namespace=NAMESPACE, **metadata):
    """A running pod of one of the chart's DaemonSets."""
    labels = {"app.kubernetes.io/name": "mps-agent", "app.kubernetes.io/component": component}
    metadata |= {"name": f"{component}-{uuid4().hex[:8]}", "namespace": namespace}
    metadata["labels"] = labels | {"controller-revision-hash": "first"}
    container = {"name": "main", "image": "mps-agent:1", "ports": [{"containerPort": port}]}
    pod = cluster.create(
        {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}
    )
    status = {"phase": "Running", "podIP": POD_IP, "podIPs": [{"ip": POD_IP}]}
    return cluster.call("PATCH", f"{cluster.path(pod)}/status", {"status": status})


def node_service(cluster, rig, node="node1", namespace=NAMESPACE):
    """A real node service for the rig's root, which the API server reaches as a pod."""
    port = free_port()
    words = f"--port={port}", "--address=127.0.0.1", f"--port-key={KEY}"
    service = rig.start("node", *words)
    service.says("serving")
    service.pod = chart_pod(cluster, "node", node, port, namespace, annotations={PORT_KEY: KEY})
    return service


class OnCall:
    """The users have the chart's roles. `tenant` can only read pods and Events in default."""

    def __init__(self, cluster):
        self.cluster = cluster
        settings = ["devicePlugin.enabled=true"]
        for user in ("viewer", "operator", "renewer"):
            subject = {"kind": "ServiceAccount", "name": user, "namespace": "default"}
            settings += [f"access.{user}s[0].{key}={text}" for key, text in subject.items()]
        # No webhook runs here, so the tests create their pods with the stamps already on them.
        objects = [o for o in render(*settings) if not o["metadata"]["name"].endswith("-new-pods")]
        grant(cluster, objects)
        cluster.account(NAMESPACE)
        rights = "--verb=get,list", "--resource=pods,events"
        cluster.kubectl("create", "role", "tenant", *rights)
        cluster.kubectl(
            "create", "rolebinding", "tenant", "--role=tenant", "--serviceaccount=default:tenant"
        )
        self._tokens = {"plugin": cluster.token("mps-agent-device-plugin", NAMESPACE)}
        for user in ("viewer", "operator", "renewer", "tenant"):
            cluster.account("default", user)
            self._tokens[user] = cluster.token(user, "default")
        self.configs = {u: cluster.kubeconfig(cluster.dir / u, t) for u, t in self._tokens.items()}
        probe = chart_pod(cluster, "node", "node1")
        eventually(lambda: self._policy_guards(probe))  # the API server takes a moment to load it
        cluster.delete(probe)

    def _policy_guards(self, pod):
        try:
            self.api("operator").patch(pod, labels={"a": uuid4().hex})
        except Refused as error:
            return "denied request" in str(error)
        return False

    def clear(self):
        for namespace in ("default", KAI, NAMESPACE):
            self.cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")

    def api(self, user):
        """The cluster, for calls with a user's rights."""
        api = copy.copy(self.cluster)
        api.headers = {"Authorization": f"Bearer {self._tokens[user]}"}
        return api

    def run(self, rig, *words, user="viewer"):
        return rig.cli(f"--kubeconfig={self.configs[user]}", *words, program=[KUBECTL_MPS])

    def start(self, rig, *words, user="operator"):
        return rig.start(*words, "--kubeconfig", self.configs[user], program=[KUBECTL_MPS])

    def json(self, rig, *words, user="viewer"):
        result = self.run(rig, *words, "--json", user=user)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def plugin(self, kubelet, node):
        """A device plugin with the chart's account, once it takes requests."""
        pod = chart_pod(self.cluster, "device-plugin", node)
        own = {"NODE_NAME": node, "POD_UID": pod["metadata"]["uid"]}
        kubelet.rig.env |= own | {"KUBECONFIG": str(self.configs["plugin"])}
        agent = kubelet.start_plugin("--hold-down=0")
        del kubelet.rig.env["KUBECONFIG"]  # a node service beside it has its own account
        agent.pod = pod
        eventually(lambda: kubelet.rig.status()["tenants_known"])
        kubelet.rig.wait("ready")
        return agent
