"""One group under attack, and the invariants that must hold after each fault."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil

from mps_agent.model.paths import GroupPaths
from mps_agent.rundir.gate import read_ceiling
from testbed.waiting import alive, eventually

LIMITS = "--memory-limit=900M", "--thread-percentage=30"  # below 1G, so read-back is exact
IN_FORCE = {"memory_mib": 900, "thread_percentage": 30}
PATIENCE = 60


class Breach(Exception):
    pass


def require(holds, invariant):
    if not holds:
        raise Breach(invariant)


def demand(condition, invariant):
    try:
        return eventually(condition, timeout=PATIENCE)
    except AssertionError:
        raise Breach(invariant) from None


class Agent:
    def __init__(self, launch):
        self._launch = launch
        self.start()

    def start(self):
        self.process = self._launch()


class Bystanders:
    """Someone else's MPS daemon, and a process on which any signal stays pending."""

    def __init__(self, rig):
        (pipe := rig.dir / "stranger").mkdir()
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
        apart = {"stdin": subprocess.PIPE, "start_new_session": True}  # from a shell's job control
        self.daemon = rig.spawn(*rig.control_program, "-f", env=env, **apart)
        self.witness = rig.spawn("env", "--block-signal", "sleep", "infinity", **apart)

    def untouched(self):
        status = Path(f"/proc/{self.witness.pid}/status").read_text()
        both = (psutil.Process(each.pid).status() for each in (self.daemon, self.witness))
        return f"ShdPnd:\t{0:016}" in status and not {"stopped", "zombie"} & set(both)


class Lane:
    """`server`: a stand-in server runs, which never gets ready, so neither does the group."""

    def __init__(self, rig, group, agent, bystanders, faults, server=False, link=None):
        self.rig, self.group, self.agent, self.bystanders = rig, group, agent, bystanders
        self.faults, self.link = faults, link
        self.paths = GroupPaths(rig.root, group)
        self._states = ("starting", "degraded") if server else ("ready",)
        self.settled = self._settle()

    @property
    def daemon(self):
        return self.settled["daemon_pid"]

    def suffer(self, fault, random):
        agent, before = self.agent.process, self.settled
        with contextlib.ExitStack() as stack:
            pipe = os.open(self.paths.pipe, os.O_PATH)  # held, so that its inode is not reused
            stack.callback(os.close, pipe)
            require(alive(self.daemon), "no needless restart, between faults")
            justified = fault(self, random) or 0
            after = self.settled = self._settle()
            same = os.path.samestat(os.fstat(pipe), self.paths.pipe.stat())
        restarts = after["restarts"] - (before["restarts"] if self.agent.process is agent else 0)
        replaced = after["daemon_pid"] != before["daemon_pid"]
        require(max(restarts, replaced) <= justified, "no needless restart")
        require(same or getattr(fault, "removes_pipe", False), "pipe/ keeps its inode")
        require(self.bystanders.untouched(), "no signal to a bystander")
        require("internal error" not in self.agent.process.output, "no internal error")

    def limits_back(self):
        """By the daemon's own word, so it holds while no status can be written."""

        def read_back():
            with contextlib.suppress(subprocess.TimeoutExpired):
                getters = "get_default_device_pinned_mem_limit 0\n"
                getters += "get_default_active_thread_percentage\n"
                return self.rig.front_end(getters, self.group, 1).stdout.split() == ["900M", "30.0"]

        demand(read_back, "limits back")

    def processes(self):
        """Daemons, servers and front ends of this group, to their command lines."""
        mark, found = f"CUDA_MPS_PIPE_DIRECTORY={self.paths.pipe}".encode(), {}
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
        return found

    def _settle(self):
        def settled():
            require(self.agent.process.poll() is None, "the agent lives")
            with contextlib.suppress(FileNotFoundError):
                status, paths = self.rig.status(self.group), self.paths
                return (
                    status["state"] in self._states
                    and status["limits"] == IN_FORCE
                    and alive(status["daemon_pid"])
                    and psutil.Process(status["daemon_pid"]).status() != "stopped"
                    and all(path.exists() for path in (paths.admin_socket, paths.lock))
                    and read_ceiling(paths.pipe).open
                    and status
                )

        def no_strays():
            status = self.rig.status(self.group)
            servers = {s["pid"] for s in status["servers"] if s["state"] != "ORPHANED"}
            return self.processes().keys() == {status["daemon_pid"], *servers} and not zombies()

        def zombies():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.agent.process.pid).children()
                return [child for child in children if child.status() == "zombie"]

        demand(settled, "limits back, and the gate open")
        self.limits_back()
        demand(no_strays, "no stray process")
        return demand(settled, "limits back, and the gate open")
