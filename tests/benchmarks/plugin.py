"""The device plugin with 8 GPUs, on NVIDIA's daemon, asked by the stand-in kubelet."""

from contextlib import closing

from tests.benchmarks.measure import Figure, host, interpreter_mib, p99, proportional_mib, stopwatch
from tests.testbed.cluster import Cluster
from tests.testbed.kubelet import StandInKubelet


def bench_plugin():
    with (
        closing(Cluster()) as cluster,
        closing(host()) as rig,
        closing(StandInKubelet(rig)) as kubelet,
    ):
        rig.gpus(8)
        rig.env |= {"KUBECONFIG": str(cluster.admin), "NODE_NAME": "node1"}
        agent, units = kubelet.start_plugin(), kubelet.healthy()
        kubelet.pods = {f"pod{index}": [id] for index, id in enumerate(units)}
        rig.wait("ready", "gpu7", until=lambda status: len(status["tenants"]) == 10)

        def timed(call, *arguments):
            elapsed = stopwatch()
            call(*arguments)
            return elapsed()

        rows = [(timed(kubelet.allocate, units[:5]), timed(kubelet.options)) for _ in range(3000)]
        value, floor = map(p99, zip(*rows, strict=True))
        yield Figure("Allocate p99", value, "ms", floor, "an empty call", at_most=20)
        memory, floor = proportional_mib(agent), interpreter_mib()
        yield Figure(
            "`device-plugin` and its keeper (PSS), 8 GPUs",
            memory,
            "MiB",
            floor,
            "Python",
            at_most=80,
        )
