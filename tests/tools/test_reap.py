"""`reap`, after agents that were really killed."""

import shutil
from signal import SIGKILL, SIGSTOP

from tests.testbed import parts
from tests.testbed.waiting import alive, eventually


def test_it_takes_only_what_dead_agents_left(real):
    real.gpus(3)
    real.stuck_server()
    dead = real.run("--gpu=0,1", "--compute-mode=exclusive", state="starting")
    doomed = []
    for group in ("gpu0", "gpu1"):
        status = real.wait(group=group, until=lambda status: status["servers"])
        doomed += [status["daemon_pid"], status["servers"][0]["pid"]]
        eventually((real.nvml / f"mode-{group[-1]}").exists)
    hung = real.start("run", "--gpu=2", "--no-start-server")
    supervised = real.wait("ready", "gpu2")["daemon_pid"]
    hung.send_signal(SIGSTOP)
    elsewhere = {"CUDA_MPS_PIPE_DIRECTORY": str(real.root / "theirs/pipe")}
    (real.root / "theirs").mkdir()
    stranger = real.spawn(*real.control_program, "-f", env=elsewhere)
    stranger.says("To connect")
    dead.stop(SIGKILL)
    shutil.rmtree(real.root / "gpu1")

    files = sorted(real.root.rglob("*"))
    plan = real.cli("reap", "--dry-run", check=True).stdout
    assert all(str(pid) in plan and alive(pid) for pid in doomed), (plan, doomed)
    assert (plan.count("would restore"), sorted(real.root.rglob("*"))) == (2, files)

    real.cli("reap", check=True)
    assert [pid for pid in doomed if alive(pid)] == []
    assert (alive(supervised), stranger.poll()) == (True, None)
    assert [(real.nvml / f"mode-{index}").read_text() for index in range(2)] == ["0", "0"]
    assert sorted(path.name for path in real.root.glob("[!.]*")) == ["gpu2", "theirs"]


def test_clients_are_cut_off_only_by_force(rig):
    agent = rig.run("--compute-mode=exclusive")
    daemon = rig.status()["daemon_pid"]
    agent.stop(SIGKILL)
    rig.gpu_processes(f"0 mps {(client := rig.spawn('sleep', 600)).pid} 100 0")
    result = rig.cli("reap")
    assert result.returncode == 1
    assert f"pid {client.pid}" in result.stdout
    assert (alive(daemon), (rig.nvml / "mode-0").read_text()) == (True, "3")
    assert (rig.cli("reap", "--force").returncode, alive(daemon)) == (0, False)
    assert rig.cli("reap").stdout == "Nothing to reap.\n"


def test_a_directory_that_a_container_has_mounted_stays(rig):
    parts.need_root()
    rig.run().stop()
    script = f"mount --bind {rig.pipe()} {rig.bin} && echo mounted && exec sleep 600"
    container = rig.spawn("unshare", "--mount", "sh", "-c", script)
    container.says("mounted")
    assert "has mounted" in rig.cli("reap").stdout
    assert rig.pipe().exists() is True
    container.stop()
    assert (rig.cli("reap", "--keep-directories").returncode, rig.pipe().exists()) == (0, True)
    assert (rig.cli("reap").returncode, rig.pipe().exists()) == (0, False)


def test_a_status_of_a_newer_format_costs_neither_clients_nor_the_directory(rig):
    agent = rig.run()
    daemon = rig.heartbeats(1)["daemon_pid"]
    agent.stop(SIGKILL)
    (rig.root / "gpu0/status.json").write_text('{"version": 2}')
    rig.gpu_processes(f"0 mps {rig.spawn('sleep', 600).pid} 100 0")
    assert "still serving 1 client" in rig.cli("reap").stdout
    assert alive(daemon) is True
    rig.gpu_processes()
    assert "has format 2" in rig.cli("reap").stdout
    assert rig.pipe().exists() is True
