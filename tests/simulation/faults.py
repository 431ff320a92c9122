"""These are the faults. Each acts at one instant, and what it sets off overlaps the next ones."""

import asyncio

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.limits import Limits
from mps_agent.model.status import GateState, State
from mps_agent.rundir import admin
from tests.testbed.values import tenant

FAULTS = {}  # each to its weight
SURELY_NOT_HUNG = 2.5  # a daemon that pauses for less must not be replaced


class NothingToStrike(Exception):
    """The fault finds nothing to act on just now, and is not counted."""


def fault(weight, needs_tenants=False, needs_host=False, needs_group=False):
    def register(function):
        FAULTS[function] = weight
        function.needs_tenants = needs_tenants
        function.needs_host = needs_host
        function.needs_group = needs_group
        return function

    return register


@fault(6)
async def kill_daemon(node, random):
    if not node.world.daemon:
        raise NothingToStrike
    for callback in node.world.end_daemon().on_death:
        asyncio.get_running_loop().call_soon(callback)


@fault(4)
async def hang_or_pause_daemon(node, random):
    if not (daemon := node.world.daemon):
        raise NothingToStrike
    seconds = random.choice([0.5, 2.5, 5, float("inf")])
    # Pauses that follow each other closely can rightly be taken for one hang.
    if seconds > SURELY_NOT_HUNG or clock() < daemon.hung_until + 3:
        daemon.doomed = True
    daemon.hung_until = max(daemon.hung_until, clock() + seconds)


@fault(2)
async def delete_socket(node, random):
    if not (daemon := node.world.daemon):
        raise NothingToStrike
    daemon.has_socket = False
    daemon.doomed = True


@fault(2)
async def kill_server(node, random):
    if not (node.world.servers):
        raise NothingToStrike
    server = random.choice(node.world.servers)
    for client in node.world.clients_of(server):
        client.doomed = True
    node.world.end_server(server)


def _client_of_the_server(node, random):
    world = node.world
    server = world.daemon and world.daemon.server
    if not (server and world.working(server)):
        raise NothingToStrike
    return random.choice(world.working(server))


@fault(6)
async def kill_a_client_with_work_in_flight(node, random):
    client = _client_of_the_server(node, random)
    node.world.clients.remove(client)
    client.server.wedged = True
    for other in node.world.clients_of(client.server):
        other.hung = not other.has_memory


@fault(3, needs_group=True)
async def slow_down_a_canary_and_a_client(node, random):
    """On a healthy server, one canary misses its deadline while a client holds no memory yet."""
    world = node.world
    is_too_soon = clock() < world.slow_until + 60  # two slow canaries in a row are a wedge
    if is_too_soon or world.directory.overrides.stopped or not (client := world.add_client()):
        raise NothingToStrike
    world.next_canary_is_slow = True
    world.slow_until = client.memory_from = clock() + random.choice([8, 20, 30])


@fault(1)
async def change_to_a_driver_that_ignores_limits_or_back(node, random):
    node.host.kill_agent()
    node.world.ignores_limits = not node.world.ignores_limits and random.random() < 0.5
    node.world.marks["proof"] = None
    await node.host.start_agent()
    node.tell_tenants()


@fault(3)
async def cause_a_gpu_fault(node, random):
    server = _client_of_the_server(node, random).server
    server.hit = node.world.working(server)


@fault(2)
async def fail_to_fork(node, random):
    """The daemon forks only to start a server, so its last one is lost first."""
    world = node.world
    if not (daemon := world.daemon):
        raise NothingToStrike
    if daemon.server:
        for client in world.clients_of(daemon.server):
            client.doomed = True
        world.end_server(daemon.server)
    daemon.cannot_fork = daemon.doomed = True


@fault(2)
async def report_xids(node, random):
    node.world.xids += [31] * random.choice([0, 20]) + [random.choice([31, 48, 63, 74])]


@fault(3)
async def change_limits_behind_the_agent(node, random):
    if not (daemon := node.world.daemon):
        raise NothingToStrike
    daemon.defaults = Limits(random.choice([None, 901, 8192]), random.randint(1, 100))
    if daemon.server and random.random() < 0.5:
        daemon.server.limits = daemon.defaults


@fault(8)
async def passing_trouble(node, random):
    trouble = random.choice(list(node.world.until))
    ends = clock() + random.choice([0.1, 1, 3, 12])
    node.world.tell(f"{trouble} until {ends:.3f}")
    node.world.until[trouble] = max(node.world.until[trouble], ends)


@fault(4)
async def kill_agent(node, random):
    node.host.kill_agent()
    await asyncio.sleep(random.choice([0.01, 1]))
    if node.world.daemon and random.random() < 0.3:
        await kill_daemon(node, random)
    await node.host.start_agent()
    await asyncio.sleep(random.choice([0.01, 0.5]))
    node.tell_tenants()


@fault(3, needs_host=True)
async def hand_over(node, random):
    """The new agent may find a changed file, of which the old one has not been told."""
    node.host.kill_agent()
    if random.random() < 0.3:
        await random.choice([swap_names, rename, drop_or_add_gpu])(node, random)
    await node.host.start_agent(is_successor=True)


