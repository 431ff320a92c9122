"""These faults kill, stop or pause an agent, and change the machine while it is away."""

import contextlib
import json
import os
import time
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

from tests.chaos.catalog import Trait, fault
from tests.chaos.checks import demand, require
from tests.chaos.faults.group import deep_tree, kill_daemon, send


def relaunch(lane, random):
    """Start the agent again, and often kill the first attempt while it starts."""
    lane.agent.start()
    if random.random() < 0.5:
        time.sleep(random.uniform(0.1, 0.6))
        lane.agent.process.stop(SIGKILL)
        lane.agent.start()


@fault(8, Trait.OWN_AGENT)
def kill_agent(lane, random):
    time.sleep(random.uniform(0, 0.1))
    lane.agent.process.stop(SIGKILL)
    if random.random() < 0.3:  # as if its daemon's pid had been reused
        with contextlib.suppress(FileNotFoundError):
            record = json.loads(lane.paths.processes.read_text())
            record["daemon"]["pid"] = lane.bystanders.witness.pid
            lane.paths.processes.write_text(json.dumps(record))
    relaunch(lane, random)


@fault(5, Trait.OWN_AGENT)
def kill_agent_as_it_replaces_the_daemon(lane, random):
    os.kill(lane.daemon, SIGKILL)
    time.sleep(random.uniform(0, 0.015))
    lane.agent.process.stop(SIGKILL)
    relaunch(lane, random)
    return 1


@fault(4, Trait.OWN_AGENT, cuts_off=True)
def kill_agent_as_it_stops(lane, random):
    lane.agent.process.terminate()
    time.sleep(random.choice([0.005, 0.2]) * random.random())
    lane.agent.process.stop(SIGKILL)
    relaunch(lane, random)
    return 2  # it may have asked its daemon to quit


@fault(4, Trait.OWN_AGENT, cuts_off=True)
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


@fault(2, Trait.OWN_AGENT)
def pause_agent(lane, random):
    frozen = [lane.agent.process.agent_pid, *random.choice([[], lane.processes()])]
    for pid in frozen:
        send(pid, SIGSTOP)
    time.sleep(random.choice([0.5, 3, 8]))
    for pid in frozen:
        send(pid, SIGCONT)


@fault(3, Trait.OWN_AGENT)
def leave_only_the_impostor_to_adopt(lane, random):
    lane.agent.process.stop(SIGKILL)
    kill_daemon(lane, random)
    lane.paths.processes.unlink(missing_ok=True)
    lane.agent.start()
    return 1


@fault(3, Trait.OWN_AGENT)
def spoil_our_files_while_the_agent_is_dead(lane, random):
    """Obeying these orders would stop the group, and overwriting them would lose them."""
    paths = lane.paths
    lane.agent.process.stop(SIGKILL)
    orders = {"version": 1, "gpu": lane.settled["gpu"]["uuid"], "stopped": True}
    paths.overrides.write_text(json.dumps(orders, separators=(",", ":")))
    others = random.sample([paths.status, paths.ceiling, paths.processes], random.randint(0, 3))
    for path in (paths.overrides, *filter(Path.exists, others)):
        path.write_bytes(spoilt(path.read_bytes(), random))
    written = paths.overrides.read_bytes()
    lane.agent.start()
    lane.supervised()
    demand(lambda: "orders.json" in lane.agent.process.output, "a bad file is named")
    kept = [path for path in paths.directory.glob("orders.json*") if path.read_bytes() == written]
    require(kept, "a bad file is not lost")
    kept[0].unlink()


def spoilt(content, random):
    newer = content.replace(b'"version":1', b'"version":2')
    nested = b'{"new":' + b"[" * 1500 + b"]" * 1500
    return random.choice(
        [newer, newer, content[: len(content) // 2], b"", b"\xff\0", b"[]", nested]
    )


@fault(3, Trait.HOST)
def delete_the_lock_and_start_a_second_agent(lane, random):
    first = lane.agent.process
    first.send_signal(SIGSTOP)
    try:
        lane.paths.lock.unlink()
        gpu = f"--gpu={lane.settled['gpu']['uuid']}"
        second = lane.rig.start("run", gpu, "--memory-limit=500M")
        demand(lambda: second.poll() is not None or "supervising" in second.output, "it starts")
        require(second.poll() and "already supervises" in second.output, "one agent for a group")
    finally:
        first.send_signal(SIGCONT)


@fault(10, Trait.SECOND_GPU)
def lose_the_first_gpu_while_the_agent_is_dead(lane, random):
    """The lane's GPU gets index 0 for a while."""
    listed = lane.rig.nvml / "gpus"
    both = listed.read_text()
    for gpus in (both.partition("\n")[2], both):
        lane.agent.process.stop(SIGKILL)
        listed.write_text(gpus)
        lane.agent.start()
        status = lane.supervised()
        require(status["gpu"]["uuid"] == lane.settled["gpu"]["uuid"], "a group keeps its GPU")


@fault(6, Trait.RESERVATION)
def kill_or_hang_the_agent_under_its_keeper(lane, random):
    old = lane.agent.process.agent_pid
    os.kill(old, random.choice([SIGKILL] * 4 + [SIGSTOP]))
    demand(lambda: lane.rig.status(lane.group)["agent_pid"] != old, "the keeper starts another")


@fault(3, Trait.HOST)
def hand_over(lane, random):
    result = lane.rig.cli("hand-over")
    require(result.returncode == 0, f"a hand-over works: {result.stderr}")


@fault(2, Trait.RESERVATION, removes_pipe=True)
def nest_a_deep_tree_and_reap(lane, random):
    with deep_tree(lane.paths.directory / "tree"):
        lane.agent.process.stop(SIGKILL)
        reaped = lane.rig.cli("reap", "--force")
        require(not lane.paths.directory.exists(), f"a dead group goes: {reaped.stderr[-500:]}")
    lane.agent.start()
    return 1
