"""python -m chaos [--seed N] [--faults N]"""

import argparse
import sys
from contextlib import closing

from chaos.campaign import Campaign
from chaos.lane import Breach, require
from chaos.starvation import starve
from testbed.cluster import Cluster
from testbed.shared_gpu import ACCOUNT, grant_reservations

ROUNDS = 10


def campaign(seed, faults):
    with closing(Cluster()) as cluster, Campaign() as play:
        grant_reservations(cluster)
        play.add_steady(gpus=6)
        for driver, server in (("535", False), ("555", False), ("550", True)):
            play.add_host(driver, server)
        play.add_reservation(cluster, cluster.token(ACCOUNT))
        print("faults  descriptors  resident MiB  disk MiB   (of an agent that is never killed)")
        footprints = []
        for number in range(ROUNDS):
            play.run(f"{seed}.{number}", faults * (number + 1) // ROUNDS - play.done.total())
            footprints.append(now := play.footprint())
            print("{:6} {:12} {:13.1f} {:9.2f}".format(play.done.total(), *now), flush=True)
        (descriptors, memory, _), last = footprints[1], footprints[-1]
        require(last[0] <= descriptors, "descriptors stay flat")
        require(last[1] <= memory + 1, "memory stays flat")
        for name, times in play.done.most_common():
            print(f"{times:6} {name}")


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=2000, help="0 runs only the starvation")
    arguments = parser.parse_args()
    try:
        if arguments.faults:
            campaign(arguments.seed, arguments.faults)
        for gpus in (1, 8):
            print(f"starved, {gpus} GPUs: no restart; slowest probe {starve(gpus, 30):.2f} s")
    except Breach as breach:
        sys.exit(f"BREACH: {breach}")
    print("No breach.")


main()
