"""A pod's start on the real kubelet, with and without MPS."""

import time
from contextlib import closing

import psutil

from tests.benchmarks.measure import Figure, interpreter_mib, medians, resident_mib
from tests.testbed.node import Node, group_of
from tests.testbed.waiting import eventually

ROUNDS = 15


def pod_starts(node, rounds):
    """Return the median start in ms: without `mps`, and with it."""

    def make(**annotations):
        """Make pods that start once they are bound."""
        pods = []
        for _ in range(rounds + 1):
            pod = node.workload(gpu_fraction="0.02", **annotations)
            main = pod["spec"]["containers"][0]
            main["command"] = ["sh", "-c", "date +%s.%N; exec sleep infinity"]
            node.patch(node.create(pod), labels={"runai-gpu-group": group_of(reservation)})
            pods.append(pod)
        return pods

    def at_rest():  # with webhook, node service, reservation and the resident tenant
        return len(list((node.box.files / "var/lib/kubelet/pods").iterdir())) == 4

    def start_ms(pods):
        """Time a pod from its binding to its own first instruction."""
        pod, began = pods.pop(), time.time()
        node.bind(pod)
        node.running(pod)
        started = float(eventually(lambda: node.logs(pod, "main")))
        node.delete(pod)
        eventually(at_rest, pause=0.2)
        return (started - began) * 1000

    node.helm("webhook.replicas=1", defaults=True)
    reservation = node.reserve()
    csi, plain = make(mps="true"), make()
    node.running(resident := node.place(node.workload(gpu_fraction="0.5", mps="true"), reservation))
    eventually(at_rest, timeout=120)
    found = medians(rounds, *(lambda pods=pods: start_ms(pods) for pods in (plain, csi)))
    for pod in (resident, reservation):
        node.delete(pod)
    return found


def bench_delivery():
    with closing(Node()) as node:
        node.start()
        floor, with_mps = pod_starts(node, ROUNDS)
        yield Figure(
            "An MPS pod's start", with_mps, "ms", floor, "without `mps`", ratio_at_most=1.05
        )

        inside = psutil.Process(int((node.box.work / "pid/init").read_text())).children(True)
        # Unlike `cmdline()`, this does not raise for an ended pod's zombie.
        commands = psutil.process_iter(["cmdline"], ad_value=[])
        (service,) = (
            each for each in commands if each in inside and "--csi" in each.info["cmdline"]
        )
        memory = resident_mib(service.pid)
    yield Figure("`node --csi` resident", memory, "MiB", interpreter_mib(), "Python", at_most=80)
