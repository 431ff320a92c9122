"""The faults. Each returns how many restarts of the daemon it justifies.

A sleep here is part of a fault: how long it lasts, or the instant at which it strikes.
"""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import time
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

from chaos.lane import demand, require
from mps_agent.model.errors import AgentError
from mps_agent.rundir import admin
from testbed.waiting import alive

# Fault to weight. Those that take long to be noticed are rarer.
OF_GROUP, OF_AGENT, OF_HOST, OF_API = {}, {}, {}, {}


def fault(kind, weight, removes_pipe=False):
    def register(function):
        kind[function], function.removes_pipe = weight, removes_pipe
        return function

    return register


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def until_replaced(lane):
    demand(lambda: not alive(lane.daemon), "a lost daemon is ended")


@fault(OF_GROUP, 8)
def kill_daemon(lane, random):
    os.kill(lane.daemon, random.choice([SIGKILL, SIGTERM, SIGINT, SIGHUP]))
    until_replaced(lane)
    return 1


@fault(OF_GROUP, 3)
def kill_everything_as_the_daemon_starts(lane, random):
    os.kill(lane.daemon, SIGKILL)
    time.sleep(random.uniform(0, 0.01))
    for pid in (victims := lane.processes()):
        send(pid, SIGKILL)
    demand(lambda: not any(map(alive, victims)), "the killed die")
    return 2


@fault(OF_GROUP, 1)
def hang_daemon(lane, random):
    os.kill(lane.daemon, SIGSTOP)
    until_replaced(lane)
    return 1


@fault(OF_GROUP, 3)
def pause_daemon(lane, random):
    os.kill(lane.daemon, SIGSTOP)
    time.sleep(random.uniform(0, 2.5))
    send(lane.daemon, SIGCONT)


@fault(OF_GROUP, 3)
def kill_or_stop_front_end(lane, random):
    def front_ends():
        return [pid for pid, argv in lane.processes().items() if argv[-1:] == program]

    program = [str(lane.rig.bin / "nvidia-cuda-mps-control")]
    os.kill(lane.daemon, SIGSTOP)  # or a front end would be gone before we saw it
    send(demand(front_ends, "it probes")[0], random.choice([SIGKILL, SIGSTOP]))
    send(lane.daemon, SIGCONT)


@fault(OF_GROUP, 3)
def delete_control_socket(lane, random):
    lane.paths.control_socket.unlink()
    until_replaced(lane)
    return 1


@fault(OF_GROUP, 3, removes_pipe=True)
def delete_directory(lane, random):
    shutil.rmtree(random.choice([lane.paths.pipe, lane.paths.directory]), ignore_errors=True)
    until_replaced(lane)
    return 2  # the deletion may overtake the first replacement


@fault(OF_GROUP, 3)
def delete_the_agents_files(lane, random):
    paths = lane.paths
    own = [paths.status, paths.lock, paths.admin_socket, paths.processes, paths.ceiling, paths.log]
    for path in random.sample(own, random.randint(1, len(own))):
        path.unlink(missing_ok=True)


@fault(OF_GROUP, 3)
def hold_control_pipe(lane, random):
    holder = lane.rig.hold_control_pipe(lane.group)
    time.sleep(random.choice([0.1, 1, 2.5, 2.5, 9]))
    holder.kill()
    holder.communicate()


