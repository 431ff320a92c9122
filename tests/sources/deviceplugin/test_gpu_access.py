"""Each `--device-list-strategy`, as a stand-in kubelet and `doctor` see it."""

import json

import pytest
from msgspec.structs import replace

from mps_agent.model.settings import DraSettings, PluginSettings
from mps_agent.tenancy.gpu_access import DeviceList
from tests.testbed.kubelet import write_cdi_spec
from tests.testbed.rig import uuid
from tests.testbed.values import T4
from tests.testbed.waiting import eventually

GPU = replace(T4, driver_version="550.163.01")
CDI_NAME = f"nvidia.com/gpu={uuid(0)}"
VARIABLE = "NVIDIA_VISIBLE_DEVICES"
LIST = "/var/run/nvidia-container-devices"
AGENT_POD = {"NODE_NAME": "node1", "POD_UID": "a"}


@pytest.mark.parametrize(
    ("strategy", "variable", "cdi", "mounts", "nodes"),
    [
        ("envvar", uuid(0), [], {}, []),
        ("cdi", "void", [CDI_NAME], {}, []),
        ("auto", uuid(0), [CDI_NAME], {}, []),  # containerd 1.6 goes by the variable alone
        ("runtime-cdi", f"runtime.{CDI_NAME}", [], {}, []),
        ("volume-mounts", LIST, [], {f"{LIST}/{uuid(0)}": "/dev/null"}, []),
        (
            "device-nodes",
            "void",
            [],
            {"/usr/local/nvidia": "/home/kubernetes/bin/nvidia"},
            ["/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"],
        ),
    ],
)
def test_what_a_container_gets(rig, kubelet, strategy, variable, cdi, mounts, nodes):
    specs = write_cdi_spec(rig.dir / "cdi").parent
    kubelet.start_plugin(f"--device-list-strategy={strategy}", f"--cdi-dir={specs}")
    got = kubelet.allocate(kubelet.healthy()[:1])
    assert (got.envs[VARIABLE], [each.name for each in got.cdi_devices]) == (variable, cdi)
    others = (each for each in got.mounts if not each.host_path.startswith(str(rig.root)))
    assert {each.container_path: each.host_path for each in others} == mounts
    assert [each.host_path for each in got.devices[:3]] == nodes  # more are optional
    assert all(each.read_only for each in got.mounts)


def test_a_missing_spec_holds_containers_and_is_reported_until_it_is_there(rig, kubelet):
    def findings(**env):
        report = json.loads(rig.cli("doctor", "--json", env=AGENT_POD | env).stdout)
        assert report["place"] == "node-agent"
        return {each["id"]: each for each in report["findings"]}

    rig.gpus(2)
    kubelet.start_plugin("--device-list-strategy=cdi", f"--cdi-dir={rig.dir / 'cdi'}")
    units = kubelet.healthy()[:1]
    assert f"has the device {CDI_NAME}. Run `nvidia-ctk" in kubelet.pre_start(units)
    daemon = rig.wait("degraded", reason="containers cannot get the GPU")["daemon_pid"]
    eventually(lambda: not kubelet.healthy())
    found = findings()
    assert found["gpu-access"]["severity"] == "error"
    assert "gpu-count" not in found
    assert "platforms.md" in findings(LD_LIBRARY_PATH="")["own-gpus"]["cure"]

    write_cdi_spec(rig.dir / "cdi", names=[uuid(0), uuid(1)])
    eventually(kubelet.healthy)
    assert kubelet.pre_start(units) is None
    for group in ("gpu0", "gpu1"):
        rig.wait(group=group, until=lambda status: not status["gpu"]["access"]["problem"])
    assert "gpu-access" not in findings()
    assert rig.status()["daemon_pid"] == daemon


def devices(*directories, settings=PluginSettings, **given):
    return DeviceList(settings(cdi_dirs=directories, **given), settings is DraSettings)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[1]", b"kind: [", b"\xff\xfe", b"devices: 3", b'{"devices": [1]}']
)
def test_auto_follows_the_specs_and_passes_over_a_broken_one(tmp_path, content):
    auto = devices(tmp_path, tmp_path / "absent")
    (tmp_path / "broken.yaml").write_bytes(content)
    (tmp_path / "directory.json").mkdir()
    write_cdi_spec(tmp_path, names=[uuid(1)])
    assert auto.status(GPU).strategy == "envvar"
    spec = write_cdi_spec(tmp_path)
    assert auto.status(GPU).strategy == "cdi"
    spec.unlink()
    assert auto.status(GPU).strategy == "envvar"


def test_a_json_spec_of_another_kind(tmp_path):
    spec = {"cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": [{"name": uuid(0)}]}
    (tmp_path / "a.json").write_text(json.dumps(spec, indent="\t"))
    assert devices(tmp_path).access(GPU).cdi_devices == ()
    access = devices(tmp_path, settings=DraSettings, cdi_kind="example.com/gpu").access(GPU)
    assert (access.cdi_devices, access.env) == ([f"example.com/gpu={uuid(0)}"], {VARIABLE: "void"})


def test_a_spec_from_before_a_driver_upgrade_is_not_used(tmp_path):
    old, new = tmp_path / "etc", tmp_path / "run"
    write_cdi_spec(old, library="/usr/lib/libcuda.so.535.1.2")
    assert devices(old, new).status(GPU).strategy == "envvar"
    chosen = devices(old, new, device_list_strategy="cdi")
    assert "for driver 535.1.2, and the node has 550.163.01" in chosen.status(GPU).problem
    write_cdi_spec(new, library="/usr/lib/libcuda.so.550.163.01")
    assert chosen.status(GPU).problem is None


def test_a_bare_uuid_on_a_node_of_the_gpu_operator_gets_a_warning(tmp_path):
    write_cdi_spec(tmp_path, "management.nvidia.com/gpu", ["all"])
    status = devices(tmp_path).status(GPU)
    assert status.problem is None
    assert "runtime-cdi" in status.cure
    assert devices(tmp_path, device_list_strategy="runtime-cdi").status(GPU).warning is None


@pytest.mark.parametrize(("minor", "said"), [(None, "does not say"), (250, "lacks /dev/nvidia250")])
def test_device_nodes_that_are_not_there(minor, said):
    status = devices(device_list_strategy="device-nodes").status(replace(GPU, minor=minor))
    assert said in status.problem


@pytest.mark.parametrize(
    ("version", "copies", "rejected"),
    [("0.5.0", 1, False), ("9.0.0", 1, True), (None, 1, True), ("0.5.0", 2, True)],
)
def test_a_spec_that_the_runtime_would_reject_gives_no_device(tmp_path, version, copies, rejected):
    spec = {"cdiVersion": version, "kind": "nvidia.com/gpu", "devices": [{"name": uuid(0)}]}
    for number in range(copies):
        (tmp_path / f"{number}.json").write_text(json.dumps(spec))
    status = devices(tmp_path, device_list_strategy="cdi").status(GPU)
    assert ("the runtime would accept" in (status.problem or "")) == rejected
