"""The webhook and the image, with 1,000 reservations in the API."""

import base64
import json
import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException
from uuid import uuid4

import jsonpatch

from mps_agent.k8s.watch import watch_seconds
from mps_agent.model.settings import ReserveSettings
from mps_agent.sources.kai.webhook.decoding import MAX_BRACKETS
from tests.benchmarks.measure import Figure, medians, p99, stopwatch
from tests.testbed.cluster import Cluster, reservation_pod, tenant_pod
from tests.testbed.images import BASE, build_image
from tests.testbed.rig import Rig
from tests.testbed.sandbox import Sandbox
from tests.testbed.shared_gpu import ACCOUNT, Shared, grant_reservations
from tests.testbed.webhook import HOSTILE, Webhook, grant, render, review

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


def review_ms(connection, body):
    """On a connection that stays open, as the API server's do, or is opened again."""
    elapsed = stopwatch()
    connection.request("POST", "/mutate", body)
    answer = connection.getresponse().read()
    assert b'"patch"' in answer, answer
    return elapsed()


def largest_reviews(make):
    """Two of 2.9 MiB: one with as many parts as fit, and one with as many as are still parsed."""
    size = int(2.9 * 2**20)
    sample = review(make(1000)).encode()
    pod = make(990 * MAX_BRACKETS // (sample.count(b"{") + sample.count(b"[")))
    pod["spec"]["containers"][0]["args"] = ["x" * max(0, size - len(review(pod)))]
    return review(make(1000 * size // len(sample))), review(pod)


def bench_webhook_under_load():
    ordinary = review(tenant_pod(mps="true", gpu_fraction="0.5"))
    large = [body for make in HOSTILE.values() for body in largest_reviews(make)]

    def send(body):
        with suppress(OSError, HTTPException):  # it may be cut off
            webhook.request("POST", "/mutate", body)

    def peak(name):
        assert webhook.request("POST", "/mutate", ordinary)[0] == 200
        return Figure(f"Webhook's peak, {name}", webhook.peak_mib(), "MiB", rest, "at rest", 256)

    with closing(Rig("550")) as rig, ExitStack() as stack:
        webhook = Webhook(rig, None, render())
        rest = webhook.peak_mib()
        context = ssl.create_default_context(cafile=webhook.cert)
        for kind in ("TCP", "TLS"):
            for _ in range(750):
                peer = stack.enter_context(socket.create_connection(("127.0.0.1", webhook.port)))
                if kind == "TLS":
                    stack.enter_context(context.wrap_socket(peer, server_hostname="127.0.0.1"))
            yield peak(f"750 idle {kind} connections")
        for body in large:
            send(body)
        yield peak("and 2.9 MiB reviews")
        with ThreadPoolExecutor(100) as pool, closing(webhook.connect()) as connection:
            (quick,) = medians(5, lambda: review_ms(connection, ordinary))
            flood, times = [pool.submit(send, body) for body in large * 50], []
            newcomer = []
            while not all(each.done() for each in flood):
                times.append(review_ms(connection, ordinary))
                if len(times) % 10 == 0:
                    with closing(webhook.connect()) as fresh:
                        newcomer.append(review_ms(fresh, ordinary))
        yield peak("and 100 of those at once")
        yield Figure("Slowest ordinary review meanwhile", max(times), "ms", quick, "at rest", 4000)
        yield Figure("The same on a new connection", max(newcomer), "ms", quick, "at rest")

        connection = stack.enter_context(closing(webhook.connect()))
        for shape, make in HOSTILE.items():  # small enough that none waits for room
            bodies = review(make(16_000)), review(make(2000))
            value, floor = medians(5, *(lambda b=b: review_ms(connection, b) for b in bodies))
            name = f"Review of 16,000 {shape}"
            yield Figure(name, value, "ms", floor, "2,000", ratio_at_most=12)


def bench_api_load():
    """No watch is renewed in so short a run, so renewals are added at their highest rate."""

    def requests():
        pattern = r'^apiserver_request_total\{.*resource="(?:pods|events)".*\} (\d+)$'
        return sum(map(int, re.findall(pattern, cluster.call("GET", "/metrics"), re.MULTILINE)))

    with closing(Cluster()) as cluster, closing(Rig("550")) as rig:
        grant_reservations(cluster)
        groups = [Shared(rig, cluster, cluster.token(ACCOUNT)) for _ in range(8)]
        for group in groups:
            cluster.annotated(group.pod, "ready")
        time.sleep(5)  # until the Events are out
        before = requests()
        time.sleep(150)  # two bookmarks, and past the deadline for silence
        others = (requests() - before) / 8 / 2.5
        renewals = 60 / watch_seconds(ReserveSettings.resync.default)[0]
        yield Figure("API requests per idle GPU", others + renewals, "a minute", at_most=0.5)


def bench_image():
    with closing(Sandbox("buildah", "mmdebstrap")) as box:
        size, base = build_image(box).stat().st_size / 1e6, BASE.stat().st_size / 1e6
    yield Figure("The image adds", size - base, "MB", base, "its base", at_most=200)
