"""`run`, `status` and `reserve` on NVIDIA's 550 daemon, with `--no-start-server`."""

import itertools
import os
import socket
import subprocess
import time
from contextlib import closing, suppress
from signal import SIGKILL, SIGSTOP
from uuid import uuid4

import psutil

from mps_agent.linux import keeper
from mps_agent.model.text import count
from mps_agent.simulator.driver import PROGRAMS
from mps_agent.supervisor.machine import STABLE_AFTER
from tests.benchmarks.measure import (
    IMPORTS,
    Figure,
    counted_percents,
    cpu_counter,
    cpu_percents,
    host,
    interpreter_mib,
    medians,
    proportional_mib,
    python,
    resident_mib,
    soon,
    stopwatch,
    timed,
)
from tests.testbed.cluster import Cluster, reservation_pod
from tests.testbed.node import Node
from tests.testbed.rig import A100_IN_MIG_MODE, MPS_AGENT, SIMULATED, write_mig_layout
from tests.testbed.waiting import eventually

LIMITS = "--memory-limit", "2G", "--thread-percentage", "30"
SHELL_LOOP = r"""
while :; do
  nvidia-cuda-mps-control -f >/dev/null & daemon=$!
  until printf '%s_default_device_pinned_mem_limit 0 %s\n' set 2048M get '' |
    nvidia-cuda-mps-control 2>/dev/null | grep -q 2G; do :; done
  echo $daemon; wait $daemon
done 2>/dev/null
"""
PROBING_LOOP = """
nvidia-cuda-mps-control -f >/dev/null &
while sleep 2; do echo get_server_list | nvidia-cuda-mps-control; done
"""


def is_ready(rig, group):
    with suppress(FileNotFoundError):
        return b'"state":"ready"' in (rig.root / group / "status.json").read_bytes()


def bench_wedge():
    """This runs on the simulator."""

    def cured():
        with closing(host(SIMULATED)) as rig:
            rig.run(*LIMITS)
            client = rig.client("--wedge")
            old = rig.wait(until=lambda status: status["clients"], pause=0.001)["servers"][0]["pid"]
            client.stop(SIGKILL)  # just after a probe, which is the worst case
            elapsed = stopwatch()
            rig.wait(until=lambda s: [x for x in s["servers"] if x["pid"] != old and x["limits"]])
            return elapsed() / 1000

    yield Figure("Wedged idle server replaced", medians(3, cured)[0], "s", at_most=15)

    def reported():
        with closing(host(SIMULATED)) as rig:
            rig.run(*LIMITS)
            rig.client()
            client = rig.client("--wedge")
            rig.wait(until=lambda status: len(status["clients"]) == 2, pause=0.001)
            client.stop(SIGKILL)
            elapsed = stopwatch()
            rig.wait(until=lambda status: status["reason_code"] == "ServerWedged", timeout=60)
            return elapsed() / 1000

    yield Figure("Wedged busy server reported", medians(3, reported)[0], "s", at_most=30)
    with closing(host(SIMULATED)) as rig:
        rig.run(*LIMITS)
        rig.wait(until=lambda status: status["proof"]["verdict"] == "proved")
        rig.heartbeats(15)
        canaries = rig.cli("logs", "gpu0").stdout.count("NEW CLIENT") - 1  # the proof's
        yield Figure("Canaries in 30 idle seconds", canaries, "", at_most=0)

        began = stopwatch()
        env = rig.env | {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe())}
        for _ in range(600):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(PROGRAMS.cuda, env=env, bufsize=0, **pipes) as job:
                job.stdin.write(b"start\nexit\n")  # it would leave at the end of its input
                assert job.stdout.readline().startswith(b"0 ")
            time.sleep(0.1)
        minutes = began() / 60_000
        rig.heartbeats(2)
        log = rig.cli("logs", "gpu0").stdout
        servers = log.count("Starting new server") - 1
        yield Figure("Servers replaced in 600 short jobs", servers, "", at_most=0)
        canaries = (log.count("NEW CLIENT") - 601) / minutes
        yield Figure("Canaries a minute among those jobs", canaries, "", at_most=10)


