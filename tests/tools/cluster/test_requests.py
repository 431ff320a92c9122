"""`kubectl mps restart`, with the chart's roles and policy on a real API server."""

import json
import os
import sys
from datetime import UTC, datetime, timedelta
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP
from uuid import uuid4

import pytest

from mps_agent.k8s.names import SAFE_TO_EVICT
from tests.testbed.cluster import Refused, free_port, reservation_pod
from tests.testbed.on_call import chart_pod, node_service
from tests.testbed.waiting import eventually


def annotation(on_call, group, kind):
    text = on_call.cluster.annotations(group.pod).get(f"{kind}.mps-agent.io/{group.name}")
    return json.loads(text or "{}")


def draining(on_call, sim, group):
    sender = on_call.start(sim, "restart", group.name, "--drain")
    sender.says("waiting for 1 client")
    group.wait(lambda status: status["draining"])
    return sender


def test_it_refuses_drains_and_forces_as_on_the_node(on_call, sim, reserve):
    group = reserve(sim)
    client = sim.client(group=group.name)

    def restart(*words, user="operator"):
        result = on_call.run(sim, "restart", group.name, *words, user=user)
        return result.returncode, result.stdout + result.stderr

    for words, user, said in (
        ([], "operator", "add --force; to wait, --drain"),
        (["--drain", "--timeout=0"], "operator", "is still serving"),
        (["--force"], "viewer", "Ask for the chart's operator role"),
    ):
        status, text = restart(*words, user=user)
        assert status == 1, text
        assert said in text

    node_service(on_call.cluster, sim)
    sender = draining(on_call, sim, group)
    assert sender.stop(SIGINT) == 130
    assert "was called off, and nothing" in sender.output
    assert annotation(on_call, group, "request") == {}
    assert group.wait(lambda status: not status["draining"])["restarts"] == 0

    sender = draining(on_call, sim, group)
    client.stop()
    assert sender.wait(30) == 0
    assert "gives each client" in sender.output

    sim.client(group=group.name)
    sender = draining(on_call, sim, group)
    status, text = restart("--force")
    assert status == 0
    assert f"daemon {sim.status(group.name)['daemon_pid']} gives" in text
    assert sender.wait(30) == 1
    assert "someone else has replaced" in sender.output
    assert sim.status(group.name)["restarts"] == 2


def ask_by_hand(on_call, group, seconds, daemon=None, **options):
    """Leave a restart on the pod, as a sender that was killed does, and return its outcome."""
    deadline = datetime.now(UTC) + timedelta(seconds=seconds)
    id = uuid4().hex
    request = {"id": id, "request": {"command": "restart", **options}, "daemon": daemon}
    text = json.dumps(request | {"deadline": deadline.isoformat()})
    on_call.cluster.patch(group.pod, annotations={f"request.mps-agent.io/{group.name}": text})

    def outcome():
        answer = annotation(on_call, group, "answer")
        return answer.get("id") == id and answer["exit_status"] is not None and answer

    return eventually(outcome)["message"]


def test_a_request_that_is_left_behind_cancels_itself(on_call, sim, reserve):
    group = reserve(sim)
    client = sim.client(group=group.name)
    daemon = sim.status(group.name)["daemon_pid"]
    assert "past its deadline" in ask_by_hand(on_call, group, -1, daemon, force=True)
    assert "has ended meanwhile" in ask_by_hand(on_call, group, 60, daemon + 1, force=True)
    assert "its deadline" in ask_by_hand(on_call, group, 3, daemon, drain=True)
    group.wait(lambda status: not status["draining"])
    client.stop()
    assert group.wait(lambda status: not status["clients"])["restarts"] == 0
    assert "gives each client" in ask_by_hand(on_call, group, 60, daemon)


