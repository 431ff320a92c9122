"""One admission review: choose the pure function, fetch what it needs, and word the answer."""

import base64
import itertools
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from mps_agent.errors import UsageError
from mps_agent.kube import names
from mps_agent.kube.api import Api, ApiError, pod_path
from mps_agent.kube.events import Events
from mps_agent.kube.pod import Metadata, Pod
from mps_agent.kube.sharing import asked_for_mps, groups_of
from mps_agent.system.logs import log
from mps_agent.text import plain
from mps_agent.webhook import reservation, stamp, tenant
from mps_agent.webhook.draft import Draft, Json
from mps_agent.webhook.policy import Policy


class Request(Struct, frozen=True, rename="camel"):
    uid: str
    operation: str
    namespace: str = ""
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None


class Review(Struct, frozen=True):
    request: Request


class Reviewer:
    def __init__(self, policy: Policy, api: Api) -> None:
        self._policy, self._api, self._events = policy, api, Events(api)
        self.admissions = Counter(
            "mps_agent_admissions", "Reviews answered.", ["operation", "outcome"], registry=None
        )
        for labels in itertools.product(("create", "update"), ("admitted", "refused")):
            self.admissions.labels(*labels)  # a series that begins at 1 shows no increase

    async def answer(self, request: Request, required: bool) -> Json:
        """Raises where it cannot decide, which leaves the decision to the failure policy."""
        response: Json = {"uid": request.uid, "allowed": True}
        draft = Draft(request.object or {})
        metadata = replace(draft.pod.metadata, namespace=request.namespace)
        draft.pod = replace(draft.pod, metadata=metadata) if request.namespace else draft.pod
        try:
            if request.operation == "CREATE":
                await self._create(draft, required)
            elif request.operation == "UPDATE":
                await self._update(draft, Draft(request.old_object or {}).pod, request.dry_run)
        except UsageError as error:
            log.warning("refused pod %s: %s", draft.pod, error)
            response |= {"allowed": False, "status": {"code": 403, "message": plain(str(error))}}
        else:
            if patch := draft.patch():
                encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
            if draft.warnings:
                response["warnings"] = [plain(text, 250) for text in dict.fromkeys(draft.warnings)]
        outcome = "admitted" if response["allowed"] else "refused"
        self.admissions.labels(
            "create" if request.operation == "CREATE" else "update", outcome
        ).inc()
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _create(self, draft: Draft, required: bool) -> None:
        policy = self._policy
        if reservation.is_reservation(draft.pod, policy):
            if await self._in_pool(draft.pod.spec.node_name):
                reservation.host_mps(draft, policy)
        elif tenant.wants_mps(draft, required):
            tenant.inject(draft, policy)

    async def _update(self, draft: Draft, old: Pod, dry_run: bool) -> None:
        pod, label = draft.pod, self._policy.group_label
        before = groups_of(old.metadata.labels, label)
        groups = [group for group in groups_of(pod.metadata.labels, label) if group not in before]
        if not groups or old.spec.node_name or not (asked_for_mps(pod) or stamp.is_wired(draft)):
            return

        def tell(reason: str, message: str) -> None:
            if not dry_run:  # KAI shows the pod's owner nothing
                self._events.post(pod.metadata, reason, message)

        found = await self._reservation(groups[0])
        try:
            stamp.stamp(draft, groups[0], found)
        except UsageError as error:
            tell("MpsRefused", f"The pod cannot be bound: {error}")
            raise
        if found and found.metadata.annotations.get(names.STATE) == "down":
            why = found.metadata.annotations.get(names.REASON, "")
            tell("MpsDown", f"The pod will wait until MPS is up on its GPU: {why}")

    async def _reservation(self, group: str) -> Pod | None:
        """Fresh: one of the same name may have been on another GPU a moment ago."""
        namespace, label = self._policy.kai_namespace, self._policy.group_label
        path, selector = pod_path(namespace), f"{label}={group}"
        # A fresh list would make etcd read every reservation, so the cache supplies the name.
        cached = await self._api.list_pods(path, labelSelector=selector, resourceVersion="0")
        for each in cached.items:
            pod = await self._api.get_pod(namespace, each.metadata.name)
            if pod and not pod.deleted and pod.metadata.labels.get(label) == group:
                return pod
        fresh = await self._api.list_pods(path, labelSelector=selector)
        return next((pod for pod in fresh.items if not pod.deleted), None)

    async def _in_pool(self, node: str) -> bool:
        if not self._policy.node_selector:
            return True
        try:
            found = await self._api.call("GET", f"/api/v1/nodes/{quote(node, safe='')}", _Node)
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return self._policy.node_selector.items() <= found.metadata.labels.items()


class _Node(Struct):
    metadata: Metadata
