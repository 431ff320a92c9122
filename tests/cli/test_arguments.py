"""A process's arguments may hold secrets, so only those who may read them get to see them."""

import json
import os
import shlex
import sys

import pytest

from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY

SECRET = "--token=hunter2"


def on_the_gpu(rig, *argv):
    """Start a process while there is no daemon, which also makes it a violation and an event."""
    rig.run()
    rig.cli("stop", "gpu0", check=True)
    process = rig.spawn(*argv)
    process.says("running")
    rig.gpu_processes(f"0 compute {process.pid} 100 5")
    rig.cli("start", "gpu0", check=True)
    rig.event("OutsideMps")
    rig.wait(until=lambda status: status["violations"] and status["other_processes"])
    return process


@pytest.fixture
def process(rig):
    return on_the_gpu(rig, "sh", "-c", "echo running; sleep 600; :", SECRET)


def command(rig, prefix=()):
    (group,) = json.loads(rig.cli("status", "--json", prefix=prefix).stdout)["groups"]
    return group["other_processes"][0]["command"]


def files_with(rig, text):
    """Search the root, and the agent's log."""
    found = []
    for path in (*rig.root.rglob("*"), rig.started[0].output_path):
        if path.is_file() and not path.name.startswith(".") and text.encode() in path.read_bytes():
            found.append(path.name)
    return found


def test_no_file_holds_arguments_and_status_reads_them(rig, process):
    assert {"status.json", "gpu0.json"} <= set(files_with(rig, f"process {process.pid} (sh,"))
    assert files_with(rig, SECRET) == []
    assert command(rig).endswith(SECRET)
    assert SECRET in rig.cli("status", "gpu0").stdout


def test_arguments_in_a_title_do_not_get_into_the_name(rig):
    (program := rig.dir / "a-program-with-a-long-name").symlink_to(sys.executable)
    script = "import time; print('running', flush=True); time.sleep(600)"
    words = shlex.join([f"{program.name} {SECRET}", str(program), "-c", script])
    on_the_gpu(rig, "bash", "-c", f"exec -a {words}")
    assert rig.status()["other_processes"][0]["command"] == program.name[:15]


@pytest.mark.confined  # before Linux 5.8, the option holds for the whole PID namespace
def test_under_hidepid_another_user_sees_only_the_name(rig, process):
    hide = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    assert command(rig, AS_NOBODY).endswith(SECRET)
    assert command(rig, ("unshare", "--mount", "sh", "-c", hide, "-", *AS_NOBODY)) == "sh"


def test_a_stranger_with_the_same_pid_is_not_shown(rig, process):
    rig.started[0].kill()
    rig.wait("unsupervised")
    status = json.loads((path := rig.root / "gpu0/status.json").read_text())
    status["other_processes"][0]["started"] -= 1
    path.write_text(json.dumps(status))
    assert command(rig) == "sh"


def test_a_command_line_that_blocks_its_reader_does_not_hang_status(rig, process):
    parts.need_root()
    os.mkfifo(fifo := rig.dir / "blocks")
    block = f'mount --bind {fifo} /proc/{process.pid}/cmdline && exec "$@"'
    assert command(rig, ("unshare", "--mount", "sh", "-c", block, "-")) == "sh"
