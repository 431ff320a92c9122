"""`mps-agent run -- COMMAND`, with NVIDIA's daemon and libcuda."""

import re
import signal
from pathlib import Path

import pytest

from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY, MPS_AGENT, uuid
from tests.testbed.waiting import eventually

RUN = "run", "--no-start-server"


def variables(text):
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


def test_an_ordinary_user_gets_a_private_daemon_and_the_commands_status(rig):
    parts.need_root()
    rig.gpus(2)
    script = f"env; echo CUDA=$({parts.cuinit()}) MODE=$(stat -c%a $MPS_AGENT_ROOT); exit 7"
    words = *RUN, "--memory-limit=25%", "--", "sh", "-c", script
    result = rig.cli(*words, env={"CUDA_VISIBLE_DEVICES": "1"}, prefix=AS_NOBODY)
    env = variables(result.stdout)
    assert (result.returncode, env["CUDA"]) == (7, "805 MODE=700"), result.stderr
    assert (env["CUDA_VISIBLE_DEVICES"], env["GPU_SHARE_MIB"]) == (uuid(1), "3840")
    assert (rig.processes(), Path(env["MPS_AGENT_ROOT"]).exists()) == ([], False)


def test_a_simulated_client_is_limited_and_nothing_else_is_printed(sim):
    words = "run", "--memory-limit=1G", "--", "sh", "-c"
    result = sim.cli(*words, "echo $GPU_SHARE_FRACTION; cat", input="piped")
    assert (result.returncode, result.stdout, result.stderr) == (0, "0.0333\npiped", "")
    client = f"{MPS_AGENT} simulate-client job --allocate 2G"
    assert "at the limit of 1024 MiB" in sim.cli(*words, client).stderr


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 3), (signal.SIGUSR1, 138), (signal.SIGKILL, -9)]
)
def test_signals_reach_the_command_and_no_daemon_is_left(rig, number, status):
    script = "trap 'ls $CUDA_MPS_PIPE_DIRECTORY/../mps; exit 3' TERM; echo ROOT=$MPS_AGENT_ROOT; "
    script += "while [ -e $MPS_AGENT_ROOT ]; do sleep 0.05; done"
    job = rig.start(*RUN, "--", "sh", "-c", script)
    job.says("ROOT=")
    assert job.stop(number) == status
    assert ("control_lock" in job.output) == (number == signal.SIGTERM)
    eventually(lambda: not rig.processes(), rig.processes)
    assert not Path(variables(job.output)["ROOT"]).exists()


@pytest.mark.parametrize(
    ("words", "visible", "status", "cause"),
    [
        ((*RUN, "--", "echo", "ran"), None, 2, "there are 2 GPUs"),
        ((*RUN, "--", "echo", "ran"), "0,1", 2, "there are 2 GPUs"),
        ((*RUN, "--", "echo", "ran"), "", 2, "CUDA_VISIBLE_DEVICES"),
        ((*RUN, "--", "echo", "ran"), "5", 2, "no GPU 5"),
        ((*RUN, "--memory-limit=99G", "--", "echo", "ran"), "0", 2, "more than the GPU's"),
        ((*RUN, "--", "no-such-program"), "0", 127, "cannot run no-such-program"),
        ((*RUN, "gpu0"), "0", 2, "Put `--` before"),
        (("run", "--", "echo", "ran"), "0", 1, "MPS server fails"),  # it finds no GPU here
    ],
)
def test_the_command_does_not_run_without_its_daemon(rig, words, visible, status, cause):
    rig.gpus(2)
    result = rig.cli(*words, env={} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert cause in result.stderr
    assert rig.processes() == []
