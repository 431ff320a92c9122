"""`doctor --cluster` examines the cluster's groups, one of them, or one pod."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from mps_agent.k8s.api import Api, ApiError, namespaced
from mps_agent.k8s.names import CHART_SELECTOR, COMPONENT
from mps_agent.k8s.nodes import PodTemplate
from mps_agent.k8s.pod import Pod, PodEvent
from mps_agent.k8s.pod_events import warnings
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count, listing
from mps_agent.node.client import Problem
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import is_wired
from mps_agent.tools.cluster.groups import NoSuchGroup, SeveralGroups, split_name
from mps_agent.tools.cluster.install import USUAL_NAMESPACE, Install
from mps_agent.tools.cluster.view import Cluster, ClusterView, Forbidden
from mps_agent.tools.doctor.findings import Diagnosis, Finding, check_status, error, tally, warning
from mps_agent.tools.doctor.kai import (
    check_installed,
    check_memory_labels,
    check_placement,
    check_pods,
    check_quotas,
    check_sharing_mode,
)
from mps_agent.tools.doctor.pod import Evidence, explain
from mps_agent.tools.doctor.scheduling import why_unscheduled


def examine_cluster(settings: ClusterSettings, name: str | None) -> Diagnosis:
    return asyncio.run(_examine(Cluster(settings), name))


async def _examine(cluster: Cluster, name: str | None) -> Diagnosis:
    namespace, last = split_name(name) if name is not None else ("", "")
    try:
        pod = await cluster.api.get_pod(namespace, last) if namespace else None
    except ApiError as failure:
        if failure.status != 403:
            raise
        raise AgentError(f"{failure}", "Ask for that right, or the chart's viewer role.") from None
    if pod and names.GPU_UUID not in pod.metadata.annotations:  # a reservation means its group
        return explain(await _evidence(cluster, pod))
    try:
        view = await cluster.look(name)
    except NoSuchGroup:
        if not namespace:
            raise
        raise NoSuchGroup(f"there is no pod or group {name}", "Check the spelling.") from None
    findings = list(_check(view, whole=name is None))
    if name is None and (blocked := await _check_own_pods(cluster.api, view.install)):
        findings = [*blocked, *(each for each in findings if each.id != "not-installed")]
    findings = _each_once(findings)
    if name is None and await _serves_kai(cluster.api, view.install):
        findings += _check_webhook(view.install)
        if not any(group.reservation for group in view.groups):
            findings += await check_installed(cluster.api)
        for check in (check_sharing_mode, check_quotas, check_memory_labels, check_pods):
            findings += await check(cluster.api)
    nodes = {group.node for group in view.groups}
    checked = f"{count(len(view.groups), 'group')} on {count(len(nodes), 'node')}"
    return tally("cluster", checked, findings)


def _each_once(findings: Iterable[Finding]) -> list[Finding]:
    """Say the same thing of many groups once, with those groups."""
    groups: dict[Finding, list[str]] = defaultdict(list)
    for each in findings:
        groups[replace(each, group=None)] += filter(None, [each.group])
    return [replace(each, group=listing(own, 3) or None) for each, own in groups.items()]


async def _serves_kai(api: Api, install: Install) -> bool:
    """Say whether the chart has a webhook. Its Deployment may have no pod."""
    if install.of("webhook") or not install.pods:
        return bool(install.pods)
    path = namespaced("/apis/apps/v1", install.pods[0].metadata.namespace, "deployments")
    selector = f"{CHART_SELECTOR},{COMPONENT}=webhook"
    try:
        return bool((await api.list_all(path, PodTemplate, labelSelector=selector)).items)
    except ApiError as failure:
        if failure.status != 403:
            raise
        return False  # the viewer role has this right, and a finding already asks for that role


def _check_webhook(install: Install) -> Iterator[Finding]:
    if not install.has_ready_webhook:
        state = "no webhook is ready" if install.of("webhook") else "the webhook has no pod"
        cure = f"Read `kubectl describe deployments,pods -n {install.pods[0].metadata.namespace}`."
        yield error("webhook-down", f"{state}, so MPS pods can be neither created nor bound", cure)


async def _check_own_pods(api: Api, install: Install) -> list[Finding]:
    """Find the chart's DaemonSets whose pods are refused, and which so have none to look at."""
    found: list[PodEvent] = []
    with contextlib.suppress(ApiError):
        selector = "reason=FailedCreate,involvedObject.kind=DaemonSet"
        found = (await api.list_all("/api/v1/events", PodEvent, fieldSelector=selector)).items
    working = {owner.name for pod in install.pods for owner in pod.metadata.owner_references}
    findings = {}
    for event in sorted(found, key=lambda event: event.last_timestamp):
        namespace, name = event.involved_object.namespace, event.involved_object.name
        if (namespace == USUAL_NAMESPACE or name.startswith("mps-agent")) and name not in working:
            message = f"DaemonSet {namespace}/{name} cannot make its pods: {event.message}"
            cure = (
                "If Pod Security refuses them, run `kubectl label --overwrite namespace "
                f"{namespace} pod-security.kubernetes.io/enforce=privileged`."
            )
            findings[name] = error("own-pods-refused", message, cure)
    return list(findings.values())


