"""Each of `doctor`'s findings, with its fault caused for real.

The GPU's side is the NVML stand-in, and what needs a live server runs on the simulator.
`tests/testbed/findings.py` checks that no finding is left out.
"""

import json
import os
import re
from signal import SIGKILL, SIGSTOP

import pytest

from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY, MPS_AGENT
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import eventually

POD = {"POD_NAME": "a", "POD_NAMESPACE": "b"}
MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def examine(rig, *words, **options):
    result = rig.cli("doctor", "--json", *words, **options)
    report = json.loads(result.stdout)
    assert all(finding["cure"] for finding in report["findings"])
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (result.returncode, report["ok"]) == ((1, False) if errors else (0, True))
    return report


def finds(rig, id, *words, **options):
    report = examine(rig, *words, **options)
    found = [finding["message"] for finding in report["findings"] if finding["id"] == id]
    assert found, report
    return " ".join(found)


def after(script):
    """A command prefix: mounts of its own, in which the script has run."""
    parts.need_root()
    return "unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "-"


def test_a_small_gpu_a_full_one_and_a_lost_one(rig, cluster, token):
    (rig.nvml / "cores").write_text("640")
    (rig.nvml / "reserved").write_text("450")
    group = Shared(rig, cluster, token)
    whole = group.join(15360, 100)
    group.wait(lambda status: status["shortfall_mib"])
    assert "by 450 MiB" in finds(rig, "shortfall")
    cluster.delete(whole)
    group.join(1536, 10)
    group.ceiling(1536, 10)
    assert "10 SMs" in finds(rig, "too-few-threads")
    (rig.nvml / "fail-gpu0").write_text("15")
    rig.wait("degraded", group.name)
    assert "GPU is lost" in finds(rig, "gpu-unhealthy")


def test_a_healthy_host_has_no_findings(make_rig):
    rig = make_rig("555")
    (rig.nvml / "driver").write_text("580")
    rig.run("--memory-limit", "2G")
    elsewhere = {"foreign-daemon", "pid-namespace"}  # other tests' daemons; a container
    assert {finding["id"] for finding in examine(rig)["findings"]} <= elsewhere
    assert "1 group: 0 errors" in rig.cli("doctor").stdout


def test_a_user_without_root_is_not_told_that_multi_user_mode_is_missing(make_rig):
    parts.need_root()
    for driver, is_missing in (("550", True), ("555", False)):
        report = examine(make_rig(driver), prefix=AS_NOBODY)
        assert ("one-uid" in {each["id"] for each in report["findings"]}) == is_missing


def test_the_driver(rig):
    assert "libnvidia-ml" in finds(rig, "nvml", env={"LD_LIBRARY_PATH": ""})
    assert "not loaded" in finds(rig, "nvml", env={"LD_LIBRARY_PATH": f"{rig.nvidia}/lib"})
    finds(rig, "libcuda", env={"LD_LIBRARY_PATH": str(parts.nvml_stand_in().parent)})
    finds(rig, "one-uid")
    finds(rig, "shared-shm")
    assert "[shared-shm]" not in rig.cli("doctor", env=POD).stdout
    for driver, id in (("535", "open-defaults"), ("470", "old-driver")):
        (rig.nvml / "driver").write_text(driver)
        finds(rig, id)
    rig.gpus("16384 6 0 P100", "81920 9 1 H100")
    assert re.search("capability 6.0.*MIG", finds(rig, "unsuitable-gpu"))
    (rig.nvml / "mode-0").write_text("2")
    finds(rig, "compute-mode")
    rig.gpus(0)
    finds(rig, "gpu-count")
    (rig.bin / "nvidia-cuda-mps-server").unlink()
    assert "mps-server" in finds(rig, "programs")


def test_the_host(rig):
    finds(rig, "no-groups")
    (rig.dir / "config.toml").write_text("[gpu.4]")
    assert "no present GPU: 4" in finds(rig, "config", "--config", rig.dir / "config.toml")
    assert "bytes long" in finds(rig, "root", "--root", rig.dir / ("x" * 80))
    parts.need_root()
    rig.root.mkdir(0o700)
    assert "not searchable" in finds(rig, "root")
    finds(rig, "pid-namespace", prefix=("unshare", "--pid", "--fork", "--mount-proc"))
    # An overlay, since the checkout may be in /tmp.
    private_tmp = "mount -t tmpfs tmpfs /mnt && mkdir -p /mnt/up/nvidia-mps && "
    private_tmp += "mount -t overlay overlay -o lowerdir=/mnt/up:/tmp /tmp"
    finds(rig, "default-pipe", prefix=after(private_tmp))
    full = f"mount -t tmpfs -o size=64k tmpfs {rig.root} && mkdir -p {rig.pipe()}"
    finds(rig, "disk-full", prefix=after(full))
    stranger = rig.spawn(*rig.control_program, "-f", env={"CUDA_MPS_PIPE_DIRECTORY": str(rig.nvml)})
    assert str(stranger.pid) in finds(rig, "foreign-daemon")


def test_a_reservation_pod(rig):
    rig.gpus(2)
    assert examine(rig, env=POD)["place"] == "reservation"
    finds(rig, "gpu-count", env=POD)
    finds(rig, "host-path", env=POD)
    parts.need_root()
    without = "setpriv", "--bounding-set=-setuid"
    assert finds(rig, "privileges", env=POD, prefix=without).endswith("lacks SETUID")


