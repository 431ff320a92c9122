"""`mps-agent node` serves a node's routes, tends its groups from outside and runs the CSI driver.

It reads files and pods only, so it needs neither hostPID nor a GPU.
"""

import asyncio
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from mps_agent.k8s.api import Api, ApiError, pause_after, persist
from mps_agent.k8s.names import COMPONENT, PORT_KEY, REPLACED_AGENT
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.k8s.pod_requests import PodRequest
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.files import is_listening
from mps_agent.metrics import serve_group_metrics
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import NodeSettings, ReserveSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import listing
from mps_agent.node import resets
from mps_agent.node.owners import OwnShares
from mps_agent.node.replies import OFFERS_ROUTE, OWN_ROUTE
from mps_agent.node.routes import cluster_routes
from mps_agent.node.unattended import LOOK_INTERVAL, UnattendedGroups
from mps_agent.rundir.admin import Progress, Reap, Restart, Start, Stop
from mps_agent.rundir.lock import GroupBusy, GroupLock, reason_to_keep_vacant
from mps_agent.rundir.status import groups_under, read_status, wall_clock_age
from mps_agent.service.deadlines import in_thread
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.kai.warden import Warden
from mps_agent.tenancy.departure import is_agent_pod
from mps_agent.tenancy.remote_requests import RequestServer, understand

NODE_AGENTS = ("device-plugin", "dra")


async def serve_node(settings: NodeSettings, signals: Signals) -> None:
    tasks = all_tasks.branch()
    key_is_known = asyncio.Event()
    if settings.port_key:  # from the annotation, if this container has restarted
        key_is_known.set()
    settings.port_key = settings.port_key or secrets.token_hex(16)

    async def live(_: web.Request) -> web.Response:
        return web.json_response({})

    async def ready(_: web.Request) -> web.Response:
        return web.json_response({}, status=200 if key_is_known.is_set() else 503)

    watch: PodWatch | None = None
    for_owners: OwnShares | None = None

    def groups(root: Path) -> list[GroupStatus]:
        found = resets.groups_and_resets(root)
        return [*found, *_failing_agents(list(watch.pods.values()) if watch else [], found)]

    async def own(request: web.Request) -> web.StreamResponse:
        if for_owners is None:
            raise web.HTTPServiceUnavailable(text="this node service has no API server")
        return await for_owners.answer(request)

    routes = cluster_routes(settings, groups) | {"/healthz": live, "/readyz": ready}
    routes |= dict.fromkeys((OWN_ROUTE, OFFERS_ROUTE), own)
    serve_group_metrics(settings, settings.port, tasks, groups, routes)
    log.info("serving metrics for %s on port %d", settings.root, settings.port)
    node = os.getenv("NODE_NAME")
    try:
        api = Api()
    except UsageError as error:
        if settings.csi:
            raise
        log.warning("not sweeping: %s", error)
    else:
        sweeper = Sweeper(api, settings, node)
        tasks.keep("sweeping", sweeper.run)
        if node:
            watch = PodWatch(api, node, ReserveSettings.resync.default)
            watch.start(tasks)
            events = PodEvents(api)
            warden = Warden(api, watch, events, settings)
            if settings.csi:
                tasks.keep("tending KAI's groups", warden.run)
            dead_groups = UnattendedGroups(watch, events, warden, settings)
            tasks.every("reporting the pods of dead groups", LOOK_INTERVAL, dead_groups.report)
        if node and (uid := os.getenv("POD_UID")):
            assert watch
            for_owners = OwnShares(api, watch, uid, lists_nodes=settings.csi)
            RequestServer(api, watch, uid, sweeper.answer).start(tasks)
            publish = partial(_publish_key, api, watch, uid, settings.port_key, key_is_known)
            tasks.keep("publishing the port's key", publish)
    if not settings.csi:
        await signals.until_stopped()
        return
    if not node:
        raise UsageError("--csi needs NODE_NAME", "Give it the node's name.")
    from mps_agent.sources.kai.csi import CsiDriver  # gRPC takes 15 MiB

    registration = CsiDriver(api, settings, node).registration
    registration.start(tasks)
    await signals.until_stopped()
    tasks.cancel()
    await registration.close()


def _failing_agents(pods: Iterable[Pod], groups: Sequence[GroupStatus]) -> Iterator[GroupStatus]:
    """Yield a group for an agent that has made none, as without NVML, so that it pages."""
    for pod in pods:
        source = pod.metadata.labels.get(COMPONENT, "")
        has_failed = any(each.restart_count for each in pod.status.container_statuses)
        is_unshown = all(group.source != source for group in groups)
        if is_agent_pod(pod, NODE_AGENTS) and has_failed and is_unshown and not pod.is_ready:
            status = GroupStatus(name=source, state=State.DOWN, source=source, takes_work=False)
            yield status.because(State.DOWN, Code.AGENT_FAILS.reason(pod))


