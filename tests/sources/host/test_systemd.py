"""The unit under a real systemd, in a sandbox, with NVIDIA's real daemon."""

import contextlib
import json
import subprocess
import time

import pytest

from mps_agent import __version__
from tests.testbed import parts, release
from tests.testbed.rig import MPS_AGENT, OPEN_THE_CHECKOUT, Rig
from tests.testbed.sandbox import TESTBED, Sandbox
from tests.testbed.waiting import eventually

pytestmark = pytest.mark.xdist_group("systemd")
ROOT = "/run/mps-agent"


class Machine:
    def __init__(self, box, rig):
        self.box, self.rig = box, rig
        self._since = ()

    def forget_journal(self):
        """Go by time: with a filter, --after-cursor would skip the first line that passes it."""
        self._since = (f"--since=@{time.time():.6f}",)

    def journal(self, *options):
        return self.out("journalctl", "-u", "mps-agent", *self._since, *options)

    def run(self, *argv, **options):
        return self.box.inside(TESTBED / "systemd.sh", "exec", *argv, **options)

    def out(self, *argv):
        return self.run(*argv, check=False).stdout.strip()

    def unit(self, name):
        return self.out("systemctl", "show", "mps-agent", "--value", f"--property={name}")

    def configure(self, text):
        self.run("tee", "/etc/mps-agent/config.toml", stdin=f"start_server = false\n{text}")

    @contextlib.contextmanager
    def drop_in(self, *lines):
        path = self.box.work / "units/mps-agent.service.d/zz.conf"
        path.write_text("\n".join(["[Service]", *lines, ""]))
        self.run("systemctl", "daemon-reload")
        try:
            yield
        finally:
            path.unlink()
            self.run("systemctl", "daemon-reload")

    def group(self):
        return json.loads(self.out(MPS_AGENT, "status", "--json"))["groups"][0]

    def wait(self, condition):
        return eventually(condition, self.journal, 60, 0.2)

    def daemons(self):
        return self.out("pgrep", "-r", "R,S,T,D", "nvidia-cuda-mps").split()

    def new_agent(self, old):
        self.wait(
            lambda: self.unit("MainPID") not in (old, "0") and self.unit("SubState") == "running"
        )


@pytest.fixture(scope="module")
def machine():
    with (
        contextlib.closing(Rig("550")) as rig,
        contextlib.closing(Sandbox("systemctl", "systemd-analyze")) as box,
    ):
        # All that is added to the unit: where this driver is, and less patience.
        (units := box.work / "units/mps-agent.service.d").mkdir(parents=True)
        names = "PATH", "LD_LIBRARY_PATH", "NVML_STAND_IN"
        settings = [f"Environment={name}={rig.env[name]}" for name in names]
        (units / "test.conf").write_text("\n".join(["[Service]", *settings, "WatchdogSec=8\n"]))
        (units.parent / "mps-agent.service").write_text(rig.cli("template", "unit").stdout)
        box.up()
        box.inside("sh", "-c", OPEN_THE_CHECKOUT)  # since clients and their servers are not root
        box.inside(TESTBED / "systemd.sh", "up")
        machine = Machine(box, rig)
        machine.run("mkdir", "-p", "/etc/mps-agent")
        yield machine


@pytest.fixture
def host(machine):
    """The unit is stopped, and has left nothing."""
    machine.configure('memory_limit = "1G"')
    machine.forget_journal()
    yield machine
    machine.run("systemctl", "stop", "mps-agent")
    machine.run("rm", "-rf", ROOT)


@pytest.fixture
def first(host):
    """The group, as it is when `systemctl start` returns."""
    host.run("systemctl", "start", "mps-agent")
    return host.group()


