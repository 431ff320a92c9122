"""Violations of pods and what follows, with a real API server and real cgroups."""

import copy
import os
from signal import SIGKILL
from uuid import uuid4

import pytest

from mps_agent.model.status import Violation
from mps_agent.tenancy.enforcement import ViolationTimer
from tests.testbed.cluster import KAI, Refused, free_port, reservation_pod, tenant_pod
from tests.testbed.shared_gpu import ACCOUNT, LABEL, Shared
from tests.testbed.waiting import eventually
from tests.testbed.webhook import grant, one, render

EVICT = "--on-violation=evict", "--violation-grace=1"


def evicted(cluster, pod):
    return "deletionTimestamp" in cluster.get(pod)["metadata"]


def protect(cluster, pod):
    name, path = pod["metadata"]["name"], "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    cluster.patch(pod, labels={"budget": name})
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"budget": name}}}
    cluster.call("POST", path, {"metadata": {"name": name}, "spec": spec})
    cluster.call("PATCH", f"{path}/{name}/status", {"status": {"observedGeneration": 1}})


def test_only_an_unbroken_violation_falls_due():
    over, short = (Violation(kind, "", "n", "p", "uid") for kind in ("over_share", "short_share"))
    timer = ViolationTimer(grace=60)
    history = [(0, [over]), (59, [over]), (61, []), (62, [over]), (121, [over, short])]
    assert [timer.due(found, at) for at, found in history] == [[]] * 5
    assert timer.due([over, short], 122) == [over]


@pytest.mark.slow
def test_the_chart_grants_eviction_unless_it_is_turned_off():
    def may_evict(*values):
        return [
            each["metadata"]["name"]
            for each in render(*values)
            if "'pods/eviction'" in str(each.get("rules"))
        ]

    assert may_evict("enforcement.onViolation=report") == ["mps-agent-renewer"]
    assert set(may_evict()) == {"mps-agent-renewer", "mps-agent-reservation", "mps-agent-node"}


def hold(rig, pod_cgroups, pod, *sizes):
    """Return NVML's lines for processes of these sizes in a pod."""
    return [
        f"0 mps {rig.spawn(*pod_cgroups.enter(pod), 'sleep', 600).pid} {mib} 0" for mib in sizes
    ]


def test_by_default_an_excess_is_ended_only_once_it_takes_a_neighbours_memory(
    rig, cluster, token, pod_cgroups
):
    group = Shared(rig, cluster, token, "--violation-grace=3")
    greedy = group.join(3500, 20)
    rig.gpu_processes(*hold(rig, pod_cgroups, greedy, *[3400] * 4))
    assert "Set `processes` to 4, which gives each 875 MiB" in group.violation("over_share")["cure"]
    assert (rig.heartbeats(4, group.name)["takes_work"], evicted(cluster, greedy)) == (True, False)

    protect(cluster, greedy)
    neighbour = group.join(10240, 60)
    status = group.wait(lambda status: status["reason_code"] == "MemoryTaken")
    assert status["takes_work"] is False
    assert "8480 MiB of what its pods have booked" in rig.gate(10240, 60, group.name)
    warning = eventually(lambda: cluster.events(greedy, "MpsTakesBookedMemory"))[0]
    assert "13600 MiB in 4 of the GPU's processes" in warning and "`processes` to 4" in warning
    eventually(lambda: cluster.events(greedy, "MpsEvictionRefused"))

    cluster.kubectl("delete", "pdb", greedy["metadata"]["name"])
    eventually(lambda: evicted(cluster, greedy))
    rig.gpu_processes()
    eventually(lambda: not rig.gate(10240, 60, group.name))
    assert not evicted(cluster, neighbour)


def test_a_burst_is_ended_only_when_its_neighbour_runs_short(rig, cluster, token, pod_cgroups):
    group = Shared(rig, cluster, token, "--violation-grace=1")
    key = "nvidia.com/container.main.gpu-memory"
    bursting = group.join(mps="true", **{f"{key}.request": "2Gi", f"{key}.limit": "14Gi"})
    neighbour = group.join(10240, 60)
    borrowed = hold(rig, pod_cgroups, bursting, 9000)
    rig.gpu_processes(*borrowed)
    group.wait(lambda status: status["reason_code"] == "MemoryBorrowed")
    status = rig.heartbeats(3, group.name)
    assert (status["takes_work"], status["violations"]) == (False, [])
    rig.gpu_processes(*borrowed, *hold(rig, pod_cgroups, neighbour, 6200))
    eventually(lambda: evicted(cluster, bursting))
    assert not evicted(cluster, neighbour)


