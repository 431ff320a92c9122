"""These faults leave a daemon that answers, on a GPU where no workload could run."""

import os
import time
from signal import SIGKILL

from mps_agent.model.codes import Code
from mps_agent.rundir import admin
from tests.chaos.catalog import Trait, fault
from tests.chaos.checks import demand, require
from tests.chaos.faults.group import ask, until_replaced
from tests.testbed import parts
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.waiting import alive


def kill_a_client_with_work_in_flight(lane):
    lane.clients.running()
    lane.rig.client("--wedge", group=lane.group).stop(SIGKILL)


@fault(1, Trait.CLIENTS)
def wedge_a_server_beside_a_neighbour(lane, random):
    server = lane.clients.server
    kill_a_client_with_work_in_flight(lane)
    lane.require_no_admission(Code.SERVER_WEDGED)
    lane.clients.require_none_cut_off()
    lane.clients.dismiss(resident=True)
    demand(lambda: not alive(server), "a wedged server is replaced")


@fault(2, Trait.CLIENTS)
def wedge_an_idle_server(lane, random):
    server = lane.clients.server
    kill_a_client_with_work_in_flight(lane)
    lane.clients.dismiss(resident=True)
    demand(lambda: not alive(server), "a wedged server is replaced")


@fault(2, Trait.CLIENTS)
def let_clients_come_as_an_idle_server_is_tested(lane, random):
    lane.clients.running()
    lane.clients.dismiss(resident=True)
    lane.clients.arrive(after=random.uniform(0.5, 3))
    require(lane.clients.running(), "a client that comes just then is served")


@fault(2, Trait.CLIENTS, cuts_off=True)
def lose_a_server_and_start_no_other(lane, random):
    lane.clients.running()
    (switch := lane.rig.dir / f"{lane.group}.fails").touch()
    try:
        os.kill(lane.clients.server, SIGKILL)
        lane.require_no_admission(Code.SERVER_FAILED)
    finally:
        switch.unlink()


@fault(1, Trait.NVIDIA)
def report_an_xid_that_needs_a_reset(lane, random):
    xids = lane.rig.nvml / f"xids-{lane.settled['gpu']['minor']}"

    def is_reported():
        # No one listens while NVML is started anew, as it is when another GPU is stopped.
        with xids.open("a") as file:
            file.write("31\n" * random.choice([0, 2000]) + "48\n")
        return lane.rig.heartbeats(3, lane.group)["reason_code"] == Code.GPU_UNHEALTHY

    demand(is_reported, "an Xid is reported")
    if Trait.OWN_AGENT in lane.traits:
        old = lane.rig.status(lane.group)["agent_pid"]
        lane.agent.process.stop(SIGKILL)
        lane.agent.start()
        demand(lambda: lane.rig.status(lane.group)["agent_pid"] != old, "the next agent starts")
    time.sleep(random.uniform(0, 3))
    lane.require_no_admission(Code.GPU_UNHEALTHY)
    ask(lane, admin.Start())


@fault(1, Trait.NVIDIA)
def let_the_daemon_fail_to_fork(lane, random):
    parts.require_confinement()
    if lane.settled["servers"]:  # it forks only to start one
        return 0
    with scratch_cgroup("pids") as cgroup:
        (cgroup / "pids.max").write_text("1")
        (cgroup / "cgroup.procs").write_text(str(lane.daemon))
        lane.rig.control("start_server -uid 0", group=lane.group)
        until_replaced(lane)
    return 1