@fault(OF_GROUP, 1)
def write_to_log_fifo(lane, random):
    with open(os.open(lane.paths.pipe / "log", os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
        fifo.write(b"stray text\n")
    with contextlib.suppress(subprocess.TimeoutExpired):  # it hangs some 200 calls later
        for _ in range(2000):
            lane.rig.front_end("get_server_list\n", lane.group, 3)
    until_replaced(lane)
    return 1


@fault(OF_GROUP, 5)
def change_limits(lane, random):
    memory = f"set_default_device_pinned_mem_limit 0 {random.choice(['901M', '8G', '0M', '1.5G'])}"
    threads = f"set_default_active_thread_percentage {random.randint(31, 100)}"
    lane.rig.control(*random.sample([memory, threads], random.randint(1, 2)), group=lane.group)


@fault(OF_GROUP, 2)
def plant_a_bystanders_pid_and_lock_out_the_next_daemon(lane, random):
    (lane.paths.pipe / "nvidia-cuda-mps-control.pid").write_text(f"{lane.bystanders.witness.pid}\n")
    with (lane.paths.pipe / "control_lock").open("a") as lock:
        os.kill(lane.daemon, SIGKILL)
        until_replaced(lane)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lane.limits_back()
    return 1


@fault(OF_GROUP, 3)
def restart_or_stop_and_start(lane, random):
    for request in random.choice([[admin.Restart()], [admin.Stop(), admin.Start()]]):
        try:
            admin.ask(lane.paths, request, print)
        except AgentError as error:
            require(False, f"an operator is served: {error}")
    return 1


def relaunch(lane, random):
    """Often with the first attempt killed while it starts."""
    lane.agent.start()
    if random.random() < 0.5:
        time.sleep(random.uniform(0.1, 0.6))
        lane.agent.process.stop(SIGKILL)
        lane.agent.start()


@fault(OF_AGENT, 12)
def kill_agent(lane, random):
    time.sleep(random.uniform(0, 0.1))
    lane.agent.process.stop(SIGKILL)
    if random.random() < 0.3:  # as if its daemon's pid had been reused
        with contextlib.suppress(FileNotFoundError):
            record = json.loads(lane.paths.processes.read_text())
            record["daemon"]["pid"] = lane.bystanders.witness.pid
            lane.paths.processes.write_text(json.dumps(record))
    relaunch(lane, random)


@fault(OF_AGENT, 8)
def kill_agent_as_it_replaces_the_daemon(lane, random):
    os.kill(lane.daemon, SIGKILL)
    time.sleep(random.uniform(0, 0.015))
    lane.agent.process.stop(SIGKILL)
    relaunch(lane, random)
    return 1


@fault(OF_AGENT, 8)
def kill_agent_as_it_stops(lane, random):
    lane.agent.process.terminate()
    time.sleep(random.choice([0.005, 0.2]) * random.random())
    lane.agent.process.stop(SIGKILL)
    relaunch(lane, random)
    return 2  # it may have asked its daemon to quit


@fault(OF_AGENT, 8)
def stop_agent_also_as_it_starts(lane, random):
    if random.random() < 0.5:
        os.kill(lane.daemon, SIGSTOP)
    require(lane.agent.process.stop(random.choice([SIGTERM, SIGINT])) == 0, "a stop exits 0")
    require(not lane.processes(), "a stop leaves no process")
    lane.agent.start()
    time.sleep(random.uniform(0, 0.6))
    lane.agent.process.stop()
    require(not lane.processes(), "a stop during the start leaves no process")
    lane.agent.start()
    return 1


@fault(OF_AGENT, 3)
def pause_agent(lane, random):
    frozen = [lane.agent.process.pid, *random.choice([[], lane.processes()])]
    for pid in frozen:
        send(pid, SIGSTOP)
    time.sleep(random.choice([0.5, 3, 8]))
    for pid in frozen:
        send(pid, SIGCONT)


def outage(lane, random):
    """Supervision goes on meanwhile."""
    time.sleep(random.uniform(0, 3))
    if random.random() < 0.3:
        return 0
    kill_daemon(lane, random)
    lane.limits_back()
    return 1


@fault(OF_HOST, 4)
def fill_disk(lane, random):
    filler = lane.rig.root / ".filler"
    try:
        subprocess.run(["cp", "/dev/zero", filler], capture_output=True)
        require(shutil.disk_usage(filler).free < 1 << 16, "the disk can be filled")
        return outage(lane, random)
    finally:
        filler.unlink()


@fault(OF_HOST, 4)
def hang_nvml(lane, random):
    (switch := lane.rig.nvml / random.choice(["hang-processes", "hang-gpu0"])).touch()
    try:
        return outage(lane, random)
    finally:
        switch.unlink()


@fault(OF_API, 20)
def take_the_api_server_away(lane, random):
    random.choice([lane.link.cut, lane.link.silence])()
    try:
        return outage(lane, random)
    finally:
        lane.link.up = True
