"""Run `python -m tests.chaos [--seed N] [--faults N]` to play the campaign and the starvation."""

import argparse
import sys
from contextlib import closing

from tests.chaos import journal
from tests.chaos.campaign import Campaign
from tests.chaos.checks import Breach, require
from tests.chaos.claims import churn
from tests.chaos.starvation import starve, starve_under_a_keeper
from tests.testbed import dra
from tests.testbed.cluster import Cluster
from tests.testbed.confinement import confine_this_program
from tests.testbed.node import Node
from tests.testbed.rig import SIMULATED
from tests.testbed.shared_gpu import ACCOUNT, grant_reservations

ROUNDS = 10


def campaign(seed, faults):
    with closing(Cluster()) as cluster, Campaign() as play:
        grant_reservations(cluster)
        steady = play.add_steady("550", gpus=7)
        play.add_steady(SIMULATED, gpus=4)
        play.add_host("535")
        play.add_host("555", second_gpu=True)
        play.add_host("550", stuck_server=True)
        play.add_host(SIMULATED)
        play.add_host(SIMULATED)
        play.add_reservation(cluster, cluster.token(ACCOUNT))
        print("faults  descriptors  resident MiB  disk MiB   (of an agent that is never killed)")
        footprints = []
        for number in range(ROUNDS):
            play.run(f"{seed}.{number}", faults * (number + 1) // ROUNDS - play.done.total())
            footprints.append(now := play.footprint(steady))
            print("{:6} {:12} {:13.1f} {:9.2f}".format(play.done.total(), *now), flush=True)
        (descriptors, memory, _), last = footprints[1], footprints[-1]
        require(last[0] <= descriptors, "descriptors stay flat")
        require(last[1] <= memory + 1, "memory stays flat")
        print(" times  mean seconds")
        for name, times in play.done.most_common():
            print(f"{times:6} {play.seconds[name] / times:13.1f}  {name}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=5000, help="0 runs only the starvation")
    parser.add_argument("--claims", type=int, default=200, help="DRA claims on the real kubelet")
    arguments = parser.parse_args()
    confine_this_program()
    journal.note(f"a campaign begins: {vars(arguments)}")
    try:
        if arguments.faults:
            campaign(arguments.seed, arguments.faults)
        for gpus in (1, 8):
            print(f"starved, {gpus} GPUs: no restart; slowest probe {starve(gpus, 30):.2f} s")
        with closing(Cluster()) as cluster:
            starve_under_a_keeper(cluster, 30)
        print("starved from its start, under a keeper: no restart")
        if arguments.claims:
            with closing(Node(retries_after="5s")) as node:
                node.start()
                dra.install(node)
                kills = churn(node, arguments.claims, arguments.seed)
            print(f"{arguments.claims} claims, and these kills, left nothing: {dict(kills)}")
    except Breach as breach:
        sys.exit(f"BREACH: {breach}")
    print("No breach.")


main()
