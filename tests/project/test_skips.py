import os
import shutil
import subprocess
import sys

from tests.testbed.parts import REPO


def test_the_last_line_says_what_was_skipped_and_why():
    env = {name: value for name, value in os.environ.items() if name != "CI"} | {"PATH": "/none"}
    argv = [sys.executable, "-m", "pytest", "-n1", "tests/sources/host/test_systemd.py"]
    result = subprocess.run(
        [*argv, "-kverifies"], cwd=REPO, env=env, capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1].startswith("Skipped 1 test: needs "), result.stdout


def test_parts_that_cannot_be_had_are_named_and_stop_nothing(tmp_path):
    (scripts := tmp_path / "scripts").mkdir()
    fetch = shutil.copy(REPO / "scripts/fetch-parts", scripts)
    for program in ("apt-get", "micromamba"):
        (scripts / program).symlink_to("/bin/false")
    env = {"PATH": f"{scripts}:/usr/bin:/bin"}
    result = subprocess.run([fetch], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for part in (
        "NVIDIA 550",
        "libcuda",
        "Kubernetes",
        "containerd",
        "Apptainer",
        "image registry",
    ):
        assert f"fetch-parts: no {part}" in result.stderr
