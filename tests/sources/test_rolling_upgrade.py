"""`helm upgrade` of the device plugin and the DRA driver, on the real kubelet.

The daemon, its server and the clients are simulated, since a live server needs a GPU.
"""

import contextlib

import pytest

from mps_agent.k8s.names import SAFE_TO_EVICT
from mps_agent.k8s.nodes import DRIVER_UPGRADE
from tests.testbed.cluster import Refused
from tests.testbed.node import is_leaving
from tests.testbed.rollout import SECTIONS, Rollout

NODE = "third-node"
BAD_SETTING = "env.MPS_AGENT_MEMORY_LIMIT=99G"


@pytest.fixture(scope="module", params=SECTIONS)
def rollout(node, request):
    rollout = Rollout(node, request.param)
    rollout.helm()
    yield rollout
    node.uninstall()


@pytest.fixture
def client(node, rollout):
    """Its daemon starts in the DaemonSet's pod. Afterwards, that is the only pod again."""
    yield (pod := rollout.start_client())
    with contextlib.suppress(Refused):  # the test has ended it
        rollout.end(pod)
    rollout.until(lambda: not rollout.old_pods())


def server_of(rollout, client):
    assert rollout.restarts(client) == 0
    (server,) = rollout.group_of(client)["servers"]
    return server["pid"]


def test_a_client_outlasts_two_upgrades_and_the_old_pod_ends_with_it(node, rollout, client):
    server, first = server_of(rollout, client), rollout.new_pod()["metadata"]["name"]
    rollout.upgrade()
    rollout.helm("env.MPS_AGENT_CLIENT_PRIORITY=below-normal")
    assert rollout.until_the_new_pod_serves()["client_priority"] == "below-normal"
    assert server_of(rollout, client) == server

    # The idle GPU has moved on twice, so only the first pod is still needed.
    rollout.until(lambda: [pod["metadata"]["name"] for pod in rollout.old_pods()] == [first])
    table = node.mps("status")
    assert f"runs in the replaced pod mps-agent/{first}" in table.stdout
    assert table.returncode == 0
    assert "(old " not in table.stdout
    assert len(node.pids(rollout.old_pods()[0], "mps-agent")) == 1  # its keeper
    rollout.end(rollout.start_client())

    rollout.end(client)
    rollout.until(lambda: not rollout.old_pods())
    assert node.run("ps", "-o", "pid=", "-p", server, check=False) == ""
    rollout.until(lambda: [group["replaced_pod"] for group in rollout.groups()] == [None, None])
    assert "DaemonMoved" in node.mps("events").stdout


@pytest.mark.parametrize("rollout", ["device-plugin"], indirect=True)  # the modes do this alike
def test_a_client_outlasts_a_next_pod_that_is_kept_from_the_node(node, rollout, client):
    """The old agent's connections fall silent, and it must get past a taint and a full node."""
    server, old = server_of(rollout, client), rollout.new_pod()
    agent = rollout.until_the_new_pod_serves()["agent_pid"]
    narrow = "tolerations[0].key=nvidia.com/gpu", "tolerations[0].operator=Exists"

    def stays_for(code):
        return (node.group("gpu0")["staying"] or {}).get("code") == code

    rollout.silence_connections(agent)
    node.kubectl("taint", "nodes", "--all", "repair:NoSchedule")
    try:
        rollout.helm(*narrow, "resources.requests.cpu=1000", wait=None)
        rollout.until(lambda: stays_for("no_pod_yet") and not node.pods_of(rollout.component))
        assert "the next pod is not on the node yet" in node.mps("status").stdout
    finally:
        node.kubectl("taint", "nodes", "--all", "repair:NoSchedule-")
    rollout.until(lambda: "Insufficient cpu" in str(rollout.new_pod()["status"]))
    assert "check the node's taints" in " ".join(node.mps("doctor").stdout.split())
    assert node.get(old)["metadata"]["annotations"][SAFE_TO_EVICT] == "true"
    assert node.group("gpu0")["agent_pid"] == agent

    rollout.upgrade()
    assert rollout.until_the_new_pod_serves(not_by=agent)["staying"] is None
    assert server_of(rollout, client) == server