def test_memory_that_no_mps_pod_holds_closes_the_gpu_but_holds_no_pod(rig, cluster, token):
    group = Shared(rig, cluster, token)
    group.join(10240, 60)
    rig.gpu_processes("0 compute 1 9000 0")
    status = group.wait(lambda status: status["takes_work"] is False)
    assert (status["reason_code"], rig.gate(10240, 60, group.name)) == ("MemoryTaken", "")


def test_an_agent_may_evict_only_the_gpu_pods_of_its_own_node(cluster, token):
    objects = render(f"kai.serviceAccount={ACCOUNT}")
    grant(cluster, [each for each in objects if each["metadata"]["name"].endswith("-evictions")])
    reservation = reservation_pod("evictor")
    reservation["spec"]["serviceAccountName"] = ACCOUNT
    own = cluster.create(reservation)["metadata"]
    bound = {"kind": "Pod", "apiVersion": "v1", "name": own["name"], "uid": own["uid"]}
    path = f"/api/v1/namespaces/{KAI}/serviceaccounts/{ACCOUNT}/token"
    token = cluster.call("POST", path, {"spec": {"boundObjectRef": bound}})["status"]["token"]
    agent = copy.copy(cluster)
    agent.headers = {"Authorization": f"Bearer {token}"}

    def refusal(node, labels):
        pod = cluster.create(tenant_pod(spec={"nodeName": node}, labels=labels))
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        try:
            body = eviction | {"metadata": {"name": pod["metadata"]["name"]}}
            agent.call("POST", f"{cluster.path(pod)}/eviction", body)
        except Refused as error:
            return str(error)
        return ""

    try:
        eventually(lambda: "on its own node" in refusal("node2", {LABEL: "evictor"}))
        eventually(lambda: "that have a GPU" in refusal("node1", {}))
        assert refusal("node1", {LABEL: "evictor"}) == ""
    finally:
        kinds = "validatingadmissionpolicy,validatingadmissionpolicybinding"
        cluster.kubectl("delete", kinds, "mps-agent-evictions")
        cluster.delete({"metadata": own})


def test_unknown_use_and_pods_without_mps_are_left_alone(rig, cluster, token, pod_cgroups):
    group = Shared(rig, cluster, token, *EVICT)
    pods = group.join(1000, 10), group.join(gpu_memory="1000")
    unknown, plain = (rig.spawn(*pod_cgroups.enter(pod), "sleep", 600) for pod in pods)
    group.wait(lambda status: len(status["tenants"]) == 2)
    rig.gpu_processes(f"0 mps {unknown.pid} -1 0", f"0 compute {plain.pid} 9000 0")
    group.wait(
        lambda s: {t["mps"]: t["memory_mib"] for t in s["tenants"]} == {True: None, False: 9000}
    )
    assert rig.heartbeats(3, group.name)["violations"] == []
    assert [evicted(cluster, pod) for pod in pods] == [False, False]


def test_a_client_that_came_before_its_share_and_shares_that_do_not_fit(
    rig, cluster, token, pod_cgroups
):
    group = Shared(rig, cluster, token, *EVICT, "--memory-limit=2G")
    pod = group.join(9000, 50)
    group.ceiling(2048, 50)
    rig.heartbeats(2, group.name)
    rig.gpu_processes(f"0 mps {rig.spawn(*pod_cgroups.enter(pod), 'sleep', 600).pid} 100 0")
    assert "ceiling was 2048 MiB" in group.violation("short_share")["message"]
    group.join(gpu_fraction="0.5")
    assert "add up to 16680 MiB" in group.violation("oversubscribed")["message"]
    eventually(lambda: cluster.events(pod, "MpsOversubscribed"))
    rig.heartbeats(3, group.name)
    assert (len(cluster.events(pod, "MpsShortShare")), evicted(cluster, pod)) == (1, False)


def test_stale_data_evicts_nobody(rig, cluster, token, pod_cgroups):
    group = Shared(rig, cluster, token, "--on-violation=evict", "--violation-grace=5")
    pod = group.join(1000, 10)
    rig.gpu_processes(f"0 mps {rig.spawn(*pod_cgroups.enter(pod), 'sleep', 600).pid} 2000 0")
    group.violation("over_share")
    (rig.nvml / "hang-processes").touch()
    group.wait(lambda status: not status["usage_known"])
    rig.heartbeats(4, group.name)
    assert not evicted(cluster, pod)
    (rig.nvml / "hang-processes").unlink()
    eventually(lambda: evicted(cluster, pod))


