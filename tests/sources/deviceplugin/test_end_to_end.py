"""The device plugin under the real kubelet and scheduler, with NVIDIA's daemon."""

import json
import types

import pytest

from tests.sources.deviceplugin.on_the_node import (
    T4,
    clear,
    install,
    offered,
    pods,
    restricted_spec,
    start,
    wait,
)
from tests.testbed.images import IMAGE
from tests.testbed.metrics import values
from tests.testbed.node import RESTRICTED, SHARE
from tests.testbed.outage import restart_without_the_agent
from tests.testbed.rig import uuid
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually


@pytest.fixture(scope="module")
def plugin(node):
    install(node, [T4, T4])
    offered(node, vgpu=20)
    yield types.SimpleNamespace(three=start(node, 3), five=start(node, 5))
    node.uninstall()


def end(node, *own):
    """End a test's own pods, which leaves 2 units free on the first GPU and 10 on the second."""
    for pod in own:
        node.delete(pod, grace=1)
    eventually(lambda: len(pods(node)) == 2, timeout=120, pause=0.2)


def test_pods_get_their_share_of_one_gpu_and_reach_its_daemon(node, plugin):
    script = f"{SHARE}; echo $NVIDIA_VISIBLE_DEVICES; cuinit; env -i $(which cuinit)"
    script += "; grep -c '/gpu0/pipe .* ro,' /proc/self/mountinfo"
    for pod, share in ((plugin.three, "0=4608M 30"), (plugin.five, "0=7680M 50")):
        assert node.sh(pod, script).splitlines() == [share, uuid(0), "805", "805", "3"]
    limits = {"memory_mib": 7680, "thread_percentage": 50}
    wait(node, "gpu0", lambda status: status["limits"] == limits and len(status["tenants"]) == 2)


def test_violations_and_metrics_work_as_under_kai(node, plugin):
    name = plugin.three["metadata"]["name"]
    node.gpu_processes(*(f"0 mps {pid} 3000 10" for pid in node.pids(plugin.three)))
    assert "6000 MiB" in wait(node, "gpu0", lambda _: node.events(plugin.three, "MpsOverShare"))[0]
    text = node.scrape()
    assert values(text, "container_memory_used_bytes", pod=name, container="main") == [6000 << 20]
    table = node.sh(node.ours("node"), "mps-agent status gpu0 || true")
    assert f"{RESTRICTED}/{name}/main" in table
    assert "6000/4608M" in table
    node.gpu_processes()


def test_on_call_finds_a_pods_gpu_and_restarts_it_with_kubectl(node, plugin):
    name = f"{RESTRICTED}/{plugin.five['metadata']['name']}"
    report = node.mps("doctor", name).stdout
    assert "is set up for 7680 MiB and 50% of threads" in report
    assert "[gpu-access]" in report  # this node has no NVIDIA runtime to read the variable
    old = wait(node, "gpu0", dict)["daemon_pid"]
    result = node.mps("restart", name, "--force")
    assert "gives each client 7680 MiB" in result.stdout, result.stderr
    (group,) = json.loads(node.mps("status", uuid(0), "--json").stdout)["groups"]
    assert group["live"] is True
    assert group["outdated"] is None
    assert group["daemon_pid"] != old


def test_a_frozen_plugin_is_replaced_in_its_container_and_pods_start_again(node, plugin):
    old, containers = wait(node, "gpu0", dict), node.restarts(node.ours("device-plugin"))
    node.box.inside("kill", "-STOP", old["agent_pid"])
    main = {"name": "main", "image": IMAGE, "command": ["sleep", "infinity"]}
    metadata = {"name": "cpu-only", "namespace": "default"}
    node.running(pod := node.create({"metadata": metadata, "spec": {"containers": [main]}}))
    new = wait(node, "gpu0", lambda s: s["agent_pid"] != old["agent_pid"] and s["tenants"] and s)
    assert (new["daemon_pid"], node.sh(plugin.five, "cuinit")) == (old["daemon_pid"], "805")
    assert node.restarts(node.ours("device-plugin")) == containers
    eventually(lambda: node.events(node.ours("device-plugin"), "MpsAgentRestarted"))
    node.delete(pod)