def test_a_killed_senders_drain_goes_on_until_another_request_replaces_it(on_call, sim, reserve):
    group = reserve(sim)
    node_service(on_call.cluster, sim)
    sim.client(group=group.name)
    draining(on_call, sim, group).stop(SIGKILL)
    left = annotation(on_call, group, "request")
    assert left["daemon"] == sim.status(group.name)["daemon_pid"]
    assert datetime.fromisoformat(left["deadline"]) < datetime.now(UTC) + timedelta(minutes=66)
    assert on_call.run(sim, "start", group.name, user="operator").returncode == 0
    assert group.wait(lambda status: not status["draining"])["restarts"] == 0


def test_a_later_agent_process_does_not_take_a_request_up(on_call, sim, reserve):
    group = reserve(sim)
    sim.client(group=group.name)
    sender = draining(on_call, sim, group)
    daemon = sim.status(group.name)["daemon_pid"]
    os.kill(group.agent.agent_pid, SIGKILL)  # its keeper starts another
    assert sender.wait(60) == 1, sender.output
    assert "does not repeat this" in sender.output
    status = sim.wait("ready", group.name)
    assert (status["daemon_pid"], status["draining"]) == (daemon, False)


def test_a_frozen_agent_does_not_act_after_its_sender_has_left(on_call, sim, reserve):
    group = reserve(sim)
    both = group.agent.pid, group.agent.agent_pid  # with the keeper, which would replace it
    for pid in both:
        os.kill(pid, SIGSTOP)
    result = on_call.run(sim, "restart", group.name, "--force", user="operator")
    assert result.returncode == 1
    assert "nothing was done" in result.stderr
    for pid in reversed(both):
        os.kill(pid, SIGCONT)
    # This one comes later in the same watch, and only it is carried out.
    assert on_call.run(sim, "restart", group.name, user="operator").returncode == 0
    assert sim.status(group.name)["restarts"] == 1


def test_a_device_plugin_takes_requests_without_a_node_service(on_call, sim, plugin):
    plugin(sim, "node2")
    old = sim.status()
    result = on_call.run(sim, "restart", "node2/gpu0", user="operator")
    assert result.returncode == 0, result.stderr
    assert sim.status()["daemon_pid"] != old["daemon_pid"]
    result = on_call.run(sim, "restart", "node2/gpu7", user="operator")
    assert result.returncode == 2
    assert "The groups are gpu0" in result.stderr


@pytest.mark.parametrize(("user", "own"), [("operator", "request"), ("plugin", "answer")])
def test_the_right_to_patch_covers_one_kind_of_annotation(on_call, user, own):
    cluster = on_call.cluster
    pods = [chart_pod(cluster, "device-plugin", "node1", annotations={"kept": "x"})]
    if user == "operator":
        pods.append(cluster.create(reservation_pod("g")))
    other = "answer" if own == "request" else "request"
    user_api = on_call.api(user)

    def refusal(pod, change):
        try:
            user_api.call("PATCH", cluster.path(pod), change, "strategic-merge-patch+json")
        except Refused as error:
            return str(error)
        return ""

    for pod in pods:
        image = {"name": pod["spec"]["containers"][0]["name"], "image": "other"}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": "x", "uid": "1"}
        for change in (
            {"spec": {"activeDeadlineSeconds": 1}},
            {"spec": {"containers": [image]}},
            {"metadata": {"labels": {"a": "b"}}},
            {"metadata": {"finalizers": ["a.io/b"]}},
            {"metadata": {"ownerReferences": [owner]}},
            {"metadata": {"annotations": {f"{other}.mps-agent.io/g": "{}"}}},
        ):
            assert "denied request" in refusal(pod, change), change
        assert not refusal(pod, {"metadata": {"annotations": {f"{own}.mps-agent.io/g": "{}"}}})
    assert "denied request" in refusal(pods[0], {"metadata": {"annotations": {"kept": None}}})


