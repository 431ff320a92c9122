"""The rigs that run as root cannot reach the rest of the machine, and leave nothing behind."""

import contextlib
import json
import os
import sys
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM

import pytest

from tests.chaos.starvation import starve
from tests.testbed import cgroups, confinement, parts
from tests.testbed.rig import AS_NOBODY
from tests.testbed.sandbox import Sandbox
from tests.testbed.waiting import alive, eventually

PROGRAM = """
import json, os, subprocess, time
from tests.testbed import cgroups, confinement, parts
confinement.confine_this_program()
subprocess.run(["mount", "-t", "tmpfs", "x", parts.SCRATCH], check=True)
subprocess.Popen(["setsid", "sleep", "600"])
for parent in cgroups.parents():
    (parent / "left-behind").mkdir()
print(json.dumps([parts.SCRATCH, os.readlink("/proc/self/ns/pid")]), flush=True)
time.sleep(600)
"""
SUITE = """
import os, subprocess, time, pytest
from tests.testbed import parts

def test_that_never_ends():
    with pytest.raises(AssertionError, match="confined"):
        parts.require_confinement()
    subprocess.Popen(["setsid", "sleep", "600"])
    print(f'\\n["{parts.SCRATCH}", "{os.readlink("/proc/self/ns/pid")}"]', flush=True)
    time.sleep(600)
"""


def confinement_of(program, caps):
    """Check a program's namespace and caps, and return its scratch directory and cgroups."""
    program.says('"]')
    scratch, namespace = json.loads(program.output.splitlines()[-1])
    assert namespace != os.readlink("/proc/self/ns/pid")
    assert not os.path.ismount(scratch)
    own = [parent / f"confined-{Path(scratch).name}" for parent in cgroups.parents()]

    def setting(*names):
        (path,) = (each / name for each in own for name in names if (each / name).exists())
        return int(path.read_text().split()[0])

    assert setting("pids.max") == caps.pids
    assert setting("memory.max", "memory.limit_in_bytes") <= caps.memory
    assert setting("cpu.weight", "cpu.shares") in (100 * caps.weight, 1024 * caps.weight)
    if caps.cpu_share:  # Version 1 refuses a quota where a lower one holds further up.
        above = [each for cgroup in own for each in (cgroup, *cgroup.parents)]
        quotas = [int(file.read_text()) for each in above for file in each.glob("cpu.cfs_quota_us")]
        assert max(quotas or [setting("cpu.max")]) > 0
    return [Path(scratch), *own]


def existing(paths):
    return [path for path in paths if path.exists()]


@pytest.fixture
def program(sim):
    parts.need_root()
    return sim.spawn(sys.executable, "-c", PROGRAM, cwd=parts.REPO)


@pytest.mark.parametrize("signal", [SIGTERM, SIGHUP])
def test_a_confined_program_is_capped_and_a_signal_removes_all_of_it(sim, program, signal):
    paths = confinement_of(program, confinement.PROGRAM)
    assert program.stop(signal) == 128 + signal
    assert sim.processes() == []
    assert existing(paths) == []


def test_the_next_run_sweeps_up_after_a_killed_one_and_spares_a_live_one(sim, program):
    paths = confinement_of(program, confinement.PROGRAM)
    confinement.run_confined(["true"])
    assert existing(paths) == paths
    program.stop(SIGKILL)
    eventually(lambda: not sim.processes())
    eventually(lambda: confinement.run_confined(["true"]) and not existing(paths))


def test_nothing_of_the_suite_outlives_a_killed_make(sim):
    parts.need_root()
    (suite := sim.dir / "test_suite.py").write_text(SUITE)
    made = "--old-file=parts", "--old-file=.venv/installed-dev", "--old-file=.venv/installed-uv"
    variables = (
        f"BIN={Path(sys.executable).parent}",
        f"ARGS=-n 0 -s -o pythonpath={parts.REPO} {suite}",
    )
    make = sim.spawn("make", "-C", parts.REPO, *made, "test", *variables)
    paths = confinement_of(make, confinement.SUITE)
    make.stop(SIGKILL)
    eventually(lambda: not sim.processes(), sim.processes)
    assert existing(paths) == []


def test_without_root_a_suite_runs_unconfined(sim):
    prefix = AS_NOBODY if os.geteuid() == 0 else ()
    argv = sys.executable, "-m", confinement.__name__, "readlink", "/proc/self/ns/pid"
    suite = sim.spawn(*prefix, "env", "-C", parts.REPO, *argv)
    assert suite.wait(60) == 0, suite.output
    assert suite.output.strip() == os.readlink("/proc/self/ns/pid")


def test_starvation_is_refused_without_a_pid_namespace_of_its_own():
    with pytest.raises(AssertionError, match="confined"):
        starve(gpus=1, heartbeats=1)


def test_the_sandbox_does_not_trust_a_stale_pid_file(sim):
    with contextlib.closing(Sandbox()) as box:
        box.up()
        init = int((box.work / "pid/init").read_text())
        os.kill(init, SIGKILL)
        eventually(lambda: not alive(init))
        stranger = sim.spawn("sleep", 600)
        (box.work / "pid/init").write_text(f"{stranger.pid}\n")  # as if it had got that pid
        refused = box.inside("true", check=False)
        assert refused.returncode == 1
        assert "stale" in refused.stderr
    assert stranger.poll() is None