def bench_recovery():
    with closing(host()) as rig:
        rig.run(*LIMITS)
        shell = rig.spawn("bash", "-c", SHELL_LOOP, env={"CUDA_MPS_PIPE_DIRECTORY": str(rig.nvml)})
        soon(lambda: shell.output)

        def agent():
            time.sleep(STABLE_AFTER)  # sooner would count as a crash loop
            old, elapsed = rig.signal_daemon(SIGKILL), stopwatch()
            rig.replaced(old, pause=0.001)
            return elapsed()

        def shell_loop():
            before = shell.output
            os.kill(int(before.split()[-1]), SIGKILL)
            elapsed = stopwatch()
            soon(lambda: shell.output != before)
            return elapsed()

        value, floor = medians(15, agent, shell_loop)
        yield Figure("SIGKILL to limits back", value, "ms", floor, "a shell loop", at_most=50)

        # Stopped just after a probe, which is the worst case.
        old, elapsed = rig.signal_daemon(SIGSTOP), stopwatch()
        rig.replaced(old)
        yield Figure("Hung daemon replaced", elapsed() / 1000, "s", at_most=5)

        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
            old, elapsed = rig.status(), stopwatch()
            silent.connect(str(rig.pipe() / "control"))
            rig.replaced(old)
            yield Figure("Jammed daemon replaced", elapsed() / 1000, "s", at_most=5)


def launch(gpus):
    with closing(host()) as rig:
        rig.gpus(gpus)
        elapsed = stopwatch()
        rig.start("run", "--no-start-server", *LIMITS)
        for index in range(gpus):
            eventually(lambda index=index: is_ready(rig, f"gpu{index}"), pause=0.002)
        return elapsed()


def bench_launch():
    one, eight, floor = medians(21, lambda: launch(1), lambda: launch(8), lambda: python(IMPORTS))
    yield Figure("Launch to ready", one, "ms", floor, "the imports", ratio_at_most=2)
    yield Figure("Launch to ready, 8 GPUs", eight, "ms", one, "1 GPU", ratio_at_most=1.3)


def bench_many_groups():
    eighty, eight = medians(5, lambda: launch(80), lambda: launch(8))
    yield Figure("Launch to ready, 80 GPUs", eighty, "ms", eight, "8 GPUs")
    with closing(host()) as rig:
        rig.gpus(80)
        agent = rig.run(*LIMITS)
        for index in range(80):
            rig.wait("ready", f"gpu{index}")
        value, floor = medians(
            11, lambda: timed([MPS_AGENT, "status"], env=rig.env), lambda: python(IMPORTS)
        )
        yield Figure("`status`, 80 GPUs", value, "ms", floor, "the imports")
        memory = resident_mib(agent.pid)
    yield Figure("`run` resident, 80 GPUs", memory, "MiB", interpreter_mib(), "Python")


def bench_mig():
    """Both agents run at once, so that a noisy moment hits both."""
    with (
        cpu_counter() as (in_split, split_counter),
        cpu_counter() as (in_plain, plain_counter),
        closing(host()) as split,
        closing(host()) as plain,
    ):
        split.gpus(*[A100_IN_MIG_MODE] * 8)
        for card in range(8):
            write_mig_layout(split.nvml, card, dict.fromkeys(range(7), 1))
        agents = [split.start("run", "--no-start-server", "--mig", *LIMITS, prefix=in_split)]
        for card, instance in itertools.product(range(8), range(7)):
            split.wait("ready", f"gpu{card}-mig{instance}")
        plain.gpus(8)
        agents.append(plain.run(*LIMITS, prefix=in_plain))
        plain.heartbeats(3, "gpu7")
        costs = {"Idle CPU": ("%", counted_percents(60, [split_counter, plain_counter]))}
        costs["Agent's memory"] = "MiB", [resident_mib(agent.pid) for agent in agents]
        for what, (unit, (of_56, of_8)) in costs.items():
            name = f"{what} per group, 8 cards of 7 MIG instances"
            yield Figure(name, of_56 / 56, unit, of_8 / 8, "8 plain GPUs", ratio_at_most=1)