def test_the_unit_verifies(rig, tmp_path):
    parts.need_programs("systemd-analyze")
    (unit := tmp_path / "mps-agent.service").write_text(rig.cli("template", "unit").stdout)
    argv = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_start_returns_with_limits_in_force_and_the_journal_files_a_warning_as_one(host, first):
    assert first["state"] == "ready"
    assert first["limits"]["memory_mib"] == 1024
    assert host.unit("StatusText") == "1 ready, 0 clients"
    library = f"LD_LIBRARY_PATH={host.rig.nvidia}/lib"
    client = "env", library, MPS_AGENT, "exec", "gpu0", "--", parts.cuinit(), "1000"
    assert host.out(*client) == "805"
    # The server got as far as the driver, as that user and inside the unit's confinement.
    host.wait(lambda: "no CUDA-capable device" in host.group()["reason"])
    warnings = host.wait(lambda: host.journal("-p", "warning", "--grep=no CUDA-capable", "-q"))
    assert "<4>" not in warnings
    assert "supervising" not in host.journal("-p", "warning")


def test_a_job_keeps_its_own_daemon_while_its_unit_stops(host):
    rig, said = host.rig, "/run/job-said"
    probe = f"{MPS_AGENT} ctl job get_server_list && echo $MPS_AGENT_ROOT >{said}"
    # systemd also signals a process that starts while it goes through the unit.
    script = f"trap 'trap \"\" TERM; {probe}; exit' TERM; touch {said}; while :; do sleep 0.1; done"
    (rig.dir / "job").write_text(script)
    env = [
        f"--setenv={name}={rig.env[name]}" for name in ("PATH", "LD_LIBRARY_PATH", "NVML_STAND_IN")
    ]
    words = MPS_AGENT, "run", "--root=/none", "--no-start-server", "--", "sh", rig.dir / "job"
    before = host.daemons()
    host.run("systemd-run", "--unit=job", "-p", "DefaultDependencies=no", *env, *words)
    host.wait(lambda: host.out("ls", said))
    host.run("systemctl", "stop", "job")
    root = host.out("cat", said)
    assert (root[:15], host.out("ls", "-d", root)) == ("/tmp/mps-agent-", "")
    host.wait(lambda: set(host.daemons()) <= set(before))  # front ends come and go
    assert "timed out" not in host.out("journalctl", "-u", "job")


def test_reload(host, first):
    host.configure('memory_limit = "512M"')
    host.run("systemctl", "reload", "mps-agent")
    host.wait(lambda: host.group()["limits"]["memory_mib"] == 512)
    host.configure('memory_limt = "2G"')
    assert host.run("systemctl", "reload", "mps-agent", check=False).returncode != 0
    host.wait(lambda: "nearest valid one" in host.journal("-p", "warning"))
    assert host.unit("ActiveState") == "active"
    assert host.group()["daemon_pid"] == first["daemon_pid"]


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_killed_or_hung_agent_comes_back_and_adopts(host, first, signal):
    old = host.unit("MainPID")
    host.run("systemctl", "kill", "--kill-who=main", f"--signal={signal}", "mps-agent")
    host.new_agent(old)
    group = host.group()
    assert (group["daemon_pid"], group["limits"]["memory_mib"]) == (first["daemon_pid"], 1024)
    assert ("Watchdog timeout" in host.journal()) == (signal == "STOP")


def test_a_hand_over_is_no_restart(host, first):
    before = host.unit("MainPID"), host.unit("NRestarts")
    assert f"daemon {first['daemon_pid']}," in host.run(MPS_AGENT, "hand-over").stdout
    assert "handed over" in host.out(MPS_AGENT, "events")
    host.run("systemctl", "reload", "mps-agent")
    assert (host.unit("MainPID"), host.unit("NRestarts")) == before


@pytest.mark.parametrize("command", ["restart", "try-restart"])
@pytest.mark.parametrize("hung", [False, True])
def test_a_restart_keeps_the_daemon(host, first, command, hung):
    old = host.unit("MainPID")
    if hung:
        host.run("kill", "-STOP", old)
    host.forget_journal()
    host.run("systemctl", command, "mps-agent")
    group = host.group()
    assert str(group["agent_pid"]) == host.unit("MainPID") != old
    assert (group["daemon_pid"], group["limits"]["memory_mib"]) == (first["daemon_pid"], 1024)
    host.wait(lambda: "Started" in host.journal())
    assert "Failed with result" not in host.journal()


