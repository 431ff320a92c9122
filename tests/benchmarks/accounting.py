"""Accounting and metrics: real processes in real cgroups, which the NVML stand-in reports."""

import statistics
import time
from contextlib import closing

from tests.benchmarks.measure import Figure, cpu_percents, host, medians, resident_mib, stopwatch
from tests.testbed.cluster import Cluster, free_port
from tests.testbed.metrics import scrape
from tests.testbed.shared_gpu import ACCOUNT, PodCgroups, Shared, grant_reservations
from tests.testbed.waiting import eventually


def scrape_ms(rig):
    port = free_port()
    node = rig.start("node", f"--port={port}", "--address=127.0.0.1", "--port-key=k")
    node.says("sweeping")

    def once():
        elapsed = stopwatch()
        scrape(port, "k")
        return elapsed()

    return medians(21, once)[0]


def bench_full_gpus():
    figures = {}
    with closing(host()) as rig:
        empty = scrape_ms(rig)
        rig.gpus(8)
        idle = cpu_percents(20, [rig.run().pid])[0] / 8
    for gpus in (8, 80):
        with closing(host()) as rig:
            rig.gpus(gpus)
            pids = [rig.spawn("sleep", 600).pid for _ in range(480)]
            for gpu in range(gpus):  # a file each, or the stand-in's own cost would be quadratic
                own = pids[gpu % 8 * 60 :][:60]
                (rig.nvml / f"processes-{gpu}").write_text(
                    "".join(f"{gpu} mps {pid} 100 1\n" for pid in own)
                )
            agent = rig.run()
            for gpu in range(gpus):
                rig.wait("ready", f"gpu{gpu}", until=lambda status: len(status["clients"]) == 60)
            figures[gpus] = cpu_percents(20, [agent.pid])[0] / gpus, scrape_ms(rig)
    (cpu, scraped), (cpu_80, scraped_80) = figures.values()
    yield Figure("CPU per GPU, 8 with 60 clients each", cpu, "%", idle, "no clients", at_most=1)
    yield Figure("CPU per GPU, 80 with 60 clients each", cpu_80, "%", cpu, "8 GPUs", at_most=1)
    yield Figure("Scrape, 8 GPUs of 60 clients", scraped, "ms", empty, "no groups", at_most=50)
    yield Figure(
        "Scrape, 80 GPUs of 60 clients", scraped_80, "ms", scraped, "8 GPUs", ratio_at_most=12
    )


def bench_tenants():
    with (
        closing(Cluster()) as cluster,
        closing(PodCgroups()) as cgroups,
        closing(host()) as rig,
    ):
        grant_reservations(cluster)
        groups = [Shared(rig, cluster, cluster.token(ACCOUNT)) for _ in range(8)]
        first, lines, empty = groups[0], [], scrape_ms(rig)
        (idle,) = cpu_percents(20, [first.agent.pid, first.agent.agent_pid])
        for group in groups:
            lines.append([])
            for _ in range(60):
                pid = rig.spawn(*cgroups.enter(group.join(200, 1)), "sleep", 900).pid
                lines[-1].append(f"0 mps {pid} 100 1")

        rig.gpu_processes(*lines[0])
        first.wait(lambda s: [t["memory_mib"] for t in s["tenants"]] == [100] * 60)
        time.sleep(5)  # until the pods' Events are out
        (cpu,) = cpu_percents(20, [first.agent.pid, first.agent.agent_pid])
        yield Figure("CPU of a reservation with 60 pods", cpu, "%", idle, "no pods", at_most=1)
        yield Figure(
            "Scrape, 8 GPUs of 60 pods", scrape_ms(rig), "ms", empty, "no pods", at_most=50
        )

        def visible():
            rig.gpu_processes(*lines[0])
            first.wait(lambda status: "over_share" not in str(status["violations"]))
            rig.gpu_processes(lines[0][0].replace(" 100 ", " 900 "))  # just after a sample
            elapsed = stopwatch()
            first.violation("over_share")
            return elapsed() / 1000

        yield Figure(
            "A violation shows", statistics.median(visible() for _ in range(3)), "s", at_most=5
        )

        def closed():
            rig.gpu_processes(*lines[0])
            first.wait(lambda status: status["takes_work"] and status["state"] == "ready")
            rig.gpu_processes(lines[0][0].replace(" 100 ", " 9000 "))
            elapsed = stopwatch()
            first.wait(lambda status: not status["takes_work"])
            return elapsed() / 1000

        seconds = statistics.median(closed() for _ in range(3))
        yield Figure("A harmful excess closes the GPU", seconds, "s", at_most=5)
        rig.gpu_processes(*lines[0])

        def churn(pods):
            for _ in range(pods):
                cluster.delete(first.join(100, 1))
            eventually(lambda: len(rig.status(first.name)["tenants"]) == 60)
            return resident_mib(first.agent.agent_pid)

        for group in groups[1:]:
            group.agent.stop()
        early, late = churn(200), churn(1000)
        yield Figure(
            "Resident after 1000 more pods", late, "MiB", early, "after 200", ratio_at_most=1.03
        )
