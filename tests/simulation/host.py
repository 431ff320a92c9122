"""A host runs the real `GroupManager` over its GPUs, and outlives each agent."""

import asyncio

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.supervisor.manager import GroupManager, Wanted
from tests.simulation import adapters
from tests.simulation.node import Node
from tests.simulation.world import World

SETTLES_WITHIN = 25  # seconds after the last trouble has ended


class _Manager(GroupManager):
    """This tells the model when a group is retired, and is otherwise the real one."""

    async def _retire(self, names):
        for node in self.nodes:
            if node.group and node.group.desired.name in names:
                node.world.retired_at = clock()
                node.forget_unreported_clients()
        return await super()._retire(names)


class Host:
    """It has one GPU with tenants, as under KAI, or two with a config file, as on a plain host."""

    def __init__(self, random, has_tenants, exclusive):
        self.world = first = World(random)
        worlds = [first] if has_tenants else [first, World(random, beside=first)]
        self.nodes = [Node(self, world, has_tenants, exclusive) for world in worlds]
        self.has_tenants = has_tenants
        self.names = {node: f"gpu{n}" for n, node in enumerate(self.nodes)}  # the config file
        self.threads = 30
        self.manager = None
        self._wanted = None

    async def start_agent(self, is_successor=False):
        manager = self.manager = _Manager(adapters.checked_root(self.nodes, is_successor))
        manager.nodes, self._wanted = self.nodes, None

        async def configure():
            if manager.adopted and self.world.has("NVML hangs"):
                raise AgentError("NVML does not answer")
            self._read_config()
            await manager.converge(self._wanted)
            manager.tasks.every("converging", 1, lambda: manager.converge(self._wanted))

        for node in self.nodes:
            node.resume_stops()
        await manager.start(configure)

    def reload(self):
        if self._wanted:  # otherwise the agent reads the file when its start gets that far
            self._read_config()

    def _read_config(self):
        for node in self.names:
            node.configure(self.threads)
        groups = [node.desired(name) for node, name in self.names.items()]
        chosen = {each.gpu.uuid for each in groups}
        self._wanted = Wanted(groups, lambda uuid, number: uuid not in chosen)

    def kill_agent(self):
        """End the agent between two of its steps, without any clean-up."""
        for node in self.nodes:
            node.lose_agent()
        self.manager = None
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    async def settle(self):
        """Let every trouble end, and require that each GPU is then as it should be."""
        for node in self.nodes:
            node.calm_down()
        hangs = [node.world.daemon.hung_until for node in self.nodes if node.world.daemon]
        hangs += [node.world.slow_until for node in self.nodes]
        ends = [*self.world.until.values(), clock(), *(at for at in hangs if at < float("inf"))]
        wedged = self._has_a_wedged_server()  # its successor needs time for a proof
        await asyncio.sleep(max(ends) - clock() + SETTLES_WITHIN)
        wedged = wedged or self._has_a_wedged_server()
        if wedged or self.world.until["servers fail"] > clock() - 2 * SETTLES_WITHIN:
            await asyncio.sleep(SETTLES_WITHIN)  # canaries and attempts at a server are spaced out
        for node in self.nodes:
            self._check_name(node)
            node.check()

    def _has_a_wedged_server(self):
        return any(server.wedged for node in self.nodes for server in node.world.servers)

    def _check_name(self, node):
        world, wanted = node.world, self.names.get(node)
        busy = any(client.server for client in world.clients)
        holder = next((n for n in self.nodes if n is not node and n.world.name == wanted), None)
        if wanted is None:
            world.require(busy or not (world.daemon or world.servers), "a dropped GPU is let go")
        elif world.name is None:
            world.require(holder, "a wanted GPU has a group")
        else:
            world.require(node.group, "a wanted GPU has a group")
        if node.group and not world.breaches:
            waits = world.name != wanted
            # In a swap, what holds up one GPU holds up both.
            cause = self._is_held(node) or (holder and self._is_held(holder))
            world.require(cause or not waits, "a change that can be made is made")
            world.require(bool(world.status.pending) == waits, "status shows what waits")

    def _is_held(self, node):
        world = node.world
        stopped = world.overrides.stopped and node in self.names
        return stopped or world.mounted or any(client.server for client in world.clients)
