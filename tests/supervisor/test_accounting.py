"""Who uses what, on a plain host: NVIDIA's daemon, real processes, and the NVML stand-in."""

import json
import shutil
import subprocess
from signal import SIGKILL

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mps_agent.linux.cgroups import parse_placement
from mps_agent.linux.clock import clock
from mps_agent.linux.processinfo import process_info
from mps_agent.model.gpu import Usage
from mps_agent.model.limits import Limits
from mps_agent.nvml.device import Sample
from mps_agent.supervisor.violations import LimitsAtConnect
from tests.testbed.cluster import free_port
from tests.testbed.metrics import program, scrape, values
from tests.testbed.waiting import eventually

HOSTILE = 'a"b\\\n\x1b[2J[bold red]x'


def kinds(status):
    return [violation["kind"] for violation in status["violations"]]


def test_clients_show_with_user_and_command_as_plain_text(rig):
    port = free_port()
    agent = rig.run(
        "--memory-limit=1000M", f"--metrics-port={port}", "--port-key=k", "--address=127.0.0.1"
    )
    client = rig.spawn(HOSTILE, 600, executable=shutil.which("sleep"))
    other = rig.spawn("sleep", 600)
    rig.gpu_processes(
        f"0 mps {client.pid} 500 42",
        f"0 compute {client.pid} 500 42",
        f"0 compute {other.pid} -1 -1",
    )
    status = rig.wait("ready", until=lambda s: s["clients"])
    assert (
        status["clients"][0].items()
        >= {"memory_mib": 500, "sm_percent": 42, "command": "sleep"}.items()
    )
    assert ([p["pid"] for p in status["other_processes"]], kinds(status)) == ([other.pid], [])

    table = rig.cli("status", "gpu0").stdout
    assert "[#####.....] 500/1000M" in table
    assert r'a"b\\n\x1b[2J[bold red]x 600' in table
    assert values(scrape(port), "gpu_memory_used_bytes")
    assert "user=" not in scrape(port)
    text = scrape(port, key="k")
    assert values(text, "user_memory_used_bytes", user=status["clients"][0]["user"]) == [500 << 20]
    assert values(text, "state", state="ready") == [1]
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    assert (
        "cannot listen on port"
        in rig.cli("run", f"--metrics-port={port}", "--address=127.0.0.1").stderr
    )
    assert "Traceback" not in agent.output


def test_only_a_process_that_came_while_the_daemon_was_down_is_a_violation(rig):
    before = rig.spawn("sleep", 600)
    rig.gpu_processes(f"0 compute {before.pid} 10 0")
    agent = rig.run()
    rig.wait(until=lambda status: status["other_processes"])
    (rig.bin / "nvidia-cuda-mps-server").rename(rig.bin / "away")
    rig.signal_daemon(SIGKILL)
    rig.wait("down")
    during = rig.spawn(HOSTILE, 600, executable=shutil.which("sleep"))
    rig.gpu_processes(*(f"0 compute {each.pid} 10 0" for each in (before, during)))
    rig.wait(until=kinds)
    (rig.bin / "away").rename(rig.bin / "nvidia-cuda-mps-server")
    rig.wait("ready")
    rig.heartbeats(1)
    after = rig.spawn("sleep", 600)
    rig.gpu_processes(*(f"0 compute {each.pid} 10 0" for each in (before, during, after)))
    status = rig.wait(until=lambda status: len(status["other_processes"]) == 3)
    assert [(v["kind"], v["pids"]) for v in status["violations"]] == [("outside_mps", [during.pid])]
    assert "\x1b" not in agent.output
    assert agent.output.count("OutsideMps") == 1


