"""`helm upgrade` from the last release, in each mode, under a live client. On the real kubelet.

The daemon, its server and the clients are simulated, since a live server needs a GPU.
"""

import pytest

from mps_agent import __version__
from tests.testbed import release
from tests.testbed.images import build_release_image
from tests.testbed.modes import MODES, Mode
from tests.testbed.webhook import one, render

NODE = "third-node"
AS_ON_550 = "tenants.sharedShm=true"  # the simulator has no driver's version for `auto` to go by


@pytest.fixture(params=MODES)
def mode(node, request):
    node.import_image(build_release_image(node.box))
    mode = Mode(node, request.param, simulated=True)
    yield mode
    mode.uninstall()


def install_the_release(mode, *settings, **options):
    mode.helm(f"image.tag={release.COMMIT}", *settings, chart=release.chart(), **options)


def start_client(mode):
    pod = mode.start(namespace="default")
    assert "through MPS" in mode.until(lambda: mode.node.logs(pod, "main"))
    return pod


def start_old_client(mode):
    """What the release does to a client before the upgrade is not in question here."""
    pod = start_client(mode)
    mode.until(lambda: container_of(mode, pod)["ready"] and mode.group_of(pod)["clients"])
    return pod | {"restarts": container_of(mode, pod)["restartCount"]}


def container_of(mode, pod):
    return mode.node.get(pod)["status"]["containerStatuses"][0]


def server_of(mode, pod):
    """A simulated client exits as soon as its server ends."""
    container = container_of(mode, pod)
    assert container["restartCount"] == pod.get("restarts", 0), container
    assert "running" in container["state"]
    return mode.until(lambda: mode.group_of(pod)["servers"])[0]["pid"]


def test_from_its_defaults(node, mode):
    install_the_release(mode)
    server = server_of(mode, old := start_old_client(mode))  # under KAI, it has a hostPath
    if mode.name == "kai":
        queued = node.create(node.workload(gpu_fraction="0.1", mps="true"))

    notes = mode.helm(wait=False).stdout
    node.kubectl("-n", "mps-agent", "rollout", "status", "daemonset/mps-agent-node")
    new = start_client(mode)
    if mode.name == "kai":
        node.label_and_bind(queued, mode.group_of(old)["name"])
        node.running(queued)
    else:
        (agent,) = node.pods_of(mode.name)
        assert agent["metadata"]["name"] in notes
        try_an_offline_rollout(node, mode)
    assert server_of(mode, old) == server_of(mode, new) == server

    if mode.name != "kai":  # as the notes say
        for pod in (old, new):
            mode.end(pod)
        mode.until(lambda: "replace mps-agent/" in node.mps("renew", "node1").stdout)
        assert node.mps("renew", "node1", "--yes").returncode == 0
        assert "leaves them running" not in mode.helm(flags=["--force-conflicts"]).stdout
        assert node.call("GET", path_of(mode))["spec"]["updateStrategy"]["type"] == "RollingUpdate"


def path_of(mode):
    return f"/apis/apps/v1/namespaces/mps-agent/daemonsets/mps-agent-{mode.name}"


def try_an_offline_rollout(node, mode):
    """A render that cannot see the cluster asks for a rolling update, which the policy stops."""
    objects = render("dra.enabled=true,devicePlugin.enabled=true")
    for strategy in (one(objects, "DaemonSet", mode.name)["spec"]["updateStrategy"], None):
        change = {"updateStrategy": strategy or {"type": "OnDelete"}}
        node.call("PATCH", path_of(mode), {"spec": change})
        mode.until(lambda: "cannot hand over" in node.kubectl("get", "events", "-n", "mps-agent"))
    node.kubectl("delete", "events", "--all", "-n", "mps-agent")


def test_from_its_production_values(node, mode):
    old_values = [f"--values={release.source()}/examples/production-values.yaml"]
    install_the_release(mode, AS_ON_550, flags=old_values)
    server = server_of(mode, old := start_old_client(mode))
    node.sh(old, "echo kept >/dev/shm/file")

    assert "'delivery' not allowed" in mode.helm(flags=old_values, check=False).stderr
    mode.helm(AS_ON_550, "tenants.sharedShmSize=16Mi")
    new = start_client(mode)
    assert server_of(mode, old) == server_of(mode, new) == server
    assert node.sh(new, "cat /dev/shm/file") == "kept"  # one server needs one /dev/shm

    if mode.name != "kai":  # once its pods have left, the GPU gets a /dev/shm of its own
        assert mode.group_of(new)["agent_version"] == __version__
        for pod in (old, new):
            mode.end(pod)
        mode.until(lambda: not node.pods_of("replaced-agent"))
        mode.until(lambda: not any(each.is_symlink() for each in node.root.glob(".dev-shm/*")))
        last = start_client(mode)
        assert node.sh(last, "ls /dev/shm; touch /dev/shm/new") == ""
        assert node.run("ls", f"/proc/{server_of(mode, last)}/root/dev/shm") == "new"
        assert "No space left" in node.sh(last, "cp /dev/zero /dev/shm/all 2>&1 || true")
        neighbour = start_client(mode)
        assert node.sh(neighbour, "ls /dev/shm").split() == ["all", "new"]
