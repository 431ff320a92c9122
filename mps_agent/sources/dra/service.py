"""`mps-agent dra` publishes each GPU as a device, and prepares claims once their gate is open."""

import asyncio
import contextlib
import os

import grpc

from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.kubelet import Context, Registration, service, unary
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.protos import dra_pb2 as dra
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import DraSettings
from mps_agent.model.text import plain
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import log
from mps_agent.sources.dra.claim_tenants import ClaimTenants
from mps_agent.sources.dra.claims import Claim
from mps_agent.sources.dra.slices import SlicePublisher
from mps_agent.sources.dra.specs import KIND, ClaimFiles, SpecKeeper
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.root import Backend
from mps_agent.tenancy.node_agent import NodeAgent, node_name, node_pods

GATE_WAIT = 35.0  # the kubelet gives up after 45 s, and asks again only a minute later


class Preparer:
    def __init__(
        self, api: Api, watch: PodWatch, agent: NodeAgent, tenants: ClaimTenants, specs: SpecKeeper
    ) -> None:
        self._api = api
        self._watch = watch
        self._agent = agent
        self._tenants = tenants
        self._specs = specs

    def service(self) -> grpc.GenericRpcHandler:
        methods = {
            "NodePrepareResources": unary(self._prepare_all, dra.NodePrepareResourcesRequest),
            "NodeUnprepareResources": unary(self._unprepare_all, dra.NodeUnprepareResourcesRequest),
        }
        return service("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", methods)

    async def _prepare_all(
        self, request: dra.NodePrepareResourcesRequest, context: Context
    ) -> dra.NodePrepareResourcesResponse:
        async def answer(asked: dra.Claim) -> dra.NodePrepareResourceResponse:
            try:
                return dra.NodePrepareResourceResponse(devices=await self._prepare(asked))
            except (AgentError, OSError) as error:
                log.warning("holding claim %s/%s: %s", asked.namespace, asked.name, error)
                return dra.NodePrepareResourceResponse(error=plain(f"mps-agent: {error}"))

        answers = await asyncio.gather(*map(answer, request.claims))
        uids = [asked.uid for asked in request.claims]
        return dra.NodePrepareResourcesResponse(claims=dict(zip(uids, answers, strict=True)))

    async def _prepare(self, asked: dra.Claim) -> list[dra.Device]:
        deadline = clock() + GATE_WAIT
        if not self._agent.groups:
            await self._agent.until_serving(GATE_WAIT)
        claim = await self._tenants.get(asked.namespace, asked.name)
        if claim is None or claim.metadata.uid != asked.uid:
            raise AgentError("the claim is gone, or has been replaced", "Delete the pod.")
        pods = await self._fit_pods(claim)
        shares = self._specs.used_shares(claim, pods)
        self._tenants.expect(claim)
        uids = self._specs.uids(pods)
        for name, each in shares.items():
            patience = max(0, deadline - clock())
            if each.whole_gpus:
                await self._agent.whole_gpu_gate(each.whole_gpus, patience)
            else:
                await self._agent.gate(each.group, each.share, uids.get(name), patience)
        edits = self._specs.prepare(claim, pods)
        return [
            dra.Device(
                request_names=[result.main_request],
                pool_name=result.pool,
                device_name=result.device,
                cdi_device_ids=[*edits[name].access.cdi_devices, f"{KIND}={name}"],
            )
            for name, result in claim.results.items()
        ]

    async def _fit_pods(self, claim: Claim) -> list[Pod]:
        """Return the claim's pods, or refuse if one of them would not get what it means."""
        pods = []
        for consumer in (each for each in claim.status.reserved_for if each.resource == "pods"):
            pod = self._watch.pods.get(consumer.uid)
            pod = pod or await self._api.get_pod(claim.metadata.namespace, consumer.name)
            if pod and pod.spec.node_name and not pod.finished:
                await self._tenants.read(pod, claim)
                self._tenants.refuse_if_unfit(pod)
                pods.append(pod)
        return pods

    async def _unprepare_all(
        self, request: dra.NodeUnprepareResourcesRequest, context: Context
    ) -> dra.NodeUnprepareResourcesResponse:
        response = dra.NodeUnprepareResourcesResponse()
        for asked in request.claims:
            self._tenants.forget(asked.uid)
            try:
                self._specs.unprepare(asked.uid)
                response.claims[asked.uid].error = ""
            except (AgentError, OSError) as error:
                response.claims[asked.uid].error = plain(f"mps-agent: {error}")
        return response


API_PATIENCE = 2.0
HAND_OVER_PATIENCE = 3.0


class DraDriver:
    """Takes its shares from the capacity that the scheduler allocates to claims."""

    def __init__(self, settings: DraSettings, backend: Backend) -> None:
        self._settings = settings
        self._agent = NodeAgent("dra", settings, backend, runtime_reads_cdi=True)
        self._registration: Registration | None = None
        self._publisher: SlicePublisher | None = None  # once it publishes

    async def run(self, signals: Signals) -> None:
        try:
            await self._agent.run(signals, self._connect, self._take_calls, self._finish_calls)
        finally:
            if self._registration:
                await self._registration.close()
            if self._publisher:
                with contextlib.suppress(ApiError, TimeoutError):
                    await asyncio.wait_for(self._publisher.withdraw(), API_PATIENCE / 4)

    async def _take_calls(self) -> None:
        """Register beside the old pod. The kubelet repeats a failed call only after a minute."""
        if registration := self._registration:
            registration.start(self._agent.tasks)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(registration.registered.wait(), HAND_OVER_PATIENCE)

    async def _finish_calls(self) -> None:
        if self._registration:
            await self._registration.close(HAND_OVER_PATIENCE)

    async def _connect(self) -> None:
        agent, settings = self._agent, self._settings
        node = node_name()
        api = Api()
        watch = node_pods(api)
        tenants = ClaimTenants(api, watch, agent, settings)
        specs = SpecKeeper(agent, tenants, ClaimFiles(settings.cdi_dirs[-1], settings.root))
        preparer = Preparer(api, watch, agent, tenants, specs)
        publisher = SlicePublisher(api, node, self._healthy_gpus)
        services = [preparer.service()]
        self._registration = registration = Registration(
            settings.kubelet_dir,
            "DRAPlugin",
            "v1.DRAPlugin",
            services,
            os.getenv("POD_UID", "")[:8],
        )
        # The tenants of an adopted group must be followed, whatever the cluster lacks.
        if not agent.manager.adopted:
            with contextlib.suppress(ApiError, TimeoutError):  # the publisher checks again
                await asyncio.wait_for(publisher.check_cluster(), API_PATIENCE)

        def offer(group: Group) -> None:
            """Begin once there are groups, or a restart would withdraw every GPU for a moment."""
            if not self._publisher:
                self._publisher = publisher
                registration.start(agent.tasks)
                agent.tasks.keep("keeping the CDI specs", specs.run)
                publisher.start(agent.tasks, registration.registered)

        agent.tasks.keep("reading the pods' claims", tenants.run)
        agent.serve(api, watch, tenants, offer)

    def _healthy_gpus(self) -> list[Gpu]:
        groups = self._agent.groups.values()
        return [group.desired.gpu for group in groups if group.status.takes_work]
