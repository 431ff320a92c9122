"""Tenants, the ceiling and the gate, with the chart's permissions on a real API server."""

import contextlib
import json
import os
from signal import SIGKILL, SIGSTOP

import pytest

from mps_agent.linux.cgroups import Placement, parse_placement
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.cluster import KAI, reservation_pod, tenant_pod
from tests.testbed.confinement import is_confined
from tests.testbed.on_call import node_service
from tests.testbed.parts import need_root
from tests.testbed.shared_gpu import ACCOUNT, LABEL, Shared
from tests.testbed.waiting import eventually


def test_the_ceiling_is_the_largest_mps_share_on_this_node(rig, cluster, token):
    group = Shared(rig, cluster, token)
    small = group.join(900, 13)
    group.join(gpu_fraction="0.9")
    group.join(15000, 99, node="node2")
    group.ceiling(900, 13)
    assert rig.defaults(group.name) == ["900M", "13.0"]
    large = group.join(7680, 50)
    tenants = group.ceiling(7680, 50)["tenants"]
    assert sorted((t["mps"], t["share"]["memory_mib"]) for t in tenants) == [
        (False, 13824),
        (True, 900),
        (True, 7680),
    ]
    cluster.call("PATCH", f"{cluster.path(large)}/status", {"status": {"phase": "Succeeded"}})
    group.ceiling(900, 13)
    cluster.delete(small)
    assert group.ceiling(None, None)["restarts"] == 0


def test_no_pod_lifts_the_ceiling_above_what_it_asked_for(rig, cluster, token):
    group = Shared(rig, cluster, token)
    group.join(15360, 100, gpu_memory="1536")
    group.join(15360, 100, gpu_memory="768", **{"mps-agent.io/pinned-memory": "junk"})
    group.join(15360, 100, mps="false")
    group.join(15360, 100, mps=None, gpu_memory=None)
    group.join(15360, 100, **{"mps-agent.io/group": "another"})
    for request in (None, "junk", "-1"):
        group.join(15360, 100, gpu_memory=request)
        group.join(mps="true", gpu_memory=request)
    group.wait(lambda status: len(status["tenants"]) == 11)
    tenants = group.ceiling(1536, 10)["tenants"]
    assert sorted(t["share"]["memory_mib"] for t in tenants if t["mps"]) == [768, 1536]


def test_burst_is_limited_by_the_limit_and_booked_by_the_request(rig, cluster, token, pod_cgroups):
    def join(request):
        key = "nvidia.com/container.main.gpu-memory"
        return group.join(mps="true", **{f"{key}.request": request, f"{key}.limit": "10Gi"})

    group = Shared(rig, cluster, token, "--thread-factor=1.5")
    worker = rig.spawn(*pod_cgroups.enter(join("3Gi")), "sleep", 600)
    join("6Gi")
    rig.gpu_processes(f"0 mps {worker.pid} 9000 5")
    group.ceiling(10240, 60)
    status = group.wait(lambda s: {t["memory_mib"] for t in s["tenants"]} == {0, 9000})
    assert sorted(tenant["request_mib"] for tenant in status["tenants"]) == [3072, 6144]
    assert not {"over_share", "oversubscribed"} & {v["kind"] for v in status["violations"]}
    table = rig.cli("status", group.name).stdout
    assert "9000/10240M" in table
    assert "REQUEST" in table
    assert "3072M" in table

    cluster.annotated(group.pod, "ready")
    env = {"KUBECONFIG": str(cluster.admin)}
    assert "9216/15360M" in rig.cli("status", "--cluster", group.name, env=env).stdout
    result = rig.cli("status", "--cluster", "--json", group.name, env=env)
    tenants = json.loads(result.stdout)["groups"][0]["tenants"]
    assert sorted(tenant["share"]["thread_percentage"] for tenant in tenants) == [30, 60]

    rig.gpu_processes(f"0 mps {worker.pid} 10241 5")
    assert "share of 10240 MiB" in group.violation("over_share")["message"]
    join("7Gi")
    assert "add up to 16384 MiB" in group.violation("oversubscribed")["message"]


def test_a_live_server_follows_the_ceiling_both_ways(sim, cluster, token):
    group = Shared(sim, cluster, token)
    pod = group.join(900, 13)
    group.ceiling(900, 13)
    assert "900 MiB and 13%" in sim.client(group=group.name).output
    cluster.delete(pod)
    group.ceiling(None, None)
    assert "holds 15000 MiB" in sim.client("--allocate=15000M", group=group.name).output


