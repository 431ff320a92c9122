"""A node is one GPU of the host, with its real `Group`, and knows what must come of each fault."""

import asyncio
import contextlib

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits, highest
from mps_agent.model.status import GateState, State
from mps_agent.rundir import admin
from mps_agent.supervisor.desired import Tenancy
from tests.simulation.world import Interruption
from tests.testbed.values import T4, desired

CONFIGURED = Limits(900, 30)
HOLD_DOWN = 10


class Node:
    """A node has tenants, as under KAI, or configured limits, as on a plain host."""

    def __init__(self, host, world, has_tenants, exclusive):
        self.host = host
        self.world = world
        self.has_tenants = has_tenants
        self.wants_exclusive = exclusive
        self.configured = Limits() if has_tenants else CONFIGURED
        self.limits = self.configured  # with an operator's overrides
        self.tenants = []  # as the agent has been told
        self.api_is_up = True
        self.requests = []
        self._excused_until = 0
        self._unfinished_stops = []

    @property
    def group(self):
        return self.host.manager and self.host.manager.groups.get(self.world.gpu.uuid)

    def configure(self, threads):
        if not self.has_tenants:
            self.configured = replace(self.configured, thread_percentage=threads)
            self.limits = replace(self.limits, thread_percentage=threads)

    def desired(self, name):
        return desired(
            self.world.gpu,
            name,
            self.configured,
            Tenancy(hold_down=HOLD_DOWN) if self.has_tenants else None,
            compute_mode="exclusive" if self.wants_exclusive else "keep",
        )

    def resume_stops(self):
        """A stop that was saved is the next agent's to finish."""
        for stop in self._unfinished_stops:
            self.world.interruptions.append(Interruption(True, stop.force, stop.began_at, clock()))

    def lose_agent(self):
        world = self.world
        if group := self.group:
            group._reconcile = group._runner._step = lambda *_, **__: None
            group._runner._changed = group._operations._changed = lambda: None
        self.requests.clear()
        pending = world.pending_interruptions() if world.overrides.stopped else ()
        self._unfinished_stops = [each for each in pending if each.is_stop]
        world.gate = GateState.CLOSED
        # What could not be written is lost with the agent.
        self.limits = world.overrides.limits(self.configured)
        if world.setup and self not in self.host.names:
            self.limits = world.overrides.limits(world.setup.limits)
        self.forget_unreported_clients()

    def forget_unreported_clients(self):
        """A new `Group` knows of a client that missed the daemon only from the last status."""
        world = self.world
        violations = world.status.violations if world.status else ()
        flagged = {pid for each in violations for pid in each.pids}
        for client in world.clients:
            client.must_be_reported = client.must_be_reported and client.pid in flagged

    def lose_directory(self):
        self.world.remove_directory()
        self.limits = self.configured
        for client in self.world.clients:
            client.must_be_reported = False

    def cancel_requests(self):
        for request in list(self.requests):
            request.cancel()

    def tell_tenants(self):
        if self.world.clients:
            self._excused_until = clock() + HOLD_DOWN
        if self.has_tenants and self.group:
            tenancy = Tenancy(self.api_is_up, tuple(self.tenants), hold_down=HOLD_DOWN)
            self.group.update(replace(self.group.desired, tenancy=tenancy))

    def ask(self, request, on_success=lambda: None):
        """Send an operator's request, which goes on beside later faults."""

        group = self.group

        async def operator():
            with contextlib.suppress(AgentError):
                await group.request(request)
                on_success()

        self.requests.append(task := asyncio.create_task(operator()))
        task.add_done_callback(lambda _: task in self.requests and self.requests.remove(task))
        if isinstance(request, admin.Start):
            self.world.starts += 1
            task.add_done_callback(lambda _: setattr(self.world, "starts", self.world.starts - 1))
        if isinstance(request, admin.Interruption):
            record = Interruption(isinstance(request, admin.Stop), request.force, clock())
            self.world.interruptions.append(record)
            task.add_done_callback(lambda _: self._note_the_end(record))

    def _note_the_end(self, record):
        record.ended_at = clock()
        stopped = self.world.directory.overrides.stopped
        record.unfinished = record.is_stop and stopped and bool(self.world.servers)

    def may_lack_a_ceiling(self):
        return clock() < self._excused_until

    def excuse_the_end(self):
        self.world.interruptions.append(Interruption(True, True, clock()))

    def calm_down(self):
        self.api_is_up = True
        self.tell_tenants()
        self.cancel_requests()  # as Ctrl-C would

    def check(self):
        world = self.world
        world.interruptions.clear()
        world.next_canary_is_slow = False
        if not self.group or world.breaches:
            return
        world.tell(f"settled: {world.status.state} {world.status.reason}")
        if world.overrides.stopped:
            gone = not (world.daemon or world.servers or world.exclusive)
            world.require(gone and world.status.state is State.STOPPED, "a stop leaves nothing")
        else:
            self._check_running()

    def _check_running(self):
        world = self.world
        daemon = world.daemon
        # Beside an orphan, a server starts only for a client.
        serves = daemon and daemon.has_socket and (daemon.server or world.servers)
        world.require(serves, "a daemon serves")
        if world.breaches:
            return
        daemon.doomed = False
        if self not in self.host.names:  # a dropped GPU keeps the last settings that reached it
            self.configure(self.group.desired.limits.thread_percentage)
        shares = [tenant.share for tenant in self.tenants if tenant.mps]
        wanted = highest(shares) if self.has_tenants else self.limits
        in_force = {_effective(daemon.defaults)}
        if daemon.server:
            in_force.add(_effective(daemon.server.limits))
        world.require(in_force == {wanted}, "the wanted limits are in force")
        world.require(world.status.limits == wanted, "status shows the limits in force")

        orphans = [server for server in world.servers if server is not daemon.server]
        needed = any(world.clients_of(server) for server in orphans)
        world.require(needed or not orphans, "an orphan without clients is ended")
        server = daemon.server
        # A canary that has never worked convicts no server, unless the agent sees a client hang
        # too. A right verdict outlasts that client.
        is_known = server and (
            world.canary_has_worked
            or any(c.hung and not c.taken_for_served for c in world.clients_of(server))
            or world.status.reason_code == Code.SERVER_WEDGED
        )
        in_fault = server and world.is_in_fault(server)  # no canary can get in then
        wedged = server and server.wedged and is_known and not in_fault
        world.require(not wedged or world.working(server), "an idle wedged server is replaced")
        verdict = world.status.proof.verdict
        world.require(world.ignores_limits or verdict != "ignored", "a sound driver is trusted")
        if server and not (server.wedged or in_fault or server.hit):
            right = "ignored" if world.ignores_limits else "proved"
            world.require(verdict == right, "limits are proved, or found to be ignored")
        unable = bool(world.marks["reset"] or wedged or in_fault or verdict == "ignored")
        expected = State.DEGRADED if orphans or unable else State.READY
        world.require(world.status.state is expected, f"the group is {expected}")
        gate = GateState.AWAITING_TENANTS if self.has_tenants and not shares else GateState.OPEN
        world.require(
            world.gate is (GateState.CLOSED if unable else gate), "the gate is right again"
        )
        world.require(world.status.takes_work != unable, "the offer is right again")

        all_mps = not self.has_tenants or 0 < len(shares) == len(self.tenants)
        world.require(world.exclusive == (self.wants_exclusive and all_mps), "the mode is right")

        listed = {each.pid for each in world.status.other_processes}
        flagged = {pid for each in world.status.violations for pid in each.pids}
        for client in world.clients:
            client.doomed = False
            reported = client.pid in (flagged if client.must_be_reported else listed)
            world.require(client.server or reported, "no client runs unlimited unreported")


def _effective(limits):
    """A limit is lifted by raising it to the whole GPU."""
    memory = None if limits.memory_mib == T4.memory_mib else limits.memory_mib
    return Limits(memory, limits.thread_percentage).normal()