def _reload(host):
    host.world.tell(f"wanted: {[(n.world.gpu.index, name) for n, name in host.names.items()]}")
    if host.manager:
        host.reload()


@fault(2, needs_host=True)
async def reload_another_limit(node, random):
    node.host.threads = random.choice([20, 30, 60])
    _reload(node.host)


@fault(3, needs_host=True)
async def swap_names(node, random):
    names = node.host.names
    names.update(zip(list(names), reversed(list(names.values())), strict=True))
    _reload(node.host)


@fault(3, needs_host=True)
async def rename(node, random):
    """The new name may be one that the other GPU still has, though it is no longer to."""
    names = node.host.names
    names[node] = random.choice(sorted({"gpu0", "gpu1", "train"} - set(names.values())))
    _reload(node.host)


@fault(2, needs_host=True)
async def drop_or_add_gpu(node, random):
    if node in node.host.names and len(node.host.names) > 1:
        del node.host.names[node]
        _reload(node.host)
    else:
        await rename(node, random)


@fault(1, needs_host=True)
async def container_mounts_or_ends(node, random):
    """A container is started through the gate, and so only on a group that is in its place."""
    world = node.world
    in_place = world.name == node.host.names.get(node, "") and not node.host.manager._turn.locked()
    world.mounted = in_place and not world.mounted


@fault(8, needs_group=True)
async def client_comes_without_a_gate(node, random):
    world = node.world
    if len(world.clients) > 5 or world.directory.overrides.stopped:
        raise NothingToStrike
    if not (client := world.add_client()):
        return
    # The agent can tell only if it was sampling before, and the outage outlasts a probe.
    outage = world.daemon is None or not world.daemon.has_socket
    sampling = node.group.status.usage_known and not node.has_tenants
    if node.group.status.state is State.STOPPING:  # a renamed group's successor sees no outage
        sampling = False
    client.must_be_reported = outage and sampling


@fault(6)
async def client_leaves(node, random):
    if not (node.world.clients):
        raise NothingToStrike
    node.world.clients.remove(random.choice(node.world.clients))


@fault(6, needs_tenants=True)
async def tenant_comes_and_tries_the_gate(node, random):
    """The kubelet may start the gate before the agent's watch shows the pod."""
    world = node.world
    if len(node.tenants) > 3:
        raise NothingToStrike
    share = Limits(random.choice([500, 1000, 3000]), random.choice([10, 25]))
    newcomer = tenant(share, mps=random.random() < 0.8, name=f"pod{next(world.pids)}")
    for step in range(4):
        if world.gate is GateState.OPEN and world.status.limits.covers(share):
            # Beside a client that is running, none may be in force.
            excused = node.may_lack_a_ceiling()
            has_ceiling = world.status.limits.memory_mib is not None
            world.require(has_ceiling or excused, "the ceiling is there before the gate opens")
        if step == 1:
            node.tenants.append(newcomer)
            node.tell_tenants()
        await asyncio.sleep(0.02)


@fault(3, needs_tenants=True)
async def tenant_leaves(node, random):
    if not (node.tenants):
        raise NothingToStrike
    node.tenants.remove(random.choice(node.tenants))
    node.tell_tenants()


@fault(2, needs_tenants=True)
async def api_server_goes_or_comes(node, random):
    node.api_is_up = not node.api_is_up
    had_ceiling = node.group and node.group.status.wanted_limits.memory_mib
    node.tell_tenants()
    if had_ceiling and not node.api_is_up:
        ceiling = node.group.status.wanted_limits.memory_mib
        node.world.require(ceiling, "the ceiling stays while the API server is away")


def _interruption(node, random, kind):
    force, drain = random.choice([(False, False), (False, True), (True, False), (True, True)])
    request = kind(force, drain, random.choice([1.0, 8.0]) if drain else None)
    node.world.tell(repr(request))
    return request


@fault(5, needs_group=True)
async def restart(node, random):
    request = _interruption(node, random, admin.Restart)
    servers = list(node.world.servers)

    def succeeded():
        left = request.force and not request.drain and set(servers) & set(node.world.servers)
        node.world.require(not left, "a forced restart ends the servers")

    node.ask(request, succeeded)


@fault(2, needs_group=True)
async def stop(node, random):
    request = _interruption(node, random, admin.Stop)
    node.ask(request)


@fault(12, needs_group=True)
async def start(node, random):
    is_called_for = node.world.directory.overrides.stopped or node.world.marks["reset"]
    if not is_called_for and random.random() < 0.9:
        raise NothingToStrike
    node.ask(admin.Start())


@fault(3, needs_host=True, needs_group=True)
async def override_limits(node, random):
    if node.requests:
        raise NothingToStrike
    mib = random.choice([400, 900, 5000])
    node.limits = replace(node.limits, memory_mib=mib)
    node.ask(admin.Limit(f"{mib}M"))
    await asyncio.sleep(0)