@pytest.mark.parametrize(
    ("new_agent", "seconds", "result"),
    [
        ("/bin/false", 150, "exit-code"),
        # It adopts the daemon, but systemd never hears that it is ready.
        (f"/usr/bin/env -u NOTIFY_SOCKET {MPS_AGENT} run", 4, "timeout"),
    ],
    ids=["fails", "times-out"],
)
def test_a_restart_that_fails_keeps_the_daemon(host, first, new_agent, seconds, result):
    start = "ExecStart=", f"ExecStart={new_agent}", f"TimeoutStartSec={seconds}"
    with host.drop_in(*start, "Restart=no"):
        assert host.run("systemctl", "restart", "mps-agent", check=False).returncode != 0
        assert host.unit("Result") == result
    assert str(first["daemon_pid"]) in host.daemons()
    host.run("systemctl", "start", "mps-agent")
    assert host.group()["daemon_pid"] == first["daemon_pid"]


def test_a_stop_reaps_what_was_adopted_and_keeps_the_pipes_inode(host, first):
    inode = host.out("stat", "-c%i", f"{ROOT}/gpu0/pipe")
    host.run("systemctl", "restart", "mps-agent")
    assert str(first["daemon_pid"]) in host.daemons()
    host.run("systemctl", "stop", "mps-agent")
    assert (host.daemons(), host.unit("Result")) == ([], "success")
    assert host.out("stat", "-c%i", f"{ROOT}/gpu0/pipe") == inode


def test_the_clients_unit_starts_the_agent_and_waits_for_its_share(host):
    host.configure('headroom = "none"')
    unit = (parts.REPO / "examples/mps-client.service").read_text()
    unit = unit.replace("/usr/local/bin/mps-agent", str(MPS_AGENT))
    unit = unit.replace("/usr/local/bin/model-server", "sh -c 'env; sleep 600'")
    (host.box.work / "units/mps-client.service").write_text(
        unit + "[Unit]\nDefaultDependencies=no\n"
    )
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "start", "mps-client")
    host.wait(lambda: "MEM_LIMIT=0=3840M" in host.out("journalctl", "-u", "mps-client"))
    host.run("systemctl", "stop", "mps-client", "mps-agent")


def test_stopping_a_hung_agent_reaps_too(host, first):
    assert host.daemons()
    # systemd sends SIGCONT after SIGTERM, so the agent is made deaf by another stop signal.
    with host.drop_in("KillSignal=SIGURG", "TimeoutStopSec=5"):
        host.run("systemctl", "stop", "mps-agent")
        assert (host.daemons(), host.unit("Result")) == ([], "timeout")


def test_a_client_keeps_its_server_through_an_upgrade_from_the_release_and_a_restart(host):
    """Only the simulator can run a server. The release's agent gets the first restart."""
    unit = host.box.work / "units/mps-agent.service"
    new_unit, old_unit = unit.read_text(), release.source() / "systemd/mps-agent.service"
    old_program = " ".join(map(str, release.program()))
    unit.write_text(old_unit.read_text().replace("/usr/local/bin/mps-agent", old_program))
    with host.drop_in(f"Environment=MPS_AGENT_SIMULATE=1 MPS_AGENT_ROOT={ROOT}"):
        host.run("systemctl", "start", "mps-agent")
        client = "--unit=client", "-pDefaultDependencies=no", MPS_AGENT, "simulate-client", "gpu0"
        host.run("systemd-run", *client)
        before = host.wait(lambda: (group := host.group())["clients"] and group)
        assert before["agent_version"] == "0.3.0"

        unit.write_text(new_unit)
        host.run("systemctl", "daemon-reload")
        for _ in range(2):
            host.run("systemctl", "restart", "mps-agent")
            after = host.wait(lambda: (group := host.group())["clients"] and group)
            assert (after["agent_version"], after["state"]) == (__version__, "ready")
            assert after["agent_pid"] != before["agent_pid"]
            assert after["servers"] == before["servers"]
            assert host.out("systemctl", "is-active", "client") == "active"

        host.run("systemctl", "stop", "mps-agent")
        host.wait(lambda: host.out("systemctl", "is-active", "client") != "active")
