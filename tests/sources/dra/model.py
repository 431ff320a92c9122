"""A model of the scheduler, the kubelet and the runtime, around the real DRA driver.

The API server, the agent and NVIDIA's daemon are real. A seed chooses what happens next, and after
each step the model's kubelet starts every container that it can. Two things must hold:

- No container starts without a live daemon.
- Once all parts are back, every container runs, and has the GPU, pipe and limits that status says
  or is reported. A reported one gets them when it restarts.
"""

import collections
import contextlib
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL

import psutil

from mps_agent.linux.files import is_listening
from mps_agent.model.limits import Limits
from tests.testbed.cluster import Link
from tests.testbed.dra import API, DraNode
from tests.testbed.rig import PROGRAM, uuid
from tests.testbed.waiting import alive, eventually

GPUS = (0, 1)
MAX_PODS = 4
# Each kind of claim, with the request that its container gets, and one that no container uses.
KINDS = {"exact": ("gpu", None), "first available": ("gpu/small", None), "spare": ("gpu", "spare")}


class Breach(AssertionError):
    pass


@dataclass
class Claim:
    object: dict
    kind: str
    mib: int
    devices: list | None = None  # the driver's answer, while the kubelet has the claim prepared
    gpu: int | None = None  # of its last allocation

    @property
    def uid(self):
        return self.object["metadata"]["uid"]


@dataclass
class Pod:
    object: dict
    claim: Claim
    process: object = None  # while its container runs
    env: dict | None = None
    pipe: Path | None = None

    @property
    def uid(self):
        return self.object["metadata"]["uid"]


class Model(contextlib.ExitStack):
    def __init__(self, rig, cluster, cgroups, seed, patience=60, program=PROGRAM):
        super().__init__()
        rig.gpus(len(GPUS))
        self.rig, self.cluster, self.cgroups, self.patience = rig, cluster, cgroups, patience
        self.chance, self.story, self.done = random.Random(seed), [], collections.Counter()
        self.link = self.enter_context(contextlib.closing(Link(cluster.port)))
        self.driver = self.enter_context(
            DraNode(rig, cluster, port=self.link.port, program=program)
        )
        self.driver.offers(*GPUS)
        self.pods, self.free_claims = [], []
        self.driver_is_well = True  # otherwise a call to prepare would only wait, and fail

    def play(self, steps):
        """Take this many steps, and check everything after every few."""
        for number in range(1, steps + 1):
            step = self.chance.choice([each for each in STEPS if each.is_possible(self)])
            self.story.append(step.__name__)
            self.done[step.__name__] += 1
            step(self)
            self.start_containers()
            if number % 5 == 0:
                self.settle()

    def require(self, holds, rule):
        if not holds:
            raise Breach(f"{rule}, after: {', '.join(self.story)}")

    # The kubelet and the runtime

    def start_containers(self):
        for pod in (pod for pod in self.pods if not pod.process):
            if pod.claim.devices is None and self.driver_is_well:
                answer = self.driver.prepare(pod.claim.object)
                self.require(not answer.error, f"a claim is prepared ({answer.error})")
                pod.claim.devices = list(answer.devices)
            if pod.claim.devices is not None:
                self._start(pod)
        return all(pod.process for pod in self.pods)

    def _start(self, pod):
        ids = [i for d in pod.claim.devices if "gpu" in d.request_names for i in d.cdi_device_ids]
        specs = self._cdi_devices()
        if not specs.keys() >= set(ids):
            return
        mounts = {m["containerPath"]: m["hostPath"] for id in ids for m in specs[id]["mounts"]}
        if not all(map(os.path.exists, mounts.values())):
            return
        pod.env = dict(each.split("=", 1) for id in ids for each in specs[id]["env"])
        self.require(pod.env, "a container gets a GPU")
        pod.pipe = Path(mounts[pod.env["CUDA_MPS_PIPE_DIRECTORY"]])
        self.require(is_listening(pod.pipe / "control"), "a container starts with a live daemon")
        pod.object = self.driver.set_running(pod.object)
        pod.process = self.rig.spawn(*self.cgroups.enter(pod.object), "sleep", 600)
        eventually(lambda: pod.uid in Path(f"/proc/{pod.process.pid}/cgroup").read_text())
        self._show_processes()

    def _cdi_devices(self):
        devices = {}
        for path in self.driver.specs.glob("mps-agent*.json"):
            with contextlib.suppress(FileNotFoundError):
                spec = json.loads(path.read_text())
                named = (f"{spec['kind']}={each['name']}" for each in spec["devices"])
                devices |= zip(
                    named, (each["containerEdits"] for each in spec["devices"]), strict=True
                )
        return devices

    def stop(self, pod):
        if pod.process:
            pod.process.stop(SIGKILL)
            pod.process = None
            self._show_processes()

    def _show_processes(self):
        running = [pod for pod in self.pods if pod.process]
        self.rig.gpu_processes(*(f"{_gpu_of(pod)} mps {pod.process.pid} 100 0" for pod in running))

    # The invariant

    def settle(self):
        """Bring every part back, and hold each container against the status."""
        self.story.append("settle")
        self.link.up = True
        if self.driver.agent.poll() is not None:
            self.driver.start()
        self._until(self._knows_its_pods, "status lists each pod on the GPU of its claim")
        self.driver_is_well = True
        self._until(self.start_containers, "every container starts")
        for pod in self.pods:
            self._until(
                lambda pod=pod: self._has_its_share(pod) or self._is_reported(pod),
                "a container has what status says, or is reported",
            )
            self._until(
                lambda pod=pod: self._has_its_share(pod) or self._restart(pod),
                "a reported container gets its share when it restarts",
            )

    def _until(self, condition, rule):
        try:
            eventually(condition, timeout=self.patience)
        except Breach:
            raise
        except AssertionError:
            self.require(False, rule)

    def _statuses(self):
        return [self.rig.status(f"gpu{gpu}") for gpu in GPUS]

    def _knows_its_pods(self):
        statuses = self._statuses()
        listed = {(t["uid"], gpu) for gpu in GPUS for t in statuses[gpu]["tenants"]}
        well = all(s["state"] == "ready" and s["tenants_known"] for s in statuses)
        waiting = {pod.uid for pod in self.pods if pod.claim.devices is None}
        wanted = {(pod.uid, pod.claim.gpu) for pod in self.pods}
        return well and listed <= wanted and all(uid in waiting for uid, _ in wanted - listed)

    def _has_its_share(self, pod):
        status = self._statuses()[pod.claim.gpu]
        tenant = next((each for each in status["tenants"] if each["uid"] == pod.uid), None)
        if not (tenant and pod.process and tenant["mps_observed"]):
            return False
        share = Limits(**tenant["share"])
        return (
            share.memory_mib == pod.claim.mib
            and share.variables().items() <= pod.env.items()
            and Limits(**status["limits"]).covers(share)
            and (_gpu_of(pod), pod.pipe) == (pod.claim.gpu, self.rig.pipe(status["name"]))
        )

    def _is_reported(self, pod):
        violations = [each for status in self._statuses() for each in status["violations"]]
        return any((v["pod_uid"], v["kind"]) == (pod.uid, "wrong_gpu") for v in violations)

    def _restart(self, pod):
        if _gpu_of(pod) != pod.claim.gpu:
            self.stop(pod)
        self.start_containers()