def test_the_watch_survives_expiry_silence_rotation_and_outage(rig, cluster, link, token):
    group = Shared(rig, cluster, token, "--resync=1", port=link.port)
    group.join(100, 10)
    group.ceiling(100, 10)
    rig.heartbeats(1, group.name)  # several watches expire meanwhile
    link.silence()
    group.join(200, 20)
    group.ceiling(200, 20)

    cluster.kubectl("delete", "serviceaccount", "-n", KAI, ACCOUNT)
    cluster.kubectl("create", "serviceaccount", "-n", KAI, ACCOUNT)
    group.agent.says("answered 401")
    cluster.kubeconfig(rig.dir / "kubeconfig", cluster.token(ACCOUNT), link.port)
    group.join(300, 30)
    group.ceiling(300, 30)

    link.cut()
    status = group.wait(lambda status: not status["tenants_known"])
    assert status["wanted_limits"] == {"memory_mib": 300, "thread_percentage": 30}
    link.up = True
    group.join(400, 40)
    assert group.ceiling(400, 40)["restarts"] == 0


@pytest.fixture
def pids_cgroup():
    with scratch_cgroup("pids") if is_confined() else contextlib.nullcontext() as cgroup:
        yield cgroup


@pytest.mark.confined
def test_the_watch_and_the_annotator_outlast_a_pids_limit(rig, cluster, token, pids_cgroup):
    group = Shared(rig, cluster, token, "--resync=1")
    cluster.annotated(group.pod, "ready")
    (pids_cgroup / "pids.max").write_text("0")
    (pids_cgroup / "cgroup.procs").write_text(str(group.agent.agent_pid))
    group.agent.says("watching the node's pods fails: cannot start a thread")
    rig.signal_daemon(SIGKILL, group.name)
    group.agent.says("annotating the pod fails: cannot start a thread")
    group.join(100, 10)
    group.wait(lambda status: not status["tenants_known"])

    (rig.bin / "nvidia-cuda-mps-server").unlink()  # news that only a live annotator can tell
    (pids_cgroup / "pids.max").write_text("max")
    group.wait(lambda status: status["tenants_known"] and status["tenants"])
    eventually(lambda: "was not found" in cluster.annotations(group.pod)["mps-agent.io/reason"])


@pytest.mark.confined
@pytest.mark.parametrize("pids", ["1", "2"])  # room for the keeper, and for the agent too
def test_a_pids_limit_at_the_start_is_waited_out(rig, cluster, pids_cgroup, pids):
    (pids_cgroup / "pids.max").write_text(pids)
    enter = "sh", "-c", f'echo $$ >{pids_cgroup}/cgroup.procs && exec "$@"', "-"
    cluster.reserve(rig, pod := cluster.create(reservation_pod("starved")), prefix=enter)
    eventually(lambda: int((pids_cgroup / "pids.events").read_text().split()[1]) >= 5)
    (pids_cgroup / "pids.max").write_text("max")
    cluster.annotated(pod, "ready")


def test_changes_become_events(rig, cluster, token):
    group = Shared(rig, cluster, token)
    (rig.bin / "nvidia-cuda-mps-server").unlink()
    rig.signal_daemon(SIGKILL, group.name)
    assert "was not found" in eventually(lambda: cluster.events(group.pod, "MpsDown"))[0]
    assert (
        "killed by SIGKILL"
        in eventually(lambda: cluster.events(group.pod, "MpsDaemonRestarted"))[0]
    )


@pytest.mark.parametrize("tenant_stays", [False, True])
def test_the_directory_stays_for_a_tenant(rig, cluster, token, tenant_stays):
    group = Shared(rig, cluster, token)
    tenant = group.join(100, 10)
    if not tenant_stays:
        cluster.delete(tenant)
    cluster.delete(group.pod)
    assert (group.agent.stop(), rig.pipe(group.name).exists()) == (0, tenant_stays)


def test_a_restarted_container_needs_no_api_server_for_its_daemon(rig, cluster, link):
    pod = cluster.create(reservation_pod("g"))
    link.cut()
    env = {"POD_UID": pod["metadata"]["uid"], "NODE_NAME": "node1", "MPS_AGENT_GROUP": "g"}
    cluster.reserve(rig, pod, port=link.port, env=env)
    rig.wait("ready", "g")
    link.up = True
    cluster.annotated(pod, "ready")


def test_the_selinux_label_is_set(rig, cluster, token):
    need_root()
    label = "system_u:object_r:container_file_t:s0"
    group = Shared(rig, cluster, token, "--selinux-label", label)
    assert os.getxattr(rig.pipe(group.name), "security.selinux").rstrip(b"\0") == label.encode()