def test_an_init_container_goes_where_its_pod_fits_and_an_own_pipe_is_held(node, plugin):
    """The first GPU has 2 units free, and the second all 10."""
    metadata = {"generateName": "tenant-", "namespace": RESTRICTED}
    small_init, own_pipe = restricted_spec(node, 5), restricted_spec(node, 2)
    (init,) = small_init["initContainers"] = restricted_spec(node, 1)["containers"]
    init |= {"name": "warm-up", "command": ["true"]}
    own_pipe["containers"][0]["env"] = [{"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/mps/pipe"}]
    node.running(fits := node.create({"metadata": metadata, "spec": small_init}))
    assert node.sh(fits, f"{SHARE}; echo $NVIDIA_VISIBLE_DEVICES").split()[::2] == [
        "0=7680M",
        uuid(1),
    ]
    held = node.create({"metadata": metadata, "spec": own_pipe})
    node.until(held, lambda pod: "sets CUDA_MPS_PIPE_DIRECTORY" in str(pod["status"]))
    eventually(lambda: node.events(held, "MpsOverridden"))
    variable = "--from-literal=CUDA_MPS_PIPE_DIRECTORY=/mps"
    node.kubectl("create", "configmap", "-n", RESTRICTED, "own-pipe", variable)
    unseen = restricted_spec(node, 2)
    unseen["containers"][0]["envFrom"] = [{"configMapRef": {"name": "own-pipe"}}]
    node.running(astray := node.create({"metadata": metadata, "spec": unseen}))
    said = eventually(lambda: node.events(astray, "MpsOutsideMps"))[0]
    assert "looks for its daemon in /mps" in said
    assert node.events(fits, "MpsOutsideMps") == []
    end(node, fits, held, astray)


def test_allocation_goes_on_after_the_kubelet_restarts(node, plugin):
    """Neither tenant has ever restarted: a starting kubelet may fail the pod of one that has."""

    def offers():
        return node.box.inside("sh", "-c", f"cat {logs}").stdout.count("offering 20 of 20")

    logs = f"/var/log/pods/*{node.ours('device-plugin')['metadata']['name']}*/*/*.log"
    before, daemon = offers(), wait(node, "gpu0", dict)["daemon_pid"]
    node.box.inside(TESTBED / "kubelet.sh")
    eventually(lambda: offers() > before, timeout=120, pause=0.2)
    # Until it has admitted its first list of pods, the kubelet counts the units of ended ones too.
    node.until_answered(lambda: node.logs(node.ours("device-plugin"), "device-plugin"))
    said = node.sh(new := start(node, 4), f"{SHARE}; echo $NVIDIA_VISIBLE_DEVICES; cuinit")
    assert said.split() == ["0=6144M", "40", uuid(1), "805"]
    assert [node.sh(pod, "cuinit") for pod in (plugin.three, plugin.five)] == ["805", "805"]
    assert wait(node, "gpu0", dict)["daemon_pid"] == daemon
    end(node, new)


def test_a_spanning_request_is_held_with_its_reason_and_causes_no_storm(node, plugin):
    four = start(node, 4)  # which leaves 2 units on one GPU, and 6 on the other
    template = {"metadata": {"labels": {"app": "wide"}}, "spec": restricted_spec(node, 7)}
    spec = {"selector": {"matchLabels": {"app": "wide"}}, "template": template}
    sets = f"/apis/apps/v1/namespaces/{RESTRICTED}/replicasets"
    node.call("POST", sets, {"metadata": {"name": "wide"}, "spec": spec})
    wide = eventually(lambda: [pod for pod in pods(node) if "wide" in pod["metadata"]["name"]])[0]
    node.until(wide, lambda pod: "span 2 GPUs" in str(pod["status"]))
    log = node.ours("device-plugin"), "device-plugin"
    eventually(lambda: node.logs(*log).count("is stranded") >= 3, timeout=120, pause=0.5)
    assert (len(pods(node)), node.get(wide)["status"]["phase"]) == (4, "Pending")
    eventually(lambda: node.mps("doctor").stdout.count("is stranded") == 1, pause=0.5)
    node.call("DELETE", f"{sets}/wide")
    end(node, four)


def test_a_container_does_not_start_again_without_a_daemon(node, plugin):
    pod = start(node, 2)
    assert restart_without_the_agent(node, "gpu0", pod) == ["0=3072M", "20", "805"]
    offered(node, vgpu=20)
    end(node, pod)


@pytest.mark.spends
def test_on_delete_waits_for_the_operator_and_then_offers_memory_by_model(node, plugin):
    old = node.ours("device-plugin")
    settings = (
        "devicePlugin.unit=memory",
        "devicePlugin.byModel=true",
        "devicePlugin.updateStrategy=OnDelete",
    )
    install(node, [T4, "23028 8 0 NVIDIA A10G"], *settings, "tenants.threadLimit=false")
    clear(node)
    assert node.ours("device-plugin")["metadata"]["uid"] == old["metadata"]["uid"]
    eventually(lambda: "(old settings)" in node.mps("status").stdout, timeout=60)
    eventually(lambda: "replace mps-agent/" in node.mps("renew", "node1").stdout, timeout=60)
    result = node.mps("renew", "node1", "--yes")
    assert result.returncode == 0, result.stdout
    assert "the new agent is ready" in result.stdout
    offered(node, **{"tesla-t4-memory": 15, "nvidia-a10g-memory": 22})
    for model in ("tesla-t4", "nvidia-a10g"):
        pod = start(node, 4, f"mps-agent.io/{model}-memory")
        assert node.sh(pod, f"{SHARE}; cuinit") == "0=4096M \n805"
