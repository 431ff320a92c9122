"""`reserve` against a real API server, with only the permissions that KAI grants."""

from signal import SIGKILL, SIGSTOP
from uuid import uuid4

import pytest

from mps_agent import __version__
from tests.testbed.cluster import free_port, reservation_pod
from tests.testbed.metrics import scrape, values
from tests.testbed.rig import uuid
from tests.testbed.waiting import alive, eventually

UUID = "run.ai/reserve_for_gpu_index"
REASON = "mps-agent.io/reason"


@pytest.fixture
def group():
    return str(uuid4())


@pytest.fixture
def pod(cluster, group):
    return cluster.create(reservation_pod(group))


def test_uuid_and_state_arrive_in_one_patch_after_the_daemon(real, cluster, pod, group):
    cluster.reserve(real, pod)
    assert eventually(lambda: cluster.annotations(pod)) == {
        UUID: uuid(0),
        "mps-agent.io/state": "ready",
        REASON: "",
        "mps-agent.io/reason-code": "",
        "mps-agent.io/gpu-memory-mib": "15360",
        "mps-agent.io/gpu-total-mib": "15360",
        "mps-agent.io/version": __version__,
        "mps-agent.io/takes-work": "true",
        "mps-agent.io/thread-factor": "1",
    }
    assert real.defaults(group) == ["100.0"]
    version = cluster.get(pod)["metadata"]["resourceVersion"]
    real.heartbeats(1, group)
    assert cluster.get(pod)["metadata"]["resourceVersion"] == version


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        ("was not found", "ProgramMissing"),
        ("Volta", "UnsuitableGpu"),
        ("cannot write", "DirectoryUnusable"),
        ("no runai-gpu-group", "BadSetting"),
    ],
)
def test_where_mps_cannot_start_the_uuid_still_comes(rig, cluster, pod, cause, code):
    if cause == "was not found":
        (rig.bin / "nvidia-cuda-mps-control").unlink()
    elif cause == "Volta":
        rig.gpus("16384 6 0 P100")
    elif cause == "cannot write":
        rig.env["MPS_AGENT_ROOT"] = "/proc/mps-agent"
    else:
        cluster.patch(pod, labels={"runai-gpu-group": None})
    agent = cluster.reserve(rig, pod)
    found = cluster.annotated(pod, "down")
    assert found[UUID] == uuid(0)
    assert cause in found[REASON]
    assert found["mps-agent.io/reason-code"] == code
    assert agent.stop() == 0


def test_it_needs_exactly_one_gpu_and_a_pod(rig, cluster, pod):
    assert "needs POD_NAME and POD_NAMESPACE" in rig.cli("reserve").stderr
    rig.gpus(2)
    agent = cluster.reserve(rig, pod)
    assert agent.wait(30) == 1
    assert "exactly one" in agent.output
    assert cluster.annotations(pod) == {}


def test_another_gpu_than_the_annotated_one_is_down(rig, cluster, pod, group):
    cluster.patch(pod, annotations={UUID: uuid(5)})
    cluster.reserve(rig, pod)
    found = cluster.annotated(pod, "down")
    assert found[UUID] == uuid(5)
    assert f"reserved {uuid(5)}, but now has" in found[REASON]
    assert rig.wait("down", group)["daemon_pid"] is None


def test_it_takes_a_client_priority_and_serves_its_own_metrics(rig, cluster, pod, group):
    rig.run()  # another group under the same root
    port = free_port()
    words = "--client-priority=below-normal", f"--metrics-port={port}", "--address=127.0.0.1"
    cluster.reserve(rig, pod, *words)
    cluster.annotated(pod, "ready")
    assert rig.control("get_default_client_priority", group=group) == "1"
    assert values(scrape(port), "state", state="ready", group=group) == [1]
    assert values(scrape(port), "state", group="gpu0") == []

    second = cluster.create(reservation_pod(str(uuid4())))
    cluster.reserve(rig, second, *words).says("cannot listen on port")
    assert cluster.annotated(second, "ready")[UUID] == uuid(0)


def test_it_rides_out_outages(rig, cluster, link, pod, group):
    link.cut()
    agent = cluster.reserve(rig, pod, port=link.port)
    agent.says("reading the pod fails")
    link.up = True
    cluster.annotated(pod, "ready")

    link.cut()
    rig.replaced(rig.signal_daemon(SIGKILL, group), group)
    (rig.bin / "nvidia-cuda-mps-server").unlink()
    rig.signal_daemon(SIGKILL, group)
    agent.says("annotating the pod fails")
    link.up = True
    assert "server was not found" in cluster.annotated(pod, "down")[REASON]

    link.cut()
    assert (agent.stop(), rig.pipe(group).is_dir()) == (0, True)  # unknown is not gone


def test_a_container_restart_keeps_the_pipe_directory(real, cluster, pod, group):
    agent = cluster.reserve(real, pod)
    cluster.annotated(pod, "ready")
    with_marker = real.pipe(group) / "marker"
    with_marker.touch()
    assert (agent.stop(), real.processes()) == (0, [])
    cluster.reserve(real, pod)
    real.wait("ready", group)
    assert with_marker.exists()


@pytest.mark.parametrize("grace", [0, 30])
def test_a_deleted_pod_leaves_no_process_and_no_directory(real, cluster, pod, group, grace):
    agent = cluster.reserve(real, pod)
    cluster.annotated(pod, "ready")
    real.signal_daemon(SIGSTOP, group)
    cluster.delete(pod, grace)
    assert (agent.stop(), real.processes(), list(real.root.iterdir())) == (0, [], [])


def test_a_successor_of_the_same_name_waits_and_is_not_patched_by_the_old_agent(
    rig, make_rig, cluster, pod, group
):
    old = cluster.reserve(rig, pod)
    cluster.annotated(pod, "ready")
    cluster.delete(pod)
    successor = cluster.create(reservation_pod(group, pod["metadata"]["name"]))
    holder = rig.hold_control_pipe(group)
    old.says("has been replaced")
    assert cluster.annotations(successor) == {}
    holder.stop()

    other = make_rig("550")  # the same node, but another GPU
    (other.nvml / "gpus").write_text(f"{uuid(1)} 15360 7 0 Tesla T4\n")
    other.root, other.env["MPS_AGENT_ROOT"] = rig.root, str(rig.root)
    cluster.reserve(other, successor)
    assert "already supervises" in cluster.annotated(successor, "down")[REASON]
    assert old.stop() == 0
    assert cluster.annotated(successor, "ready")[UUID] == uuid(1)
    assert other.wait("ready", group)["gpu"]["uuid"] == uuid(1)


@pytest.mark.parametrize("end", ["client leaves", "grace runs out", "grace is cut"])
def test_a_node_drain_keeps_serving(sim, cluster, pod, group, end):
    agent = cluster.reserve(sim, pod)
    cluster.annotated(pod, "ready")
    client = sim.client(group=group)
    server = sim.status(group)["servers"][0]["pid"]
    cluster.delete(pod, 4 if end == "grace runs out" else 600)
    agent.terminate()
    agent.says("waiting for 1 client")
    if end != "grace runs out":
        cluster.annotated(pod, "stopping")
        assert client.poll() is None
        client.stop() if end == "client leaves" else cluster.delete(pod)
    assert (agent.wait(30), alive(server)) == (0, False)
    assert sim.pipe(group).exists() is (end != "client leaves")
