"""What each release stored opens whole. Each folder in stored/ was written by that release."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from mps_agent.linux.procfs import boot_id
from mps_agent.model.events import History
from mps_agent.model.gpu import Binding
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import GroupStatus, Unattended
from mps_agent.mps.processes import ProcessRecord
from mps_agent.node.replies import NodeEvents, NodeGroups
from mps_agent.rundir.admin import Reply, Request
from mps_agent.rundir.gate import Ceiling
from mps_agent.rundir.marks import ResetDue
from mps_agent.sources.dra.specs import ClaimFiles
from mps_agent.sources.kai.csi import TenantVolume
from tests.testbed.cluster import reservation_pod
from tests.testbed.rig import A100_IN_MIG_MODE, mig_uuid, uuid, write_mig_layout

STORED = Path(__file__).with_name("stored")
FIRST, LAST = STORED / "4caba4b", STORED / "b85be78"
SHAPES = {
    "ceiling.json": Ceiling,
    "gpu.json": Binding,
    "history.json": History,
    "host-status.json": GroupStatus,
    "node-events.json": NodeEvents,
    "node-status.json": NodeGroups,
    "orders.json": Overrides,
    "processes.json": ProcessRecord,
    "replies.json": list[Reply],
    "requests.json": list[Request],
    "reset-due.json": ResetDue,
    "status.json": GroupStatus,
    "unattended.json": Unattended,
}


def stored(pattern):
    """Run a test for each release's file of this name."""
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(STORED)))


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
    "name",
    sorted(str(path.relative_to(STORED)) for name in SHAPES for path in STORED.glob(f"*/{name}")),
)
def test_no_field_is_lost(name):
    text = (STORED / name).read_bytes()
    read = json.loads(msgspec.json.encode(msgspec.json.decode(text, type=SHAPES[Path(name).name])))
    assert set(leaves(json.loads(text))) - set(leaves(read)) == set()


@pytest.mark.parametrize("release", [FIRST, LAST], ids=lambda path: path.name)
def test_status_shows_a_stored_group(rig, release):
    rig.pipe().mkdir(parents=True)
    shutil.copy(release / "status.json", rig.root / "gpu0")
    table = rig.cli("status", "gpu0").stdout
    assert "it was ready" in table
    assert "2000/1000M" in table


def test_a_stored_history_is_shown_and_continued(rig):
    (rig.root / ".events").mkdir(parents=True)
    shutil.copy(LAST / "history.json", rig.root / ".events/gpu0.json")
    rig.run()
    rig.cli("limits", "gpu0", "--memory-limit=700M", check=True)
    rig.wait(until=lambda status: status["event_counts"].get("LimitsChanged") == 2)
    shown = rig.cli("events").stdout
    assert "appeared while the daemon was down" in shown
    assert "700 MiB" in shown


@stored("orders.json")
def test_stored_overrides_are_obeyed(rig, path):
    rig.pipe().mkdir(parents=True)
    shutil.copy(path, rig.root / "gpu0")
    rig.run("--memory-limit=900M", "--no-start-server", state="stopped")
    rig.cli("start", "gpu0", check=True)
    assert rig.defaults() == ["800M", "20.0"]


def test_a_stored_need_of_a_reset_holds(rig):
    this_boot = json.loads((LAST / "reset-due.json").read_text()) | {"boot": boot_id()}
    (rig.root / ".reset-due").mkdir(parents=True)
    (rig.root / ".reset-due" / uuid(0)).write_text(json.dumps(this_boot))
    rig.start("run", "--no-start-server")
    assert "needs a reset" in rig.wait("degraded", reason="Xid 48")["reason"]


def test_a_stored_need_of_a_reset_of_one_mig_instance_holds_its_card(rig):
    rig.gpus(A100_IN_MIG_MODE)
    write_mig_layout(rig.nvml, 0, {1: 3, 2: 3})
    this_boot = json.loads((LAST / "reset-due.json").read_text()) | {"boot": boot_id()}
    (rig.root / ".reset-due").mkdir(parents=True)
    (rig.root / ".reset-due" / mig_uuid(0, 2)).write_text(json.dumps(this_boot))
    rig.start("run", "--no-start-server", "--mig")
    for group in ("gpu0-mig1", "gpu0-mig2"):
        assert rig.wait("degraded", group, reason="Xid 48")["takes_work"] is False


def test_stored_config_files_give_the_same_plans(rig):
    def plan(release):
        return rig.cli("run", "--check", "--config", release / "config.toml").stdout.splitlines()

    rig.gpus(3)
    half = "(Tesla T4), 7680 MiB and 50% of threads, normal priority"
    assert plan(FIRST) == [
        "inference: GPU 0 (Tesla T4), 4096 MiB and 25% of threads, below-normal priority",
        f"gpu1: GPU 1 {half}",
    ]
    assert plan(LAST) == [f"gpu{index}: GPU {index} {half}" for index in range(3)]


@stored("annotations.json")
def test_stored_annotations_are_read(rig, cluster, path):
    pod = reservation_pod(group := f"stored-{path.parent.name}")
    pod["metadata"]["annotations"] = annotations = json.loads(path.read_text())
    cluster.create(pod)
    env = {"KUBECONFIG": str(cluster.admin)}
    result = rig.cli("status", "--cluster", "--json", group, env=env)
    (found,) = json.loads(result.stdout)["groups"]
    if (state := annotations["mps-agent.io/state"]) == "ready":
        assert found["state"] == "unknown"  # no node service confirms it
    else:
        assert (found["state"], found["reason"]) == (state, annotations["mps-agent.io/reason"])
    assert found["agent_version"] == annotations["mps-agent.io/version"]
    assert found["gpu"]["memory_mib"] == 15360


@stored("csi-links.json")
def test_a_stored_volume_is_known_as_published_and_can_be_unpublished(tmp_path, path):
    """The file lists the links that the driver made, and where each led."""
    text = path.read_text()
    written_in = next(iter(json.loads(text))).partition("/kubelet/")[0]
    links = {Path(k): v for k, v in json.loads(text.replace(written_in, str(tmp_path))).items()}
    for link, leads_to in links.items():
        link.parent.mkdir(parents=True)
        link.symlink_to(leads_to)
    volume = TenantVolume(tmp_path / "root", tmp_path / "kubelet", str(next(iter(links))))
    assert volume.is_published
    volume.unpublish()
    assert [link for link in links if link.is_symlink()] == []


@stored("claims/*.json")
def test_a_stored_claim_is_known_as_prepared_and_can_be_unprepared(tmp_path, path):
    specs = shutil.copytree(path.parents[1] / "cdi", tmp_path / "cdi")
    records = shutil.copytree(path.parent, tmp_path / ".claims")
    files, uid = ClaimFiles(specs, tmp_path), path.stem
    assert files.with_a_spec() == {uid}
    read = json.loads(msgspec.json.encode(files.record(uid)))
    assert set(leaves(json.loads(path.read_text()))) - set(leaves(read)) == set()
    files.remove_spec(uid)
    files.remove_record(uid)
    assert [*specs.iterdir(), *records.iterdir()] == []