def test_cluster_status_names_old_reservations_and_who_holds_them(rig, cluster, token):
    group = Shared(rig, cluster, token)
    group.join(100, 10)
    cluster.annotated(group.pod, "ready")
    cluster.create(reservation_pod("old", node="node9"))
    holder = cluster.create(tenant_pod(spec={"nodeName": "node9"}, labels={f"{LABEL}/old": "old"}))
    env = {"KUBECONFIG": str(cluster.admin)}
    result = rig.cli("status", "--cluster", env=env)
    assert result.returncode == 1
    assert f"it goes when these pods do: default/{holder['metadata']['name']}" in result.stdout
    service = node_service(cluster, rig, namespace="default")
    result = rig.cli("status", "--cluster", "--json", group.name, env=env)
    cluster.delete(service.pod)
    (found,) = json.loads(result.stdout)["groups"]
    assert (result.returncode, found["node"], len(found["tenants"])) == (0, "node1", 1)


def test_the_gate_says_why_it_waits(rig):
    rig.pipe().mkdir(parents=True)
    assert "agent has not started yet" in rig.gate(2048)
    agent = rig.run("--memory-limit", "2047M")
    eventually(lambda: "does not cover this share (2048 MiB" in rig.gate(2048))
    agent.stop(SIGKILL)
    assert "agent is not running" in rig.gate(2048)
    rig.run("--memory-limit", "2G")
    eventually(lambda: not rig.gate(2048))


def test_the_gate_holds_while_the_daemon_hangs_but_not_while_it_is_only_degraded(rig):
    (rig.nvml / "fail-mode").write_text("4")
    rig.run("--no-start-server", "--compute-mode=exclusive", state="degraded")
    eventually(lambda: not rig.gate(2048))
    rig.signal_daemon(SIGSTOP)
    rig.wait(reason="does not answer")
    eventually(lambda: "MPS is degraded: the daemon does not answer" in rig.gate(2048))


UID, ID = "0b7f3a1c-5d2e-4f60-8a9b-1c2d3e4f5a6b", "ab" * 32
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    "text",
    [
        f"9:name=systemd:/\n4:memory:/kubepods/burstable/pod{UID}/{ID}\n0::/",
        f"0::/kubepods/pod{UID}/crio-{ID}",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{ID}.scope\n",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/crio-{ID}.scope/container",
        f"0::/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
        f"0::/../../{SLICE}/cri-containerd-{ID}.scope",
        f"0::/../../pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/{ID}/kubepods/pod{'1' * 32}/{'c' * 64}",
    ],
)
def test_cgroup_paths(text):
    assert parse_placement(text) == Placement(UID, ID)
    assert parse_placement(text.replace("pod0", "0")[:90]) is None


def test_the_pods_of_a_group_that_stays_without_a_daemon_are_violations(rig, cluster, token):
    group = Shared(rig, cluster, token)
    pod, without_mps = group.join(1000, 10), group.join(gpu_memory="500")
    group.wait(lambda status: len(status["tenants"]) == 2)
    control = (rig.bin / "nvidia-cuda-mps-control").rename(rig.dir / "away")
    rig.signal_daemon(SIGKILL, group.name)
    assert group.violation("no_daemon")["pod"] == pod["metadata"]["name"]
    eventually(lambda: cluster.events(pod, "MpsNoDaemon"))
    control.rename(rig.bin / "nvidia-cuda-mps-control")
    group.wait(lambda status: status["state"] == "ready" and not status["violations"])
    assert cluster.events(without_mps, "MpsNoDaemon") == []


def test_a_pod_hears_what_the_webhook_has_replaced(rig, cluster, token):
    noted = {"mps-agent.io/replaced": "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE,/dev/shm,junk"}
    shm = {"driver": "mps-agent.io", "volumeAttributes": {"directory": "shm-or/own"}}
    mount = {"name": "mps-agent-shm", "mountPath": "/dev/shm"}
    spec = {"containers": [{"name": "main", "image": "x", "volumeMounts": [mount]}]}
    spec["volumes"] = [{"name": "mps-agent-shm", "csi": shm}]
    pod = Shared(rig, cluster, token).join(1000, 10, spec=spec, **noted)
    eventually(lambda: cluster.events(pod, "MpsShmReplaced"))
    (told,) = eventually(lambda: cluster.events(pod, "MpsVariableReplaced"))
    assert "own CUDA_MPS_ACTIVE_THREAD_PERCENTAGE was replaced" in told
