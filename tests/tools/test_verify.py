"""`verify`'s logic, on the simulated daemon and a stand-in libcuda that can ignore limits."""

import json
import shlex
import tempfile
from pathlib import Path

import pytest

from mps_agent.simulator.driver import PROGRAMS
from testbed import parts
from testbed.waiting import eventually

# Another user may not reach this Python, so root's next front end passes its commands on.
CONTROL = """
relayed=$NVIDIA_TEST_RIG/relayed
[ "$(id -u)" = 0 ] || {{ tee "$relayed" | sed 's/.*/Unknown command "&"/'; exit; }}
[ -s "$relayed" ] && case $CUDA_STAND_IN in *open-setters*) grep set_ "$relayed" | {0};; esac
exec {0} "$@"
"""


@pytest.fixture
def gpu(rig):
    parts.need_root()
    (rig.dir / "relayed").touch()
    (rig.dir / "relayed").chmod(0o666)
    rig.program("nvidia-cuda-mps-control", CONTROL.format(shlex.join(PROGRAMS.control)))
    cuda = parts.compiled("cuda.c", "cuda/libcuda.so.1", "-shared", "-fPIC")
    rig.env["LD_LIBRARY_PATH"] = f"{cuda.parent}:{parts.nvml_stand_in().parent}"
    return rig


def verify(rig, quirks="", **env):
    result = rig.cli("verify", "--json", env={"CUDA_STAND_IN": quirks, **env}, timeout=300)
    report = json.loads(result.stdout)
    assert (result.returncode, rig.processes()) == (0 if report["ok"] else 1, [])
    failed = {check["id"] for check in report["checks"] if not check["passed"]}
    return failed, {question["id"]: question["answer"] for question in report["questions"]}


def test_a_driver_that_honours_limits_passes_and_no_setting_changes(gpu):
    failed, answers = verify(gpu, MPS_AGENT_COMPUTE_MODE="exclusive")
    assert (failed, list(gpu.nvml.glob("mode-*"))) == (set(), [])
    assert answers == {
        "mib_precision": "yes",
        "managed_memory": "no",
        "unseen_gpu": "no",
        "read_only_mount": "yes",
        "own_dev_shm": "yes",
        "daemon_death": "yes",
        "environment_or_default": "the default",
        "tenant_setters": "no",
    }


def test_the_answers_follow_the_driver(gpu):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        quirks = "whole-g managed voids shm fragile open-setters"
        _, answers = verify(gpu, quirks, CUDA_STAND_IN_SHM=shared.name)
    assert [answers[key] for key in ("mib_precision", "own_dev_shm", "daemon_death")] == ["no"] * 3
    assert (answers["managed_memory"], answers["tenant_setters"]) == ("yes", "yes")
    assert answers["unseen_gpu"] == "all of them"


@pytest.mark.parametrize(
    ("quirks", "expected"),
    [
        ("no-memory", {"memory_cap", "raised_variable", "unequal_clients", "recovery"}),
        ("no-threads miscounts", {"sm_count", "unequal_clients", "accounting"}),
        ("no-variables", {"unequal_clients"}),
        ("raises", {"raised_variable"}),
    ],
)
def test_a_driver_that_ignores_a_limit_fails(gpu, quirks, expected):
    failed, answers = verify(gpu, quirks)
    assert (failed, any(answers.values())) == (expected, quirks != "no-memory")


def test_an_interrupted_run_leaves_nothing(gpu):
    run = gpu.start("verify")
    run.says("ok    memory_cap: out of memory at 2420 MiB, limit 2500")
    pipes = (process.environ().get("CUDA_MPS_PIPE_DIRECTORY") for process in gpu.processes())
    root = Path(next(filter(None, pipes))).parents[1]
    assert (run.stop(), root.exists()) == (1, False)
    eventually(lambda: not gpu.processes())


def test_a_gpu_in_use_is_refused(rig):
    rig.gpu_processes("0 compute 1 100 0")
    assert "is in use by pid 1" in rig.cli("verify").stderr
    rig.run()
    assert "mps-agent stop gpu0" in rig.cli("verify").stderr


def test_without_a_gpu_it_says_so(rig):
    assert "error 100" in rig.cli("verify").stderr  # NVIDIA's libcuda, under the NVML stand-in
    result = rig.cli("verify", env={"LD_LIBRARY_PATH": f"{rig.nvidia}/lib"})
    assert (result.returncode, "there is no GPU to verify" in result.stderr) == (1, True)
