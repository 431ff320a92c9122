"""What each release stored opens whole. Each folder in stored/ was written by that release."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from mps_agent.k8s.pod_requests import PodAnswer, PodRequest
from mps_agent.model.events import History
from mps_agent.model.gpu import Binding
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import GroupStatus
from mps_agent.mps.processes import ProcessRecord
from mps_agent.node.replies import NodeEvents, NodeStatus
from mps_agent.rundir.admin import Reply, Request
from mps_agent.rundir.gate import Ceiling
from tests.testbed.cluster import reservation_pod

STORED = Path(__file__).with_name("stored") / "4caba4b"
LATER = "../aa232b4"


def leaves(document, path=""):
    """Yield the path and the value of every leaf. All items of a list share one path."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield from leaves(value, f"{path}/{key}")
    elif isinstance(document, list):
        for item in document:
            yield from leaves(item, f"{path}[]")
    else:
        yield path, document


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("status.json", GroupStatus),
        ("ceiling.json", Ceiling),
        ("orders.json", Overrides),
        ("processes.json", ProcessRecord),
        ("requests.json", list[Request]),
        ("replies.json", list[Reply]),
        (f"{LATER}/status.json", GroupStatus),
        (f"{LATER}/ceiling.json", Ceiling),
        (f"{LATER}/processes.json", ProcessRecord),
        (f"{LATER}/gpu.json", Binding),
        (f"{LATER}/history.json", History),
        (f"{LATER}/request.json", PodRequest),
        (f"{LATER}/answer.json", PodAnswer),
        (f"{LATER}/node-status.json", NodeStatus),
        (f"{LATER}/node-events.json", NodeEvents),
    ],
)
def test_no_field_is_lost(name, shape):
    stored = (STORED / name).read_bytes()
    read = json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=shape)))
    assert set(leaves(json.loads(stored))) - set(leaves(read)) == set()


def test_status_shows_a_stored_group(rig):
    rig.pipe().mkdir(parents=True)
    shutil.copy(STORED / "status.json", rig.root / "gpu0")
    table = rig.cli("status", "gpu0").stdout
    assert ("it was ready" in table, "2000/1000M" in table) == (True, True)


def test_stored_overrides_are_obeyed(rig):
    rig.pipe().mkdir(parents=True)
    shutil.copy(STORED / "orders.json", rig.root / "gpu0")
    rig.run("--memory-limit=900M", "--no-start-server", state="stopped")
    rig.cli("start", "gpu0", check=True)
    assert rig.defaults() == ["800M", "20.0"]


def test_a_stored_config_file_gives_the_same_plan(rig):
    rig.gpus(3)
    assert rig.cli("run", "--check", "--config", STORED / "config.toml").stdout.splitlines() == [
        "inference: GPU 0 (Tesla T4), 4096 MiB and 25% of threads, below-normal priority",
        "gpu1: GPU 1 (Tesla T4), 7680 MiB and 50% of threads, normal priority",
    ]


def test_stored_annotations_are_read(rig, cluster):
    pod = reservation_pod("stored")
    pod["metadata"]["annotations"] = json.loads((STORED / "annotations.json").read_text())
    cluster.create(pod)
    env = {"KUBECONFIG": str(cluster.admin)}
    result = rig.cli("status", "--cluster", "--json", "stored", env=env)
    (found,) = json.loads(result.stdout)["groups"]
    assert (found["state"], found["gpu"]["memory_mib"]) == ("degraded", 15360)
    assert "no CUDA-capable device" in found["reason"]
