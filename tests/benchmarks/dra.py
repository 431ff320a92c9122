"""The DRA driver with 8 GPUs, on NVIDIA's daemon and a real API server."""

import re
import time
from contextlib import closing

from tests.benchmarks.measure import Figure, host, interpreter_mib, p99, proportional_mib, stopwatch
from tests.testbed.cluster import Cluster
from tests.testbed.dra import API, GATE, DraNode, grant_driver

IDLE_FOR = 100
WRITE = re.compile(
    r'^apiserver_request_total\{.*resource="(?:resource\w+|pods|events|nodes)".*'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\d+)',
    re.MULTILINE,
)


def bench_dra():
    with closing(Cluster(GATE)) as cluster, closing(host()) as rig:
        grant_driver(cluster)
        rig.gpus(8)
        with DraNode(rig, cluster) as driver:
            driver.offers(*range(8))
            rows = []
            for number in range(400):
                # Every other claim on a GPU raises its ceiling.
                size = {"memory": f"{100 + number // 16 * 10}Mi"}
                claim, _ = driver.allocate((number % 8, size))
                elapsed = stopwatch()
                assert not driver.prepare(claim).error
                prepared, elapsed = elapsed(), stopwatch()
                name = claim["metadata"]["name"]
                cluster.call("GET", f"{API}/namespaces/default/resourceclaims/{name}")
                rows.append((prepared, elapsed()))
            value, floor = map(p99, zip(*rows, strict=True))
            yield Figure("DRA prepare p99", value, "ms", floor, "getting the claim", at_most=50)
            memory, name = proportional_mib(driver.agent), "`dra` and its keeper (PSS), 8 GPUs"
            yield Figure(name, memory, "MiB", interpreter_mib(), "Python", at_most=90)

            def writes():
                return sum(map(int, WRITE.findall(cluster.call("GET", "/metrics"))))

            cluster.call("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")
            rig.wait(group="gpu7", until=lambda status: not status["tenants"])
            time.sleep(10)  # until the last Events are out
            before = writes()
            assert before
            time.sleep(IDLE_FOR)
            yield Figure(f"API writes in {IDLE_FOR} idle seconds", writes() - before, "", at_most=0)
