"""One message with cause and cure, no traceback, and nothing left half-made."""

import os

import pytest

from tests.testbed.parts import need_root


def refused(rig, *words, status=2, env=None):
    before = sorted(rig.dir.rglob("*"))
    result = rig.cli("run", *words, env=env)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("mps-agent: ")
    assert result.stderr.count("\n") == 1
    assert sorted(rig.dir.rglob("*")) == before
    return result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu", "700"], "no GPU 700. `nvidia-smi -L`"),
        (["--gpu", "0", "--gpu", "GPU-00000000-0000"], "no GPU GPU-00000000-0000"),
        (["--gpu", "first"], "not a GPU's index or UUID"),
        (["--gpu", "2"], "compute capability 6.0"),
        (["--gpu", "3"], "MIG mode"),
        (["--group", "a/b"], "cannot name a group"),
        (["--group", ".."], "cannot name a group"),
        (["--group", "a\nb"], "cannot name a group"),
        (["--gpu", "0,1", "--group", "one"], "Choose one with --gpu"),
        (["--memory-limit", "2048"], "has no unit"),
        (
            ["--gpu", "1", "--memory-limit", "20G"],
            "GPU 1 (Tesla T4): the memory limit 20G is more",
        ),
        (["--gpu", "1", "--memory-limit", "2M"], "a CUDA context alone can take"),
        (["--thread-percentage", "0"], "from 1 to 100"),
        (["--thread-percentage", "101"], "from 1 to 100"),
        (["--gpu", "0", "--root", "/proc/mps-agent"], "cannot write to /proc/mps-agent"),
    ],
)
def test_options(rig, words, message):
    rig.gpus("81920 9 0 H100", "15360 7 0 Tesla T4", "16384 6 0 P100", "40960 8 1 A100")
    assert message in refused(rig, *words)


def test_unsuitable_gpus_are_skipped_unless_there_is_no_other(rig):
    rig.gpus("16384 6 0 P100", "40960 8 1 A100")
    assert "Volta" in refused(rig, status=1)
    rig.gpus("15360 7 0 Tesla T4", "16384 6 0 P100", "40960 8 1 A100", "15360 7 0 Tesla T4")
    (rig.nvml / "fail-gpu3").write_text("15")
    agent = rig.run()
    for cause in ("GPU 1 (P100) has compute", "GPU 2 (A100) is in MIG", "GPU 3: GPU is lost"):
        agent.says(cause)
    assert [path.name for path in rig.root.iterdir()] == ["gpu0"]


def test_nvidias_own_nvml_without_a_driver(real):
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this machine has a driver")
    env = {"LD_LIBRARY_PATH": str(real.nvidia / "lib")}
    assert "driver is not loaded" in refused(real, status=1, env=env)


def test_no_nvml(rig):
    (rig.nvml / "libnvidia-ml.so.1").write_text("hides any installed library")
    env = {"LD_LIBRARY_PATH": str(rig.nvml)}
    assert "libnvidia-ml.so.1) was not found" in refused(rig, status=1, env=env)


def test_no_gpu(rig):
    rig.gpus(0)
    assert "no GPU" in refused(rig, status=1)


@pytest.mark.parametrize("name", ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server"])
def test_a_missing_program(rig, name):
    (rig.bin / name).unlink()
    assert f"{name} was not found" in refused(rig, status=1)


def test_the_longest_root_works_and_one_byte_more_is_refused(real):
    room = 87 - len(f"{real.dir}//gpu0/pipe")
    assert "88 bytes long" in refused(real, "--root", real.dir / ("x" * (room + 1)))
    real.root = real.dir / ("x" * room)
    real.run("--root", real.root)


def test_a_root_that_others_cannot_search_or_can_write(rig):
    need_root()
    (rig.dir / "private").mkdir(0o700)
    assert f"chmod o+x {rig.dir}/private" in refused(rig, "--root", rig.dir / "private/a/b")
    rig.root.mkdir()
    rig.root.chmod(0o777)
    assert "can be changed by other users" in refused(rig)


@pytest.mark.parametrize("name", ["gpu1", "gpu1/pipe"])
def test_a_symlink_in_place_of_a_directory(rig, name):
    rig.gpus(2)
    (rig.root / name).parent.mkdir(parents=True)
    (rig.root / name).symlink_to(rig.bin)
    assert "is a symlink" in refused(rig)
