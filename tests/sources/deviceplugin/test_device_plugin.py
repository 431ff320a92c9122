"""The plugin on NVIDIA's daemon, asked by a stand-in kubelet."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

from tests.testbed import parts


def ceiling(rig, memory):
    return rig.wait(until=lambda status: status["limits"]["memory_mib"] == memory)


def test_the_gate_raises_the_ceiling_also_for_a_container_that_is_never_listed(rig, kubelet):
    agent = kubelet.start_plugin("--hold-down=0")
    units = kubelet.healthy()
    kubelet.pods["small"] = units[:1]
    (tenant,) = ceiling(rig, 1536)["tenants"]
    assert (tenant["name"], tenant["memory_mib"]) == ("small", None)  # no API server, so unknown
    assert kubelet.pre_start(units[1:6]) is None
    assert rig.defaults() == ["7G", "50.0"]
    assert rig.heartbeats(2)["limits"]["memory_mib"] == 7680
    kubelet.pods["large"] = units[1:6]
    rig.wait(until=lambda status: len(status["tenants"]) == 2)
    del kubelet.pods["large"]
    ceiling(rig, 1536)
    assert "follows its tenants" in rig.cli("limits", "gpu0", "--memory-limit=1G").stderr
    assert (agent.stop(), rig.processes()) == (0, [])
    assert [path.name for path in kubelet.dir.glob("device-plugins/*")] == ["kubelet.sock"]


def test_a_group_that_stays_down_is_unhealthy_and_its_containers_wait(rig, kubelet):
    rig.gpus(2)
    kubelet.start_plugin("--vgpu=2")
    units = kubelet.healthy()
    for group in ("gpu0", "gpu1"):
        rig.wait("ready", group)
    server = (rig.bin / "nvidia-cuda-mps-server").rename(rig.dir / "away")
    rig.signal_daemon(SIGKILL)
    assert (len(units), kubelet.healthy()) == (4, units[2:])
    assert "waiting for gpu0: MPS is down: nvidia-cuda-mps-server" in kubelet.pre_start(units[:1])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(kubelet.pre_start, units[:1])
        assert kubelet.pre_start(units[2:]) is None
        server.rename(rig.bin / "nvidia-cuda-mps-server")
        assert waiting.result() is None
    assert kubelet.healthy() == units


def test_the_thread_factor_reaches_the_container_and_the_ceiling(rig, kubelet):
    kubelet.start_plugin("--thread-factor=2.5", "--hold-down=0")
    units = kubelet.healthy()
    for number, threads in ((2, "50"), (5, "100")):
        assert kubelet.allocate(units[:number]).envs["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == threads
    kubelet.pods["small"] = units[:2]
    assert kubelet.pre_start(units[:2]) is None
    assert ceiling(rig, 3072)["limits"]["thread_percentage"] == 50


def test_units_on_two_gpus_get_no_gpu(rig, kubelet):
    rig.gpus(2)
    kubelet.start_plugin()
    spanning = kubelet.healthy()[8:13]
    grant = kubelet.allocate(spanning)
    assert (dict(grant.envs), len(grant.mounts)) == ({"NVIDIA_VISIBLE_DEVICES": "void"}, 0)
    assert "2 on gpu0, 3 on gpu1" in kubelet.pre_start(spanning)


@pytest.mark.parametrize(("words", "group"), [((), "gpu0"), (("--placement=spread",), "gpu1")])
def test_pack_and_spread(rig, kubelet, words, group):
    rig.gpus(2)
    kubelet.start_plugin(*words)
    chosen = kubelet.prefer(kubelet.healthy()[3:], 2)
    assert [unit.partition("/")[0] for unit in chosen] == [group] * 2


def test_each_unit_has_its_gpus_numa_node_where_that_is_known(rig, kubelet):
    rig.gpus(3)
    for index, node in ((0, 0), (1, 65)):
        (rig.nvml / f"numa-{index}").write_text(str(node))
    kubelet.start_plugin("--vgpu=2")
    found = {unit.ID: [node.ID for node in unit.topology.nodes] for unit in kubelet.devices()}
    assert [found[id] for id in sorted(found)] == [[0], [0], [65], [65], [], []]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--vgpu=49", "48"),
        ("--thread-factor=0.5", "from 1 up"),
        ("--vgpu=4 --vgpu-memory", "slices or in memory"),
        ("--placement=even", "pack"),
        ("--device-list-strategy=cdi-cri", "runtime-cdi"),
        ("--cdi-kind=gpu", "not a CDI kind"),
        ("--chunk=1G", "Add that"),
        ("--vgpu-memory --chunk=64M", "too small"),
        ("--vgpu-memory --chunk=10%", "use --vgpu"),
        ("--resource-name=vgpu", "cannot name a resource"),
        ("--resource-name=kubernetes.io/gpu", "cannot name a resource"),
        ("--resource-name=a.b/c --by-model", "Keep one"),
        ("--kubelet-dir=/nonexistent", "Check --kubelet-dir"),
        ("--on-violation=evict", "NODE_NAME"),
        ("--shared-shm=maybe", "auto, true, false"),
    ],
)
def test_bad_options(rig, words, said):
    (rig.dir / "device-plugins").mkdir()
    result = rig.cli("device-plugin", f"--kubelet-dir={rig.dir}", *words.split())
    assert result.returncode == 2
    assert said in result.stderr
    assert rig.root.exists() is False


def test_the_generated_code_matches_the_protos(tmp_path):
    protos = [path.relative_to(parts.REPO) for path in parts.REPO.glob("mps_agent/**/*.proto")]
    outputs = f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"
    protoc = sys.executable, "-m", "grpc_tools.protoc", "-I."
    subprocess.run([*protoc, *outputs, *protos], cwd=parts.REPO, check=True)
    made = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*_pb2.py*")}
    assert len(made) == 2 * len(protos) > 0
    assert made == {path: (parts.REPO / path).read_text() for path in made}, "run `make protos`"


def test_the_units_of_a_lost_gpu_are_unhealthy_and_a_new_gpu_brings_its_own(rig, kubelet):
    kubelet.start_plugin("--vgpu=2")
    units = kubelet.healthy()
    (rig.nvml / "fail-gpu0").write_text("15")
    assert (len(units), kubelet.healthy()) == (2, [])
    (rig.nvml / "fail-gpu0").unlink()
    assert kubelet.healthy() == units
    rig.gpus(2)
    assert len(kubelet.healthy()) == 4


def test_a_gpu_whose_uuid_lacks_the_prefix_has_tenants(rig, kubelet):
    (rig.nvml / "gpus").write_text("5d1c90aa-73be-0f42-aaaa-000000000000 15360 7 0 Orin\n")
    kubelet.start_plugin("--hold-down=0")
    kubelet.pods |= {"ours": kubelet.healthy()[:2], "another-plugins": ["eth/0/1"]}
    assert [tenant["name"] for tenant in ceiling(rig, 3072)["tenants"]] == ["ours"]


def test_a_share_that_fits_no_context_is_held(rig, kubelet):
    rig.gpus("4096 7 0 Small")
    kubelet.start_plugin("--vgpu=48")
    assert "1 unit gives 85 MiB" in kubelet.pre_start(kubelet.healthy()[:1])


def test_a_gpu_whose_server_cannot_start_is_unhealthy(rig, kubelet):
    kubelet.start_plugin("--vgpu=2")
    assert len(kubelet.healthy()) == 2
    rig.wait("ready")
    assert rig.cuinit() == 805  # NVIDIA's server finds no GPU
    assert kubelet.healthy() == []
