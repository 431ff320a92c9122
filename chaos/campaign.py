"""Several lanes at once, since most of a fault is waiting. The first breach ends them all."""

import collections
import contextlib
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from uuid import uuid4

import psutil

from chaos.faults import OF_AGENT, OF_API, OF_GROUP, OF_HOST
from chaos.lane import LIMITS, Agent, Breach, Bystanders, Lane, require
from mps_agent.mps.log import MAX_BYTES
from testbed import parts
from testbed.cluster import Link, reservation_pod
from testbed.rig import Rig

QUIET = "run", "--no-start-server", *LIMITS


class Campaign(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.lanes, self.done = [], collections.Counter()

    def add_steady(self, gpus):
        """One agent that is never killed, so that a leak would add up."""
        rig = self._rig("550")
        rig.gpus(gpus)
        self.steady = agent = Agent(lambda: rig.start(*QUIET))
        self._steady_root, others = rig.root, Bystanders(rig)
        self.lanes += [Lane(rig, f"gpu{n}", agent, others, OF_GROUP) for n in range(gpus)]

    def add_host(self, driver, server):
        parts.need_root()
        rig = self._rig(driver)
        rig.root.mkdir()
        mount = "mount", "-t", "tmpfs", "-o", "size=4m,mode=755", "tmpfs", rig.root
        subprocess.run(mount, check=True)
        self.callback(subprocess.run, ["umount", "--lazy", rig.root], check=True)
        if server:
            rig.stuck_server()
        agent = Agent(lambda: rig.start(*(("run", *LIMITS) if server else QUIET)))
        faults = OF_GROUP | OF_AGENT | OF_HOST
        self.lanes.append(Lane(rig, "gpu0", agent, Bystanders(rig), faults, server))

    def add_reservation(self, cluster, token):
        rig, link = self._rig("550"), self.enter_context(contextlib.closing(Link(cluster.port)))
        pod = cluster.create(reservation_pod(group := str(uuid4())))
        agent = Agent(lambda: cluster.reserve(rig, pod, *LIMITS, port=link.port, token=token))
        faults = OF_GROUP | OF_AGENT | OF_API
        self.lanes.append(Lane(rig, group, agent, Bystanders(rig), faults, link=link))

    def run(self, seed, faults):
        """Each lane's order of faults follows from the seed. Their timing is the machine's."""
        tickets = itertools.count()

        def drawn(lane, random):
            while next(tickets) < faults:
                yield random.choices([*lane.faults], [*lane.faults.values()])[0]

        self._play(seed, drawn)

    def run_each_fault_once(self, seed):
        plan = {lane: [] for lane in self.lanes}
        for fault in [*OF_API, *OF_HOST, *OF_AGENT, *OF_GROUP]:
            min((plan[lane] for lane in plan if fault in lane.faults), key=len).append(fault)
        self._play(seed, lambda lane, _: plan[lane])

    def footprint(self):
        """Of the steady agent: descriptors, resident MiB, and MiB on disk."""
        process, descriptors, disk = psutil.Process(self.steady.process.pid), [], 0
        for _ in range(20):  # a probe in passing holds a few
            descriptors.append(process.num_fds())
            time.sleep(0.01)
        for path in self._steady_root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                disk += path.lstat().st_size
        groups = sum(lane.agent is self.steady for lane in self.lanes)
        require(disk <= groups * 2 * MAX_BYTES, "disk use stays under the log's cap")
        return min(descriptors), process.memory_info().rss / 2**20, disk / 2**20

    def _play(self, seed, faults_of):
        over = threading.Event()

        def play(number, lane):
            random, story = Random(f"{seed}/{number}"), []
            try:
                for fault in faults_of(lane, random):
                    if over.is_set():
                        return
                    story.append(fault.__name__)
                    lane.suffer(fault, random)
                    self.done[fault.__name__] += 1
            except Exception as error:
                over.set()
                log = [x for x in lane.agent.process.output.splitlines() if lane.group in x]
                raise Breach(
                    f"seed {seed}, lane {number}, after {story[-3:]}: {error!r}\n"
                    f"{lane.rig.status(lane.group)}\n{lane.processes()}\n" + "\n".join(log[-25:])
                ) from error

        with ThreadPoolExecutor(len(self.lanes)) as pool:
            try:
                list(pool.map(play, itertools.count(), self.lanes))
            finally:
                over.set()

    def _rig(self, driver):
        return self.enter_context(contextlib.closing(Rig(driver)))
