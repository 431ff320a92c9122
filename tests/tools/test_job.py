"""`mps-agent run -- COMMAND`, with NVIDIA's daemon and libcuda."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY, MPS_AGENT, uuid
from tests.testbed.waiting import eventually

# Any job removes what its user's killed agents have left.
pytestmark = pytest.mark.xdist_group("own-agent")
RUN = "run", "--no-start-server"
HOLD = "sh", "-c", "env; echo RUNS=$$; exec cat"


def variables(text):
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


def hold(rig, *words, **options):
    return rig.start(*RUN, *words, "--", *HOLD, stdin=subprocess.PIPE, **options)


def started(job):
    job.says("RUNS=")
    return variables(job.output)


def nothing_is_left(rig, env):
    eventually(lambda: not rig.processes(), rig.processes)
    return not Path(env["MPS_AGENT_ROOT"]).exists()


def test_an_ordinary_user_gets_a_private_daemon_and_the_commands_status(rig):
    parts.need_root()
    rig.gpus(2)
    script = f"env; echo CUDA=$({parts.cuinit()}) MODE=$(stat -c%a $MPS_AGENT_ROOT); exit 7"
    words = *RUN, "--memory-limit=25%", "--", "sh", "-c", script
    result = rig.cli(*words, env={"CUDA_VISIBLE_DEVICES": "1"}, prefix=AS_NOBODY)
    env = variables(result.stdout)
    assert (result.returncode, env["CUDA"]) == (7, "805 MODE=700"), result.stderr
    assert (env["CUDA_VISIBLE_DEVICES"], env["GPU_SHARE_MIB"]) == (uuid(1), "3840")
    assert nothing_is_left(rig, env)


def test_a_simulated_client_is_limited_and_nothing_else_is_printed(sim):
    words = "run", "--memory-limit=1G", "--", "sh", "-c"
    result = sim.cli(*words, "echo $GPU_SHARE_FRACTION; cat", input="piped")
    assert (result.returncode, result.stdout, result.stderr) == (0, "0.0333\npiped", "")
    client = f"{MPS_AGENT} simulate-client job --allocate 2G"
    assert "at the limit of 1024 MiB" in sim.cli(*words, client).stderr
    eventually(lambda: not sim.processes(), sim.processes)


def test_ranks_share_one_daemon_for_each_gpu_until_the_last_has_ended(rig):
    rig.gpus(2)
    ranks = [hold(rig, f"--gpu={n // 3}", f"--memory-limit={n + 1}G") for n in range(4)]
    envs = list(map(started, ranks))
    assert [int(env["RUNS"]) for env in envs] == [rank.pid for rank in ranks]
    assert [env["GPU_SHARE_MIB"] for env in envs] == ["1024", "2048", "3072", "4096"]
    assert len({env["CUDA_MPS_PIPE_DIRECTORY"] for env in envs}) == len(rig.daemons()) == 2
    for n in (0, 1, 3):
        ranks[n].kill()
    eventually(lambda: not Path(envs[3]["MPS_AGENT_ROOT"]).exists())
    (daemon,) = rig.daemons()
    rig.spawn("kill", "-9", daemon)
    eventually(lambda: rig.daemons() not in ([], [daemon]))  # it is supervised
    ranks[2].stdin.close()
    assert nothing_is_left(rig, envs[2])


def test_the_hosts_agent_is_used_where_it_serves_the_gpu(rig):
    rig.run()
    env = started(hold(rig, "--memory-limit=10G"))
    assert env["CUDA_MPS_PIPE_DIRECTORY"] == str(rig.pipe())
    assert rig.daemons() == [rig.status()["daemon_pid"]]
    assert "no room" in rig.cli(*RUN, "--memory-limit=10G", "--", "true").stderr
    refused = rig.cli(*RUN, "--compute-mode=exclusive", "--", "true")
    assert refused.returncode == 1
    assert "compute_mode = keep" in refused.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_to_all_of_a_jobs_processes_leaves_it_the_daemon_while_it_saves(rig, number):
    script = "trap 'echo saving' TERM USR1 HUP; env; echo RUNS=$$; until read x; do :; done; "
    job = rig.start(*RUN, "--", "sh", "-c", f"{script}{parts.cuinit()}", stdin=subprocess.PIPE)
    env, before = started(job), rig.daemons()
    rig.signal_all(number)
    job.says("saving")
    assert (
        rig.cli(
            "ctl", "job", "get_server_list", env={"MPS_AGENT_ROOT": env["MPS_AGENT_ROOT"]}
        ).returncode
        == 0
    )
    assert rig.daemons() == before
    job.communicate(b"\n", timeout=30)
    assert job.output.endswith("805\n") and nothing_is_left(rig, env)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_command_itself(rig, number):
    env = started(job := hold(rig))
    assert job.stop(number) == -number
    assert nothing_is_left(rig, env)


def test_a_parent_that_ignores_sigchld_changes_nothing(rig):
    script = f'env --ignore-signal=CHLD {MPS_AGENT} run --no-start-server -- sh -c "env; exit 7"'
    result = rig.cli("-c", script, program=["sh"])
    assert result.returncode == 7 and nothing_is_left(rig, variables(result.stdout))


def test_a_command_that_closes_its_descriptors_keeps_its_daemon(rig):
    rig.gpus(2)
    code = "import os; os.closerange(3, 999); os.system('env; echo RUNS=1'); input()"
    job = rig.start(*RUN, "--gpu=0", "--", sys.executable, "-c", code, stdin=subprocess.PIPE)
    env = started(job)
    other = variables(rig.cli(*RUN, "--gpu=1", "--", "env").stdout)
    eventually(lambda: not Path(other["MPS_AGENT_ROOT"]).exists())  # as long as ours would take
    assert len(rig.daemons()) == 1
    job.kill()
    assert nothing_is_left(rig, env)


def test_what_a_killed_agent_left_goes_with_the_next_job(rig):
    rig.gpus(2)
    env = started(hold(rig, "--gpu=0"))
    rig.signal_all(signal.SIGSTOP)  # or the agent would see the job end, and clean up
    rig.signal_all(signal.SIGKILL)
    assert not nothing_is_left(rig, env)
    rig.cli(*RUN, "--gpu=1", "--", "true", check=True)
    assert nothing_is_left(rig, env)


def test_a_link_in_the_place_of_its_directory_is_refused(rig):
    env = variables(rig.cli(*RUN, "--", "env").stdout)
    assert nothing_is_left(rig, env)
    (root := Path(env["MPS_AGENT_ROOT"])).symlink_to(rig.bin)
    before = set(rig.bin.iterdir())
    result = rig.cli(*RUN, "--", "true")
    root.unlink()
    assert "is not a directory of yours" in result.stderr
    assert set(rig.bin.iterdir()) == before


def test_with_a_read_only_tmp_it_uses_tmpdir(rig):
    parts.need_root()
    script = 'mount -t tmpfs x /mnt && mount --rbind -o ro /tmp /tmp && exec "$@"'
    prefix = "unshare", "--mount", "sh", "-c", script, "-"
    result = rig.cli(*RUN, "--", "env", prefix=prefix, env={"TMPDIR": "/mnt"})
    assert variables(result.stdout)["MPS_AGENT_ROOT"].startswith("/mnt/mps-agent-"), result.stderr
    eventually(lambda: not rig.processes(), rig.processes)


@pytest.mark.parametrize("second", [{}, {"SLURM_JOB_ID": "2"}], ids=["one daemon", "two daemons"])
def test_overlapping_exclusive_jobs_leave_the_mode_as_it_was(rig, second):
    parts.need_root()
    mode = rig.nvml / "mode-0"
    envs = [started(one := hold(rig, "--compute-mode=exclusive"))]
    envs.append(started(two := hold(rig, "--compute-mode=exclusive", env=second)))
    one.kill()
    eventually(lambda: len(rig.daemons()) == 1 and len(rig.processes()) == 3)
    eventually(lambda: mode.read_text().strip() == "3")
    two.kill()
    assert all(nothing_is_left(rig, env) for env in envs) and mode.read_text().strip() == "0"


@pytest.mark.parametrize(
    ("words", "visible", "gpu"),
    [(["--gpu=0"], "2,3", 2), ([], uuid(1), 1), ([f"--gpu={uuid(3)}"], "2,3", 3)],
)
def test_gpus_are_counted_as_cuda_counts_them(rig, words, visible, gpu):
    rig.gpus(4)
    env = variables(
        rig.cli(*RUN, *words, "--", "env", env={"CUDA_VISIBLE_DEVICES": visible}).stdout
    )
    assert env["CUDA_VISIBLE_DEVICES"] == uuid(gpu) and nothing_is_left(rig, env)


@pytest.mark.parametrize(
    ("words", "visible", "status", "cause"),
    [
        ((*RUN, "--", "echo", "ran"), None, 2, "there are 2 GPUs"),
        ((*RUN, "--", "echo", "ran"), "0,1", 2, "there are 2 GPUs"),
        ((*RUN, "--", "echo", "ran"), "", 2, "CUDA_VISIBLE_DEVICES"),
        ((*RUN, "--", "echo", "ran"), "5", 2, "no GPU among CUDA_VISIBLE_DEVICES=5"),
        ((*RUN, f"--gpu={uuid(0)}", "--", "echo", "ran"), "1", 2, "among CUDA_VISIBLE_DEVICES=1"),
        ((*RUN, "--memory-limit=99G", "--", "echo", "ran"), "0", 2, "more than the GPU's"),
        ((*RUN, "--", "no-such-program"), "0", 127, "cannot run no-such-program"),
        ((*RUN, "gpu0"), "0", 2, "Put `--` before"),
        ((*RUN, "--"), "0", 2, "no command after `--`"),
        (("run", "--", "echo", "ran"), "0", 1, "MPS server fails"),  # it finds no GPU here
    ],
)
def test_the_command_does_not_run_without_its_daemon(rig, words, visible, status, cause):
    rig.gpus(2)
    result = rig.cli(*words, env={} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert cause in result.stderr
    eventually(lambda: not rig.processes(), rig.processes)


def test_an_agent_that_cannot_start_says_why(rig):
    (rig.bin / "nvidia-cuda-mps-control").unlink()
    result = rig.cli(*RUN, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "nvidia-cuda-mps-control was not found" in result.stderr
