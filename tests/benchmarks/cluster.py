"""`status --cluster` through a real API server, over 200 stand-in nodes of 8 GPUs.

One thread for each request gives every node's reply, which is a real node service's for 8 groups.
"""

import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mps_agent.node.client import DEADLINE
from tests.benchmarks.measure import Figure, medians, stopwatch, timed
from tests.testbed.cluster import Cluster, reservation_pod
from tests.testbed.on_call import KEY, KUBECTL_MPS, OnCall, chart_pod, node_service
from tests.testbed.rig import SIMULATED, Rig

NODES, GPUS, TENANTS = 200, 8, 4


def stand_in(cluster, rig):
    """Serve what a real node service says of 8 GPUs, with tenants and their clients added."""
    rig.run(f"--simulated-gpus={GPUS}")
    for index in range(GPUS):
        rig.wait("ready", f"gpu{index}")
    real = node_service(cluster, rig).pod
    port = real["spec"]["containers"][0]["ports"][0]["containerPort"]
    reply = cluster.call("GET", f"{cluster.path(real)}:{port}/proxy/v1/status?key={KEY}")
    cluster.delete(real)
    rig.close()
    use = {"namespace": "team", "memory_mib": 900, "sm_percent": 10}
    share = {"mps": True, "share": {"memory_mib": 3840, "thread_percentage": 25}}
    for group in reply["groups"]:
        group |= {"source": "device-plugin", "tenants_known": True}
        group["tenants"] = [use | share | {"name": f"pod-{n}"} for n in range(TENANTS)]
        group["clients"] = [use | {"pid": n, "pod": f"pod-{n}"} for n in range(TENANTS)]
    body = json.dumps(reply).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def bench_cluster_status():
    with (
        closing(Cluster()) as cluster,
        closing(Rig(SIMULATED)) as rig,
        socket.create_server(("127.0.0.1", 0)) as silent,
        ThreadPoolExecutor(4) as pool,
    ):
        config = OnCall(cluster).configs["viewer"]
        server = stand_in(cluster, rig)
        nodes = [f"node{index}" for index in range(NODES)]
        argv = [KUBECTL_MPS, f"--kubeconfig={config}"]

        def status(command="status"):
            elapsed = stopwatch()
            table = subprocess.run([*argv, *command.split()], capture_output=True, text=True).stdout
            whole = f" {NODES * GPUS} ready" if "status" in command else f"all {NODES * GPUS} "
            assert whole in " ".join(table.split()), table[-2000:]
            return elapsed()

        def kubectl():
            words = "get", "pods", "-A", "-o", "json", f"--cache-dir={cluster.dir}"
            return timed([cluster.tools / "kubectl", f"--kubeconfig={config}", *words])

        def figure(mode, command="status"):
            ours, floor = medians(5, lambda: status(command), kubectl)
            name = f"`kubectl mps {command}`, {NODES} nodes of {GPUS} GPUs, {mode}"
            return Figure(name, ours, "ms", floor, "`kubectl get`", at_most=3000)

        def reserve(index):
            pod = reservation_pod(f"gpu{index % GPUS}", node=nodes[index // GPUS])
            pod["metadata"]["annotations"] = {"mps-agent.io/state": "ready"}
            cluster.create(pod)

        list(pool.map(lambda node: chart_pod(cluster, "node", node, server.server_port), nodes))
        plugins = list(pool.map(lambda node: chart_pod(cluster, "device-plugin", node), nodes))
        for command in ("status", "status --problems", "capacity"):
            yield figure("device plugin", command)
        list(pool.map(cluster.delete, plugins))
        list(pool.map(reserve, range(NODES * GPUS)))
        yield from (figure("KAI", command) for command in ("status --problems", "capacity"))
        yield (healthy := figure("KAI"))
        chart_pod(cluster, "node", "silent", silent.getsockname()[1])
        (slowed,) = medians(3, status)
        # A tenth on top of the deadline is for the noise of two medians.
        added, deadline = slowed - healthy.value, DEADLINE * 1000
        yield Figure(
            "One silent node adds", added, "ms", deadline, "its deadline", ratio_at_most=1.1
        )
        server.shutdown()