@pytest.mark.parametrize("protected", [False, True])
def test_an_eviction_respects_the_pods_budget(sim, cluster, token, pod_cgroups, protected):
    group = Shared(sim, cluster, token, *EVICT)
    pod = group.join(1000, 10)
    if protected:
        protect(cluster, pod)
    for _ in range(2):
        sim.client("--allocate=600M", group=group.name, prefix=pod_cgroups.enter(pod))
    reason = "MpsEvictionRefused" if protected else "MpsEvicted"
    assert "1200 MiB in 2" in eventually(lambda: cluster.events(pod, reason))[0]
    assert evicted(cluster, pod) != protected
    if protected:
        assert "disruption budget" in group.violation("over_share")["action"]


def test_a_fault_names_its_pods_and_an_orphans_clients_break_no_rule(
    sim, cluster, token, pod_cgroups
):
    group = Shared(sim, cluster, token, env={"NODE_NAME": "node1"})
    hit, idle = group.join(1000, 10), group.join(1000, 10)
    sim.client("--fault", group=group.name, prefix=pod_cgroups.enter(hit))
    sim.wait("degraded", group.name, reason=f"have exited: default/{hit['metadata']['name']}")
    eventually(lambda: cluster.events(hit, "MpsFault"))
    assert cluster.events(idle, "MpsFault") == []
    sim.signal_daemon(SIGKILL, group.name)
    sim.wait("degraded", group.name, reason="outlived")
    assert sim.heartbeats(2, group.name)["violations"] == []
    cure = f"`kubectl mps restart node1/{group.name} --force`"
    assert cure in sim.event("ServerOrphaned", group.name)["message"]


def test_driver_totals(rig, cluster, token, pod_cgroups):
    group = Shared(rig, cluster, token, "--driver-totals")
    pod, plain = group.join(1000, 10), group.join(gpu_memory="1000")
    cgroup, _ = pod_cgroups.of(pod), pod_cgroups.of(plain)
    group.wait(lambda status: 1000 in [tenant["driver_limit_mib"] for tenant in status["tenants"]])
    assert (rig.nvml / "limits").read_text() == f"{cgroup.parent} 0 {1000 << 20}\n"

    (rig.nvml / "fail-limits").write_text("13")  # function not found
    pod_cgroups.of(group.join(2000, 10))
    group.agent.says("no driver-enforced totals")
    pod_cgroups.of(group.join(3000, 10))
    assert group.ceiling(3000, 10)["state"] == "ready"
    assert group.agent.output.count("no driver-enforced totals") == 1


def test_the_exclusive_mode_yields_to_a_pod_without_mps(rig, cluster, token):
    mode = rig.nvml / "mode-0"
    mode.write_text("0")
    group = Shared(rig, cluster, token, "--compute-mode=exclusive")
    group.join(1000, 10)
    eventually(lambda: mode.read_text() == "3")
    cluster.create(
        tenant_pod(spec={"nodeName": "node1"}, labels={f"{LABEL}/{group.name}": group.name})
    )
    eventually(lambda: mode.read_text() == "0")


def test_the_sweep_takes_only_what_is_surely_dead(rig, cluster, link):
    dead, carried = str(uuid4()), str(uuid4())
    for name in (dead, carried):
        rig.pipe(name).mkdir(parents=True)
    cluster.create(tenant_pod(labels={LABEL: carried}))  # not bound yet
    rig.run().stop()
    for name in ("agent-alive", "daemon-alive"):
        agent = cluster.reserve(rig, pod := cluster.create(reservation_pod(name)))
        rig.wait("ready", name)
        cluster.delete(pod)
    agent.stop(SIGKILL)

    link.cut()
    env = {
        "KUBECONFIG": str(cluster.kubeconfig(rig.dir / "admin", cluster.admin_token, link.port)),
        "NODE_NAME": "node1",
    }
    node = rig.start(
        "node", f"--port={free_port()}", "--address=127.0.0.1", "--sweep-interval=0.1", env=env
    )
    node.says("sweeping fails")
    assert (rig.root / dead).exists()
    link.up = True
    node.says("sweeping works again")
    assert {path.name for path in rig.root.iterdir()} == {
        carried,
        "gpu0",
        "agent-alive",
        "daemon-alive",
    }


