"""Real pods on the real kubelet, whose real pids the NVML stand-in reports."""

import json
import re
import subprocess
import types

import pytest

from tests.testbed.metrics import program, values
from tests.testbed.node import CHART, group_of
from tests.testbed.waiting import eventually
from tests.testbed.webhook import one, render

TWO_WORKERS = ["sh", "-c", "sleep infinity & sleep infinity & wait"]


def crowd(node, reservation, gpu=0):
    """A pod with two workers over its share, one outside MPS, and a neighbour within its share."""
    pods = [node.workload(gpu_memory="1000", mps="true") for _ in range(3)]
    pods[0]["spec"]["containers"][0]["command"] = TWO_WORKERS
    node.running(*(node.place(pod, reservation) for pod in pods))
    greedy, outsider, neighbour = pods
    workers = eventually(lambda: len(pids := node.pids(greedy)) == 2 and pids)
    node.gpu_processes(
        *(f"{gpu} mps {pid} 800 20" for pid in workers),
        f"{gpu} compute {node.pids(outsider)[0]} 100 5",
        f"{gpu} mps {node.pids(neighbour)[0]} 900 5",
    )
    return types.SimpleNamespace(
        reservation=reservation, greedy=greedy, outsider=outsider, neighbour=neighbour
    )


def name(pod):
    return pod["metadata"]["name"]


@pytest.fixture(scope="module")
def gpu(node):
    node.offer_gpus(2)
    node.helm("webhook.replicas=1")
    yield crowd(node, node.reserve())
    node.uninstall()


def test_violations_are_reported_once_and_nobody_is_evicted(node, gpu):
    status = node.wait(gpu.reservation, lambda status: len(status["violations"]) == 2)
    found = {(violation["kind"], violation["pod"]) for violation in status["violations"]}
    assert found == {("over_share", name(gpu.greedy)), ("outside_mps", name(gpu.outsider))}
    eventually(lambda: node.events(gpu.outsider, "MpsOutsideMps"))
    (message,) = eventually(lambda: node.events(gpu.greedy, "MpsOverShare"))
    assert "1600 MiB" in message
    table = node.sh(node.ours("node"), f"mps-agent status {group_of(gpu.reservation)} || true")
    assert "1600/1000M" in table
    assert f"{name(gpu.neighbour)}/main" in table
    assert "deletionTimestamp" not in node.get(gpu.greedy)["metadata"]


def test_the_node_service_can_restart_and_list(node, gpu):
    pod, group = node.ours("node"), group_of(gpu.reservation)
    assert "add --force" in node.sh(pod, f"mps-agent restart {group} 2>&1 || true")
    assert "gives each client" in node.sh(pod, f"mps-agent restart {group} --force")
    row = node.sh(pod, f"mps-agent status --cluster | grep '^node1 .*{group}'")
    assert "Tesla T4" in row
    assert "(old" not in row
    refusal = node.mps("restart", f"default/{name(gpu.greedy)}").stderr
    assert f"pod default/{name(gpu.greedy)}" in refusal
    assert "pid " not in refusal


def as_discovered(pod):
    labels = {"__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"]}
    for kind in ("label", "annotation"):
        for key, text in pod["metadata"][f"{kind}s"].items():
            labels[f"__meta_kubernetes_pod_{kind}_{re.sub('[^a-zA-Z0-9]', '_', key)}"] = text
    return labels


def test_prometheus_scrapes_it_and_answers_every_dashboard_query(node, gpu):
    box = node.box
    targets = [f"{node.ours(part)['status']['podIP']}:9450" for part in ("node", "webhook")]
    stray = box.inside("pgrep", "-xo", "etcd").stdout.strip()  # on the GPU, and in no pod
    with (node.driver / "nvml/processes").open("a") as file:
        file.write(f"0 compute {stray} 10 0\n")
    texts = [node.scrape(), box.inside("curl", "-sf", f"{targets[1]}/metrics").stdout]
    for text in texts:
        subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    assert values(
        texts[0], "container_memory_used_bytes", pod=name(gpu.greedy), container="main"
    ) == [1600 << 20]
    assert values(texts[0], "pod_violation", kind="outside_mps", pod=name(gpu.outsider)) == [1]

    # The ServiceMonitor's rules, on the labels that Prometheus' discovery gives a pod.
    (endpoint,) = one(render("monitoring.serviceMonitor=true"), "ServiceMonitor")["spec"][
        "endpoints"
    ]
    rules = re.sub("(source|target)L", r"\1_l", json.dumps(endpoint["relabelings"]))
    found = [
        {"targets": [target], "labels": as_discovered(node.ours(part))}
        for part, target in zip(("node", "webhook"), targets, strict=True)
    ]
    job = {"job_name": "x", "honor_labels": True, "static_configs": found}
    job["relabel_configs"] = json.loads(rules)
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (box.work / "prometheus.yml").write_text(json.dumps(config))
    start = f"{program('prometheus')} --config.file=prometheus.yml --storage.tsdb.path=tsdb"
    start += " --web.listen-address=127.0.0.1:9090"
    pid = node.run("sh", "-c", f"cd {box.work}; setsid {start} >log/prometheus.log 2>&1 & echo $!")

    def answer(query):
        words = "curl", "-s", "127.0.0.1:9090/api/v1/query", "--data-urlencode", f"query={query}"
        reply = box.inside(*words, check=False).stdout
        return reply.startswith("{") and json.loads(reply).get("data", {}).get("result")

    dashboards = (json.loads(path.read_text()) for path in CHART.glob("files/*.json"))
    for target in (t for each in dashboards for panel in each["panels"] for t in panel["targets"]):
        query = re.sub(r"\$(node|group|namespace)", ".*", target["expr"])
        eventually(lambda query=query: answer(query), query, 60, 0.3)
    node.run("kill", pid)


def test_a_dead_groups_directory_is_swept(node, gpu):
    (node.root / "dead/pipe").mkdir(parents=True)
    eventually(lambda: not (node.root / "dead").exists(), timeout=60, pause=0.2)
    assert (node.root / group_of(gpu.reservation)).exists()


@pytest.mark.spends
def test_with_eviction_on_offenders_go_and_the_neighbour_stays(node, gpu):
    node.helm("webhook.replicas=1", "enforcement.onViolation=evict", "enforcement.graceSeconds=2")
    second = crowd(node, node.reserve(), gpu=1)
    groups = json.loads(node.mps("status", "--json").stdout)["groups"]
    # The first reservation follows these settings too, and so is not outdated.
    assert [group["outdated"] for group in groups if group["reservation"]] == [None, None]
    for pod in (second.greedy, second.outsider):
        assert (
            "was evicted"
            in eventually(lambda pod=pod: node.events(pod, "MpsEvicted"), timeout=60)[0]
        )
    status = node.wait(second.reservation, lambda status: len(status["tenants"]) == 1)
    assert status["tenants"][0]["name"] == name(second.neighbour)
    assert "deletionTimestamp" not in node.get(second.neighbour)["metadata"]
