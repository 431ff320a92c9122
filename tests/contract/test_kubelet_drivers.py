"""CSI and DRA pass between the last release and the working tree, under running pods."""

import json
from signal import SIGKILL

import pytest

from tests.node.test_csi import Driver
from tests.testbed import release
from tests.testbed.dra import DraNode
from tests.testbed.rig import PROGRAM
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import eventually


@pytest.fixture(params=["release first", "working tree first"])
def versions(request):
    pair = release.program(release.LAST), PROGRAM
    return pair if request.param == "release first" else pair[::-1]


def test_one_version_keeps_and_removes_the_others_csi_links(rig, cluster, token, versions):
    group = Shared(rig, cluster, token, program=versions[0])
    first, pod = Driver(rig, cluster, versions[0]), group.join(1000, 10)
    assert first.publish(pod) == ""
    first.process.stop()
    second = Driver(rig, cluster, versions[1])
    assert second.publish(group.join(2000, 20)) == ""  # through the other version's gate
    group.kill()  # so that only a link which is known to be published can pass
    assert (second.publish(pod), second.target(pod).resolve()) == ("", rig.pipe(group.name))
    assert second.unpublish(second.target(pod)) == ""
    assert (second.target(pod).is_symlink(), len(list(rig.root.glob(".volumes/*")))) == (False, 1)


def released_part(path):
    """Read a claim's CDI spec, without the gate and the variables that the last release lacks."""
    spec = json.loads(path.read_text())
    for edits in (device["containerEdits"] for device in spec["devices"]):
        edits["env"] = [each for each in edits["env"] if not each.startswith("GPU_SHARE_")]
        edits["mounts"] = [
            m for m in edits["mounts"] if m["containerPath"] != "/run/mps-agent-gate"
        ]
    return spec


def test_one_version_takes_over_the_others_claims_specs_and_slices(rig, gated, versions):
    def slices():
        query = f"/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName={driver.name}"
        return [each["metadata"]["uid"] for each in gated.call("GET", query)["items"]]

    with DraNode(rig, gated, program=versions[0]) as driver:
        driver.offers(0)
        claim, (pod,) = driver.allocate((0, {"memory": "4000Mi", "threads": "25"}))
        devices = driver.prepare(claim).devices
        driver.set_running(pod)
        (path,) = driver.specs.iterdir()
        spec, published, daemon = released_part(path), slices(), rig.status()["daemon_pid"]
        driver.agent.stop(SIGKILL)
        rig.wait("unsupervised")

        driver.start(program=versions[1])
        status = rig.wait("ready", until=lambda status: status["tenants"])
        assert (status["daemon_pid"], status["limits"]["memory_mib"]) == (daemon, 4000)
        assert (driver.prepare(claim).devices, released_part(path)) == (devices, spec)
        rig.heartbeats(1)
        assert slices() == published
        gated.delete(pod)
        assert driver.unprepare(claim).error == ""
        eventually(lambda: not path.exists())
