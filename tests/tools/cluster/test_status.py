"""`kubectl mps status` and `events`, through a real API server's pod proxy, as the viewer."""

import json
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from signal import SIGSTOP

import pytest

from mps_agent import __version__
from mps_agent.model.events import Event, History
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GpuStatus, GroupStatus, State
from mps_agent.rundir.history import write_history
from mps_agent.tools.cluster.groups import NoSuchGroup, SeveralGroups, find_group
from tests.testbed.on_call import KEY, KUBECTL_MPS, NAMESPACE, chart_pod, node_service
from tests.testbed.rig import SIMULATED, uuid


def record(rig, group, *events):
    """Write a history. Each event is its age in minutes, its code, and any further fields."""
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    made = [
        Event(now - timedelta(minutes=age), group, code, *(rest or ["it happened"]))
        for age, code, *rest in events
    ]
    write_history(GroupPaths(rig.root, group), History(events=made))


def summary(found):
    return [(g["node"], g["state"], g["reason_code"], g["live"]) for g in found["groups"]]


def test_both_modes_show_live_use_and_any_name_finds_a_group(
    on_call, rig, make_rig, reserve, plugin, pod_cgroups
):
    group = reserve(rig)
    pod = group.join(1000, 10)
    worker = rig.spawn(*pod_cgroups.enter(pod), "sleep", 600)
    rig.gpu_processes(f"0 mps {worker.pid} 700 25")
    group.wait(lambda status: [t["memory_mib"] for t in status["tenants"]] == [700])
    node_service(on_call.cluster, rig)
    for node in ("node2", "node3"):
        other = make_rig(SIMULATED)
        _, kubelet = plugin(other, node)
        kubelet.pods[f"on-{node}"] = kubelet.healthy()[:3]
        other.wait("ready", until=lambda status: status["tenants"])
        node_service(on_call.cluster, other, node)

    result = on_call.run(rig, "status")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert rows[1] == f"node1 {group.name} ready Tesla T4 1 1 1000/15360M 700M 25% {__version__}"
    assert rows[2].startswith("node2 gpu0 ready Simulated T4 0 (1 unused) 1 4608/15360M")
    assert result.returncode == 0

    def node_of(name):
        (found,) = on_call.json(rig, "status", name)["groups"]
        return found["node"]

    tenant = f"default/{pod['metadata']['name']}"
    assert [node_of(name) for name in (uuid(0), "node3/gpu0", "default/on-node2")] == [
        *("node1", "node3", "node2")
    ]
    assert "700/1000M" in on_call.run(rig, "status", tenant).stdout
    for name, said in (("gpu0", "any of node2/gpu0, node3/gpu0"), ("a/b", "no group a/b")):
        result = on_call.run(rig, "status", name)
        assert result.returncode == 2
        assert said in result.stderr


def test_an_annotation_alone_never_makes_a_group_ready(on_call, rig, reserve):
    cluster = on_call.cluster
    group = reserve(rig)
    group.join(1000, 10)
    result = on_call.run(rig, "status")
    assert (result.returncode, result.stdout.count("no node service runs there")) == (1, 1)
    assert result.stdout.splitlines()[1].split()[2:] == [
        *("unknown", "?", "0", "(1", "unknown)", "1", "1000/15360M", "?", "?", __version__)
    ]

    service = node_service(cluster, rig)
    cluster.kubectl(
        "create",
        "clusterrolebinding",
        "x",
        "--clusterrole=mps-agent-viewer",
        "--serviceaccount=default:tenant",
    )
    found = on_call.json(rig, "status", user="tenant")
    examined = on_call.run(rig, "doctor", user="tenant")
    cluster.kubectl("delete", "clusterrolebinding", "x")
    assert "[forbidden]" in examined.stdout, examined.stderr
    assert summary(found) == [("node1", "unknown", "Forbidden", False)]

    group.kill()
    assert summary(on_call.json(rig, "status")) == [("node1", "unsupervised", "NoAgent", True)]
    assert "viewer role" in on_call.run(rig, "status", user="tenant").stderr

    service.send_signal(SIGSTOP)
    chart_pod(cluster, "some-later-source", "node2")
    found = on_call.json(rig, "status")
    assert summary(found) == [
        ("node1", "unknown", "NodeSilent", False),
        ("node2", "unknown", "NoNodeService", False),
    ]
    assert [problem["nodes"] for problem in found["problems"]] == [["node1"], ["node2"]]
    assert "[node-silent]" in on_call.run(rig, "doctor").stdout


