"""These faults need a live server and clients."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGTERM

from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.rundir import admin
from tests.chaos.catalog import Trait, fault
from tests.chaos.checks import IN_FORCE, Breach, demand, require
from tests.chaos.faults.group import ask
from tests.testbed.waiting import alive


def until_status(lane, condition, invariant):
    demand(lambda: condition(lane.rig.status(lane.group)), invariant)


@fault(4, Trait.CLIENTS, cuts_off=True)
def kill_server(lane, random):
    server = lane.clients.server
    os.kill(server, random.choice([SIGKILL, SIGTERM]))
    until_status(
        lane,
        lambda status: [s for s in status["servers"] if s["pid"] != server],
        "a lost server is replaced",
    )


@fault(2, Trait.CLIENTS)
def cause_a_gpu_fault(lane, random):
    """The clients that it hits are their owners' to restart, and not the agent's."""
    lane.clients.arrive("--fault")
    lane.require_no_admission(Code.GPU_FAULT)
    lane.clients.require_none_cut_off()
    lane.clients.require_unlimited_reported(witnessed=True)
    lane.clients.dismiss(resident=True)


@fault(3, Trait.CLIENTS, lifts_limits=True)
def raise_the_servers_limits(lane, random):
    server = lane.clients.server
    memory = f"set_device_pinned_mem_limit {server} 0 {random.choice(['901M', '8G', '0M'])}"
    threads = f"set_active_thread_percentage {server} {random.randint(31, 100)}"
    lane.rig.control(*random.sample([memory, threads], random.randint(1, 2)), group=lane.group)
    getters = f"get_device_pinned_mem_limit {server} 0", f"get_active_thread_percentage {server}"
    wanted = "{memory_mib}M\n{thread_percentage}.0".format(**IN_FORCE)
    demand(lambda: lane.rig.control(*getters, group=lane.group) == wanted, "limits back")


@fault(3, Trait.CLIENTS)
def restart_or_stop_without_force(lane, random):
    request = random.choice([admin.Restart, admin.Stop])
    patience = random.choice([{}, {"drain": True, "timeout": 0.5}])
    with contextlib.suppress(AgentError):
        admin.ask(lane.paths, request(**patience), lambda progress: None)
        raise Breach("a request that would cut off a client is refused")


@fault(3, Trait.CLIENTS, cuts_off=True)
def force_a_restart_while_another_waits(lane, random):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, lane, admin.Restart(drain=True, timeout=60))
        until_status(lane, lambda status: status["draining"], "a restart waits for the clients")
        ask(lane, admin.Restart(force=True))
        require(not alive(lane.clients.server), "a forced restart is not overtaken")
        lane.clients.dismiss(resident=True)  # A newcomer would keep the other request waiting.
        waiting.result()
    return 2
