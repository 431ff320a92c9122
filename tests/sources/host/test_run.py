"""`run`, `status` and `restart` on NVIDIA's real daemon, with the NVML stand-in."""

import json
import stat
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from mps_agent.mps import log
from tests.testbed import parts
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually

LIMITS = "--memory-limit", "1.5G", "--thread-percentage", "30"


def test_each_gpu_gets_a_daemon_with_its_limits(real):
    real.gpus("15360 7 0 Tesla T4", "81920 9 0 H100")
    real.run("--memory-limit", "5%", env={"MPS_AGENT_THREAD_PERCENTAGE": "30", "SECRET": "x"})
    real.wait("ready", "gpu1")
    assert (real.defaults("gpu0"), real.defaults("gpu1")) == (["768M", "30.0"], ["4G", "30.0"])

    result = real.cli("status", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["version"]) == (0, 1)
    second = report["groups"][1]
    assert second["limits"] == {"memory_mib": 4096, "thread_percentage": 30}
    assert second["gpu"].items() >= {"uuid": uuid(1), "name": "H100", "memory_mib": 81920}.items()
    env = psutil.Process(second["daemon_pid"]).environ()
    assert env["CUDA_VISIBLE_DEVICES"] == uuid(1)
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=4096M"
    assert "SECRET" not in env


def test_files_have_their_modes_whatever_the_umask(rig):
    rig.run(umask=0)
    eventually((rig.root / "gpu0/agent.sock").exists)
    modes = {"": 0o755, "pipe": 0o755, "agent.sock": 0o600, "status.json": 0o644}
    assert {n: stat.S_IMODE((rig.root / "gpu0" / n).stat().st_mode) for n in modes} == modes


def test_a_flag_beats_a_variable_and_a_gpu_can_be_named(rig):
    rig.gpus(2)
    words = "--gpu", uuid(1).upper(), "--group", "serve", "--no-start-server", *LIMITS
    rig.start("run", *words, env={"MPS_AGENT_MEMORY_LIMIT": "1G"})
    assert rig.wait("ready", "serve")["limits"]["memory_mib"] == 1536
    assert [path.name for path in rig.root.iterdir()] == ["serve"]


def test_real_cuinit_reaches_the_daemon(real):
    parts.need_root()
    agent = real.run()
    assert (real.cuinit(), real.cuinit(uid=1000)) == (805, 805)
    agent.stop()
    assert real.cuinit() == 100


def test_drift_is_repaired(real):
    agent = real.run(*LIMITS)
    real.control(
        "set_default_device_pinned_mem_limit 0 0M", "set_default_active_thread_percentage 9"
    )
    agent.says("had drifted to no memory limit and 9% of threads")
    assert (real.defaults(), real.status()["restarts"]) == (["1G", "30.0"], 0)


def test_a_limit_that_nobody_wants_is_lifted(real):
    real.run()
    real.control("set_default_device_pinned_mem_limit 0 5M")
    eventually(lambda: real.defaults() == ["15G", "100.0"])
    assert real.wait("ready")["limits"] == {"memory_mib": None, "thread_percentage": None}


def test_a_gpu_that_cannot_serve_is_known_up_front(real):
    real.run(*LIMITS, state="degraded")
    status = real.wait("degraded", reason="no CUDA-capable device is detected")
    assert real.heartbeats(2)["daemon_pid"] == status["daemon_pid"]
    result = real.cli("status")
    assert result.returncode == 1
    assert "gpu0: the MPS server fails: no CUDA-capable device" in result.stdout


def test_a_server_stuck_in_initializing_is_degraded(real):
    real.stuck_server()
    real.run(state="starting")
    assert real.wait("degraded", reason="stuck in INITIALIZING")["restarts"] == 0


@pytest.mark.parametrize(
    ("driver", "words", "expected"),
    [
        ("535", [], False),
        ("550", [], False),
        ("555", [], True),
        ("555", ["--no-multi-user"], False),
    ],
)
def test_multi_user_mode_where_the_binary_has_it(make_rig, driver, words, expected):
    parts.need_root()
    rig = make_rig(driver)
    rig.run(*words)
    status = rig.status()
    assert status["multi_user"] is expected
    assert ("-multiuser-server" in psutil.Process(status["daemon_pid"]).cmdline()) is expected


