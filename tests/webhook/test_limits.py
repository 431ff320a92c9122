"""The webhook under too many connections, too many bytes, malformed pods, and a bug of its own."""

import base64
import contextlib
import gzip
import json
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mps_agent.model.errors import UsageError
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai.webhook import hami, reservation, tenant
from mps_agent.sources.kai.webhook.decoding import MAX_BRACKETS, BadReview, read_pods, read_request
from mps_agent.sources.kai.webhook.server import MAX_CONNECTIONS, MAX_REVIEW_BYTES
from tests.testbed.cluster import tenant_pod
from tests.testbed.metrics import scrape, values
from tests.testbed.waiting import eventually
from tests.testbed.webhook import HOSTILE, Webhook, render, review

POD = tenant_pod(mps="true", gpu_fraction="0.5")
WITH_A_BUG = """
from mps_agent.__main__ import main
from mps_agent.sources.kai.webhook import tenant
tenant.inject = lambda patch, settings: {}["planted"]
main()
"""


@pytest.fixture
def webhook(sim):
    return Webhook(sim, None, render())


def admits(webhook, pod=POD):
    status, text = webhook.request("POST", "/mutate", review(pod))
    return status == 200 and "/run/nvidia-mps" in str(
        base64.b64decode(json.loads(text)["response"]["patch"])
    )


def test_idle_connections_are_capped_and_lock_nobody_out(webhook):
    context = ssl.create_default_context(cafile=webhook.cert)
    process = psutil.Process(webhook.process.pid)
    before = process.num_fds()
    with contextlib.ExitStack() as stack:
        for kind in ("tcp", "tls", "half a request"):
            for _ in range(MAX_CONNECTIONS + 20):
                peer = stack.enter_context(socket.create_connection(("127.0.0.1", webhook.port)))
                if kind != "tcp":
                    peer = context.wrap_socket(peer, server_hostname="127.0.0.1")
                    stack.enter_context(peer)
                if kind == "half a request":
                    peer.sendall(b"POST /mutate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            assert admits(webhook)
            assert process.num_fds() <= before + MAX_CONNECTIONS + 3
    eventually(lambda: process.num_fds() <= before)
    assert "Traceback" not in webhook.process.output


def test_large_reviews_take_turns_and_hold_up_no_ordinary_one(webhook):
    def send_almost_all(connection):
        almost = b" " * (MAX_REVIEW_BYTES - 1)
        with contextlib.suppress(OSError):
            connection.request("POST", "/mutate", almost, {"Content-Length": MAX_REVIEW_BYTES})
            return connection.getresponse().status

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(60) as pool:
        connections = [
            stack.enter_context(contextlib.closing(webhook.connect())) for _ in range(60)
        ]
        statuses = pool.map(send_almost_all, connections)
        assert admits(webhook)
        assert 503 in set(statuses)
    assert (
        webhook.peak_mib() < 256
    )  # all at once, they would take 240 MiB more than it does at rest
    assert "Traceback" not in webhook.process.output


def test_large_pods_are_admitted_and_intricate_ones_refused_unparsed(webhook):
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda make: admits(webhook, make(10_000)), HOSTILE.values()))
    text = {"name": "main", "env": [{"name": "JSON", "value": '{"a\\",[' * 50_000}]}
    assert admits(webhook, tenant_pod(spec={"containers": [text]}, mps="true", gpu_memory="900"))
    intricate = HOSTILE["containers"](MAX_BRACKETS)
    for body in (review(intricate), review(POD, old=intricate)):
        status, text = webhook.request("POST", "/mutate", body)
        assert status == 413
        assert "brackets" in text


def test_a_compressed_review_is_not_unpacked(webhook):
    with contextlib.closing(webhook.connect()) as connection:
        body = gzip.compress(review(POD).encode())
        connection.request("POST", "/mutate", body, {"Content-Encoding": "gzip"})
        assert connection.getresponse().status == 400


def test_a_bug_gives_500_and_is_logged_and_counted(sim):
    webhook = Webhook(sim, None, render(), program=(sys.executable, "-c", WITH_A_BUG))
    assert webhook.request("POST", "/mutate", review(POD))[0] == 500
    webhook.process.says("KeyError: 'planted'")
    assert "Traceback" in webhook.process.output
    assert webhook.request("POST", "/mutate", review(tenant_pod()))[0] == 200
    assert webhook.request("POST", "/mutate", review(POD, old=POD | {"spec": 5}))[0] == 400
    labelled = tenant_pod(mps="true", labels={"runai-gpu-group": "g"})
    assert webhook.request("POST", "/mutate", review(labelled, old=POD))[0] == 503
    metrics = scrape(webhook.metrics_port)
    assert values(metrics, "admissions_total", outcome="error") == [1, 0]
    assert values(metrics, "admissions_total", outcome="unavailable") == [0, 1]


CONTAINER = {
    "name": "main",
    "env": [{"name": "GPU_PORTION", "value": "1", "valueFrom": {}}],
    "volumeMounts": [{"name": "own", "mountPath": "/dev/shm"}],
    "resources": {"limits": {"cpu": "1"}, "requests": {"memory": "1Gi"}},
    "securityContext": {},
}
SPEC = {
    "containers": [CONTAINER],
    "initContainers": [CONTAINER | {"name": "warm"}],
    "volumes": [{"name": "own", "emptyDir": {}}],
    "imagePullSecrets": [{"name": "own"}],
    "nodeSelector": {"a": "b"},
    "securityContext": {},
}


def places(document):
    for key in document if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places(document[key])


@pytest.mark.parametrize("junk", [None, 5, True, "", "x", [], [None], [5], {}, {"name": []}])
def test_junk_in_any_field_is_refused_up_front_or_harmless(junk):
    settings = WebhookSettings(pull_secrets=["p"], node_selector={"k": "v"})
    whole = json.dumps(tenant_pod(spec=SPEC, gpu_fraction=".5", gpu_fraction_container_name="warm"))
    outcomes = set()
    for index in range(len(list(places(json.loads(whole))))):
        parent, key = list(places(pod := json.loads(whole)))[index]
        parent[key] = junk
        for function in (tenant.inject, hami.inject, reservation.host_mps):
            try:
                patch, _ = read_pods(read_request(review(pod).encode()))
                if patch.pod.spec.containers:  # as `is_reservation` demands
                    function(patch, settings)
                outcomes.add(bool(patch.operations()))
            except (BadReview, UsageError) as error:
                outcomes.add(type(error))
    assert {True, BadReview} <= outcomes


def test_a_pod_of_countless_empty_containers_is_refused_before_it_fills_the_memory():
    request = read_request(review(HOSTILE["containers"](150_000)).encode())
    with pytest.raises(BadReview, match="length <= 20000"):
        read_pods(request)
