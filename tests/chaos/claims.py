"""Claims come and go on the real scheduler and kubelet, with kills between."""

import collections
import json
import random

from tests.chaos import journal
from tests.chaos.checks import require
from tests.testbed.dra import API, claim_spec, offered, with_claim
from tests.testbed.node import RESTRICTED, SHARE
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually

BATCH = 10


def churn(node, claims, seed=1):
    """Run short pods with a claim each. Every one must get its share, and nothing may be left.

    Return how often each part was killed.
    """
    chance = random.Random(seed)
    template = {"metadata": {"name": "churn"}, "spec": {"spec": claim_spec({"memory": "2000Mi"})}}
    node.call("POST", f"{API}/namespaces/{RESTRICTED}/resourceclaimtemplates", template)
    before, kills = _left(node), collections.Counter()
    for number in range(claims // BATCH):
        pods = [node.create(_short_pod(node)) for _ in range(BATCH)]
        victim = ("agent", "daemon", "agent", "kubelet")[number % 4]
        eventually(lambda: _specs(node), timeout=120)
        _kill(node, victim, chance.choice(["gpu0", "gpu1"]))
        kills[victim] += 1
        for pod in pods:
            eventually(lambda pod=pod: _phase(node, pod) in ("Succeeded", "Failed"), None, 300, 0.3)
            if "StartError" in str(node.get(pod)["status"]):  # it does not restart
                require(victim == "daemon", "a container is held only without a daemon")
                node.delete(pod)
                continue
            said = node.until_answered(lambda pod=pod: node.logs(pod, "main")).split()
            require(said[:2] == ["0=2000M", "13"], f"a claim gets its share: {said}")
            require(said[2] == "805" or victim == "daemon", f"a claim reaches its daemon: {said}")
            node.delete(pod, grace=chance.choice([0, 1]))
    eventually(lambda: _left(node) == before, lambda: f"{_left(node)} is {before}", 180, 0.3)
    return kills


def _short_pod(node):
    pod = node.restricted(node.workload(namespace=RESTRICTED))
    pod["spec"]["restartPolicy"] = "Never"
    pod["spec"]["containers"][0]["command"] = ["sh", "-c", f"{SHARE}; cuinit"]
    return with_claim(pod, resourceClaimTemplateName="churn")


def _kill(node, victim, group):
    """Kill one part, and require that it was running and that another takes its place."""

    def pid():
        if victim == "kubelet":
            return (node.box.work / "pid/kubelet").read_text()
        return _status(node, group)[f"{victim}_pid"]

    old = eventually(pid, timeout=120)
    journal.note(f"claims: kill the {victim} of {group}")
    if victim == "kubelet":
        node.box.inside(TESTBED / "kubelet.sh")
    else:
        node.box.inside("kill", "-KILL", old)
    eventually(lambda: pid() not in (None, old), f"a new {victim}", 120)


def _phase(node, pod):
    return node.get(pod)["status"]["phase"]


def _status(node, group):
    return json.loads((node.root / group / "status.json").read_text())


def _specs(node):
    return sorted(path.name for path in node.box.files.glob("run/cdi/*mps-agent*"))


def _left(node):
    claims = node.call("GET", f"{API}/resourceclaims")["items"]
    tenants = [t["name"] for group in ("gpu0", "gpu1") for t in _status(node, group)["tenants"]]
    return _specs(node), len(claims), tenants, offered(node)
