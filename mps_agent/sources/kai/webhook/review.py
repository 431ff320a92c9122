"""Answers one admission review, by choosing and feeding a pure function."""

import base64
import itertools
from collections.abc import Mapping
from urllib.parse import quote

import msgspec
from prometheus_client import Counter

from mps_agent.k8s.api import Api, ApiError, namespaced, pod_path
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.model.codes import Code
from mps_agent.model.errors import UsageError
from mps_agent.model.events import event_reason
from mps_agent.model.settings import WebhookSettings
from mps_agent.model.text import plain
from mps_agent.service.logs import log
from mps_agent.sources.kai import closing, names
from mps_agent.sources.kai.sharing import (
    asked_for_mps,
    gpu_memory,
    groups_of,
    is_wired,
    whole_number,
)
from mps_agent.sources.kai.webhook import hami, reservation, stamp, tenant
from mps_agent.sources.kai.webhook.decoding import AdmissionRequest, read_pods
from mps_agent.sources.kai.webhook.patch import Json, PodPatch

# The API server chooses among these by the namespace's labels.
REQUIRED_PATH = "/mutate/required"
PATHS = ("/mutate", REQUIRED_PATH)
OUTCOMES = ("admitted", "refused", "unavailable", "error")
MAX_WARNINGS = 16  # the API server shows 4096 characters of them
KAI_API = "/apis/scheduling.run.ai/v1alpha2"
CLOSE_FOR = 120.0  # seconds for which a GPU is passed over after it has turned an MPS pod away


class _BindRequestSpec(msgspec.Struct):
    groups: list[str] = msgspec.field(default_factory=list, name="selectedGPUGroups")


class _BindRequest(msgspec.Struct):
    """KAI's scheduler tells its binder of each choice by an object that is named after the pod."""

    spec: _BindRequestSpec = msgspec.field(default_factory=_BindRequestSpec)


class Lookup:
    def __init__(self, api: Api, settings: WebhookSettings) -> None:
        self._api = api
        self._settings = settings

    async def reservation(self, group: str) -> Pod | None:
        """Read a group's reservation afresh: a namesake may have had another GPU a moment ago."""
        namespace = self._settings.kai_namespace
        label = self._settings.group_label
        path = pod_path(namespace)
        selector = f"{label}={group}"
        # A fresh list would make etcd read every reservation, so the cache supplies the name.
        cached = await self._api.list_pods(path, labelSelector=selector, resourceVersion="0")
        for each in cached.items:
            pod = await self._api.get_pod(namespace, each.metadata.name)
            if pod and not pod.deleted and pod.metadata.labels.get(label) == group:
                return pod
        fresh = await self._api.list_pods(path, labelSelector=selector)
        return next((pod for pod in fresh.items if not pod.deleted), None)

    async def was_sent_to(self, group: str, claimed: Metadata) -> bool:
        """Say whether KAI has really picked this group for an MPS pod that has no node yet.

        A review is no proof of that: a pod's owner can write the label, and anyone can post one.
        """
        path = namespaced(KAI_API, claimed.namespace, "bindrequests", claimed.name)
        choice = await self._api.get(path, _BindRequest)
        if not (choice and group in choice.spec.groups):
            return False
        pod = await self._api.get_pod(claimed.namespace, claimed.name)
        return pod is not None and asked_for_mps(pod) and is_wired(pod) and not pod.spec.node_name

    async def gpu_memory(self, group: str) -> int:
        """Return the GPU's MiB. A reservation that is not ours does not say, but its node may."""
        pod = await self.reservation(group)
        if pod is None:
            raise UsageError(f"group {group} has no reservation pod", "KAI will try again.")
        if total := gpu_memory(pod):
            return total
        if total := whole_number(await self.node_labels(pod.spec.node_name), names.NODE_GPU_MEMORY):
            return total
        raise UsageError(
            f"the GPU's memory is unknown, so {names.FRACTION} would give no limit",
            f"Label node {pod.spec.node_name} with {names.NODE_GPU_MEMORY}=MIB, or ask for "
            f"{names.MEMORY}.",
        )

    async def node_labels(self, node: str) -> dict[str, str]:
        found = await self._api.get(f"/api/v1/nodes/{quote(node, safe='')}", Node)
        return found.metadata.labels if found else {}