def _check(view: ClusterView, whole: bool) -> Iterator[Finding]:
    yield from map(_of_problem, view.problems)
    explained = {(problem.code, node) for problem in view.problems for node in problem.nodes}
    for group in view.groups:
        if (group.reason_code, group.node) not in explained:
            yield from _of_group(group)
        for why in group.skipped_gpus:
            cure = "Change the settings to fit that GPU, or leave it unused."
            skipped = warning("unsuitable-gpu", f"its agent skips a GPU: {why}", cure)
            yield replace(skipped, group=group.node)
    for what in ("version", "settings"):
        if old := [group.full_name for group in view.groups if group.outdated == what]:
            cure = "See what `kubectl mps renew --all` would do."
            message = f"the agent of {listing(old)} is older than the chart's {what}"
            yield warning(f"old-{what}", message, cure)
    if whole and not view.install.pods:
        cure = "Install the chart, or check --context and --agent-namespace."
        yield error("not-installed", "the cluster has no pod of the chart", cure)


def _of_problem(problem: Problem) -> Finding:
    # Without a node's word, nobody can say that its groups are well.
    make = error if problem.nodes else warning
    code = Code.of(problem.code)
    return make(code.finding or "unknown", problem.cause, code.cure_for())


def _of_group(group: GroupStatus) -> Iterator[Finding]:
    # A cluster's limits follow tenants, also where only an annotation or a metric speaks of them.
    known = group.tenants_known is not False
    for finding in check_status(replace(group, tenants_known=known)):
        yield replace(finding, group=group.full_name)


async def _evidence(cluster: Cluster, pod: Pod) -> Evidence:
    """Gather what the user may read about a pod. Its owner seldom has rights beyond it."""
    unread = []
    events = []
    group = None
    has_no_group = False
    try:
        events = await warnings(cluster.api, pod.metadata.namespace, pod.metadata.uid)
    except ApiError as failure:
        unread.append(f"its Events cannot be read ({failure})")
    try:
        if pod.spec.node_name and not pod.finished:
            view = await _look_for(cluster, pod)
            (group,) = view.groups
            unread += [str(problem) for problem in view.problems if problem.nodes]
    except NoSuchGroup:
        has_no_group = True
    except Forbidden:
        try:
            own = await cluster.own_groups([pod])
            group = max(own.groups, key=lambda each: _trouble(pod, each), default=None)
            unread += [f"{node} does not answer" for node in own.silent_nodes]
        except ApiError as failure:
            unread.append(f"its node cannot be asked ({failure})")
    except AgentError as failure:
        unread.append(str(failure))
    # The pod's own violations are explained apart, and its neighbours' are not its concern.
    about_group = _of_group(replace(group, violations=[])) if group and group.live else ()
    of_kai = await check_placement(cluster.api, pod)
    with contextlib.suppress(ApiError):  # the pod's owner may not look
        if is_wired(pod) and not pod.spec.node_name and (install := await cluster.install()).pods:
            of_kai += _check_webhook(install)
    unscheduled = None if pod.spec.node_name else await why_unscheduled(cluster.api, pod)
    return Evidence(
        pod, events, group, list(about_group), unread, of_kai, has_no_group, unscheduled
    )


async def _look_for(cluster: Cluster, pod: Pod) -> ClusterView:
    """Find a pod's group. The agent may not list a pod yet that KAI has only just bound."""
    try:
        return await cluster.look(str(pod))
    except SeveralGroups as several:
        worst = max(several.groups, key=lambda group: _trouble(pod, group))
        return await cluster.look(worst.full_name)
    except NoSuchGroup:
        if not (stamp := pod.metadata.annotations.get(names.GROUP_STAMP)):
            raise
    return await cluster.look(f"{pod.spec.node_name}/{stamp}")


def _trouble(pod: Pod, group: GroupStatus) -> tuple[int, bool, bool]:
    """Rank the groups of a pod with several GPUs by how much there is to say about each."""
    seen = Evidence(pod, group=group)
    shares = any(tenant.mps for tenant in seen.tenants)
    return len(seen.violations), shares, group.state is not State.READY