def test_the_new_pod_can_be_killed_at_any_depth(node, rollout, client):
    rollout.upgrade()
    server, agent = server_of(rollout, client), rollout.until_the_new_pod_serves()["agent_pid"]
    for kill in (
        lambda agent: node.run("kill", "-KILL", agent),
        lambda agent: node.run("kill", "-KILL", node.parent_of(agent)),
        lambda agent: node.delete(rollout.new_pod()),
    ):
        kill(agent)
        agent = rollout.until_the_new_pod_serves(not_by=agent)["agent_pid"]
        assert server_of(rollout, client) == server
    assert "whole container" in node.mps("events").stdout


def test_a_broken_upgrade_stops_and_its_rollback_heals_it(node, rollout, client):
    server = server_of(rollout, client)
    assert rollout.helm(BAD_SETTING, wait="10s", check=False).returncode == 1
    rollout.until(lambda: "more than the GPU's" in str(rollout.new_pod()["status"]))
    rollout.until(lambda: "[upgrade-waits]" in node.mps("doctor").stdout)
    rollout.end(rollout.start_client())  # the old pod still serves new pods
    node.run("kill", "-KILL", old := node.group("gpu0")["agent_pid"])

    def is_supervised_again():  # by the broken pod, if that restarts in just that moment
        group = node.group("gpu0")
        by_either = group["awaits_successor"] or group["reason_code"] == "SetupFailed"
        return group["agent_pid"] != old and by_either

    rollout.until(is_supervised_again)
    node.delete(rollout.new_pod())
    rollout.roll_back()
    rollout.until_the_new_pod_serves()
    assert server_of(rollout, client) == server


def test_the_end_of_an_old_pod_costs_only_its_own_clients(node, rollout, client):
    rollout.upgrade()
    rollout.until(lambda: len(rollout.old_pods()) == 1)
    node.run("kill", "-KILL", *node.pids(rollout.old_pods()[0], "mps-agent"))
    rollout.until(lambda: rollout.restarts(client) and not rollout.old_pods())
    node.until_restarted(client)
    assert "through MPS, with 3072 MiB" in rollout.until(lambda: node.logs(client, "main"))


@pytest.mark.spends
def test_a_driver_upgrade_evicts_and_ends_everything_and_an_uninstall_waits_for_the_client(
    node, rollout
):
    """Each mode tries one of the two, with a replaced pod that still has a client."""

    def agents():
        return node.pods_of(rollout.component) + rollout.old_pods()

    client = rollout.start_client()
    rollout.upgrade()
    assert any(map(is_leaving, agents()))
    if rollout.component == "dra":
        node.box.inside("helm", "uninstall", "-n", "mps-agent", "mps-agent")
        rollout.until(lambda: (node.group("gpu0")["staying"] or {}).get("code") == "unknown")
        assert rollout.restarts(client) == 0
        node.delete(client)
    else:
        node.kubectl("create", "pdb", "client", "--selector=!app", "--min-available=1")
        node.kubectl("label", "node", "node1", f"{DRIVER_UPGRADE}=pod-deletion-required")
        rollout.until(lambda: node.group("gpu0")["takes_work"] is False)
        assert rollout.restarts(client) == 0  # its budget holds it
        node.kubectl("delete", "pdb", "client")
        rollout.until(lambda: "client-" not in node.kubectl("get", "pods"))
    rollout.until(lambda: not agents())
    assert "control.py" not in node.run("ps", "-eo", "args")
    if rollout.component != "dra":  # the node service is still there, and would page
        rollout.until(lambda: not list(node.root.glob("gpu*")))
        assert rollout.groups() == []
        node.kubectl("label", "node", "node1", f"{DRIVER_UPGRADE}-")
        rollout.until(lambda: len(rollout.groups()) == 2)