@pytest.mark.parametrize("cause", ["killed server", "killed container", "fault"])
def test_pods_that_lose_their_gpu_work_hear_of_it_and_are_replaced(
    sim, cluster, token, pod_cgroups, cause
):
    group = Shared(sim, cluster, token, *EVICT)
    lingering, crashing, idle = (group.join(1000, 10) for _ in range(3))
    sim.client("--linger", group=group.name, prefix=pod_cgroups.enter(lingering))
    crasher = sim.client(group=group.name, prefix=pod_cgroups.enter(crashing))
    group.wait(lambda status: len([each for each in status["clients"] if each["pod"]]) == 2)
    status = sim.heartbeats(2, group.name)
    if cause == "fault":
        sim.client("--fault", group=group.name).stop()
        sim.event("GpuFault", group.name)
        crasher.stop()
    elif cause == "killed server":
        os.kill(status["servers"][0]["pid"], SIGKILL)
    else:
        group.agent.stop(SIGKILL)
        for pid in (status["daemon_pid"], status["servers"][0]["pid"]):
            os.kill(pid, SIGKILL)
        cluster.reserve(sim, group.pod, *EVICT, token=token)

    reason = "MpsFault" if cause == "fault" else "MpsServerLost"
    for pod in (lingering, crashing):
        eventually(lambda pod=pod: cluster.events(pod, reason))
    assert "Restart the pod" in eventually(lambda: cluster.events(lingering, "MpsCutOff"))[0]
    eventually(lambda: cluster.events(lingering, "MpsEvicted"))
    assert (evicted(cluster, lingering), evicted(cluster, idle)) == (True, False)
    assert cluster.events(idle, reason) == []
    name = f"default/{lingering['metadata']['name']}"
    assert [name] in [each["pods"] for each in sim.events(group.name) if each["code"] == "Evicted"]


def test_graphics_memory_counts_but_is_not_outside_mps(rig, cluster, token, pod_cgroups):
    group = Shared(rig, cluster, token)
    vulkan = rig.spawn(*pod_cgroups.enter(group.join(3072, 20)), "sleep", 600)
    group.ceiling(3072, 20)
    for mib, kinds in ((2000, []), (9000, ["over_share"])):
        rig.gpu_processes(f"0 graphics {vulkan.pid} {mib} 0")
        status = group.wait(lambda status, mib=mib: status["tenants"][0]["memory_mib"] == mib)
        assert [each["kind"] for each in status["violations"]] == kinds
        assert [each["graphics"] for each in status["other_processes"]] == [True]


def test_a_running_reservation_follows_the_charts_enforcement(rig, cluster, token, pod_cgroups):
    def upgrade(*settings):
        (draft := rig.dir / "draft").write_text(
            one(render(*settings), "ConfigMap")["data"]["settings.json"]
        )
        draft.replace(live)

    live = rig.dir / "live.json"
    upgrade("enforcement.onViolation=report")
    # It was made while eviction was on.
    group = Shared(rig, cluster, token, *EVICT, f"--live-settings={live}")
    first = group.wait(lambda status: True)
    pod = group.join(1000, 10)
    rig.gpu_processes(f"0 mps {rig.spawn(*pod_cgroups.enter(pod), 'sleep', 600).pid} 2000 0")
    group.violation("over_share")
    live.write_text('{"on_violation": "evict", "violation_grace": "soon"}')
    group.agent.says("keeping the last settings")
    rig.heartbeats(2, group.name)
    assert not evicted(cluster, pod)

    upgrade("enforcement.onViolation=evict", "enforcement.graceSeconds=1", "wedgeRecovery=false")
    eventually(lambda: evicted(cluster, pod))
    said = " ".join(event["message"] for event in rig.events(group.name))
    assert (
        "on_violation from report to evict" in said and "wedge_recovery from true to false" in said
    )
    assert group.wait(lambda status: True)["agent_pid"] == first["agent_pid"]


def test_a_pod_whose_containers_run_is_not_evicted_as_no_tenant(sim, cluster, token):
    group = Shared(sim, cluster, token, "--on-violation=not_a_tenant=evict", "--violation-grace=1")

    def unfit(state):
        pod = tenant_pod(spec={"nodeName": "node1"}, mps="true")
        container = {"name": "main", "image": "x", "imageID": "x", "state": {state: {}}}
        status = {"phase": "Running", "containerStatuses": [container]}
        cluster.call("PATCH", f"{cluster.path(cluster.create(pod))}/status", {"status": status})
        cluster.patch(pod, labels={LABEL: group.name})
        eventually(lambda: cluster.events(pod, "MpsNotATenant"))
        return pod

    runs, waits = unfit("running"), unfit("waiting")
    eventually(lambda: evicted(cluster, waits))
    assert not evicted(cluster, runs)
