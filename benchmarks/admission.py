"""The webhook, the gate, the image and `status --cluster`, with 1,000 reservations in the API."""

import base64
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import jsonpatch

from benchmarks.measure import Figure, medians, p99, python, stopwatch, timed
from testbed.cluster import KAI, Cluster, reservation_pod, tenant_pod
from testbed.node import BASE, build_image
from testbed.rig import MPS_AGENT, Rig
from testbed.sandbox import Sandbox
from testbed.shared_gpu import ACCOUNT, Shared, grant_reservations
from testbed.webhook import Webhook, grant, render, review

SAID = {"mps-agent.io/state": "ready", "mps-agent.io/gpu-memory-mib": "15360"}


def at_50_a_second(connection, method, path, bodies):
    times, began = [], time.perf_counter()
    for index, body in enumerate(bodies):
        time.sleep(max(0, began + index / 50 - time.perf_counter()))
        elapsed = stopwatch()
        connection.request(method, path, body)
        response = connection.getresponse()
        answer = response.read()
        times.append(elapsed())
        assert response.status == 200 and (body is None or b'"patch"' in answer), answer
    return p99(times[10:])


def reserve(cluster, index):
    pod = reservation_pod(str(uuid4()), node=f"node{index // 8}")
    pod["metadata"]["annotations"] = SAID
    return cluster.create(pod)["metadata"]["labels"]


def bench_webhook():
    with closing(Cluster()) as cluster, closing(Rig("550")) as rig:
        grant(cluster, objects := render())
        webhook = Webhook(rig, cluster, objects)
        pod = tenant_pod(mps="true", gpu_fraction="0.5")
        patch = json.loads(webhook.request("POST", "/mutate", review(pod))[1])["response"]["patch"]
        wired = jsonpatch.apply_patch(pod, json.loads(base64.b64decode(patch)))

        with closing(webhook.connect()) as connection:
            floor = at_50_a_second(connection, "GET", "/healthz", [None] * 510)
            create = at_50_a_second(connection, "POST", "/mutate", [review(pod)] * 510)
            yield Figure("Admission p99, CREATE", create, "ms", floor, "`/healthz`", at_most=10)
            groups = []
            for total in (100, 1000):
                with ThreadPoolExecutor(4) as pool:
                    groups += pool.map(lambda n: reserve(cluster, n), range(len(groups), total))
                labelled = [wired | {"metadata": wired["metadata"] | {"labels": g}} for g in groups]
                bodies = [review(labelled[n % total], wired) for n in range(510)]
                stamp = at_50_a_second(connection, "POST", "/mutate", bodies)
                name = f"Admission p99, stamp, {total} reservations"
                yield Figure(name, stamp, "ms", floor, "`/healthz`", at_most=25)

        env = rig.env | {"KUBECONFIG": str(cluster.admin)}
        ours, theirs = medians(
            5,
            lambda: timed([MPS_AGENT, "status", "--cluster"], env=env),
            lambda: timed(
                [cluster.tools / "kubectl", "get", "pods", "-n", KAI, "-o", "json"],
                env=env | {"HOME": str(rig.dir)},
            ),
        )
        yield Figure("`status --cluster`, 1000 groups", ours, "ms", theirs, "`kubectl get`")


def bench_api_load():
    def requests():
        pattern = r'^apiserver_request_total\{.*resource="(?:pods|events)".*\} (\d+)$'
        return sum(map(int, re.findall(pattern, cluster.call("GET", "/metrics"), re.MULTILINE)))

    with closing(Cluster()) as cluster, closing(Rig("550")) as rig:
        grant_reservations(cluster)
        groups = [Shared(rig, cluster, cluster.token(ACCOUNT)) for _ in range(8)]
        for group in groups:
            cluster.annotated(group.pod, "ready")
        time.sleep(20)  # past the start, and to mid-way between two renewals
        before = requests()
        time.sleep(150)
        yield Figure("API requests per idle GPU", (requests() - before) / 8 / 2.5, "a minute")


def bench_gate():
    with closing(Rig("550")) as rig:
        rig.run()
        env = rig.env | {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe())}
        value, floor = medians(
            21, lambda: timed([MPS_AGENT, "wait"], env=env), lambda: python("import typer")
        )
    yield Figure("The gate passes", value, "ms", floor, "importing typer", ratio_at_most=2)


def bench_image():
    with closing(Sandbox("buildah", "mmdebstrap")) as box:
        size, base = build_image(box).stat().st_size / 1e6, BASE.stat().st_size / 1e6
    yield Figure("The image adds", size - base, "MB", base, "its base", at_most=200)
