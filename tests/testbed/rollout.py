"""A device plugin or DRA driver that is upgraded on the real kubelet, with the simulator."""

import json
from uuid import uuid4

from tests.testbed import dra
from tests.testbed.images import IMAGE
from tests.testbed.node import is_leaving
from tests.testbed.waiting import eventually

SECTIONS = {"device-plugin": "devicePlugin", "dra": "dra"}


class Rollout:
    """The node has two GPUs, so that one is idle while the other has a client."""

    def __init__(self, node, component):
        self.node, self.component = node, component

    def helm(self, *own, wait="120s", check=True):
        """Upgrade to exactly these values of the agent's section."""
        own = "enabled=true", "env.MPS_AGENT_SIMULATE=1", *own
        own += "env.MPS_AGENT_SIMULATED_GPUS=2", "env.MPS_AGENT_NO_START_SERVER=0"
        settings = [f"{SECTIONS[self.component]}.{each}" for each in own]
        settings += ["kai.enabled=false", "node.env.MPS_AGENT_SWEEP_INTERVAL=0.5"]
        flags = ["--wait", f"--timeout={wait}"] if wait else []
        return self.node.helm(*settings, flags=flags, check=check)

    def upgrade(self):
        """Have the agent's pod replaced by one that differs only in a label."""
        self.helm(f"podLabels.version=v{uuid4().hex[:8]}")

    def roll_back(self):
        self.node.box.inside("helm", "rollback", "-n", "mps-agent", "mps-agent", "--wait")

    def silence_connections(self, pid):
        """Drop the packets of a pod's open connections to the API server, but not of new ones."""
        inside = "nsenter", "--net", f"--target={pid}"
        rows = self.node.run(*inside, "ss", "-Htn", "state", "established", "dport", "443")
        assert rows
        for row in rows.splitlines():
            port = row.split()[2].rpartition(":")[2]
            self.node.run(*inside, *f"iptables -A INPUT -p tcp --dport {port} -j DROP".split())

    def client_pod(self):
        """A pod with 3072 MiB, whose simulated client is its container's only process."""
        group = "$(grep -o 'gpu./pipe /run/nvidia-mps' /proc/self/mountinfo | cut -d/ -f1)"
        main = {"name": "main", "image": IMAGE}
        main["command"] = ["sh", "-c", f"exec mps-agent simulate-client {group} --allocate 1G"]
        main["volumeMounts"] = [{"name": "root", "mountPath": "/run/mps-agent"}]
        spec = {"containers": [main], "hostPID": True, "terminationGracePeriodSeconds": 1}
        spec["volumes"] = [{"name": "root", "hostPath": {"path": "/run/mps-agent"}}]
        pod = {"metadata": {"generateName": "client-", "namespace": "default"}, "spec": spec}
        if self.component == "dra":
            claim = dra.make_claim(self.node, "default", {"memory": "3Gi"})
            dra.with_claim(pod, resourceClaimName=claim["metadata"]["name"])
        else:
            main["resources"] = {"limits": {"mps-agent.io/vgpu": 2}}
        return pod

    def start_client(self):
        self.node.running(pod := self.node.create(self.client_pod()))
        said = self.until(lambda: self.node.logs(pod, "main"))
        assert "through MPS, with 3072 MiB" in said, said
        return pod

    def end(self, pod):
        self.node.delete(pod, grace=1)
        listing = f"/api/v1/pods?fieldSelector=metadata.name={pod['metadata']['name']}"
        self.until(lambda: not self.node.call("GET", listing)["items"])

    def restarts(self, pod):
        """A simulated client exits as soon as its server ends."""
        (container,) = self.node.get(pod)["status"]["containerStatuses"]
        return container["restartCount"] + ("running" not in container["state"])

    def groups(self):
        return json.loads(self.node.mps("status", "--json").stdout)["groups"]

    def group_of(self, pod):
        def listing():
            groups = map(self.node.group, ("gpu0", "gpu1"))
            return [
                g for g in groups if g["servers"] and pod["metadata"]["name"] in str(g["clients"])
            ]

        return self.until(listing)[0]

    def old_pods(self):
        return self.node.pods_of("replaced-agent")

    def new_pod(self):
        pods = self.until(
            lambda: [p for p in self.node.pods_of(self.component) if not is_leaving(p)]
        )
        return pods[0]

    def until_the_new_pod_serves(self, not_by=None):
        """Return the first group once the DaemonSet's pod has both, and they are ready."""

        def served():
            groups = [self.node.group(name) for name in ("gpu0", "gpu1")]
            ready = all(g["state"] == "ready" and g["tenants_known"] for g in groups)
            agent = groups[0]["agent_pid"]
            ours = agent != not_by and agent in self.node.pids(self.new_pod(), "mps-agent")
            return ready and ours and groups[0]

        return self.until(served)

    def until(self, condition):
        def story():
            selector = "-l", "app.kubernetes.io/name=mps-agent", "-n", "mps-agent"
            logs = self.node.kubectl("logs", "--prefix", "--tail=25", *selector, check=False)
            return self.node.kubectl("get", "pods", "-A", "--show-labels") + logs

        return eventually(condition, story, self.node.patience, 0.3)
