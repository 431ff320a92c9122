"""One seed is one SIGTERM to a DaemonSet's agent, whose real `Departure` then has to decide.

Until CALM, each part of the control plane can be slow or away at any step.
"""

import asyncio
import math
from random import Random
from types import SimpleNamespace

import msgspec

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.pod import Pod
from mps_agent.linux.clock import clock
from mps_agent.model.limits import Limits
from mps_agent.supervisor.desired import Tenancy
from mps_agent.tenancy.departure import IDLE_FOR, Departure, Ending
from tests.simulation.clock import SimulatedLoop
from tests.simulation.world import Breach
from tests.testbed.values import tenant

CALM = 200
SOON = 60  # after that, for whatever must happen
PARTS = "API server", "watch", "controller", "scheduler", "kubelet", "image pull"
REPLACEMENTS = "rollout", "another pool", "a label flaps"
EVIDENCE = "deleted", "deleted in the foreground", "deselected", "no affinity", "shutdown"
CAUSES = *REPLACEMENTS, *EVIDENCE, "uninstall", "no deletion"
OURS = {"app.kubernetes.io/name": "mps-agent", names.COMPONENT: "dra"}


def daemon_set(name, labels=OURS, metadata=None, **spec):
    template = {"metadata": {"labels": labels}, "spec": spec}
    return {"metadata": {"name": name, **(metadata or {})}, "spec": {"template": template}}


def avoiding(pool):
    term = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": [pool]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"nodeAffinity": required}


class ControlPlane(Api):
    def __init__(self, random):
        self.random, self.began = random, clock()
        self.cause = cause = random.choice(CAUSES)
        self.away = {part: self._spells() for part in PARTS}
        self.in_flux_until = random.uniform(0, 10)  # Helm, or whoever labels nodes, is half done
        self.tainted_until = random.choice([0, 0, 100, math.inf])
        self.full_until = random.choice([0, 0, 30, math.inf])
        self.answered_at = -math.inf
        self.gpus = []
        self.budget_holds_until = random.choice([0, 0, 100])
        self.has_evicted = self.has_denied_eviction = False
        self.own = {"name": "old", "namespace": "ns", "uid": "old", "labels": dict(OURS)}
        self.own["annotations"] = {}
        self.next_pod = 0  # it is then made, bound, admitted, and with its image it asks
        self.watch = SimpleNamespace(pods=self._pods(), known=True)  # it has yet to see a deletion
        if cause not in ("shutdown", "no deletion"):
            self.own["deletionGracePeriodSeconds"] = 315360000

    @property
    def now(self):
        return clock() - self.began

    @property
    def has_stepped_out(self):
        return self.own["labels"][names.COMPONENT] == names.REPLACED_AGENT

    @property
    def has_room(self):
        return max(self.tainted_until, self.full_until) < math.inf

    def is_up(self, part):
        return not any(start <= self.now < end for start, end in self.away[part])

    def _spells(self):
        starts = [self.random.choice([0, self.random.uniform(0, 60)]) for _ in range(3)]
        lengths = [self.random.choice([0, 0, 0, 0, 3, 20, CALM]) for _ in starts]
        return [(at, min(at + length, CALM)) for at, length in zip(starts, lengths, strict=True)]

    def tick(self):
        is_wanted = self.cause in REPLACEMENTS and self.now > self.in_flux_until
        steps = [
            ("controller", is_wanted and self.has_stepped_out and self.now > self.tainted_until),
            ("scheduler", self.now > self.full_until),
            ("kubelet", True),
            ("image pull", True),
        ]
        part, may = steps[self.next_pod]
        if may and self.is_up(part) and self.is_up("API server"):
            self.next_pod += 1
        if self.is_up("watch") and self.is_up("API server"):
            self.watch.pods, self.watch.known = self._pods(), True
        elif self.random.random() < 0.05:  # until then, it is silent and seems to be well
            self.watch.known = False

    def _pods(self):
        new = {"name": "new", "namespace": "ns", "uid": "new", "labels": OURS}
        listed = [self.own, new] if self.next_pod >= 2 else [self.own]
        pods = ({"metadata": each, "spec": {"nodeName": "node"}} for each in listed)
        return {each["metadata"]["uid"]: msgspec.convert(each, Pod) for each in pods}

    def _node(self):
        flaps = self.cause == "a label flaps" and self.now < self.in_flux_until
        labels = {"pool": "a"} | ({} if flaps or self.cause == "deselected" else {"gpu": "true"})
        message = "node is shutting down" if self.cause == "shutdown" else "kubelet is ready"
        status = {"conditions": [{"type": "Ready", "message": message}]}
        return {"metadata": {"name": "node", "labels": labels}, "status": status}

    def _daemon_sets(self):
        yield daemon_set("node-service", OURS | {names.COMPONENT: "node"})
        if self.cause in ("another pool", "no affinity"):
            yield daemon_set("dra", affinity=avoiding("a"))
        elif self.cause == "deleted in the foreground":
            yield daemon_set("dra", metadata={"deletionGracePeriodSeconds": 0})
        elif self.cause not in ("deleted", "uninstall"):
            yield daemon_set("dra", nodeSelector={"gpu": "true"}, affinity=avoiding("b"))
        if self.cause == "another pool" and self.now > self.in_flux_until:
            yield daemon_set("dra-a", nodeSelector={"pool": "a"})

    async def call(self, method, path, reply, query=None, body=None):
        await asyncio.sleep(self.random.choice([0.01, 0.01, 2]) if self.now < CALM else 0.01)
        if self.cause == "uninstall" and self.now > 0.05:
            raise ApiError("the account is gone", 403 if self.now < 10 else 401)
        if not self.is_up("API server"):
            status = self.random.choice([None, None, 401, 403, 404, 429, 500])
            await asyncio.sleep(0 if status else 5)
            self.has_denied_eviction |= path.endswith("/eviction") and status in (403, 404)
            raise ApiError("a passing fault", status, retry_after=10 if status == 429 else 0)
        self.answered_at = self.now
        if path.endswith("/eviction"):
            if self.now < self.budget_holds_until:
                raise ApiError("its budget holds it", 429)
            self.has_evicted = True
            (gpu,) = (each for each in self.gpus if each.tenant.name == body["metadata"]["name"])
            return gpu.end_tenant()
        if method == "PATCH":
            for part in ("labels", "annotations"):
                self.own[part] = self.own[part] | body["metadata"].get(part, {})
        answers = {
            "/api/v1/namespaces/ns/pods": {"items": [{"metadata": self.own}]},
            "/api/v1/namespaces/ns/pods/old": {"metadata": self.own},
            "/api/v1/nodes/node": self._node(),
            "/apis/apps/v1/namespaces/ns/daemonsets": {"items": list(self._daemon_sets())},
        }
        return msgspec.convert(answers[path], reply)


