"""The proof of limits: the real canary on a stand-in libcuda, and on NVIDIA's without a GPU."""

import json
from signal import SIGKILL

import pytest

from mps_agent import __version__
from mps_agent.metrics import GroupCollector
from mps_agent.model.limits import Limits
from mps_agent.mps.canary import Outcome, commands, interpret
from mps_agent.rundir.status import read_all
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually


@pytest.fixture
def gpu(rig):
    rig.stand_in_cuda()
    (rig.nvml / "cores").write_text("2560")
    return rig


def start(rig, quirks="", *words):
    return rig.start("run", *words, env={"CUDA_STAND_IN": quirks})


def proof(rig, verdict, detail=""):
    def is_there(status):
        found = status["proof"] or {}
        return found.get("verdict") == verdict and detail in found["detail"]

    return rig.wait(until=is_there, timeout=60)["proof"]


def canaries(rig):
    return (rig.root / "gpu0/log/control.log").read_text().count("NEW CLIENT")


def test_a_driver_that_honours_limits_is_proved_once_for_its_boot_and_versions(gpu):
    agent = start(gpu)
    found = proof(gpu, "proved")
    assert found["detail"] == (
        "a client with 768 MiB and 25% of threads saw 688 MiB free and 10 SMs, "
        "and was refused 770 MiB"
    )
    assert (found["driver_version"], found["agent_version"]) == ("550.163.01", __version__)
    assert "limits are proved on driver 550.163.01 at 20" in gpu.cli("status", "gpu0").stdout
    metrics = GroupCollector(lambda: read_all(gpu.root), with_names=False).collect()
    samples = {sample.name: sample for metric in metrics for sample in metric.samples}
    labels = {"group": "gpu0", "verdict": "proved", "driver": "550.163.01"}
    assert samples["mps_agent_limits_proof"].labels == labels
    assert samples["mps_agent_limits_proof_timestamp_seconds"].value > 1e9
    status = gpu.heartbeats(2)
    assert (status["clients"], status["other_processes"], gpu.events()) == ([], [], [])

    assert gpu.cli("restart", "gpu0").returncode == 0
    agent.stop()
    agent = start(gpu)
    gpu.wait("ready")
    assert (gpu.heartbeats(2)["proof"], canaries(gpu)) == (found, 1)

    record = gpu.root / ".proofs" / uuid(0)
    for key in ("boot", "driver_version", "agent_version"):
        agent.stop()
        before = canaries(gpu)
        record.write_text(record.read_text().replace(f'"{key}":"', f'"{key}":"other '))
        agent = start(gpu)
        eventually(lambda: "other " not in record.read_text())
        assert canaries(gpu) == before + 1


@pytest.mark.parametrize(
    ("quirk", "evidence"),
    [
        ("no-memory", "was given 452 MiB"),
        ("no-variables", "was given 452 MiB"),
        ("outside", "was given 452 MiB"),
        ("no-threads", "was given 40 of 40 SMs"),
    ],
)
def test_each_way_of_ignoring_limits_withdraws_the_gpu(gpu, quirk, evidence):
    start(gpu, quirk, "--memory-limit=900M")
    status = gpu.wait("degraded", reason=evidence)
    assert (status["reason_code"], status["takes_work"]) == ("LimitsIgnored", False)
    assert canaries(gpu) == (0 if quirk == "outside" else 2)
    assert evidence in gpu.event("LimitsIgnored")["message"]
    assert "CUDA ignores limits" in gpu.cli("exec", "gpu0", "--", "true").stderr
    findings = json.loads(gpu.cli("doctor", "--json").stdout)["findings"]
    assert "limits-ignored" in [each["id"] for each in findings]
    assert gpu.heartbeats(1)["servers"] == status["servers"]


def test_the_verdict_outlasts_its_agent_until_a_new_server_disproves_it(gpu):
    start(gpu, "no-memory").says("LimitsIgnored")
    gpu.started[0].stop()
    (gpu.nvml / "hang-processes").touch()  # so that no canary can run yet
    start(gpu, "", "--no-start-server")
    assert gpu.wait("degraded", reason="ignores limits")["takes_work"] is False
    (gpu.nvml / "hang-processes").unlink()
    proof(gpu, "proved")
    assert gpu.wait("ready")["takes_work"]


@pytest.mark.parametrize(
    ("quirk", "why"),
    [
        ("no-context", "CUDA gave the canary error 2"),
        ("crashes", "the canary ended early"),
        ("hangs", "the canary hung"),
        ("fills", "less than 2048 MiB to spare"),
    ],
)
def test_each_way_of_failing_leaves_the_gpu_in_service(gpu, quirk, why):
    agent = start(gpu, quirk)
    server = gpu.wait("ready")["servers"][0]["pid"]
    proof(gpu, "unproved", why)
    status = gpu.heartbeats(2)
    assert (status["state"], status["takes_work"], gpu.gate(100)) == ("ready", True, "")
    assert (status["servers"][0]["pid"], canaries(gpu)) == (server, 1)
    assert "degraded" not in agent.output
    assert f"limits are unproved: {status['proof']['detail']}" in gpu.cli("status").stdout


def test_a_verdict_that_could_not_be_written_is_written_later(gpu):
    gpu.root.mkdir(exist_ok=True)
    (proofs := gpu.root / ".proofs").symlink_to("nowhere")
    start(gpu)
    proof(gpu, "proved")
    proofs.unlink()
    eventually((proofs / uuid(0)).exists)
    assert canaries(gpu) == 1


def test_it_waits_until_the_gpu_has_memory_to_spare(gpu):
    gpu.gpu_processes("0 compute 1 14000 0")
    start(gpu)
    proof(gpu, "unproved", "to spare")
    assert (gpu.wait("ready")["takes_work"], canaries(gpu)) == (True, 0)
    gpu.gpu_processes()
    proof(gpu, "proved")


def test_the_deadline_begins_when_the_daemon_has_seen_the_canary(gpu):
    start(gpu, "slow-load")
    assert (gpu.wait("ready")["proof"]["verdict"], gpu.gate(100)) == ("unproved", "")
    proof(gpu, "proved")
    assert (canaries(gpu), gpu.events()) == (1, [])


def test_with_nvidias_libcuda_and_no_gpu_it_stays_unproved(real):
    real.run().stop(SIGKILL)
    status = real.run() and real.heartbeats(2)
    assert (status["state"], status["takes_work"]) == ("ready", True)
    assert status["proof"]["verdict"] == "unproved"
    assert "no server" in status["proof"]["detail"]


def test_nvidias_libcuda_in_a_canary_without_a_gpu_withdraws_nothing(gpu):
    """The daemon is simulated, so that there is a server for a canary to be run for."""
    (gpu.bin / "libcuda.so.1").symlink_to(gpu.nvidia / "lib/libcuda.so.1")
    gpu.start("run", env={"LD_LIBRARY_PATH": f"{gpu.bin}:{gpu.env['LD_LIBRARY_PATH']}"})
    gpu.started[0].says("limits are unproved", timeout=90)
    assert gpu.heartbeats(1)["proof"]["verdict"] == "unproved"
    assert gpu.heartbeats(1)["takes_work"]


def test_whatever_else_a_canary_prints_is_no_answer():
    asked = commands(0, Limits(100))
    assert interpret(asked, "warning: 0 0\n0 0\n0 0\n0 10\nx\n0 20\n2 0\n") == Outcome(
        sms=10, free_mib=20, exceeded_its_share=False
    )
    assert "\\x1b[2J" in interpret(asked, "0 0\nno libcuda\x1b[2J\n").error
