"""`kubectl mps renew` with the chart's role. The tests play KAI and the disruption controller."""

import re
from signal import SIGINT
from uuid import uuid4

import pytest

from mps_agent.model.status import ClientStatus, GroupStatus, State, TenantStatus
from mps_agent.tools.cluster.renew import plan
from tests.testbed.cluster import reservation_pod, tenant_pod
from tests.testbed.on_call import chart_pod
from tests.testbed.shared_gpu import LABEL
from tests.testbed.waiting import eventually

READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


@pytest.fixture
def cluster(on_call):
    cluster = on_call.cluster
    cluster.call("PATCH", f"{cluster.path(chart_pod(cluster, 'webhook', ''))}/status", READY)
    yield cluster
    cluster.call("DELETE", BUDGETS)


def join(cluster, reservation, job=None, status=READY):
    labels = {LABEL: reservation["metadata"]["labels"][LABEL], "app": "model"}
    pod = tenant_pod(spec={"nodeName": "node1"}, labels=labels, gpu_fraction="0.2")
    if job:
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job}
        pod["metadata"]["ownerReferences"] = [owner]
    return cluster.call("PATCH", f"{cluster.path(cluster.create(pod))}/status", status)


def gpu_without_mps(cluster, name, pods, job=None):
    """It is closed already, since no node service runs here."""
    reservation = cluster.create(reservation_pod(name))
    cluster.patch(reservation, annotations={"gpu-fraction": "0.99"})
    return reservation, [join(cluster, reservation, job) for _ in range(pods)]


def is_asked_to_close(cluster, reservation):
    return "close.mps-agent.io/renew" in cluster.annotations(reservation)


def leaving(cluster, pods):
    return ["deletionTimestamp" in cluster.get(pod)["metadata"] for pod in pods]


def allow(cluster, name, disruptions):
    status = {"observedGeneration": 1, "disruptionsAllowed": disruptions}
    cluster.call("PATCH", f"{BUDGETS}/{name}/status", {"status": status})


def test_it_evicts_one_gpus_pods_together_and_then_the_next(on_call, sim, cluster):
    (first, ones), (second, twos) = (gpu_without_mps(cluster, name, 2) for name in "ab")
    shown = on_call.run(sim, "renew", "--all", user="renewer")
    assert (shown.returncode, leaving(cluster, ones + twos)) == (0, [False] * 4)
    assert all(pod["metadata"]["name"] in shown.stdout for pod in ones + twos)
    assert "no controller will make" in shown.stdout and "add --yes" in shown.stdout
    assert "renewer role" in on_call.run(sim, "renew", "a", "--yes", user="operator").stderr

    renew = on_call.start(sim, "renew", "node1", "--yes", user="renewer")
    renew.says("KAI has not deleted")
    assert leaving(cluster, ones + twos) == [True, True, False, False]
    assert is_asked_to_close(cluster, second)
    late = join(cluster, first)
    eventually(lambda: leaving(cluster, [late]) == [True])
    cluster.delete(first)
    eventually(lambda: leaving(cluster, twos) == [True, True])
    cluster.delete(second)
    assert renew.wait(30) == 0
    assert "Renewed 2 of 2" in renew.output
    assert "Nothing is outdated" in on_call.run(sim, "renew", "--all", user="renewer").stdout


def test_a_budget_that_would_let_only_some_go_holds_all(on_call, sim, cluster):
    reservation, pods = gpu_without_mps(cluster, "a", 2)
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["model", "x"]}]}
    spec = {"maxUnavailable": 1, "selector": selector}
    cluster.call("POST", BUDGETS, {"metadata": {"name": (name := uuid4().hex)}, "spec": spec})
    allow(cluster, name, 1)
    result = on_call.run(sim, "renew", "a", "--yes", "--timeout=0", user="renewer")
    assert result.returncode == 1
    assert "lets 1 go, and covers 2 pods" in result.stdout
    assert leaving(cluster, pods) == [False, False]
    assert not is_asked_to_close(cluster, reservation)

    renew = on_call.start(sim, "renew", "a", "--yes", user="renewer")
    renew.says("waiting: the disruption budget")
    allow(cluster, name, 2)
    eventually(lambda: leaving(cluster, pods) == [True, True], lambda: renew.output)
    cluster.delete(reservation)
    assert renew.wait(30) == 0


