"""python -m tests.simulation [--seed N] [--faults N] [--verbose]"""

import argparse
import collections
import sys

from tests.simulation.run import FAULTS_PER_SEED, play
from tests.simulation.world import Breach


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--verbose", action="store_true", help="print each seed's story")
    arguments = parser.parse_args()
    done = collections.Counter()
    seed = arguments.seed
    while done.total() < arguments.faults:
        try:
            story, faults = play(seed)
        except Breach as breach:
            shown = str(breach).split("\n")[0 if arguments.verbose else -40 :]
            replay = f"Replay it with --seed {seed} --faults {FAULTS_PER_SEED} --verbose"
            sys.exit("\n".join([*shown, replay]))
        if arguments.verbose:
            print("\n".join(story))
        done += faults
        seed += 1
    for name, times in done.most_common():
        print(f"{times:7} {name}")
    print(f"No breach in {done.total()} faults, with seeds {arguments.seed} to {seed - 1}.")


main()
