"""This module answers one admission review, by choosing and feeding a pure function."""

import base64
import itertools

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from mps_agent.k8s import names
from mps_agent.k8s.api import Api
from mps_agent.k8s.events import Events
from mps_agent.k8s.pod import Pod
from mps_agent.linux.logs import log
from mps_agent.model.errors import UsageError
from mps_agent.model.text import plain
from mps_agent.settings import WebhookSettings
from mps_agent.sources.kai.sharing import asked_for_mps, groups_of
from mps_agent.webhook import hami, reservation, stamp, tenant
from mps_agent.webhook.lookup import Lookup
from mps_agent.webhook.patch import Json, PodPatch


class Request(Struct, frozen=True, rename="camel"):
    """This is the API's AdmissionRequest."""

    uid: str
    operation: str
    namespace: str = ""
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None


class Review(Struct, frozen=True):
    """This is the API's AdmissionReview, as it arrives."""

    request: Request


class Reviewer:
    """The reviewer answers admission requests, and counts its answers."""

    def __init__(self, settings: WebhookSettings, api: Api) -> None:
        self._settings = settings
        self._lookup = Lookup(api, settings)
        self._events = Events(api)
        self.admissions = Counter(
            "mps_agent_admissions", "Reviews answered.", ["operation", "outcome"], registry=None
        )
        for labels in itertools.product(("create", "update"), ("admitted", "refused")):
            self.admissions.labels(*labels)  # a series that begins at 1 shows no increase

    async def answer(self, request: Request, required: bool) -> Json:
        """Answer a request, or raise, which leaves the decision to the failure policy."""
        response: Json = {"uid": request.uid, "allowed": True}
        patch = PodPatch(request.object or {})
        metadata = replace(patch.pod.metadata, namespace=request.namespace)
        patch.pod = replace(patch.pod, metadata=metadata) if request.namespace else patch.pod
        try:
            if request.operation == "CREATE":
                await self._create(patch, required)
            elif request.operation == "UPDATE":
                await self._update(patch, PodPatch(request.old_object or {}).pod, request.dry_run)
        except UsageError as error:
            log.warning("refused pod %s: %s", patch.pod, error)
            response |= {"allowed": False, "status": {"code": 403, "message": plain(str(error))}}
        else:
            if operations := patch.operations():
                encoded = base64.b64encode(msgspec.json.encode(operations)).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
            if patch.warnings:
                response["warnings"] = [plain(text, 250) for text in dict.fromkeys(patch.warnings)]
        outcome = "admitted" if response["allowed"] else "refused"
        self.admissions.labels(
            "create" if request.operation == "CREATE" else "update", outcome
        ).inc()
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
            if settings.hami:
                hami.opt_out(patch)
        elif settings.hami:
            hami.inject(patch, settings)

    async def _update(self, patch: PodPatch, old: Pod, dry_run: bool) -> None:
        pod, label = patch.pod, self._settings.group_label
        groups = groups_of(pod.metadata.labels, label)
        new = [group for group in groups if group not in groups_of(old.metadata.labels, label)]
        if not new or old.spec.node_name:
            return

        def tell(reason: str, message: str) -> None:
            if not dry_run:  # KAI shows the pod's owner nothing
                self._events.post(pod.metadata, reason, message)

        try:
            if asked_for_mps(pod) or stamp.is_wired(patch):
                stamp.stamp(patch, new[0], found := await self._lookup.reservation(new[0]))
                if found and found.metadata.annotations.get(names.STATE) == "down":
                    why = found.metadata.annotations.get(names.REASON, "")
                    tell("MpsDown", f"The pod will wait until MPS is up on its GPU: {why}")
            elif hami.awaits_stamp(pod):
                hami.stamp(patch, [await self._lookup.gpu_memory(group) for group in groups])
        except UsageError as error:
            tell("MpsRefused", f"The pod cannot be bound: {error}")
            raise

    async def _in_pool(self, node: str) -> bool:
        wanted = self._settings.node_selector
        return not wanted or wanted.items() <= (await self._lookup.node_labels(node)).items()
