"""The real parts that `scripts/fetch-parts` gets, and the small C programs built beside them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
PARTS = REPO / ".parts"
# `confinement.py` sets these variables. A suite gets only the directory.
CONFINED, SCRATCH_VARIABLE = "MPS_TEST_CONFINED", "MPS_TEST_SCRATCH"
SCRATCH = os.environ.get(SCRATCH_VARIABLE, "/tmp")


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_root():
    need(os.geteuid() == 0, "root")


def require_confinement():
    """Call this before starving NVIDIA's daemon.

    After one failed `fork` it takes -1 for its server's pid, which to `kill` is every process. In
    the suite's PID namespace, those would be all the other tests.
    """
    assert CONFINED in os.environ, "mark the test `confined`, so that it gets a PID namespace"


def need_programs(*programs):
    for program in programs:
        need(shutil.which(program), f"{program}: run `make test` as root on Debian")


def nvidia(version):
    path = PARTS / f"nvidia-{version}"
    need(path.is_dir(), f"NVIDIA's {version} programs: run scripts/fetch-parts on Debian")
    return path


def libcuda(version):
    """Return the directory of a libcuda that is newer than any daemon here."""
    path = PARTS / f"libcuda-{version}/cuda-compat"
    need(path.is_dir(), f"libcuda {version}: install micromamba, run scripts/fetch-parts")
    return path


def containerd():
    path = PARTS / "containerd"
    need(path.is_dir(), "a containerd with CDI: run scripts/fetch-parts on Debian")
    return path


def apptainer():
    path = PARTS / "apptainer/bin/apptainer"
    need(path.exists(), "Apptainer: install micromamba, run scripts/fetch-parts")
    return path


def release_tool(name):
    path = PARTS / "release-tools/bin" / name
    need(path.exists(), f"{name}: install micromamba, run scripts/fetch-parts")
    return path


def registry():
    path = PARTS / "registry/docker-registry"
    need(path.exists(), "a container registry: run scripts/fetch-parts on Debian")
    return path


def kubernetes():
    path = PARTS / "kubernetes/bin"
    need(
        (path / "kube-apiserver").exists(),
        "Kubernetes: install micromamba, run scripts/fetch-parts",
    )
    return path


def compiled(source, target, *flags):
    need_programs("gcc")
    source, target = Path(__file__).with_name(source), PARTS / "built" / target
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{target.name}.{os.getpid()}")
        subprocess.run(["gcc", "-Wall", "-Werror", "-O1", *flags, "-o", draft, source], check=True)
        draft.replace(target)
    return target


def nvml_stand_in():
    return compiled("nvml.c", "nvml/libnvidia-ml.so.1", "-shared", "-fPIC")


def cuinit():
    return compiled("cuinit.c", "cuinit")
