"""The bundle, on a machine with no network and no installed packages."""

import json
import platform
import shutil
import subprocess
import sys

import pytest

from tests.testbed import parts

PYTHON = "{}.{}".format(*sys.version_info)
BUILD = sys.executable, parts.REPO / "scripts/bundle.py"


def test_it_runs_nvidias_daemon_and_verify_without_a_network(rig):
    parts.need_root()
    parts.need((parts.REPO / ".venv/installed-uv").exists(), "uv: run `make .venv/installed-uv`")
    subprocess.run([*BUILD, "--into", rig.dir], check=True)
    (archive,) = rig.dir.glob("*.tar.gz")
    subprocess.run(["tar", "xf", archive, "-C", rig.dir], check=True)
    (rig.bin / "python3").symlink_to(sys._base_executable)
    options = {"prefix": ("unshare", "--net"), "program": (rig.dir / "mps-agent/mps-agent",)}

    # NVIDIA's libcuda finds no GPU, which is as far as `verify` gets here.
    assert "CUDA returned error 100" in rig.cli("verify", cwd="/", **options).stderr
    agent = rig.run("--memory-limit", "2G", cwd="/", **options)
    assert rig.defaults() == ["2G", "100.0"]
    with open(f"/proc/{agent.pid}/maps") as maps:
        assert f"{rig.dir}/mps-agent/lib/msgspec" in maps.read()
    assert agent.stop() == 0


@pytest.mark.parametrize(
    ("other", "cure"),
    [
        ({"python": "3.99"}, f"make bundle PYTHON_VERSION={PYTHON}"),
        ({"arch": "riscv64"}, f"make bundle ARCH={platform.machine()}"),
        ({"glibc": "2.999"}, "needs glibc 2.999"),
    ],
)
def test_one_for_another_machine_says_so(tmp_path, other, cure):
    fits = {"python": PYTHON, "arch": platform.machine(), "glibc": "2.17"}
    (tmp_path / "bundle.json").write_text(json.dumps(fits | other))
    launcher = shutil.copy(parts.REPO / "scripts/bundle-launcher", tmp_path)
    result = subprocess.run([sys.executable, launcher], capture_output=True, text=True)
    assert result.returncode == 1
    assert cure in result.stderr


def test_a_python_that_is_too_old_is_refused():
    result = subprocess.run([*BUILD, "--python", "3.10"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "is not 3.11 or later" in result.stderr