class Gpu:
    """It stands in for a group whose tenant runs one CUDA process after another."""

    def __init__(self, plane):
        self._plane, random = plane, plane.random
        self.tenant_until = random.choice([0, 50, CALM, math.inf])
        self.clients_until = min(self.tenant_until, random.choice([0, 50, CALM, math.inf]))
        self.has_client = self.clients_until > 0
        self.tenant = tenant(Limits(), name=f"pod{len(plane.gpus)}")
        plane.gpus.append(self)
        self.status, self.desired = SimpleNamespace(), SimpleNamespace()
        self.tick()

    @property
    def has_tenant(self):
        return self._plane.now < self.tenant_until

    def tick(self):
        plane = self._plane
        self.status.clients = [1] * self.has_client  # so the status is a moment behind
        listed = self.has_tenant and bool(plane.watch.pods)
        self.desired.tenants = (self.tenant,) * listed
        self.desired.tenancy = Tenancy(plane.watch.known, self.desired.tenants)
        if plane.now >= min(CALM, self.clients_until):
            self.has_client = plane.now < self.clients_until
        elif plane.random.random() < 0.2:
            self.has_client = not self.has_client

    def end_tenant(self):
        self.tenant_until = self.clients_until = self._plane.now
        self.has_client = False

    def remark(self, **remarks):
        pass

    async def is_idle(self):
        return not self.has_client


def play(seed):
    """Return the cause of the SIGTERM, and what came of it. Raises Breach."""
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(_live(seed))


async def _live(seed):
    plane = ControlPlane(random := Random(seed))
    gpus = [Gpu(plane) for _ in range(random.randint(1, 2))]

    def require(condition, invariant):
        if not condition:
            raise Breach(f"seed {seed}, {plane.cause}, at {plane.now:.0f} s: {invariant}")

    def start_agent():
        departure = Departure("dra", "dra", "old")
        departure.cluster = plane, plane.watch
        return asyncio.create_task(departure.wait(gpus))

    is_replaced = plane.cause in REPLACEMENTS
    works_for_ever = any(gpu.clients_until == math.inf for gpu in gpus)
    stays_for_ever = any(gpu.tenant_until == math.inf for gpu in gpus)
    may_stay = works_for_ever or (is_replaced and stays_for_ever)
    patience = IDLE_FOR if plane.cause == "uninstall" and stays_for_ever else 0
    agent = start_agent()
    while not (await asyncio.wait([agent], timeout=1))[0]:
        plane.tick()
        for gpu in gpus:
            gpu.tick()
        require(plane.cause in EVIDENCE or not plane.has_evicted, "clients end only on evidence")
        if plane.next_pod == 4:
            return plane.cause, "handed over"
        if plane.now < CALM and random.random() < 0.01:  # the keeper starts another agent
            agent.cancel()
            plane.watch.pods, plane.watch.known = {}, False
            agent = start_agent()
        if plane.now > CALM + SOON + patience:
            require(plane.cause not in EVIDENCE, "the agent acts on evidence")
            require(not (is_replaced and plane.has_room), "the next pod comes")
            require(may_stay, "no pod is held for nothing")
            is_evictable = plane.own["annotations"].get(names.SAFE_TO_EVICT) == "true"
            require(is_evictable or not plane.has_stepped_out, "the autoscaler may have the node")
            return plane.cause, "serves on"

    if (step := agent.result()) is Ending.END_CLIENTS:
        has_just_read = plane.now - plane.answered_at < 1
        require(plane.cause in EVIDENCE and has_just_read, "clients end only on evidence")
        could_evict = plane.cause != "shutdown" and not plane.has_denied_eviction
        is_left = any(gpu.has_tenant and gpu.desired.tenants for gpu in gpus)
        require(not (could_evict and is_left), "tenants are evicted first")
    else:
        require(not any(gpu.has_client for gpu in gpus), "clients end only on evidence")
        has_tenants = any(gpu.has_tenant for gpu in gpus)
        require(not (is_replaced and has_tenants), "tenants are kept for the next pod")
    return plane.cause, step.name