def _gpu_of(pod):
    return [uuid(gpu) for gpu in GPUS].index(pod.env["NVIDIA_VISIBLE_DEVICES"])


STEPS = []


def step(is_possible, weight=1):
    def register(function):
        function.is_possible = is_possible
        STEPS.extend([function] * weight)
        return function

    return register


def _is_up(model):
    return model.driver.agent.poll() is None


def _place(model, claim, gpu, bound_first=False):
    driver, uses = model.driver, {"claims": [{"name": "gpu", "request": "gpu"}]}
    pod = driver.pod(claim.object, resources=uses)
    if bound_first:
        model.cluster.bind(pod, driver.name)
        if model.driver_is_well:  # so that the driver has seen it
            model.rig.heartbeats(1)
    used, spare = KINDS[claim.kind]
    shares = {used: (gpu, {"memory": f"{claim.mib}Mi"})}
    driver.reserve(
        claim.object, [pod], shares | ({spare: (gpu, {"memory": "4Gi"})} if spare else {})
    )
    if not bound_first:
        model.cluster.bind(pod, driver.name)
    claim.gpu = gpu
    model.pods.append(Pod(pod, claim))


@step(lambda model: len(model.pods) < MAX_PODS, weight=3)
def add_a_pod(model):
    kind, ours = model.chance.choice(list(KINDS)), {"deviceClassName": "mps-agent.io"}
    requests = [{"name": "gpu", "exactly": ours}, {"name": "spare", "exactly": ours}]
    if kind == "first available":
        requests[0] = {"name": "gpu", "firstAvailable": [{"name": "small", **ours}]}
    body = {"metadata": {"generateName": "claim-"}, "spec": {"devices": {"requests": requests}}}
    made = model.cluster.call("POST", f"{API}/namespaces/default/resourceclaims", body)
    claim = Claim(made, kind, model.chance.choice([500, 1000, 2000]))
    _place(model, claim, model.chance.choice(GPUS), bound_first=model.chance.random() < 0.3)


@step(lambda model: model.pods, weight=2)
def force_delete_a_pod(model):
    """The claim is free at once, and the kubelet lets go of it only later."""
    pod = model.pods.pop(model.chance.randrange(len(model.pods)))
    model.cluster.delete(pod.object)
    model.driver.reserve(pod.claim.object, [], {})
    model.stop(pod)
    model.free_claims.append(pod.claim)


@step(lambda model: model.free_claims and len(model.pods) < MAX_PODS, weight=4)
def allocate_a_claim_again_on_the_other_gpu(model):
    claim = model.free_claims.pop()
    _place(model, claim, 1 - claim.gpu)


@step(lambda model: model.free_claims and model.driver_is_well)
def unprepare_a_claim(model):
    claim = model.free_claims.pop(0)
    model.require(not model.driver.unprepare(claim.object).error, "a claim is unprepared")


@step(lambda model: model.pods)
def restart_a_container(model):
    model.stop(model.chance.choice(model.pods))


@step(lambda model: model.driver_is_well)
def kill_the_agent(model):
    os.kill(old := model.rig.status()["agent_pid"], SIGKILL)
    eventually(lambda: not alive(old))
    model.driver_is_well = False


@step(_is_up)
def end_the_agents_container(model):
    """Its clients crash with it."""
    for pod in model.pods:
        model.stop(pod)
    model.driver.agent.stop(SIGKILL)

    def all_ended():
        for process in (left := model.rig.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return not left

    eventually(all_ended)
    eventually(lambda: not any(is_listening(model.rig.pipe(f"gpu{n}") / "control") for n in GPUS))
    model.driver_is_well = False


@step(lambda model: model.link.up)
def take_the_api_server_away(model):
    """From the driver alone, so that the kubelet goes on without its knowledge."""
    model.link.cut()
    model.driver_is_well = False
