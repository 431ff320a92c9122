"""Several lanes run at once, since most of a fault is waiting. The first breach ends them all."""

import collections
import contextlib
import itertools
import resource
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from uuid import uuid4

import psutil

import tests.chaos.faults  # noqa: F401 (it fills the catalog)
from mps_agent.mps.log import MAX_BYTES
from mps_agent.simulator.driver import HERE
from tests.chaos.bystanders import Bystanders
from tests.chaos.catalog import FAULTS, Trait
from tests.chaos.checks import LIMITS, Breach, require
from tests.chaos.lane import Agent, Lane
from tests.testbed import parts
from tests.testbed.cgroups import own_cgroup
from tests.testbed.cluster import Link, reservation_pod
from tests.testbed.rig import SIMULATED, Rig

NO_SERVER = "--no-start-server"  # NVIDIA's cannot start without a GPU
# This is the simulator's server, except while the rig has a file GROUP.fails.
SERVER = f"""group=${{CUDA_MPS_PIPE_DIRECTORY%/*}}
[ -e "$NVIDIA_TEST_RIG/${{group##*/}}.fails" ] && exit 1
exec {sys.executable} -I -S {HERE}/server.py"""


class Campaign(contextlib.ExitStack):
    """A campaign owns its lanes, and counts the faults that they have come through."""

    def __init__(self):
        super().__init__()
        self.lanes, self.done = [], collections.Counter()
        self.seconds = collections.Counter()
        # Idle connections cost us a descriptor each, too.
        _, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

    def add_steady(self, driver, gpus):
        """Add the lanes of one agent that is never killed, so that a leak would add up."""
        rig, traits = self._rig(driver)
        if not rig.simulated:
            rig.gpus(gpus)
        option = f"--simulated-gpus={gpus}" if rig.simulated else NO_SERVER
        agent, others = Agent(lambda: rig.start("run", option, *LIMITS)), Bystanders(rig)
        self.lanes += [Lane(rig, f"gpu{n}", agent, others, traits) for n in range(gpus)]
        return agent

    def add_host(self, driver, stuck_server=False, second_gpu=False):
        """Add a lane that has a `run` and a file system to itself."""
        rig, traits = self._rig(driver, room="size=4m,nr_inodes=1500")
        own_cgroup("pids")  # Say now if it is missing, and not half-way.
        if stuck_server:
            rig.stuck_server()
        if second_gpu:
            rig.gpus(2)
            traits |= Trait.SECOND_GPU
        words = ["run"] if stuck_server or rig.simulated else ["run", NO_SERVER]
        agent = self._own_agent(lambda *options: rig.start(*words, *options))
        group = "gpu1" if second_gpu else "gpu0"
        self._add_alone(rig, group, agent, traits | Trait.HOST, stuck_server=stuck_server)

    def add_reservation(self, cluster, token):
        """Add a lane whose `reserve` reaches the API server through a link that can be cut."""
        rig, traits = self._rig("550")
        link = self.enter_context(contextlib.closing(Link(cluster.port)))
        pod = cluster.create(reservation_pod(group := str(uuid4())))
        agent = self._own_agent(
            lambda *options: cluster.reserve(rig, pod, *options, port=link.port, token=token)
        )
        self._add_alone(rig, group, agent, traits | Trait.RESERVATION, link=link)

    def run(self, seed, faults):
        """Play faults. Each lane's order follows from the seed, and the timing is the machine's."""
        played = itertools.count()

        def drawn(lane, random):
            while next(played) < faults:
                yield random.choices(lane.faults, [fault.weight for fault in lane.faults])[0]

        self._play(seed, drawn)

    def run_each_fault_once(self, seed):
        """Play the whole catalog, spread over the lanes. The choosiest faults are placed first."""
        plan = {lane: [] for lane in self.lanes}
        choices = {fault: [plan[x] for x in plan if fault in x.faults] for fault in FAULTS}
        for fault in sorted(FAULTS, key=lambda fault: len(choices[fault])):
            min(choices[fault], key=len).append(fault)
        self._play(seed, lambda lane, _: plan[lane])

    def footprint(self, agent):
        """Return an agent's descriptors, its resident MiB, and its MiB on disk."""
        lanes = [lane for lane in self.lanes if lane.agent is agent]
        process, descriptors, disk = psutil.Process(agent.process.pid), [], 0
        for _ in range(20):  # a probe in passing holds a few
            descriptors.append(process.num_fds())
            time.sleep(0.01)
        for path in lanes[0].rig.root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                disk += path.lstat().st_size
        require(disk <= len(lanes) * 2 * MAX_BYTES, "disk use stays under the log's cap")
        return min(descriptors), process.memory_info().rss / 2**20, disk / 2**20

    def _play(self, seed, faults_of):
        over = threading.Event()

        def play(number, lane):
            random = Random(f"{seed}/{number}")
            try:
                for fault in faults_of(lane, random):
                    if over.is_set():
                        return
                    began = time.monotonic()
                    lane.suffer(fault, random)
                    self.done[fault.name] += 1
                    self.seconds[fault.name] += time.monotonic() - began
            except Exception as error:
                over.set()
                log = lane.agent.process.output.splitlines()
                if Trait.OWN_AGENT not in lane.traits:
                    log = [line for line in log if lane.group in line]
                raise Breach(
                    f"seed {seed}, lane {number}, after {lane.story[-3:]}: {error!r}\n"
                    f"{lane.rig.status(lane.group)}\n{lane.processes()}\n" + "\n".join(log[-25:])
                ) from error

        with ThreadPoolExecutor(len(self.lanes)) as pool:
            try:
                list(pool.map(play, itertools.count(), self.lanes))
            finally:
                over.set()

    def _rig(self, driver, room="size=64m"):
        """Make a rig whose root is in memory, as /run is. A busy disk would stall the agent."""
        parts.need_root()
        rig = self.enter_context(contextlib.closing(Rig(driver)))
        if rig.simulated:
            rig.env["CUDA_SIMULATED_MPS_SERVER"] = str(rig.program("server", SERVER))
        rig.root.mkdir()
        mount = "mount", "-t", "tmpfs", "-o", f"{room},mode=755", "tmpfs", rig.root
        subprocess.run(mount, check=True)
        self.callback(subprocess.run, ["umount", "--lazy", rig.root], check=True)
        return rig, Trait.CLIENTS if driver == SIMULATED else Trait.NVIDIA

    def _own_agent(self, launch):
        # While this socket is bound, the kernel gives nobody else the port of a dead agent.
        keeper = self.enter_context(socket.socket())
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        keeper.bind(("127.0.0.1", 0))
        port = keeper.getsockname()[1]
        return Agent(lambda: launch(*LIMITS, "--address=127.0.0.1", f"--metrics-port={port}"), port)

    def _add_alone(self, rig, group, agent, traits, **options):
        lane = Lane(rig, group, agent, Bystanders(rig), traits | Trait.OWN_AGENT, **options)
        lane.bystanders.add_impostor(lane.paths)
        self.lanes.append(lane)
