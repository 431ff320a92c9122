"""Stand-in devices reach containers under the real kubelet and containerd."""

import json

import pytest

from tests.testbed import dra
from tests.testbed.images import IMAGE
from tests.testbed.kubelet import write_cdi_spec
from tests.testbed.node import RESTRICTED, SHARE, restrict
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually

NODE = "second-node"
# The sandbox begins with the machine's own /dev, so the nodes go into a copy that covers it there.
# Each is /dev/zero under another name.
STAND_IN_NODES = """
copy=$(mktemp -d -p "$WORK"); mount -t tmpfs -o mode=755 tmpfs "$copy"; cp -ax /dev/. "$copy"
for name in pts shm; do mount --bind "/dev/$name" "$copy/$name"; done
rm -f "$copy"/nvidia*
for name in nvidia0 nvidia1 nvidiactl nvidia-uvm; do mknod -m 666 "$copy/$name" c 1 5; done
mount --rbind "$copy" /dev
"""
SEES = f"{SHARE}; echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia*; head -qc1 /dev/nvidia? | wc -c; cuinit"


def tenant(**limits):
    """A pod with no volume, so that the driver too must come by the strategy."""
    main = {"name": "main", "image": IMAGE, "command": ["sleep", "infinity"]}
    main |= {"resources": {"limits": limits}} if limits else {}
    spec = {"containers": [main], "terminationGracePeriodSeconds": 0}
    return restrict({"metadata": {"generateName": "t-", "namespace": RESTRICTED}, "spec": spec})


def start(node, pool):
    node.running(pod := node.create(tenant(**{f"example.com/{pool}": 2})))
    return pod


def join_pool(node, pool):
    node.kubectl("label", "node", "node1", "--overwrite", f"pool={pool}")

    def units():
        return node.allocatable().get(f"example.com/{pool}", "0") != "0"

    eventually(units, lambda: node.kubectl("describe", "pods", "-n", "mps-agent"), 120, 0.2)


@pytest.fixture(scope="module", autouse=True)
def platforms(node):
    """One release, in which the node's label chooses a pool of the plugin, or the DRA driver."""
    node.set_gpus(1)
    node.box.inside("sh", "-ec", STAND_IN_NODES)
    spec = write_cdi_spec(node.box.files / "etc/cdi", driver_dir=node.driver)
    shared = {"enabled": True, "driverDir": str(node.driver), "deviceListStrategy": "cdi"}
    gke = {"deviceListStrategy": "device-nodes", "privileged": True, "slices": 4}
    pools = [{"name": "gke", "nodeSelector": {"pool": "gke"}, "resourceName": "example.com/gke"}]
    plugin = {"nodeSelector": {"pool": "cdi"}, "resourceName": "example.com/cdi"}
    values = {"devicePlugin": shared | plugin, "dra": shared | {"nodeSelector": {"pool": "dra"}}}
    settings = [f"devicePlugin.pools[0].{each}" for each in flat(pools[0] | gke)]
    node.helm("kai.enabled=false", *flat(values), *settings)
    node.add_restricted_namespace()
    yield spec
    node.call("DELETE", f"/api/v1/namespaces/{RESTRICTED}/pods?gracePeriodSeconds=0")
    node.call("DELETE", f"{dra.API}/namespaces/{RESTRICTED}/resourceclaims")
    node.uninstall()
    node.kubectl("label", "node", "node1", "pool-")
    node.box.inside("umount", "--lazy", "/dev")
    spec.unlink()


def flat(values):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (f"{key}.{each}" for each in flat(value))
        else:
            yield f"{key}={str(value).lower() if isinstance(value, bool) else value}"


def test_device_nodes_in_a_pool_of_its_own(node):
    join_pool(node, "gke")
    pod = start(node, "gke")
    nodes = "void /dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl"
    assert node.sh(pod, SEES).splitlines() == ["0=7680M 50", nodes, "1", "805"]
    eventually(lambda: "device-nodes" in node.mps("status", "--json").stdout, timeout=60)
    (group,) = json.loads(node.mps("status", "node1/gpu0", "--json").stdout)["groups"]
    assert "plugin-gke" in group["agent_pod"]
    assert group["outdated"] is None
    node.delete(pod)


def test_cdi_holds_a_container_until_the_spec_is_there(node, platforms):
    away = platforms.rename(platforms.with_suffix(".away"))
    join_pool(node, "cdi")
    eventually(lambda: "[gpu-access]" in node.mps("doctor").stdout, timeout=60)
    report = json.loads(node.sh(node.ours("device-plugin"), "mps-agent doctor --json || true"))
    assert report["place"] == "node-agent"
    assert uuid(0) in str(report["findings"])
    away.rename(platforms)
    pod = start(node, "cdi")
    assert node.sh(pod, SEES).splitlines() == ["0=3072M 20", "void /dev/nvidia0", "1", "805"]
    node.delete(pod)


def test_cdi_under_dra(node):
    node.kubectl("label", "node", "node1", "--overwrite", "pool=dra")
    driver = node.ours("dra")
    # A claim that comes before this would be prepared only a minute later.
    eventually(lambda: "registered with the kubelet" in node.logs(driver, "dra"), timeout=120)
    name = dra.make_claim(node, RESTRICTED, {"memory": "3072Mi"})["metadata"]["name"]
    node.running(pod := node.create(dra.with_claim(tenant(), resourceClaimName=name)))
    assert node.sh(pod, SEES).splitlines() == ["0=3072M 20", "void /dev/nvidia0", "1", "805"]
    node.delete(pod, grace=1)
    # The pod stays until the kubelet has had its claim unprepared, which takes the driver.
    pods = f"/api/v1/namespaces/{RESTRICTED}/pods"
    eventually(lambda: not node.call("GET", pods)["items"], timeout=120, pause=0.2)