def test_a_foreign_server_is_a_violation_and_our_own_is_not(rig):
    (rig.dir / "nvidia-cuda-mps-server").symlink_to(shutil.which("sleep"))
    rig.program("nvidia-cuda-mps-server", f"exec {rig.dir}/nvidia-cuda-mps-server 600")
    rig.run(state="starting")
    ours = rig.wait(until=lambda status: status["servers"])["servers"][0]["pid"]
    foreign = rig.spawn(rig.dir / "nvidia-cuda-mps-server", 600)
    rig.gpu_processes(f"0 compute {ours} 30 0", f"0 compute {foreign.pid} 30 0")
    status = rig.wait(until=kinds)
    assert [(v["kind"], v["pids"]) for v in status["violations"]] == [
        ("foreign_server", [foreign.pid])
    ]
    assert status["servers"][0]["memory_mib"] == 30


@pytest.mark.parametrize(("driver", "near"), [(550, 44), (590, 54)])
def test_the_client_cap(rig, driver, near):
    (rig.nvml / "driver").write_text(str(driver))
    rig.run()
    for number in (near - 1, near):
        rig.gpu_processes(*(f"0 mps {9_000_000 + n} 10 0" for n in range(number)))
        status = rig.wait(until=lambda s, number=number: len(s["clients"]) == number)
        assert kinds(status) == (["client_cap"] if number == near else [])


@pytest.mark.parametrize("trouble", ["hang", "fail"])
def test_sick_nvml_does_not_stall_supervision(rig, trouble):
    agent = rig.run()
    (rig.nvml / f"{trouble}-processes").write_text("999")  # an unknown error
    rig.wait("ready", until=lambda status: not status["usage_known"])
    rig.replaced(rig.signal_daemon(SIGKILL))
    assert agent.stop() == 0


def test_the_exclusive_mode_is_set_restored_and_repaired(rig):
    mode = rig.nvml / "mode-0"
    mode.write_text("2")
    agent = rig.run("--compute-mode=exclusive")
    assert mode.read_text() == "3"
    assert (agent.stop(), mode.read_text()) == (0, "2")

    rig.run("--compute-mode=exclusive").stop(SIGKILL)
    rig.run("--compute-mode=exclusive").stop(SIGKILL)
    assert mode.read_text() == "3"
    rig.start("run", "--group=another")
    eventually(lambda: mode.read_text() == "2")


def test_a_mode_that_cannot_be_set_is_degraded(rig):
    (rig.nvml / "fail-mode").write_text("4")
    rig.start("run", "--no-start-server", "--compute-mode=exclusive")
    assert "CAP_SYS_ADMIN" in rig.wait("degraded", reason="compute mode")["cure"]


def test_the_node_service_shows_each_group_apart(rig):
    rig.run()
    for name, content in (("corrupt", "{"), ("newer", json.dumps({"version": 2}))):
        (rig.root / name).mkdir()
        (rig.root / name / "status.json").write_text(content)
    port = free_port()
    rig.start("node", f"--port={port}", "--address=127.0.0.1").says("not sweeping")
    text = scrape(port)
    assert values(text, "state", state="ready") == [0, 1, 0]
    assert values(text, "state", state="unsupervised") == [1, 0, 1]


@given(
    st.lists(st.binary() | st.sampled_from([b"/pod", b"-pod", b"a" * 32, b"/", b"f" * 64, b"\n"]))
)
def test_any_cgroup_file_is_a_placement_or_none(pieces):
    found = parse_placement(b"".join(pieces).decode(errors="replace"))
    assert found is None or set(found.pod_uid + (found.container_id or "")) <= set(
        "0123456789abcdef-"
    )


def test_a_process_that_starts_just_after_an_outage_is_no_violation():
    """The kernel rounds a start time down, to a tick that can lie inside the outage."""
    at_connect = LimitsAtConnect()
    at_connect.note_sample(Sample(Usage()), [], clock())
    for _ in range(5):
        at_connect.note_daemon(False, None, None, clock())
        at_connect.note_daemon(True, Limits(), "a probe", clock())
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as late:
            sample = Sample(Usage(others={late.pid: 10}), {late.pid: process_info(late.pid, None)})
        at_connect.note_sample(sample, [], clock())
        assert at_connect.missed_the_daemon == {late.pid: False}