async def _publish_key(api: Api, watch: PodWatch, uid: str, key: str, done: asyncio.Event) -> None:
    """Keep the key on this service's own pod, so that it goes to whoever may read that."""
    failure_log = FailureLog(log, "publishing the port's key")
    while True:
        if own := watch.pods.get(uid):
            if own.metadata.annotations.get(PORT_KEY) != key:
                await persist(partial(api.annotate, own.metadata, {PORT_KEY: key}), failure_log)
            done.set()
        await watch.changes.next()


class Sweeper:
    """The sweeper deletes a dead group once the API server says that no pod carries it.

    That covers a device plugin or DRA driver that has left the node, whose groups would otherwise
    stay `unsupervised`, and page.
    """

    def __init__(self, api: Api, settings: NodeSettings, node: str | None) -> None:
        self._api = api
        self._settings = settings
        self._node = node

    async def run(self) -> None:
        failure_log = FailureLog(log, "sweeping")
        while True:
            failures = []
            pause = self._settings.sweep_interval
            for paths in filter(self._looks_abandoned, groups_under(self._settings.root)):
                try:
                    await self._sweep(paths)
                except GroupBusy:
                    pass
                except (AgentError, OSError) as error:
                    failures.append(error)
                    if isinstance(error, ApiError) and error.retry_after:
                        pause = max(pause, pause_after(error, 1))
                        break  # the server is overloaded, so the other groups must wait too
            failure_log.about(failures)
            await asyncio.sleep(pause)

    async def answer(self, name: str, asked: PodRequest, progress: Progress) -> str:
        """Carry out an operator's request about a GPU that has no agent."""
        allowed: Any = Reap | Restart | Stop | Start
        request = understand(asked, allowed)
        if isinstance(request, Reap):
            return await self._reap(name, request)
        return resets.answer(self._settings.root, name, request)

    async def _reap(self, name: str, request: Reap) -> str:
        """Remove a dead group. Its processes ended with their pod."""
        paths = GroupPaths(self._settings.root, name)
        if not paths.directory.is_dir():
            raise UsageError(f"there is no group {name} here.")
        users = [] if request.force else await self._users(paths, with_agents=False)
        try:
            with GroupLock(paths) as lock:
                if is_listening(paths.control_socket):
                    raise AgentError(
                        f"did not remove {name}, because its daemon still runs",
                        "Its pod's next agent adopts it. To end it, delete that pod.",
                    )
                if users:
                    raise AgentError(
                        f"did not remove {name}, because {listing(users)} may have it mounted",
                        "Delete those pods. To remove it anyway, add --force.",
                    )
                if request.dry_run:
                    return f"{name}: would remove {paths.directory}"
                await in_thread(lock.remove)
        except OSError as error:
            raise AgentError(f"cannot remove {paths.directory}: {error.strerror}.") from None
        return f"{name}: removed {paths.directory}"

    def _looks_abandoned(self, paths: GroupPaths) -> bool:
        status = read_status(paths)
        if status.state is not State.UNSUPERVISED:
            return False
        if status.source not in NODE_AGENTS:
            return not reason_to_keep_vacant(paths)
        # Its next pod may be about to come, and must find an operator's stop still there.
        is_long_dead = wall_clock_age(status.updated_at) > 6 * self._settings.sweep_interval
        can_tell = self._node and status.tenants_known
        return bool(is_long_dead and can_tell) and not is_listening(paths.control_socket)

    async def _users(self, paths: GroupPaths, with_agents: bool) -> list[Pod]:
        """List pods that carry the group, and if asked those of the DaemonSet that may serve it."""
        status = read_status(paths)
        here = {"fieldSelector": f"spec.nodeName={self._node}"} if self._node else {}
        if status.source in NODE_AGENTS:
            found = await self._api.list_pods(resourceVersion="0", **here)
            tenants = {f"{tenant.namespace}/{tenant.name}" for tenant in status.tenants}
            agents = [status.source, REPLACED_AGENT] if with_agents else []
            pods = (pod for pod in found.items if not pod.finished)
            return [pod for pod in pods if str(pod) in tenants or is_agent_pod(pod, agents)]
        # The cheap question first. The second is answered by etcd, and covers unbound pods too.
        for query in (here | {"resourceVersion": "0"}, {}):
            found = await self._api.list_pods(
                "/api/v1/pods", labelSelector=f"{self._settings.group_label}={paths.name}", **query
            )
            if users := [pod for pod in found.items if not pod.finished]:
                return users
        return []

    async def _sweep(self, paths: GroupPaths) -> None:
        if await self._users(paths, with_agents=True):
            return
        with GroupLock(paths) as lock:
            if self._looks_abandoned(paths):
                await in_thread(lock.remove)  # tenants may have left a huge tree
                log.info("removed group %s, which no pod carries", paths.name)
