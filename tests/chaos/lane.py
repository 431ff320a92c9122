"""A lane is one group under attack, with the invariants that must hold after each fault."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil

from mps_agent.model.codes import Code
from mps_agent.model.paths import GroupPaths
from mps_agent.rundir.gate import read_ceiling
from tests.chaos import journal
from tests.chaos.catalog import FAULTS, Trait
from tests.chaos.checks import IN_FORCE, demand, require
from tests.chaos.clients import Clients
from tests.testbed.waiting import alive

ARRIVALS = 0.5  # the share of faults during which a client arrives


def _restarts(status):
    """Count the daemon's restarts by its events, which outlast every agent."""
    codes = Code.DAEMON_DIED, Code.DAEMON_HUNG, Code.SOCKET_GONE, Code.RESTART_REQUESTED
    codes += (Code.DAEMON_CANNOT_FORK,)
    return sum(status["event_counts"].get(code, 0) for code in codes)


class Agent:
    """An agent outlasts its processes: `start` makes the next one."""

    def __init__(self, launch, metrics_port=None):
        self._launch, self.metrics_port = launch, metrics_port
        self.start()

    def start(self):
        self.process = self._launch()


class Lane:
    """With `stuck_server`, a stand-in server never gets ready, so the gate must stay closed."""

    def __init__(self, rig, group, agent, bystanders, traits, stuck_server=False, link=None):
        self.rig, self.group, self.agent, self.bystanders = rig, group, agent, bystanders
        self.traits, self.link = traits, link
        self.faults = [fault for fault in FAULTS if fault.needs in traits]
        self.story = []  # what it has suffered
        self.paths = GroupPaths(rig.root, group)
        self.clients = Clients(rig, group) if Trait.CLIENTS in traits else None
        self._serves = not stuck_server
        self._states = ("starting", "degraded") if stuck_server else ("ready",)
        self.settled = self._settle()

    @property
    def daemon(self):
        return self.settled["daemon_pid"]

    def tell(self, what):
        """Record what is about to strike."""
        self.story.append(what)
        journal.note(f"{self.paths.directory}: {what}")

    def suffer(self, fault, random):
        agent, before = self.agent.process, self.settled
        agents = before["event_counts"].get("AgentRestarted")
        self.tell(fault.name)
        with contextlib.ExitStack() as stack:
            pipe = os.open(self.paths.pipe, os.O_PATH)  # held, so that its inode is not reused
            stack.callback(os.close, pipe)
            require(alive(self.daemon), "no needless restart, between faults")
            if self.clients:
                self._bring_clients(random)
            justified = fault.strike(self, random) or 0
            if self.clients:
                self._judge_clients(fault, witnessed=self._is_still(agent, agents))
            after = self.settled = self._settle()
            same = os.path.samestat(os.fstat(pipe), self.paths.pipe.stat())
        restarts = _restarts(after) - _restarts(before)
        replaced = after["daemon_pid"] != before["daemon_pid"]
        require(max(restarts, replaced) <= justified, "no needless restart")
        require(same or fault.removes_pipe, "pipe/ keeps its inode")
        require(after["gpu"]["uuid"] == before["gpu"]["uuid"], "a group keeps its GPU")
        require(self.bystanders.untouched(), "no signal to a bystander")
        for output in (each.output for each in {agent, self.agent.process}):
            require(
                "internal error" not in output and "Traceback" not in output, "no internal error"
            )

    def limits_back(self):
        """Wait for the limits by the daemon's own word, which needs no status to be written."""

        def read_back():
            with contextlib.suppress(subprocess.TimeoutExpired):
                getters = "get_default_device_pinned_mem_limit 0\n"
                getters += "get_default_active_thread_percentage\n"
                return self.rig.front_end(getters, self.group, 1).stdout.split() == ["900M", "30.0"]

        demand(read_back, "limits back")

    def supervised(self):
        """Wait for an open gate and the limits in force, and return the status."""

        def reached():
            require(self.agent.process.poll() is None, "the agent lives")
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                status, paths = self.rig.status(self.group), self.paths
                serves_orphans = self.clients and status["reason_code"] == Code.SERVER_ORPHANED
                return (
                    (status["state"] in self._states or serves_orphans)
                    and status["limits"] == IN_FORCE
                    and alive(status["daemon_pid"])
                    and psutil.Process(status["daemon_pid"]).status() != "stopped"
                    and all(path.exists() for path in (paths.admin_socket, paths.lock))
                    and read_ceiling(paths.pipe).open == self._serves
                    and status
                )

        return demand(reached, "limits back, and the gate open")

    def require_no_admission(self, code):
        """Wait for this reason, and require that no workload is let in while it holds."""

        def reported():
            before = self.rig.status(self.group)
            is_open = read_ceiling(self.paths.pipe).open
            after = self.rig.status(self.group)
            return before["reason_code"] == code == after["reason_code"] and [is_open]

        demand(reported, f"{code} is reported")
        self.rig.heartbeats(1, self.group)  # `ceiling.json` is written just after the status
        (is_open,) = demand(reported, f"{code} is reported for as long as it holds")
        require(not is_open, "no workload is admitted to a GPU that cannot serve")

    def processes(self):
        """Map the daemons, servers and front ends of this group to their command lines."""
        marks = {f"CUDA_MPS_PIPE_DIRECTORY={d}".encode() for d in self.paths.daemon_directories}
        found = {}
        for pid in set(psutil.pids()) - set(self.bystanders.pids):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb", 0) as environ:
                if marks.intersection(environ.read().split(b"\0")):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
        return found

    def _is_still(self, process, restarts):
        """Say whether the agent is the same. After a hand-over, only its events tell."""
        now = self.supervised()["event_counts"].get("AgentRestarted")
        return self.agent.process is process and now == restarts

    def _bring_clients(self, random):
        self.clients.admit_resident()
        if random.random() < ARRIVALS:
            head_start = random.uniform(
                -1, 0.5
            )  # so that some reach CUDA just as the fault strikes
            self.clients.arrive(after=max(0, -head_start))
            time.sleep(max(0, head_start))

    def _judge_clients(self, fault, witnessed):
        replaced = self.supervised()["daemon_pid"] != self.daemon
        if not fault.cuts_off:
            if replaced or not witnessed:
                self.clients.await_sample()
            self.clients.require_none_cut_off()
        else:
            self.clients.require_cut_off_reported()
        if not fault.lifts_limits:
            self.clients.require_unlimited_reported(witnessed)
        self.clients.dismiss(resident=replaced or fault.cuts_off)

    def _settle(self):
        def no_strays():
            status = self.rig.status(self.group)
            servers = {server["pid"] for server in status["servers"]}
            return (
                status["state"] in self._states
                and all(server["state"] != "ORPHANED" for server in status["servers"])
                and (not self.clients or [s["state"] for s in status["servers"]] == ["ACTIVE"])
                and self.processes().keys() == {status["daemon_pid"], *servers}
                and not zombies()
            )

        def zombies():
            with contextlib.suppress(psutil.NoSuchProcess):
                parents = {self.agent.process.pid, self.agent.process.agent_pid}
                children = [child for pid in parents for child in psutil.Process(pid).children()]
                return [child for child in children if child.status() == "zombie"]

        def in_its_mode():
            return self.supervised()["multi_user"] == self.rig.has_multi_user_mode

        # On a starved machine a daemon may start in single-user mode, and be replaced once more.
        demand(in_its_mode, "the daemon is in the configured mode")
        self.limits_back()
        demand(no_strays, "no stray process")
        return self.supervised()
