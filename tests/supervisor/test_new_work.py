"""A GPU takes new work only while a workload could run on it."""

import resource
from signal import SIGKILL

import psutil
import pytest
from msgspec.structs import replace

from mps_agent.model.codes import Reason
from mps_agent.model.limits import Limits
from mps_agent.model.status import GateState
from mps_agent.mps.log import ServerFailed
from mps_agent.mps.protocol import Reading, Server
from mps_agent.rundir.gate import read_ceiling
from mps_agent.supervisor.health import Health, observe, refusal
from mps_agent.supervisor.machine import Machine, Phase
from mps_agent.supervisor.policy import Decision, Observed, decide
from tests.testbed import parts
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.shared_gpu import Shared
from tests.testbed.values import NO_OVERRIDES, desired
from tests.testbed.waiting import alive, eventually

HEALTHY = Observed(Machine(Phase.RUNNING, answered=True), Health(has_served=True))
FAULT = replace(HEALTHY, health=Health(has_served=True, fault="x"))


def follow(*history):
    """Return whether the gate is open and the GPU on offer, after each observation."""
    found, decision = [], Decision()
    for now, observed in history:
        decision = decide(desired(), NO_OVERRIDES, replace(observed, last=decision), now)
        found.append((decision.gate is GateState.OPEN, decision.takes_work))
    return found


@pytest.mark.parametrize(
    "trouble",
    [
        FAULT,
        replace(HEALTHY, health=Health(failure=ServerFailed("x"))),
        replace(HEALTHY, health=Health(has_served=True, cannot_fork=True)),
        replace(HEALTHY, no_access=Reason("NoGpuAccess")),
        Observed(Machine(Phase.WAITING)),
    ],
)
def test_trouble_closes_the_gate_at_once_and_withdraws_the_gpu_if_it_lasts(trouble):
    history = (0, trouble), (4, trouble), (5, trouble), (6, Observed()), (7, HEALTHY)
    assert follow(*history) == [*[(False, True)] * 2, *[(False, False)] * 2, (True, True)]


def test_short_faults_do_not_add_up():
    history = [(now, FAULT if now % 5 else HEALTHY) for now in range(60)]
    assert all(takes_work for _, takes_work in follow(*history))


def test_the_gate_waits_for_the_first_server_but_the_offer_stands():
    starting = replace(HEALTHY, health=Health())
    assert follow((0, starting), (9, starting)) == [(False, True)] * 2


def test_a_gpu_whose_server_cannot_start_takes_no_work_through_any_restart(real):
    agent = real.run()  # without a server, until a client asks for one
    assert real.cuinit() == 805

    def refuses():
        real.wait("degraded", reason="no CUDA-capable device", until=lambda s: not s["takes_work"])
        return "the MPS server fails" in real.cli("exec", "gpu0", "--", "true").stderr

    assert refuses()
    real.replaced(real.signal_daemon(SIGKILL), state="degraded")
    assert refuses()
    agent.stop(SIGKILL)
    real.start("run", "--no-start-server")
    assert not real.wait(until=lambda s: s["agent_pid"] != agent.pid)["takes_work"]
    assert refuses()


@pytest.mark.parametrize("words", [[], ["--no-start-server"]])
@pytest.mark.parametrize("ending", ["exit 1", "kill -9 $$"])
def test_it_comes_back_by_itself_once_a_server_starts(sim, words, ending):
    server = sim.program("server", ending)
    sim.env["CUDA_SIMULATED_MPS_SERVER"] = str(server)
    sim.start("run", *words)
    sim.wait(until=lambda status: status["limits_verified_at"])
    if words:
        sim.start("simulate-client", "gpu0")
    sim.wait("degraded", reason="server fails", until=lambda status: not status["takes_work"])
    assert not read_ceiling(sim.pipe()).open
    script = parts.REPO / "mps_agent/simulator/server.py"
    sim.program("server", f"exec {sim.control_program[0]} {script}")
    assert sim.wait("ready", timeout=90)["takes_work"]
    assert sim.cli("exec", "gpu0", "--", "true").returncode == 0


def test_a_waiting_pod_is_told_why_and_the_reservation_says_so(rig, cluster, token):
    group = Shared(rig, cluster, token)
    pod = group.join(1000, 10)
    group.ceiling(1000, 10)
    assert rig.cuinit(group.name) == 805
    (told,) = eventually(lambda: cluster.events(pod, "MpsNoNewWork"))
    assert "this pod must wait: the MPS server fails: no CUDA-capable device" in told
    eventually(
        lambda: cluster.annotated(group.pod, "degraded")["mps-agent.io/takes-work"] == "false"
    )


@pytest.mark.confined
def test_a_daemon_that_has_failed_to_fork_is_replaced(rig):
    parts.require_confinement()
    rig.stand_in_server()
    rig.run()
    bystander, old = rig.spawn("sleep", "600"), rig.status()
    with scratch_cgroup("pids") as cgroup:
        (cgroup / "pids.max").write_text("1")
        (cgroup / "cgroup.procs").write_text(str(old["daemon_pid"]))
        rig.control("start_server -uid 0")
        rig.event("DaemonCannotFork")
        new = rig.replaced(old, state=None)
    assert (new["restart_causes"], alive(old["daemon_pid"])) == ({"cannot_fork": 1}, False)
    assert (rig.cuinit(), bystander.poll(), rig.wait("ready")["takes_work"]) == (805, None, True)


@pytest.mark.parametrize("command", ["shutdown_server 7", "terminate_client -1 7"])
def test_ctl_refuses_what_could_signal_every_process(sim, command):
    sim.run()
    result = sim.cli("ctl", "gpu0", command)
    assert result.returncode == 2
    assert "use `restart`" in result.stderr
    assert command not in sim.cli("logs", "gpu0", "--raw").stdout


def test_servers_get_more_open_files_than_the_agent_has(rig):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    parts.need(hard > 1024, "a hard limit above 1024 open files")
    rig.stuck_server()
    rig.run(state="starting", prefix=("prlimit", "--nofile=1024:"))
    server = rig.wait(until=lambda status: status["servers"])["servers"][0]["pid"]
    assert psutil.Process(server).rlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 16384)


def test_servers_that_are_killed_as_they_start_count_as_failing(real):
    real.program("nvidia-cuda-mps-server", "kill -9 $$")  # which the daemon logs as status 0
    real.run()
    assert real.cuinit() == 805
    assert real.wait("degraded")["reason"].endswith("it keeps ending before it is ready")


def test_a_stuck_server_that_has_ended_keeps_the_gate_closed_until_one_works():
    def after(before, now, *servers):
        return observe(before, Reading(Limits(), Limits(), servers), [], {}, now)

    stuck = after(Health(has_served=True), 0, Server(8, "INITIALIZING", None))
    following = after(stuck, 60, Server(9, "INITIALIZING", None))
    assert refusal(following, 60).code == "ServerFailed"
    assert refusal(after(following, 61, Server(9, "ACTIVE", Limits())), 61) is None