def test_the_log_is_capped_and_keeps_its_real_events(rig):
    rig.run()
    path = rig.root / "gpu0/log/control.log"
    rig.control("remember-me")
    with path.open("a") as file:
        file.write("[2026-01-02 03:04:05.678 Control  1] NEW UI\n" * (log.MAX_BYTES // 40))
    older = path.with_name("control.log.1")
    eventually(older.exists)
    assert "remember-me" in older.read_text()
    assert "NEW UI" not in older.read_text()
    rig.control("afterwards")
    eventually(lambda: "afterwards" in path.read_text())
    assert path.stat().st_size < 20_000


def test_status_outlives_a_hung_and_a_dead_agent(rig):
    agent = rig.run()
    agent.send_signal(SIGSTOP)
    rig.wait("unsupervised", reason="heartbeat is stale")
    assert "does not answer" in rig.cli("restart", "gpu0").stderr
    agent.stop(SIGKILL)
    result = rig.cli("status", "gpu0")
    assert result.returncode == 1
    assert "no agent holds" in result.stdout
    assert "no agent supervises" in rig.cli("restart", "gpu0").stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "corrupt"),
        ('{"version": 2}', "newer"),
        ("[" * 10**5, "corrupt"),
        (" " * 2**21, "larger"),
    ],
    ids=["cut", "newer", "deep", "huge"],
)
def test_a_bad_status_file_spoils_only_its_own_row(rig, content, cause):
    rig.run()
    (rig.root / "other").mkdir()
    (rig.root / "other/status.json").write_text(content)
    good, bad = json.loads(rig.cli("status", "--json").stdout)["groups"]
    assert good["state"] == "ready"
    assert bad["state"] == "unsupervised"
    assert cause in bad["reason"]


def test_status_shows_markup_and_escapes_as_text(rig):
    rig.gpus("15360 7 0 [red]T4\x1b[2J")
    rig.run()
    assert r"[red]T4\x1b[2J" in rig.cli("status").stdout


def test_status_without_groups(rig):
    result = rig.cli("status", "--json")
    assert (result.returncode, json.loads(result.stdout)["groups"]) == (1, [])
    result = rig.cli("status", "gpu7")
    assert result.returncode == 2
    assert "no group gpu7" in result.stderr


@pytest.mark.parametrize("hung", [False, True])
def test_restart_returns_with_limits_back(real, hung):
    real.run(*LIMITS)
    old = real.signal_daemon(SIGSTOP if hung else 0)
    assert real.cli("restart", "gpu0").returncode == 0
    status = real.status()
    assert status["daemon_pid"] != old["daemon_pid"]
    assert (status["limits"], status["restart_causes"]) == (old["limits"], {"requested": 1})
    assert not psutil.pid_exists(old["daemon_pid"])


def test_restart_fails_when_no_daemon_comes_back(rig):
    rig.run()
    rig.program("nvidia-cuda-mps-control", "echo broken; exit 3")
    result = rig.cli("restart", "gpu0")
    assert result.returncode == 1
    assert "gpu0 is down: the daemon exited with status 3: broken" in result.stderr


def test_metrics_are_served_on_both_address_families(rig):
    parts.need_root()
    script = 'ip link set lo up && exec "$@"'
    agent = rig.run("--metrics-port=9450", prefix=("unshare", "--net", "sh", "-c", script, "-"))
    for host in ("127.0.0.1", "[::1]"):
        fetch = "curl", "-sg", "--noproxy", "*", "--retry-connrefused", "--retry", "9"
        inside = "nsenter", f"--target={agent.pid}", "--net"
        reply = rig.cli(f"http://{host}:9450/", prefix=inside, program=fetch).stdout
        assert 'mps_agent_takes_work{group="gpu0"} 1.0' in reply