class Reviewer:
    def __init__(self, settings: WebhookSettings, api: Api) -> None:
        self._api = api
        self._settings = settings
        self._lookup = Lookup(api, settings)
        self._events = PodEvents(api)
        self.admissions = Counter(
            "mps_agent_admissions", "Reviews answered.", ["operation", "outcome"], registry=None
        )
        for labels in itertools.product(("create", "update"), OUTCOMES):
            self.admissions.labels(*labels)  # a series that begins at 1 shows no increase

    def count(self, request: AdmissionRequest, outcome: str) -> None:
        operation = "create" if request.operation == "CREATE" else "update"
        self.admissions.labels(operation, outcome).inc()

    async def answer(self, request: AdmissionRequest, path: str) -> Json:
        """Answer a request, or raise, which leaves the decision to the failure policy."""
        response: Json = {"uid": request.uid, "allowed": True}
        patch, old = read_pods(request)
        try:
            if request.operation == "CREATE":
                await self._create(patch, path == REQUIRED_PATH)
            elif request.operation == "UPDATE":
                await self._update(patch, old, request.dry_run)
        except UsageError as error:
            log.warning("refused pod %s: %s", patch.pod, error)
            response |= {"allowed": False, "status": {"code": 403, "message": plain(str(error))}}
        else:
            if operations := patch.operations():
                encoded = base64.b64encode(msgspec.json.encode(operations)).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
            if patch.warnings:
                warnings = itertools.islice(dict.fromkeys(patch.warnings), MAX_WARNINGS)
                response["warnings"] = [plain(text, 250) for text in warnings]
        self.count(request, "admitted" if response["allowed"] else "refused")
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _create(self, patch: PodPatch, required: bool) -> None:
        settings = self._settings
        if reservation.is_reservation(patch.pod, settings):
            if await self._in_pool(patch.pod.spec.node_name):
                reservation.host_mps(patch, settings)
        elif tenant.wants_mps(patch, required):
            tenant.inject(patch, settings)
            hami.opt_out(patch)  # the isolator may be there without our limits for it
        else:
            tenant.remove_stamps(patch)
            if settings.hami:
                hami.inject(patch, settings)

    async def _update(self, patch: PodPatch, old: Pod, dry_run: bool) -> None:
        """Write every stamp afresh, because the chart's policy lets this one write change them."""
        pod = patch.pod
        groups = groups_of(pod.metadata.labels, self._settings.group_label)
        if not groups or old.spec.node_name:
            return
        for key in names.STAMPS:
            patch.annotate(key, None)

        def tell(code: Code, message: str) -> None:
            if not dry_run:  # KAI shows the pod's owner nothing
                self._events.post(pod.metadata, event_reason(code), message)

        try:
            if asked_for_mps(pod) or is_wired(pod):
                group = stamp.only_group(groups)
                found = await self._lookup.reservation(group)
                factor = stamp.usable_factor(self._settings.thread_factor, found)
                try:
                    stamp.stamp(patch, group, found, factor)
                except stamp.NoMpsOnGpu:
                    if found and not dry_run:
                        await self._ask_to_close(found, group, pod)
                    raise
                if resized := stamp.resizing(pod, stamp.total_memory(group, found)):
                    tell(Code.SHARE_RESIZED, resized)
                if factor < self._settings.thread_factor:
                    why = "its GPU's reservation is from before the factor was raised"
                    tell(Code.OLD_THREAD_FACTOR, f"The pod's thread factor is {factor:g}: {why}.")
                said = found.metadata.annotations if found else {}
                if _must_wait(said):
                    why = said.get(names.REASON, "")
                    tell(Code.DOWN, f"The pod will wait until MPS is up on its GPU: {why}")
            elif hami.awaits_stamp(old):
                hami.stamp(patch, [await self._lookup.gpu_memory(group) for group in groups])
        except UsageError as error:
            tell(Code.REFUSED, f"The pod cannot be bound: {error}")
            raise

    async def _ask_to_close(self, reservation: Pod, group: str, pod: Pod) -> None:
        """Tell the node service that an MPS pod was turned away, or KAI would send it back."""
        try:
            if await self._lookup.was_sent_to(group, pod.metadata):
                request = {names.CLOSE_FOR_REFUSAL: closing.deadline_in(CLOSE_FOR)}
                await self._api.annotate(reservation.metadata, request)
        except ApiError as error:  # the refusal stands, and KAI's next try brings another chance
            log.warning("cannot ask to close the GPU of %s: %s", reservation, error)

    async def _in_pool(self, node: str) -> bool:
        wanted = self._settings.node_selector
        return not wanted or wanted.items() <= (await self._lookup.node_labels(node)).items()


def _must_wait(reservation: Mapping[str, str]) -> bool:
    """Say, by a reservation's annotations, whether its gate will hold a new tenant."""
    # Every tenant has a share of memory.
    cannot_limit = reservation.get(names.REASON_CODE) == Code.NO_MEMORY_LIMITS
    return cannot_limit or reservation.get(names.TAKES_WORK) == "false"
