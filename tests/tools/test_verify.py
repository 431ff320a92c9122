"""`verify`'s logic, on the simulated daemon and a stand-in libcuda that can ignore limits."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from mps_agent import __version__
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu, Usage
from mps_agent.model.limits import Limits
from mps_agent.mps.programs import find_programs
from mps_agent.simulator.driver import PROGRAMS
from mps_agent.sources.kai.webhook.reservation import CAPABILITIES
from mps_agent.tools.verify import questions
from mps_agent.tools.verify.scratch import ScratchGroup, bare_daemon
from tests.testbed import parts
from tests.testbed.rig import A100_IN_MIG_MODE, mig_uuid, uuid, write_mig_layout
from tests.testbed.waiting import eventually

# Another user may not reach this Python, so root's next front end passes its commands on.
CONTROL = """
relayed=$NVIDIA_TEST_RIG/relayed
[ "$(id -u)" = 0 ] || {{ tee "$relayed" | sed -n 's/^get_client_list.*/& not found/p' |
  sed s/get_client_list/Server/; exit; }}
[ -s "$relayed" ] && case $CUDA_STAND_IN in *open-setters*) grep set_ "$relayed" | {0};; esac
exec {0} "$@"
"""
# This is the program with only some of its questions and measurements, as each takes a second.
ONLY = """
from mps_agent.__main__ import main
from mps_agent.tools.verify import measurements, questions
questions.ALL = [ask for ask in questions.ALL if ask.__name__ in {0}]
measurements.UNITS = {{m: unit for m, unit in measurements.UNITS.items() if m.__name__ in {0}}}
main()
"""
LIVE = {"live_lower", "live_raise", "live_from_none"}


@pytest.fixture
def gpu(rig):
    parts.need_root()
    (rig.dir / "relayed").touch()
    (rig.dir / "relayed").chmod(0o666)
    rig.stand_in_cuda()
    rig.program("nvidia-cuda-mps-control", CONTROL.format(shlex.join(PROGRAMS.control)))
    return rig


@pytest.fixture
def scratch_on(monkeypatch):
    """A scratch group in this process, for what needs only a daemon."""

    def make(rig):
        monkeypatch.setattr(os, "environ", rig.env)
        gpu = Gpu(0, uuid(0), "Tesla T4", 15360, "550.163.01", (7, 5))
        return ScratchGroup(rig.root, gpu, find_programs(), None)

    return make


def verify(rig, quirks="", only=None, prefix=(), words=(), **env):
    """Return the failed checks, the answers and values by id, and the whole report."""
    options = {} if only is None else {"program": (sys.executable, "-c", ONLY.format(only))}
    env["CUDA_STAND_IN"] = quirks
    result = rig.cli("verify", "--json", *words, prefix=prefix, env=env, timeout=300, **options)
    report = json.loads(result.stdout)
    assert (result.returncode, rig.processes()) == (0 if report["ok"] else 1, [])
    failed = {check["id"] for check in report["checks"] if not check["passed"]}
    found = {question["id"]: question["answer"] for question in report["questions"]}
    return failed, found | {each["id"]: each["value"] for each in report["measurements"]}, report


def cells(row):
    return [cell.strip(" `") for cell in row.split("|")[1:-1]]


def test_a_driver_that_honours_limits_passes_and_no_setting_changes(gpu):
    words = "--other-libcuda", gpu.env["LD_LIBRARY_PATH"].partition(":")[0]
    failed, found, report = verify(gpu, words=words, MPS_AGENT_COMPUTE_MODE="exclusive")
    assert (failed, list(gpu.nvml.glob("mode-*"))) == (set(), [])
    answers = {
        "mib_precision": "yes",
        "managed_memory": "no",
        "unseen_gpu": "no",
        "read_only_mount": "yes",
        "own_dev_shm": "yes",
        "daemon_death": "yes",
        "environment_or_default": "the default",
        "tenant_setters": "no",
        "unknown_word": "yes",
        "multi_user_flag": "-multiuser-server",
        "two_users": "yes",
        "use_per_client": "yes",
        "bf16_product": "yes",
        "two_servers": "yes",
        "other_libcuda": "yes",
        "wedge_alone": "no",
        "cure_alone": "not needed",
        "wedge_beside_neighbour": "no",
        "tenant_session": "yes",
    }
    assert min(found.pop("recovery_time"), found.pop("canary_time")) > 0
    slowdowns = {"slowdown_unlimited": 2, "slowdown_limited": 1, "slowdown_low_priority": 2}
    assert found == answers | slowdowns | {"canary_memory": 80, "excess_at_limit": 0}
    assert "the working client went on" in report["measurements"][0]["detail"]

    manual = (parts.REPO / "docs/install/verify.md").read_text().splitlines()
    header = next(line for line in manual if line.startswith("| Card |"))
    assert dict(zip(cells(header), cells(report["table_row"]), strict=True)) == {
        "Card": "Tesla T4",
        "Driver": "550.163.01",
        "mps-agent": __version__,
        "Checks": "passed",
        "Beware of": "nothing",
        "Not settled": "nothing",
    }
    explained = {cells(line)[0] for line in manual if line.startswith("| `")}
    kinds = "checks", "questions", "measurements"
    assert explained == {result["id"] for kind in kinds for result in report[kind]}


def test_the_answers_follow_the_driver(gpu):
    expected = {
        "mib_precision": "no",
        "managed_memory": "yes",
        "unseen_gpu": "all of them",
        "own_dev_shm": "no",
        "daemon_death": "no",
        "tenant_setters": "yes",
        "use_per_client": "no",
        "slowdown_limited": 2,
        "bf16_product": "no",
        "other_libcuda": "no",
    }
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        quirks = "whole-g managed voids shm fragile open-setters blurs crowded tiles"
        only = [*expected, "recovery_time"]
        words = "--other-libcuda", gpu.nvidia / "lib"  # NVIDIA's, which finds no GPU
        _, found, report = verify(gpu, quirks, only, words=words, CUDA_STAND_IN_SHM=shared.name)
    assert found.items() >= expected.items()
    assert "client failed: CUDA returned error 806" in report["measurements"][0]["detail"]
    assert "daemon_death: no; bf16_product: no" in report["table_row"]


def test_a_driver_that_wedges_is_cured_or_reported_with_the_charts_capabilities(gpu):
    job = yaml.safe_load((parts.REPO / "examples/verify-job.yaml").read_text())
    given = job["spec"]["template"]["spec"]["containers"][0]["securityContext"]["capabilities"]
    assert (given["drop"], set(given["add"])) == (["ALL"], set(CAPABILITIES))
    bounds = "".join(f",+{name.lower()}" for name in given["add"])
    expected = {
        "wedge_alone": "yes",
        "cure_alone": "yes",
        "wedge_beside_neighbour": "yes, reported",
        "two_users": "yes",
        "read_only_mount": None,
    }
    prefix = "setpriv", f"--bounding-set=-all{bounds}", "--inh-caps=-all"
    assert verify(gpu, "wedges", list(expected), prefix)[:2] == (set(), expected)


@pytest.mark.parametrize(
    ("quirks", "expected", "answers"),
    [
        (
            "no-memory",
            {"memory_cap", "raised_variable", "unequal_clients", "recovery", *LIVE},
            {"managed_memory": None, "unknown_word": "yes", "recovery_time": None},
        ),
        (
            "no-threads miscounts",
            {"sm_count", "unequal_clients", "accounting", *LIVE},
            {"excess_at_limit": 5000},
        ),
        (
            "no-variables no-raise one-user",
            {"unequal_clients", "live_raise", "live_from_none"},
            {"two_users": "no"},
        ),
        ("raises no-lower wrong", {"raised_variable", "live_lower"}, {"slowdown_limited": None}),
    ],
)
def test_a_driver_that_ignores_a_limit_fails(gpu, quirks, expected, answers):
    failed, found, report = verify(gpu, quirks, list(answers))
    assert (failed, found) == (expected, answers)
    checks, _, unsettled = cells(report["table_row"])[3:]
    assert set(checks.removeprefix("failed: ").split(", ")) == expected
    assert set(unsettled.split(", ")) == ({k for k in answers if answers[k] is None} or {"nothing"})


@pytest.mark.parametrize(
    ("driver", "flag"), [("535", "none"), ("550", "none"), ("555", "-multiuser-server")]
)
def test_nvidias_daemons_are_asked_without_a_gpu(make_rig, scratch_on, driver, flag):
    scratch = scratch_on(make_rig(driver))
    assert [ask(scratch)[0] for ask in questions.OF_THE_DAEMON] == ["yes", flag]


@pytest.mark.parametrize(("edit", "answer"), [("d", "no"), ("Q", "it stops")])
def test_a_daemon_that_echoes_nothing_is_still_understood(rig, scratch_on, edit, answer):
    real = rig.control_program[0]
    script = f"[ $# = 0 ] || exec {real} \"$@\"\n{real} | sed '/^Unknown command/{edit}'"
    rig.program("nvidia-cuda-mps-control", script)
    scratch = scratch_on(rig)
    assert questions.unknown_word(scratch)[0] == answer
    with bare_daemon(scratch, Limits(None, 25)) as daemon:
        assert daemon.control("get_default_active_thread_percentage") == "25.0"


def test_utilisation_that_names_no_client_does_not_tell_them_apart():
    for samples, evidence in (({}, "no utilisation"), ({9: 97}, "the server 97%")):
        answer, detail = questions.judge_utilisation(Usage({1: 80, 2: 80}, {9: 30}, samples), 1, 2)
        assert answer == "no"
        assert evidence in detail
    with pytest.raises(AgentError, match="PID namespace"):
        questions.judge_utilisation(Usage({7: 80, 8: 80}, {}, {7: 97}), 1, 2)


def test_an_interrupted_run_leaves_nothing(gpu):
    run = gpu.start("verify")
    run.says("ok    memory_cap: out of memory at 2420 MiB, limit 2500")
    pipes = []
    for process in gpu.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # its clients come and go
            pipes.append(process.environ().get("CUDA_MPS_PIPE_DIRECTORY"))
    root = Path(next(filter(None, pipes))).parents[1]
    assert (run.stop(), root.exists()) == (1, False)
    eventually(lambda: not gpu.processes())


def test_a_gpu_in_use_is_refused(rig):
    rig.gpu_processes("0 compute 1 100 0")
    assert "is in use by pid 1" in rig.cli("verify").stderr
    rig.run()
    assert "is in use by pid 1" in rig.cli("verify").stderr
    rig.wait("ready")


def test_an_idle_group_is_stopped_meanwhile_and_started_again(gpu):
    gpu.start("run")
    gpu.wait("ready", until=lambda status: status["proof"]["verdict"] == "proved")
    gpu.wait(until=lambda status: not status["clients"])
    result = gpu.cli("verify", program=(sys.executable, "-c", ONLY.format([])), timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert gpu.status()["state"] == "ready"
    assert [each["code"] for each in gpu.events()] == ["StoppedByOperator", "StartRequested"]


def test_a_driver_that_needs_more_than_the_tenants_directory_is_named(gpu):
    failed, found, report = verify(gpu, "privileged", ["tenant_session"])
    assert "memory_cap" in failed
    assert found == {"tenant_session": "no"}
    assert "tenant_session: no" in report["table_row"]


def test_without_a_gpu_it_says_so(rig):
    assert "error 100" in rig.cli("verify").stderr  # NVIDIA's libcuda, under the NVML stand-in
    result = rig.cli("verify", env={"LD_LIBRARY_PATH": f"{rig.nvidia}/lib"})
    assert result.returncode == 1
    assert "there is no GPU to verify" in result.stderr


def test_a_mig_instance_is_a_target(gpu):
    gpu.gpus(A100_IN_MIG_MODE)
    write_mig_layout(gpu.nvml, 0, {2: 3})
    assert f"one of its instances: {mig_uuid(0, 2)}" in gpu.cli("verify").stderr
    words = "--gpu", mig_uuid(0, 2)
    failed, _, report = verify(gpu, only=[], words=words, CUDA_STAND_IN_GPU="3000")
    assert (failed, report["gpu"]["card_uuid"]) == (set(), uuid(0))