def test_a_group(real):
    agent = real.run("--compute-mode=exclusive")
    finds(real, "no-limit")
    real.cli("limits", "gpu0", "--memory-limit=100M", check=True)
    finds(real, "tiny-limit")
    holder = real.hold_control_pipe()
    assert f"pid {holder.pid}" in finds(real, "pipe-held")
    holder.kill()
    real.cli("stop", "gpu0", check=True)
    finds(real, "stopped")
    real.cli("start", "gpu0", check=True)
    eventually(lambda: (real.nvml / "mode-0").read_text() == "3")

    agent.send_signal(SIGSTOP)  # or it would repair what follows
    real.pipe().chmod(0o777)
    finds(real, "pipe-mode")
    (real.pipe() / "log").write_text("stray text\n")
    real.control("ps", "ps")
    finds(real, "log-jammed")
    (real.pipe() / "control").unlink()
    finds(real, "socket-gone")
    real.wait("unsupervised")
    finds(real, "hung-agent")
    agent.stop(SIGKILL)
    finds(real, "no-agent")
    assert "dead agent" in finds(real, "compute-mode")


def test_a_hung_daemon(rig):
    agent = rig.run()
    rig.signal_daemon(SIGSTOP)
    rig.wait("degraded")
    agent.send_signal(SIGSTOP)
    finds(rig, "hung-daemon")


def test_a_failing_server_and_a_stuck_one(rig):
    agent = rig.run(state="degraded")
    assert "no CUDA-capable device" in finds(rig, "server-fails")
    agent.stop()
    rig.stuck_server()
    rig.run(state="degraded")
    finds(rig, "server-stuck")


def test_a_group_that_is_down_and_one_with_a_violation(rig):
    rig.run()
    rig.gpu_processes(*(f"0 mps {900000 + n} 10 0" for n in range(45)))
    rig.wait(until=lambda status: status["violations"])
    finds(rig, "client-cap")
    rig.program("nvidia-cuda-mps-control", "exit 3")
    rig.signal_daemon(SIGKILL)
    rig.wait("down")
    assert "status 3" in finds(rig, "down")


def test_what_needs_a_live_server(sim):
    sim.run("--no-multi-user")
    finds(sim, "simulated")
    sim.client()
    second = sim.start("simulate-client", "gpu0", "--uid=1234")
    sim.wait("degraded")
    finds(sim, "uid-waiting")
    second.stop()
    if os.geteuid() == 0:
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(sim.pipe())}
        assert "uid 0" in finds(sim, "uid-waiting", env=env, prefix=AS_NOBODY)
    sim.client("--fault")
    sim.wait("degraded", reason="FAULT")
    finds(sim, "fault")
    sim.replaced(sim.signal_daemon(SIGKILL), state="degraded", reason="outlived")
    finds(sim, "orphan")


def test_unknown_tenants(rig, cluster, token, link):
    group = Shared(rig, cluster, token, port=link.port)
    link.cut()
    group.wait(lambda status: not status["tenants_known"])
    finds(rig, "tenants-unknown")


@pytest.fixture
def wired(rig):
    rig.agent = rig.run("--memory-limit=4G", "--thread-percentage=50")
    return {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe())}


def test_a_client_is_told_its_limits(rig, wired):
    result = rig.cli("exec", "gpu0", "--memory-limit=1G", "--", MPS_AGENT, "doctor")
    assert result.returncode == 0
    assert result.stdout.endswith("CUDA here would get 1024 MiB and 50% of threads.\n")
    other = rig.spawn("sleep", 600, env=wired | {MEMORY: "0=2G"})
    limits = {"memory_mib": 2048, "thread_percentage": 50}
    assert examine(rig, "--pid", other.pid)["limits"] == limits
    assert "would run without limits" in examine(rig, "--client")["summary"]


def test_a_client_may_spell_its_limits_as_nvidia_allows(rig, wired):
    env = wired | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "33.3", "CUDA_VISIBLE_DEVICES": "GPU-5d1c"}
    for memory in ("0=2048m", "GPU-5d1c90aa=2g"):
        client = rig.spawn("sleep", 600, env=env | {MEMORY: memory})
        report = examine(rig, "--pid", client.pid)
        assert report["limits"] == {"memory_mib": 2048, "thread_percentage": 33}
        assert "error" not in [finding["severity"] for finding in report["findings"]]
    finds(rig, "unseen-gpu", env=env | {MEMORY: "GPU-ffff=2G"})


def test_a_clients_variables(rig, wired):
    finds(rig, "above-ceiling", env=wired | {MEMORY: "0=5G"})
    finds(rig, "bad-variable", env=wired | {MEMORY: "0=1.5G"})
    finds(rig, "bad-variable", env=wired | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "0"})
    finds(rig, "unseen-gpu", env=wired | {MEMORY: "0=2G,1=4G"})
    finds(rig, "visible-devices", env=wired | {"CUDA_VISIBLE_DEVICES": "0,1"})
    finds(rig, "cleared-environment", env=wired)
    finds(rig, "no-daemon", env={"CUDA_MPS_PIPE_DIRECTORY": str(rig.dir / "typo")})
    rig.agent.stop(SIGKILL)
    finds(rig, "no-ceiling", env=wired)
    rig.signal_daemon(SIGKILL)
    eventually(lambda: rig.cuinit() == 100)
    finds(rig, "no-daemon", env=wired)


def test_a_clients_container(rig, wired):
    finds(rig, "shared-shm", env=wired, prefix=after("mount -t tmpfs tmpfs /dev/shm"))
    finds(rig, "root-client", env=wired)
    rig.agent.stop(SIGKILL)
    rig.root.chmod(0o700)
    finds(rig, "pipe-closed", env=wired, prefix=AS_NOBODY)
    script = f"mount --bind {rig.pipe()} {rig.nvml} && rm -r {rig.pipe()}"
    finds(rig, "pipe-deleted", env={"CUDA_MPS_PIPE_DIRECTORY": str(rig.nvml)}, prefix=after(script))