def test_an_agent_with_another_image_than_the_webhook_gives_is_outdated(on_call, rig, reserve):
    reserve(rig)
    webhook = chart_pod(on_call.cluster, "webhook", "node9")
    on_call.cluster.patch(webhook, labels={"controller-revision-hash": None})
    assert f"{__version__} (old version)" in on_call.run(rig, "status").stdout
    ids = {finding["id"] for finding in on_call.json(rig, "doctor")["findings"]}
    assert ids == {"old-version", "webhook-down", "no-node-service"}


def test_a_tenant_cannot_pose_as_a_node_service(on_call, rig, reserve):
    reserve(rig)
    node_service(on_call.cluster, rig, namespace="default")
    chart_pod(on_call.cluster, "node", "node2", port=1, namespace=NAMESPACE)
    assert summary(on_call.json(rig, "status")) == [("node1", "unknown", "NoNodeService", False)]


def test_events_outlast_groups_and_pods_and_can_be_followed(on_call, sim, make_rig):
    other = make_rig(SIMULATED)
    for rig, node in ((sim, "node1"), (other, "node2")):
        rig.run()
        node_service(on_call.cluster, rig, node)
    record(sim, "gpu0", *((300 - n, f"Code{n}") for n in range(7)))
    record(other, "gone", (200, "Evicted", "out\x1b[2J", ["team/left"]), (5, "DaemonDied"))

    def codes(*words):
        lines = on_call.run(sim, "events", "--json", *words).stdout.splitlines()
        return [(event["node"], event["code"]) for event in map(json.loads, lines)]

    evicted, died = ("node2", "Evicted"), ("node2", "DaemonDied")
    assert codes()[-3:] == [("node1", "Code6"), evicted, died]
    assert (codes("--since=1h"), codes("team/left"), codes("gone")) == (
        [died],
        [evicted],
        [evicted, died],
    )
    assert len(codes("node1/gpu0")) == 7
    assert on_call.run(sim, "events", "nothing").returncode == 2
    for shown in (sim.cli("status", "gpu0"), on_call.run(sim, "status", "node1/gpu0")):
        assert [f"Code{n}" in shown.stdout for n in (1, 2, 6)] == [False, True, True]

    following = on_call.start(sim, "events", "--follow", user="viewer")
    following.says("node2/gone  Evicted  out\\x1b[2J (pods: team/left)")
    record(other, "new", (0, "GpuFault"))
    following.says("node2/new  GpuFault")
    assert following.output.count("Code6") == 1


def test_a_bad_query_is_refused(on_call, rig):
    port = node_service(on_call.cluster, rig).pod["spec"]["containers"][0]["ports"][0]

    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port['containerPort']}{path}") as response:
            return response.read().decode()

    for query in ("group=../x", "since=soon"):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            get(f"/v1/events?key={KEY}&{query}")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--context", "other", "status"], "get-contexts"),
        (["restart", "--all"], "one at a time"),
        (["status", "a/b/c"], "NAMESPACE/POD"),
        (["doctor", "--client"], "look at this machine"),
        (["reap"], "name one group"),
        (["ctl"], "No such command"),
        (["status", "--node=nowhere"], "no group on node"),
    ],
)
def test_bad_usage(on_call, sim, words, said):
    env = {"KUBECONFIG": str(on_call.configs["viewer"])}
    result = sim.cli(*words, program=[KUBECTL_MPS], env=env)
    assert result.returncode == 2, result.stderr
    assert said in result.stderr


def test_the_start_of_a_uuid_names_a_group_and_the_start_of_no_other_name_does():
    names = "3f2a91c0-0000-4000-8000-000000000001", "3f2a77d1-0000-4000-8000-000000000002", "gpu10"
    gpus = [GpuStatus(f"GPU-{n}bcdef00-0000-0000-0000-000000000000") for n in "abc"]
    groups = [
        GroupStatus(name=name, state=State.READY, node="n", gpu=gpu)
        for name, gpu in zip(names, gpus, strict=True)
    ]
    for typed, meant in (("3f2a9", 0), ("n/3F2A7", 1), ("gpu-cbcd", 2), (f"n/{gpus[1].uuid}", 1)):
        assert find_group(groups, typed) is groups[meant]
    with pytest.raises(SeveralGroups):
        find_group(groups, "3f2a")
    for typed in ("gpu1", "3", "other/3f2a9"):
        with pytest.raises(NoSuchGroup):
            find_group(groups, typed)
