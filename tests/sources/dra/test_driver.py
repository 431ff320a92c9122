"""The DRA driver on NVIDIA's daemon and a real API server. The tests play scheduler and kubelet."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL

import pytest

from tests.testbed.cluster import Link, Refused
from tests.testbed.dra import API, DRIVER, DraNode, claim_spec, make_claim, offered
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually


@pytest.mark.parametrize(
    ("capacity", "share"),
    [
        ({"memory": "4000Mi", "threads": "25"}, ("0=4000M", "25", "0.1604")),
        ({"memory": "6Gi", "threads": "0"}, ("0=6144M", "40", "0.3000")),
        ({"memory": "15Gi", "threads": "0"}, ("0=15360M", "100", "0.9000")),
    ],
)
def test_prepare_gives_what_was_allocated_under_its_ceiling(rig, driver, capacity, share):
    claim, (pod,) = driver.allocate((1, capacity))
    (device,) = driver.prepare(claim).devices
    assert list(device.cdi_device_ids) == [f"mps-agent.io/claim={claim['metadata']['uid']}-0"]
    assert rig.status("gpu1")["limits"]["memory_mib"] == int(share[0][2:-1])
    assert set(driver.edits(claim)["env"]) == {
        f"NVIDIA_VISIBLE_DEVICES={uuid(1)}",
        "CUDA_MPS_PIPE_DIRECTORY=/run/nvidia-mps",
        f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={share[0]}",
        f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={share[1]}",
        f"GPU_SHARE_MIB={share[0][2:-1]}",
        f"GPU_SHARE_FRACTION={share[2]}",
    }
    mounts = driver.edits(claim)["mounts"]
    found = {(Path(m["hostPath"]).resolve(), m["options"][-1]) for m in mounts}
    assert found == {(rig.pipe("gpu1"), "ro")}
    (tenant,) = rig.wait(group="gpu1", until=lambda status: status["tenants"])["tenants"]
    assert tenant["name"] == pod["metadata"]["name"]
    assert [driver.unprepare(claim).error for _ in range(2)] == ["", ""]
    assert list(driver.specs.iterdir()) == []


def test_no_gpu_is_offered_before_the_kubelet_knows_the_driver(rig, gated):
    with DraNode(rig, gated, register=False) as driver:
        rig.wait("ready")
        rig.heartbeats(1)
        assert offered(gated, driver.name) == []
        driver.register()
        driver.offers(0)


def test_what_cannot_work_is_named(driver):
    some = {"memory": "1Gi", "threads": "0"}
    for shares, cause in (
        ([(0, some), (1, some)], "container main of pod default/tenant-"),
        ([(0, some), (0, some)], "2 shares of a GPU (requests r0, r1)"),
        ([(0, None)], "DRAConsumableCapacity"),
        ([(0, {"memory": "16Gi"})], "which has 15360"),
    ):
        assert cause in driver.prepare(driver.allocate(*shares)[0]).error
    assert (
        "is gone" in driver.prepare({"metadata": {"namespace": "a", "name": "b", "uid": "c"}}).error
    )
    assert not driver.specs.exists()


def test_a_cluster_without_the_feature_gate_is_bad_usage(rig, cluster):
    (rig.dir / "plugins_registry").mkdir()
    env = {"KUBECONFIG": str(cluster.admin), "NODE_NAME": "node1"}
    agent = rig.start("dra", "--no-start-server", f"--kubelet-dir={rig.dir}", env=env)
    agent.says("DRAConsumableCapacity")
    assert cluster.call("GET", f"{API}/resourceslices")["items"] == []


def test_the_count_that_crashes_the_scheduler_is_refused(gated):
    def refusal(function, *arguments):
        try:
            function(*arguments)
        except Refused as error:
            return str(error)
        return ""

    eventually(lambda: "one device" in refusal(make_claim, gated, "default", {"count": 2}))
    assert "a share is of" in refusal(make_claim, gated, "default", {"count": 2, "memory": "1Gi"})
    misspelt = {"capacity": {"requests": {"memroy": "1Gi"}}}
    assert "memory and threads" in refusal(make_claim, gated, "default", misspelt)
    for parameters, cause in (({"procs": 2}, "are processes,"), ({"threadLimit": False}, "OptOut")):
        with pytest.raises(Refused, match=cause):
            make_claim(gated, "default", {}, parameters=parameters)
    assert "one device" in refusal(make_claim, gated, "default", {"allocationMode": "All"})
    choices = [{"name": "a", "deviceClassName": "mps-agent.io", "count": 2}]
    spec = {"devices": {"requests": [{"name": "r", "firstAvailable": choices}]}}
    path = f"{API}/namespaces/default/resourceclaimtemplates"
    for each in (spec, claim_spec({"count": 3})):
        template = {"metadata": {"name": "t"}, "spec": {"spec": each}}
        assert "one device" in refusal(gated.call, "POST", path, template)
    assert not refusal(make_claim, gated, "default", {"count": 2, "deviceClassName": "other"})


def test_a_gpu_that_is_stopped_is_withdrawn_and_its_claims_wait(rig, gated, driver):
    claim, _ = driver.allocate((0, {"memory": "1Gi"}))
    assert rig.cli("stop", "gpu0").returncode == 0
    with ThreadPoolExecutor(1) as pool:
        preparing = pool.submit(driver.prepare, claim)
        driver.offers(1)
        assert not preparing.done()
        assert rig.cli("start", "gpu0").returncode == 0
        assert preparing.result().error == ""
    driver.offers(0, 1)

    def version():
        return gated.call("GET", f"{API}/resourceslices")["items"]

    gated.call("DELETE", f"{API}/resourceslices")  # as a kubelet does when it starts
    driver.offers(0, 1)
    before = version()
    os.kill(agent := rig.status()["agent_pid"], SIGKILL)
    rig.wait("ready", until=lambda status: status["agent_pid"] != agent and status["tenants"])
    rig.heartbeats(2)
    assert version() == before
    assert driver.agent.stop() == 0
    driver.offers()


def test_specs_are_rebuilt_and_none_leaks_but_not_on_a_guess(rig, gated):
    with (
        contextlib.closing(Link(gated.port)) as link,
        DraNode(rig, gated, port=link.port) as driver,
    ):
        driver.offers(0)
        (lost, (runs,)), (leaked, (gone,)) = (driver.allocate((0, {"memory": "1Gi"})) for _ in "ab")
        assert [driver.prepare(claim).error for claim in (lost, leaked)] == ["", ""]
        driver.set_running(runs)
        before = driver.edits(lost)
        assert (ceiling := rig.status()["wanted_limits"]["memory_mib"])
        driver.agent.stop(SIGKILL)
        gated.delete(gone)
        next(driver.specs.glob(f"*{lost['metadata']['uid']}*")).unlink()
        (driver.specs / ".mps-agent.io-claim_draft.json.new").touch()
        (other := driver.specs / "nvidia.yaml").write_text("kind: [")

        link.cut()
        driver.start()
        rig.wait("ready")
        status = rig.heartbeats(3)
        assert status["tenants_known"] is False
        assert status["limits"]["memory_mib"] == ceiling
        assert driver.edits(leaked)
        link.up = True
        eventually(
            lambda: (
                len(list(driver.specs.iterdir())) == 2
                and lost["metadata"]["uid"] in str(list(driver.specs.iterdir()))
            )
        )
        assert (driver.edits(lost), other.exists()) == (before, True)


def test_pods_that_share_a_claim_share_one_share(rig, gated, driver, pod_cgroups):
    _, pods = driver.allocate((0, {"memory": "9000Mi"}), pods=2)
    pids = [rig.spawn(*pod_cgroups.enter(driver.set_running(p)), "sleep", 600).pid for p in pods]
    rig.gpu_processes(*(f"0 mps {pid} 4000 0" for pid in pids))
    rig.wait(until=lambda s: [t["memory_mib"] for t in s["tenants"]] == [4000, 4000])
    assert {v["kind"] for v in rig.status()["violations"]} <= {"short_share"}
    rig.gpu_processes(*(f"0 mps {pid} 5000 0" for pid in pids))
    for pod in pods:
        assert "10000 MiB" in eventually(lambda pod=pod: gated.events(pod, "MpsOverShare"))[0]


def test_a_gpu_whose_server_cannot_start_is_withdrawn(rig, driver):
    rig.wait("ready")
    assert rig.cuinit() == 805  # NVIDIA's server finds no GPU
    driver.offers(1)


def test_parameters_that_cannot_work_hold_the_pod(driver):
    for parameters, cause in (
        ({"processes": 20}, "in 20 parts gives 51 MiB"),
        ({"processes": "many"}, "processes: 'many'"),
        ({"threadLimit": False}, "does not allow"),
        ({"memory": "1Gi"}, "unknown parameter memory"),
    ):
        config = [{"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": parameters}}]
        claim, _ = driver.allocate((0, {"memory": "1Gi"}), config=config)
        assert cause in driver.prepare(claim).error


def test_exclusive_mode_steps_aside_for_whole_gpus(rig, gated):
    rig.gpus(2)
    with DraNode(rig, gated, "--compute-mode=exclusive") as driver:
        driver.offers(0, 1)
        _, (leaving,) = driver.allocate((0, {"memory": "1Gi"}))
        eventually(lambda: [path.read_text() for path in rig.nvml.glob("mode-0")] == ["3"])
        gated.delete(leaving)
        claim, _ = driver.allocate((0, {"memory": "15Gi"}), (1, {"memory": "15Gi"}))
        assert driver.prepare(claim).error == ""
        assert (rig.nvml / "mode-0").read_text() == "0"
        edits = driver.edits(claim)
        assert edits["mounts"] == []
        assert "CUDA_MPS" not in str(edits)
        assert f"NVIDIA_VISIBLE_DEVICES={uuid(0)},{uuid(1)}" in edits["env"]


def test_a_pod_at_its_limit_is_told_and_only_the_chosen_kind_is_evicted(rig, gated, pod_cgroups):
    with DraNode(rig, gated, "--on-violation=outside_mps=evict", "--violation-grace=1") as driver:
        driver.offers(0)
        full, over, outside = (driver.allocate((0, {"memory": "4000Mi"}))[1][0] for _ in range(3))
        rig.wait(until=lambda s: len(s["tenants"]) == 3 and s["limits"]["memory_mib"] == 4000)
        pods = full, over, over, outside
        running = {p["metadata"]["name"]: driver.set_running(p) for p in pods}
        entered = (pod_cgroups.enter(running[p["metadata"]["name"]]) for p in pods)
        pids = [rig.spawn(*prefix, "sleep", 600).pid for prefix in entered]
        uses = "mps {} 3900", "mps {} 2500", "mps {} 2500", "compute {} 100"
        rig.gpu_processes(*(f"0 {use.format(pid)} 0" for use, pid in zip(uses, pids, strict=True)))
        assert "3900 of the 4000 MiB" in eventually(lambda: gated.events(full, "MpsAtLimit"))[0]
        eventually(lambda: gated.events(outside, "MpsEvicted"))
        rig.heartbeats(2)
        assert gated.events(over, "MpsOverShare")
        assert gated.events(over, "MpsEvicted") == gated.events(over, "MpsAtLimit") == []
