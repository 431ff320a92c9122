"""These faults hit one group, and leave its agent's other groups alone."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

from mps_agent.model.errors import AgentError
from mps_agent.rundir import admin
from tests.chaos.catalog import Trait, fault
from tests.chaos.checks import Breach, demand
from tests.testbed.waiting import alive


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def ask(lane, request):
    try:
        admin.ask(lane.paths, request, lambda progress: None)
    except AgentError as error:
        raise Breach(f"an operator is served: {error}") from None


@contextlib.contextmanager
def deep_tree(top):
    """Nest directories deeper than Python's recursion goes, and remove what is left of them."""
    try:
        subprocess.run(["mkdir", "-p", top / ("d/" * 1200)], check=True)
        yield
    finally:
        if top.is_dir():
            subprocess.run(["rm", "-rf", top], check=True)


def until_replaced(lane):
    demand(lambda: not alive(lane.daemon), "a lost daemon is ended")


@fault(8)
def kill_daemon(lane, random):
    os.kill(lane.daemon, random.choice([SIGKILL, SIGTERM, SIGINT, SIGHUP]))
    until_replaced(lane)
    return 1


@fault(3, cuts_off=True)
def kill_everything_as_the_daemon_starts(lane, random):
    os.kill(lane.daemon, SIGKILL)
    time.sleep(random.uniform(0, 0.01))
    for pid in (victims := lane.processes()):
        send(pid, SIGKILL)
    demand(lambda: not any(map(alive, victims)), "the killed die")
    return 2


@fault(0.7)
def hang_daemon(lane, random):
    os.kill(lane.daemon, SIGSTOP)
    until_replaced(lane)
    return 1


@fault(3)
def pause_daemon(lane, random):
    os.kill(lane.daemon, SIGSTOP)
    time.sleep(random.uniform(0, 2.5))
    send(lane.daemon, SIGCONT)


@fault(3)
def kill_or_stop_front_end(lane, random):
    def front_ends():
        return [pid for pid, argv in lane.processes().items() if argv and argv[-1].endswith(ends)]

    ends = "/nvidia-cuda-mps-control", "/control.py"  # The daemon's command line ends in a flag.
    os.kill(lane.daemon, SIGSTOP)  # or a front end would be gone before we saw it
    send(demand(front_ends, "it probes")[0], random.choice([SIGKILL, SIGSTOP]))
    send(lane.daemon, SIGCONT)


@fault(3)
def delete_control_socket(lane, random):
    lane.paths.control_socket.unlink()
    until_replaced(lane)
    return 1


@fault(3, removes_pipe=True)
def delete_directory(lane, random):
    shutil.rmtree(random.choice([lane.paths.pipe, lane.paths.directory]), ignore_errors=True)
    until_replaced(lane)
    return 2  # the deletion may overtake the first replacement


@fault(3)
def delete_the_agents_files(lane, random):
    paths = lane.paths
    own = [paths.status, paths.lock, paths.admin_socket, paths.processes, paths.ceiling, paths.log]
    for path in random.sample(own, random.randint(1, len(own))):
        path.unlink(missing_ok=True)


@fault(0.5, Trait.NVIDIA)
def write_to_log_fifo(lane, random):
    with open(os.open(lane.paths.private / "log", os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
        fifo.write(b"stray text\n")
    with contextlib.suppress(subprocess.TimeoutExpired):  # it hangs some 200 calls later
        for _ in range(2000):
            lane.rig.front_end("get_server_list\n", lane.group, 3)
    until_replaced(lane)
    return 1


@fault(5)
def change_limits(lane, random):
    memory = f"set_default_device_pinned_mem_limit 0 {random.choice(['901M', '8G', '0M', '1.5G'])}"
    threads = f"set_default_active_thread_percentage {random.randint(31, 100)}"
    lane.rig.control(*random.sample([memory, threads], random.randint(1, 2)), group=lane.group)


@fault(2)
def plant_a_bystanders_pid_and_lock_out_the_next_daemon(lane, random):
    (lane.paths.private / "nvidia-cuda-mps-control.pid").write_text(
        f"{lane.bystanders.witness.pid}\n"
    )
    with (lane.paths.private / "control_lock").open("a") as lock:
        os.kill(lane.daemon, SIGKILL)
        until_replaced(lane)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lane.limits_back()
    return 1


@fault(3, Trait.NVIDIA)
def restart_or_stop_and_start(lane, random):
    for request in random.choice([[admin.Restart()], [admin.Stop(), admin.Start()]]):
        ask(lane, request)
    return 1


@fault(1)
def nest_a_deep_tree_in_the_next_daemons_way(lane, random):
    (top := lane.paths.private / "nvidia-cuda-mps-control.pid").unlink(missing_ok=True)
    with deep_tree(top):
        kill_daemon(lane, random)
        lane.limits_back()
    return 1
