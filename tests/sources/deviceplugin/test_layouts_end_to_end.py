"""The device plugin on nodes with other GPUs, under the real kubelet and scheduler."""

import pytest

from tests.sources.deviceplugin.on_the_node import (
    T4,
    VGPU,
    install,
    offered,
    restricted_spec,
    start,
    wait,
)
from tests.testbed.cluster import Refused
from tests.testbed.node import RESTRICTED
from tests.testbed.rig import A100_IN_MIG_MODE, mig_uuid, uuid, write_mig_layout
from tests.testbed.waiting import eventually

NODE = "second-node"


@pytest.fixture(autouse=True)
def uninstalled_afterwards(node):
    yield
    node.uninstall()


def test_two_models_in_one_container_are_held_and_an_own_shm_is_reported(node):
    by_model = "devicePlugin.unit=memory", "devicePlugin.byModel=true"
    install(node, [T4, "23028 8 0 NVIDIA A10G"], *by_model)
    offered(node, **{"tesla-t4-memory": 15, "nvidia-a10g-memory": 22})
    metadata = {"generateName": "tenant-", "namespace": RESTRICTED}
    both, own_shm = (restricted_spec(node, 1, "mps-agent.io/tesla-t4-memory") for _ in range(2))
    both["containers"][0]["resources"]["limits"]["mps-agent.io/nvidia-a10g-memory"] = 1
    own_shm["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    own_shm["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    both, own_shm = (node.create({"metadata": metadata, "spec": spec}) for spec in (both, own_shm))
    node.until(both, lambda pod: "span 2 GPUs" in str(pod["status"]))
    assert "one resource" in eventually(lambda: node.events(both, "MpsNotATenant"))[0]
    assert "[not-a-tenant]" in node.mps("doctor", f"{RESTRICTED}/{both['metadata']['name']}").stdout
    assert "own /dev/shm" in eventually(lambda: node.events(own_shm, "MpsNeedsSharedShm"))[0]


def test_two_whole_gpus_beside_a_share_and_no_fraction_of_several(node):
    write_mig_layout(node.driver / "nvml", 3, {1: 1})
    gpus = [T4, T4, T4, A100_IN_MIG_MODE]
    install(node, gpus, "devicePlugin.mig=true")
    offered(node, vgpu=40)
    part, both = start(node, 3), start(node, 20)
    said = node.sh(both, "echo $NVIDIA_VISIBLE_DEVICES; env | grep CUDA_MPS; cuinit").split()
    assert said == [f"{uuid(1)},{uuid(2)}", "100"]
    wait(
        node, "gpu2", lambda s: [t["mps"] for t in s["tenants"]] == [False] and not s["violations"]
    )
    name = "{namespace}/{name}".format(**both["metadata"])
    assert "[whole-gpus]" in node.mps("doctor", name).stdout
    assert node.mps("events", name).returncode == 0
    told = "echo $NVIDIA_VISIBLE_DEVICES $GPU_SHARE_MIB $GPU_SHARE_FRACTION; cuinit"
    assert node.sh(part, told).split() == [uuid(0), "4608", "0.2000", "805"]
    assert node.sh(start(node, 10), told).split() == [mig_uuid(3, 1), "4864", "0.6842", "805"]
    with pytest.raises(Refused, match="or for a multiple"):
        start(node, 15)
    metadata = {"generateName": "tenant-", "namespace": RESTRICTED}
    for units, resource, cause in ((1, f"{VGPU}s", "unknown-capacity"), (50, VGPU, "too-large")):
        pod = node.create({"metadata": metadata, "spec": restricted_spec(node, units, resource)})
        assert f"[{cause}]" in node.mps("doctor", "-n", RESTRICTED, pod["metadata"]["name"]).stdout


def test_an_agent_that_never_starts_is_down_in_the_metrics(node):
    (broken := node.driver / "nvml/fail-init").write_text("9")
    try:
        install(node, [T4])
        eventually(lambda: 'group="device-plugin",state="down"} 1' in node.scrape(), timeout=120)
        assert "keeps failing as it starts" in " ".join(node.mps("status").stdout.split())
    finally:
        broken.unlink()
