"""The ceiling is there before a tenant's gate opens. With a real API server."""

from signal import SIGKILL

import pytest

from tests.testbed import parts
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import eventually

PATIENT = "--hold-down=600"


def passes_the_gate(rig, group):
    return eventually(lambda: not rig.gate(900, 5, group.name))


def test_the_first_tenant_passes_only_under_its_ceiling(rig, cluster, token):
    group = Shared(rig, cluster, token, PATIENT)
    eventually(lambda: "has not set the ceiling" in rig.gate(900, 5, group.name))
    group.join(900, 5)
    assert passes_the_gate(rig, group)
    assert rig.defaults(group.name) == ["900M", "5.0"]


def test_a_client_that_runs_without_a_ceiling_holds_it_off(sim, cluster, token):
    group = Shared(sim, cluster, token, PATIENT)
    sim.client(group=group.name)
    group.wait(lambda status: status["clients"])
    group.join(900, 5)
    assert passes_the_gate(sim, group)
    assert sim.heartbeats(1, group.name)["limits"]["memory_mib"] is None


def test_a_restarted_agent_keeps_the_ceiling_until_it_has_seen_the_tenants(
    rig, cluster, token, link
):
    group = Shared(rig, cluster, token, PATIENT)
    group.join(900, 5)
    group.ceiling(900, 5)
    group.agent.stop(SIGKILL)
    rig.signal_daemon(SIGKILL, group.name)
    link.cut()
    env = {"POD_UID": group.pod["metadata"]["uid"], "NODE_NAME": "node1"}
    env["MPS_AGENT_GROUP"] = group.name
    agent = cluster.reserve(rig, group.pod, PATIENT, token=token, port=link.port, env=env)
    agent.says("ready: ")
    link.up = True
    assert passes_the_gate(rig, group)
    first = next(line for line in agent.output.splitlines() if "ready: " in line)
    assert first.endswith("900 MiB and 5% of threads")


@pytest.mark.parametrize("may_read_environment", [True, False])
def test_the_reason_names_the_pod_that_holds_the_control_pipe(
    rig, cluster, token, pod_cgroups, may_read_environment
):
    parts.need_root()
    # Without this capability a reservation may not look into a process that has more.
    prefix = [] if may_read_environment else ["setpriv", "--bounding-set=-sys_ptrace"]
    group = Shared(rig, cluster, token, prefix=prefix)
    pod = group.join(900, 5)
    group.ceiling(900, 5)
    holder = rig.hold_control_pipe(group.name)
    (pod_cgroups.of(pod) / "cgroup.procs").write_text(str(holder.pid))
    where = f"in pod default/{pod['metadata']['name']}"
    eventually(lambda: where in rig.status(group.name)["reason"])
    assert f"pid {holder.pid} " in cluster.annotated(group.pod, "degraded")["mps-agent.io/reason"]


def test_a_driver_whose_live_servers_refuse_limits_gets_the_whole_gpu_as_its_ceiling(
    sim, cluster, token
):
    sim.env["CUDA_SIMULATED_FIXED_LIMITS"] = "1"
    group = Shared(sim, cluster, token)
    log = sim.root / group.name / "log/control.log"
    group.wait(lambda status: status["servers"] and status["state"] == "ready")
    client = sim.client(group=group.name)
    group.join(1000, 10)
    status = group.wait(lambda status: status["fixed_limits"])
    assert "the ceiling is the whole GPU" in sim.cli("status").stdout
    refusals = log.read_text().count("rejects")
    assert sim.heartbeats(3, group.name)["daemon_pid"] == status["daemon_pid"]
    assert log.read_text().count("rejects") <= refusals + 2  # a probe may have been under way
    group.join(9000, 60)
    eventually(lambda: sim.gate(9000, 60, group.name) == "")
    assert client.poll() is None

    later = Shared(sim, cluster, token)
    assert later.wait(lambda status: True)["fixed_limits"]


def test_a_server_that_refuses_a_limit_is_replaced_once_it_is_idle(sim):
    sim.run("--memory-limit=900M", env={"CUDA_SIMULATED_FIXED_LIMITS": "1"})
    client = sim.client()
    sim.start("limits", "gpu0", "--memory-limit=4G")
    before = sim.wait("degraded", reason="refuses new limits, and keeps 900 MiB")
    assert sim.heartbeats(2)["daemon_pid"] == before["daemon_pid"]
    client.stop()
    assert sim.replaced(before)["limits"]["memory_mib"] == 4096
    assert sim.heartbeats(2)["restart_causes"] == {"new_limits": 1}