# This is `kubectl mps` on a system that has none of POSIX's modules and calls, as Windows has not.
WITHOUT_POSIX = """
import asyncio, kubernetes, os, psutil, rich.console, signal, socket, ssl, sys, typer
for name in ("fcntl", "pwd", "resource", "termios", "ctypes", "pynvml", "grpc"):
    sys.modules[name] = None
for module, names in (
    (os, "O_NOFOLLOW O_DIRECTORY O_PATH geteuid getuid fork sysconf"),
    (signal, "SIGKILL SIGHUP SIGUSR1 SIGUSR2 pthread_sigmask"),
):
    for name in names.split():
        delattr(module, name)
from mps_agent.cli.kubectl import main
main()
"""


def test_every_command_works_from_a_laptop_without_linux(on_call, sim, plugin):
    cluster = on_call.cluster
    agent, kubelet = plugin(sim, "node2")
    kubelet.pods["llm"] = kubelet.healthy()[:5]
    port = free_port()
    pod = chart_pod(cluster, "node", "node2", port)
    config = cluster.kubeconfig(sim.dir / "node", cluster.token("mps-agent-node", "mps-agent"))
    env = {"NODE_NAME": "node2", "POD_UID": pod["metadata"]["uid"], "KUBECONFIG": str(config)}
    sim.start("node", f"--port={port}", "--address=127.0.0.1", env=env).says("serving")
    eventually(lambda: "mps-agent.io/port-key" in cluster.annotations(pod))
    sim.wait("ready", until=lambda status: status["tenants"])

    def mps(*words, status=0):
        words = *words, "--kubeconfig", on_call.configs["operator"]
        result = sim.cli(*words, program=(sys.executable, "-c", WITHOUT_POSIX))
        assert result.returncode == status, result.stdout + result.stderr
        return " ".join((result.stdout + result.stderr).split())

    assert "No problems. 1 group on 1 node: 1 ready. 1 pod, 0 violations." in mps(
        "status", "--problems"
    )
    assert "Simulated T4 1 15.0G 7.5G (50%) 0.0G (0%) 1" in mps("capacity")
    assert "asks for a share" in mps("status", "-n", "default")
    assert "Starting new server" in mps("logs", "node2/gpu0")
    follower = on_call.start(sim, "logs", "default/llm", "-f")
    follower.says("Starting new server")
    assert "gives each client" in mps("restart", "node2/gpu0")
    eventually(lambda: follower.output.count("Starting new server") == 2, lambda: follower.output)
    assert "is stopped" in mps("stop", "node2/gpu0")
    assert "kubectl mps start node2/gpu0" in mps("status", "--problems", "--node=node2", status=1)
    assert "gives each client" in mps("start", "node2/gpu0")
    assert "StoppedByOperator" in mps("events")
    assert "Checked 1 group" in mps("doctor")
    assert "Nothing is outdated" in mps("renew", "--all")

    assert "already supervises" in mps("reap", "node2/gpu0", status=1)
    spec = {"nodeName": "node2", "containers": [{"name": "main", "image": "x"}]}
    cluster.create({"metadata": {"name": "llm", "namespace": "default"}, "spec": spec})
    assert agent.stop() == 0
    assert "because default/llm may have it mounted" in mps("reap", "node2/gpu0", status=1)
    assert "would remove" in mps("reap", "node2/gpu0", "--force", "--dry-run")
    assert "removed" in mps("reap", "node2/gpu0", "--force")
    assert not (sim.root / "gpu0").exists()


def test_an_agent_may_only_mark_a_deleted_pod_as_safe_to_evict(on_call):
    pod, agent = chart_pod(on_call.cluster, "device-plugin", "node1"), on_call.api("plugin")

    def refuses(api, annotations):
        with pytest.raises(Refused, match="may change only"):
            api.patch(pod, annotations=annotations)

    refuses(agent, {SAFE_TO_EVICT: "true"})
    on_call.cluster.delete(pod, grace=600)
    refuses(on_call.api("operator"), {SAFE_TO_EVICT: "true"})
    refuses(agent, {SAFE_TO_EVICT: "false"})
    refuses(agent, {SAFE_TO_EVICT: "true", "other": "true"})
    agent.patch(pod, annotations={SAFE_TO_EVICT: "true"})
    refuses(agent, {SAFE_TO_EVICT: None})