def test_it_waits_for_the_replacements_before_the_next_gpu(on_call, sim, cluster):
    (first, ones), (second, twos) = (gpu_without_mps(cluster, name, 1, "train") for name in "ab")
    renew = on_call.start(sim, "renew", "--all", "--yes", user="renewer")
    eventually(lambda: leaving(cluster, ones) == [True], lambda: renew.output)
    new = join(cluster, reservation_pod("new"), "train", {"status": {"phase": "Running"}})
    cluster.delete(first)
    renew.says("the new pods of default/train are not ready")
    assert leaving(cluster, twos) == [False]
    cluster.call("PATCH", f"{cluster.path(new)}/status", READY)
    eventually(lambda: leaving(cluster, twos) == [True])
    renew.stop(SIGINT)
    assert not is_asked_to_close(cluster, second)


def test_the_plan_names_the_jobs_that_an_eviction_would_fail(on_call, sim, cluster):
    ignored = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    jobs = {
        "no-retry": {"backoffLimit": 0},
        "one-retry": {"backoffLimit": 1},
        "two-retries": {"backoffLimit": 2},
        "ignoring": {"backoffLimit": 0, "podFailurePolicy": {"rules": [ignored]}},
    }
    template = {"spec": tenant_pod()["spec"] | {"restartPolicy": "Never"}}
    for name, spec in jobs.items():
        job = {"metadata": {"name": name}, "spec": spec | {"template": template}}
        cluster.call("POST", "/apis/batch/v1/namespaces/default/jobs", job)
        for gpu in "ab":
            gpu_without_mps(cluster, f"{name}-{gpu}", 1, name)
    shown = on_call.run(sim, "renew", "--all", user="renewer").stdout
    assert re.findall(r"Job default/(\S+) would fail", shown) == ["no-retry", "one-retry"]


def test_nothing_is_evicted_while_no_webhook_is_ready(on_call, sim):
    _, pods = gpu_without_mps(on_call.cluster, "a", 1)
    result = on_call.run(sim, "renew", "--all", "--yes", user="renewer")
    assert result.returncode == 1
    assert "no webhook is ready" in result.stderr
    assert leaving(on_call.cluster, pods) == [False]


@pytest.mark.parametrize(
    ("fields", "obstacle"),
    [
        ({}, None),
        ({"tenants": [TenantStatus("a", "b")]}, "it has 1 tenant. Drain the node first"),
        ({"clients": [ClientStatus(1)]}, "it has 1 client"),
        ({"live": False}, "its tenants are unknown"),
    ],
)
def test_a_nodes_agent_is_replaced_only_if_all_of_its_gpus_are_known_to_be_free(fields, obstacle):
    usual = {"state": State.READY, "node": "n", "agent_pod": "a/p", "outdated": "version"}
    usual |= {"live": True, "tenants_known": True}
    groups = [GroupStatus(name="gpu0", **usual), GroupStatus(name="gpu1", **usual | fields)]
    assert [(each.name, each.obstacle) for each in plan(groups, ["n"])] == [("n", obstacle)]


def test_a_reservation_outside_the_pool_is_meant_to_have_no_mps():
    plain = {
        "state": State.UNSUPERVISED,
        "reason_code": "ReservationWithoutMps",
        "reservation": "r",
    }
    groups = [GroupStatus(name="g", node=node, **plain) for node in ("in", "out")]
    assert [each.name for each in plan(groups, ["in"])] == ["in/g"]
