"""Our own files: of a newer format, malformed, or written under another clock."""

import contextlib
import json
import os
from datetime import UTC, datetime, timedelta
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from mps_agent.linux.files import LiveFile
from mps_agent.model.gpu import Binding
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GateState, GroupStatus, State
from mps_agent.rundir.directory import GroupDirectory
from mps_agent.rundir.gate import read_ceiling
from mps_agent.rundir.status import read_status
from tests.testbed.rig import uuid
from tests.testbed.waiting import alive, eventually

LIMIT = "--memory-limit=900M"
DEEP = '{"unknown": ' + "[" * 3000


def rewrite(path, **changes):
    """Replace a file by a changed copy, as a live agent would. The result must be closed."""
    file = LiveFile(path)
    file.write(json.dumps(json.loads(path.read_text()) | changes).encode())
    return contextlib.closing(file)


def paused_agent(rig):
    agent = rig.run(LIMIT)
    eventually(lambda: read_ceiling(rig.pipe()).open)
    agent.send_signal(SIGSTOP)
    eventually(lambda: psutil.Process(agent.pid).status() == "stopped")
    return agent


@pytest.mark.parametrize(
    "content", ["newer", "{", DEEP, "[]", "\0" * 99], ids=lambda c: repr(c[:5])
)
def test_a_file_that_cannot_be_read_is_named_not_obeyed_and_kept(rig, content):
    agent = rig.run(LIMIT)
    rig.cli("limits", "gpu0", "--memory-limit=100M", check=True)
    daemon = rig.heartbeats(1)["daemon_pid"]
    agent.stop(SIGKILL)
    written = {}
    for name in ("orders.json", "processes.json", "gpu.json", "status.json", "pipe/ceiling.json"):
        path = rig.root / "gpu0" / name
        newer = json.dumps(json.loads(path.read_text()) | {"version": 2})
        written[path] = newer if content == "newer" else content
        path.write_text(written[path])
    assert "gpu0/status.json" in rig.cli("status").stdout
    assert "pipe/ceiling.json" in rig.gate(100, 10)

    agent = rig.run(LIMIT)
    assert (rig.defaults(), rig.status()["daemon_pid"]) == (["900M", "100.0"], daemon)
    rig.cli("limits", "gpu0", "--memory-limit=200M", check=True)
    for path in list(written)[:3]:
        agent.says(str(path))
        assert path.with_name(f"{path.name}.unread.1").read_text() == written[path]
    assert "internal error" not in agent.output


@pytest.mark.parametrize(("key", "value"), [("memory_mib", 0), ("thread_percentage", 101)])
def test_an_override_that_would_erase_a_limit_is_not_obeyed(rig, key, value):
    rig.pipe().mkdir(parents=True)
    configured = {"memory_mib": 900, "thread_percentage": 30}
    override = {"gpu": uuid(0), key: {"value": value, "configured": configured[key]}}
    (rig.root / "gpu0/orders.json").write_text(json.dumps(override))
    rig.run(LIMIT, "--thread-percentage=30").says("orders.json is corrupt")
    assert rig.defaults() == ["900M", "30.0"]


def test_a_corrupt_compute_mode_record_is_named(rig):
    rig.run("--compute-mode=exclusive").stop(SIGKILL)
    (rig.root / ".compute-mode" / uuid(0)).write_text("1000\n")
    assert f"{uuid(0)} is corrupt" in rig.cli("reap", check=True).stderr
    assert (rig.nvml / "mode-0").read_text() == "0"


def test_a_number_too_large_for_arithmetic_spoils_only_its_own_row(rig):
    paused_agent(rig)
    with rewrite(rig.root / "gpu0/status.json", clients=[{"pid": 1, "memory_mib": 10**400}]):
        assert "status.json is corrupt" in rig.cli("status", "gpu0").stdout


@pytest.mark.parametrize("step", [3600, -3600])
@pytest.mark.parametrize("hung", [False, True])
def test_a_step_of_the_clock_does_not_change_who_is_alive(rig, step, hung):
    """The files are what an agent would have left just before the clock stepped."""
    paused_agent(rig)
    beat = {
        "updated_at": (datetime.now(UTC) - timedelta(seconds=step)).isoformat(),
        "updated_monotonic": rig.status()["updated_monotonic"] - (60 if hung else 0),
    }
    with (
        rewrite(rig.root / "gpu0/status.json", **beat),
        rewrite(rig.pipe() / "ceiling.json", **beat),
    ):
        assert rig.status()["state"] == ("unsupervised" if hung else "ready")
        assert bool(rig.gate(100, 10)) == hung


def test_the_gate_is_closed_while_nothing_listens_on_the_socket(rig):
    paused_agent(rig)
    assert rig.gate(100, 10) == ""
    daemon = rig.signal_daemon(SIGKILL)["daemon_pid"]
    eventually(lambda: not alive(daemon))
    assert (rig.pipe() / "control").exists()
    assert "no daemon listens" in rig.gate(100, 10)


def test_the_gate_has_closed_by_the_time_that_status_says_so(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setattr("mps_agent.rundir.lock.check_location", lambda paths: None)
    paths = GroupPaths(tmp_path, "gpu0")
    directory = GroupDirectory(paths, Binding(uuid="GPU-1"), None)
    directory.take()
    directory.publish(GroupStatus(name="gpu0", state=State.READY), GateState.OPEN)
    seen = []

    def replace_and_look(draft, path, replace=os.replace):
        replace(draft, path)
        seen.append((read_status(paths).state, json.loads(paths.ceiling.read_text())["open"]))

    monkeypatch.setattr(os, "replace", replace_and_look)
    directory.publish(GroupStatus(name="gpu0", state=State.DEGRADED), GateState.CLOSED)
    directory.withdraw()
    directory.release()
    assert seen == [(State.READY, False), (State.DEGRADED, False)]