def bench_status():
    with closing(host()) as rig:
        rig.gpus(8)
        rig.run(*LIMITS)
        rig.wait("ready", "gpu7")
        table, json, floor = medians(
            21,
            lambda: timed([MPS_AGENT, "status"], env=rig.env),
            lambda: timed([MPS_AGENT, "status", "--json"], env=rig.env),
            lambda: python(IMPORTS),
        )
    yield Figure("`status`, 8 GPUs", table, "ms", floor, "the imports", ratio_at_most=2)
    yield Figure("`status --json`, 8 GPUs", json, "ms", floor, "the imports", ratio_at_most=2)


def bench_idle():
    for gpus in (1, 8):
        with closing(host()) as rig:
            rig.gpus(gpus)
            agent = rig.run(*LIMITS)
            daemons = [rig.wait("ready", f"gpu{index}")["daemon_pid"] for index in range(gpus)]
            env = {"CUDA_MPS_PIPE_DIRECTORY": str(rig.nvml)}
            shell = psutil.Process(rig.spawn("bash", "-c", PROBING_LOOP, env=env).pid)
            its_daemon = soon(shell.children)[0].pid
            cpu, floor = cpu_percents(30, [agent.pid, *daemons], [shell.pid, its_daemon])
            name = f"Idle CPU per GPU, of {gpus}"
            yield Figure(name, cpu / gpus, "%", floor, "a shell loop", at_most=0.5)
            memory, floor = resident_mib(agent.pid), interpreter_mib()
            yield Figure(
                f"`run` resident, {count(gpus, 'GPU')}", memory, "MiB", floor, "Python", at_most=35
            )


def bench_reaping():
    def worst_case():
        with closing(host()) as rig:
            rig.program("nvidia-cuda-mps-server", "trap '' TERM; exec sleep 600")
            agent = rig.run("--drain-timeout", "60", state="starting")
            rig.wait(until=lambda status: status["servers"])
            rig.signal_daemon(SIGSTOP)
            elapsed = stopwatch()
            agent.stop()
            taken = elapsed()
            assert not rig.processes()
            return taken

    def healthy():
        with closing(host()) as rig:
            agent, elapsed = rig.run(), stopwatch()
            agent.stop()
            return elapsed()

    value, floor = medians(5, worst_case, healthy)
    name = "SIGTERM to exit: hung daemon, deaf server"
    yield Figure(name, value, "ms", floor, "a healthy one", at_most=1500)


def bench_reserve():
    memory = []

    def annotate():
        with closing(host()) as rig:
            pod = cluster.create(reservation_pod(str(uuid4())))
            agent = cluster.reserve(rig, pod)
            elapsed = stopwatch()
            cluster.annotated(pod, "ready")
            taken = elapsed()
            memory.append(proportional_mib(agent))
            return taken

    with closing(Cluster()) as cluster:
        value, floor = medians(9, annotate, lambda: python(f"{IMPORTS}, kubernetes"))
    yield Figure("`reserve` to annotation", value, "ms", floor, "the imports", at_most=1000)
    name = "`reserve` and its keeper (PSS)"
    yield Figure(name, max(memory), "MiB", interpreter_mib(), "Python", at_most=60)


def bench_keeper():
    with closing(Node()) as node:
        node.start()
        node.helm("webhook.replicas=1")
        reservation = node.reserve()

        def ready_after(signal):
            old = node.wait(reservation, lambda status: status["state"] == "ready")
            time.sleep(keeper.MAX_PAUSE)  # sooner would count as a crash loop
            elapsed = stopwatch()
            node.box.inside("kill", signal, old["agent_pid"])
            new = node.wait(
                reservation, lambda s: s["agent_pid"] != old["agent_pid"] and s["state"] == "ready"
            )
            assert new["daemon_pid"] == old["daemon_pid"]
            return elapsed() / 1000

        killed, stopped = medians(3, lambda: ready_after("-KILL"), lambda: ready_after("-STOP"))
        assert node.get(reservation)["status"]["containerStatuses"][0]["restartCount"] == 0
    yield Figure("SIGKILL of a reservation's agent to ready", killed, "s", at_most=2)
    yield Figure("SIGSTOP of it to ready", stopped, "s", at_most=15)
