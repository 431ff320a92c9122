"""Start-up, reload, hand-over and a crash follow one rule, and state stays with its GPU."""

import json
import os
import socket
from signal import SIGHUP, SIGKILL

import pytest

from tests.sources.host.test_config import configured, reload
from tests.sources.host.test_renaming import rows
from tests.testbed import parts
from tests.testbed.cluster import free_port
from tests.testbed.metrics import scrape
from tests.testbed.rig import uuid
from tests.testbed.waiting import alive, eventually

TWO = "--simulated-gpus=2"
DRIVER_NOT_LOADED = "9"


def named(first, second, top=""):
    return f'{top}\n[gpu.0]\ngroup = "{first}"\n[gpu.1]\ngroup = "{second}"'


@pytest.fixture(params=["hand-over", "crash"])
def replace_agent(request):
    """A function that puts a new agent in the place of the running one, and returns it."""

    def replaced(rig, agent, group):
        before = rig.status(group)["event_counts"].get("AgentRestarted", 0)
        if request.param == "hand-over":
            rig.cli("hand-over", check=True)
        else:
            agent.stop(SIGKILL)
            agent = rig.spawn(*agent.args)
        rig.wait(group=group, until=lambda s: s["event_counts"].get("AgentRestarted", 0) > before)
        return agent

    return replaced


def waits(rig, group, text):
    return rig.wait(group=group, until=lambda s: text in (s["pending"] or "") and s["agent_pid"])


@pytest.mark.parametrize("known_before", [False, True])
@pytest.mark.parametrize("text", ["", "thread_percentage = 50"])
def test_a_reload_keeps_a_gpu_that_came_late(rig, known_before, text):
    rig.gpus(3)
    if known_before:
        text += "\ngpus = [0, 1, 2]"
        agent = configured(rig, text)
        rig.wait("ready", "gpu2")
        agent.stop()
    rig.keep_gpus(1, 2)
    (config := rig.dir / "config.toml").write_text(text)
    agent = rig.start("run", "--no-start-server", "--config", config)
    rig.wait("ready", "gpu1")
    rig.gpus(3)
    late = "gpu0" if known_before else "gpu3"
    assert rig.wait("ready", late)["gpu"]["uuid"] == uuid(0)
    before = {name: rig.wait("ready", name)["daemon_pid"] for name, _ in rows(rig)}
    reload(rig, agent, text)
    rig.heartbeats(2, late)
    assert {name: rig.status(name)["daemon_pid"] for name, _ in rows(rig)} == before
    assert (len(before), rig.cli("status").returncode) == (3, 0)


def test_a_swap_keeps_waiting_under_the_next_agent(sim, replace_agent):
    (config := sim.dir / "config.toml").write_text(named("a", "b"))
    agent = sim.start("run", TWO, "--config", config)
    before = {name: sim.wait("ready", name) for name in "ab"}
    client = sim.client(group="a")
    sim.cli("limits", "b", "--memory-limit=700M", check=True)
    reload(sim, agent, named("b", "a"))
    waits(sim, "a", "it becomes b once its clients have left")
    waits(sim, "b", "it becomes a once another GPU has given up that name")

    replace_agent(sim, agent, "a")
    for name in "ab":
        waits(sim, name, "it becomes")
        after = sim.heartbeats(1, name)
        assert (after["gpu"], after["servers"][0]["pid"]) == (
            before[name]["gpu"],
            before[name]["servers"][0]["pid"],
        )
    assert client.poll() is None

    client.stop()
    for old, new in ("ab", "ba"):
        sim.wait("ready", new, until=lambda s, old=old: s["gpu"] == before[old]["gpu"])
    assert "with 700 MiB" in sim.client(group="a").output
    assert rows(sim) == [("a", "ready"), ("b", "ready")]


def test_a_dropped_gpu_is_ended_by_the_next_agent(sim, replace_agent):
    agent = configured(sim, 'memory_limit = "1G"', TWO)
    daemon, client = sim.wait("ready", "gpu1")["daemon_pid"], sim.client(group="gpu1")
    reload(sim, agent, 'gpus = [0]\nmemory_limit = "2G"')
    waits(sim, "gpu1", "it is dropped once its clients have left")
    replace_agent(sim, agent, "gpu1")
    waits(sim, "gpu1", "it is dropped")
    status = sim.wait(group="gpu1", until=lambda status: status["limits_verified_at"])
    assert (status["daemon_pid"], status["limits"]["memory_mib"]) == (daemon, 1024)
    assert client.poll() is None
    client.stop()
    eventually(lambda: rows(sim) == [("gpu0", "ready")])
    assert not alive(daemon)


def test_a_stopped_gpu_stays_stopped_while_its_rename_waits(rig, replace_agent):
    rig.gpus(2)
    agent = configured(rig, "")
    rig.wait("ready", "gpu1")
    rig.cli("stop", "gpu1", check=True)
    reload(rig, agent, named("gpu0", "new"))
    waits(rig, "gpu1", "it becomes new once it is started")
    replace_agent(rig, agent, "gpu0")
    waits(rig, "gpu1", "it becomes new once it is started")
    daemon = rig.heartbeats(2)["daemon_pid"]
    assert rows(rig) == [("gpu0", "ready"), ("gpu1", "stopped")]
    assert rig.daemons() == [daemon]
    started = rig.cli("start", "gpu1")
    assert started.returncode == 0, started.stderr
    rig.wait("ready", "new")


def test_a_change_that_a_crashed_agent_left_waiting_is_finished(sim):
    agent = configured(sim, "", TWO)
    daemon, client = sim.wait("ready", "gpu1")["daemon_pid"], sim.client(group="gpu1")
    reload(sim, agent, "gpus = [0]")
    waits(sim, "gpu1", "it is dropped")
    agent.stop(SIGKILL)
    sim.run(TWO, "--config", sim.dir / "config.toml")
    assert sim.wait("ready", "gpu1", until=lambda s: s["pending"])["daemon_pid"] == daemon
    client.stop()
    eventually(lambda: not alive(daemon))


def test_a_crashed_agents_group_is_not_taken_by_its_neighbour(rig):
    rig.gpus(2)
    other = rig.start("run", "--no-start-server", "--gpu=1")
    daemon = rig.wait("ready", "gpu1")["daemon_pid"]
    other.stop(SIGKILL)
    configured(rig, "gpus = [0]")
    rig.heartbeats(2)
    assert (rig.status("gpu1")["state"], alive(daemon)) == ("unsupervised", True)


def test_a_rename_loses_nothing(sim):
    agent = configured(sim, "")
    lingering = sim.client("--linger")
    sim.wait(until=lambda status: status["clients"])
    sim.cli("restart", "gpu0", "--force", check=True)
    sim.cli("limits", "gpu0", "--thread-percentage=20", check=True)
    before = sim.wait("ready", until=lambda status: status["violations"])
    reload(sim, agent, '[gpu.0]\ngroup = "new"')
    after = sim.wait("ready", "new", until=lambda status: "Renamed" in status["event_counts"])
    assert after["event_counts"] == before["event_counts"] | {"Renamed": 1}
    assert (after["limits"], after["restarts"]) == (before["limits"], 1)
    assert [(v["kind"], v["pids"]) for v in after["violations"]] == [("cut_off", [lingering.pid])]
    assert "RestartRequested" in sim.cli("events", "new").stdout


def test_a_fatal_xid_follows_its_gpu_through_a_rename(rig):
    agent = configured(rig, "")
    rig.heartbeats(1)  # the first sample starts to listen
    (rig.nvml / "xids-0").write_text("79\n")
    rig.wait("degraded", reason="Xid 79")
    reload(rig, agent, '[gpu.0]\ngroup = "new"')
    assert "Xid 79" in rig.wait(group="new", until=lambda s: s["daemon_pid"])["reason"]


def test_a_gpu_waits_under_its_old_name_for_one_that_a_busy_gpu_has(sim):
    agent = configured(sim, "", TWO)
    daemon, client = sim.wait("ready", "gpu1")["daemon_pid"], sim.client()
    reload(sim, agent, named("other", "gpu0"))
    waits(sim, "gpu1", "it becomes gpu0 once another GPU has given up that name")
    assert sim.heartbeats(2, "gpu1")["daemon_pid"] == daemon
    client.stop()
    eventually(lambda: rows(sim) == [("gpu0", "ready"), ("other", "ready")])


def test_a_hand_over_that_renames_reports_the_new_name(rig):
    configured(rig, "")
    (rig.dir / "config.toml").write_text('[gpu.0]\ngroup = "new"')
    assert rig.cli("hand-over", check=True).stdout.startswith("new: ready")


def test_a_hand_over_with_a_bad_address_is_refused(rig):
    agent = configured(rig, "")
    text = f'metrics_port = {free_port()}\naddress = "192.0.2.1"'  # no host has that address
    (rig.dir / "config.toml").write_text(text)
    refused = rig.cli("hand-over")
    assert refused.returncode == 1
    assert "cannot listen on 192.0.2.1" in refused.stderr
    assert (agent.poll(), rig.heartbeats(1)["state"]) == (None, "ready")


@pytest.mark.parametrize("stopped", [False, True])
def test_a_hand_over_to_a_port_that_is_taken_keeps_the_gpus_supervised(rig, stopped):
    agent = configured(rig, 'memory_limit = "900M"')
    if stopped:
        rig.cli("stop", "gpu0", check=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        text = f'memory_limit = "900M"\nmetrics_port = {port}\naddress = "127.0.0.1"'
        (rig.dir / "config.toml").write_text(text)
        result = rig.cli("hand-over")
        if stopped:
            rig.cli("start", "gpu0", check=True)
        else:
            assert result.returncode == 1
            assert "cannot listen on port" in result.stderr
        rig.replaced(rig.signal_daemon(SIGKILL), state="degraded", reason="cannot listen on port")
        assert (agent.poll(), rig.defaults()[0]) == (None, "900M")
    rig.wait("ready")
    assert "mps_agent_state" in scrape(port)


def lose(rig, what):
    """Take away something that a new agent needs, and return the function that brings it back."""
    if what == "NVML":
        (path := rig.nvml / "fail-init").write_text(DRIVER_NOT_LOADED)
        return path.unlink
    path = rig.dir / "config.toml" if what == "config" else rig.bin / what
    path.rename(away := rig.dir / "away")
    return lambda: away.rename(path)


@pytest.mark.parametrize(
    ("what", "said"),
    [
        ("NVML", "driver is not loaded"),
        ("config", "cannot read"),
        ("nvidia-cuda-mps-server", "was not found"),
    ],
)
def test_a_new_agent_adopts_whatever_else_it_lacks(rig, what, said):
    agent = configured(rig, 'memory_limit = "900M"\nclient_priority = 1')
    daemon = rig.heartbeats(1)["daemon_pid"]
    agent.stop(SIGKILL)
    mend = lose(rig, what)
    agent = rig.start("run", "--no-start-server", "--config", rig.dir / "config.toml")
    status = rig.wait("degraded", reason=said)
    assert status["daemon_pid"] == daemon
    if what != "nvidia-cuda-mps-server":  # without the programs, no command can be sent
        rig.control("set_default_device_pinned_mem_limit 0 0M", "set_default_client_priority 0")
        eventually(lambda: rig.defaults()[0] == "900M")
        rig.replaced(rig.signal_daemon(SIGKILL), state="degraded", reason=said)
        assert (rig.defaults()[0], rig.control("get_default_client_priority")) == ("900M", "1")
        report = json.loads(rig.cli("doctor", "--json").stdout)
        assert "setup-failed" in [finding["id"] for finding in report["findings"]]
    mend()
    assert rig.wait("ready")["limits"]["memory_mib"] == 900
    assert (agent.stop(), rig.processes()) == (0, [])


@pytest.mark.parametrize(
    ("what", "status"), [("NVML", 1), ("config", 2), ("nvidia-cuda-mps-server", 1)]
)
def test_with_nothing_to_adopt_a_new_agent_exits(rig, what, status):
    agent = configured(rig, "")
    agent.stop(SIGKILL)
    daemon = rig.signal_daemon(SIGKILL)["daemon_pid"]
    eventually(lambda: not alive(daemon))
    lose(rig, what)
    assert rig.spawn(*agent.args).wait(30) == status


def test_a_daemon_is_supervised_while_nvml_hangs_at_the_start(rig):
    agent = rig.run("--memory-limit=900M")
    agent.stop(SIGKILL)
    (rig.nvml / "hang-init").touch()
    rig.spawn(*agent.args)
    rig.wait("starting", until=lambda status: status["reason_code"] == "SettingUp")
    rig.replaced(rig.signal_daemon(SIGKILL), state="starting", reason="reading its configuration")
    assert rig.defaults()[0] == "900M"
    (rig.nvml / "hang-init").unlink()
    rig.wait("ready")


@pytest.mark.parametrize("setting", ['headroom = "4G"', 'gpu_memory = "11G"'])
def test_no_limit_means_the_whole_gpu_after_a_reload(rig, setting):
    if "gpu_memory" in setting:
        (rig.nvml / "fail-memory").write_text("3")  # it has none of its own
    agent = configured(rig, f'memory_limit = "2G"\n{setting}')
    reload(rig, agent, "")
    status = rig.wait("ready", until=lambda s: s["limits"]["memory_mib"] is None)
    assert rig.defaults()[0] == f"{status['gpu']['memory_mib'] // 1024}G" != "11G"


def test_a_limit_in_an_adopted_daemons_environment_is_lifted_too(rig):
    agent = rig.run("--memory-limit=900M")
    agent.stop(SIGKILL)
    rig.control("set_default_device_pinned_mem_limit 0 0M")  # as if it had never been probed
    rig.run()
    eventually(lambda: rig.defaults() == ["15G", "100.0"])


def test_a_hand_over_is_refused_while_an_nvml_call_is_stuck(rig):
    rig.gpus(2)
    rig.run()
    rig.wait("ready", "gpu1")
    (rig.nvml / "hang-gpu1").touch()
    rig.wait(group="gpu1", until=lambda status: not status["usage_known"])
    refused = rig.cli("hand-over")
    assert refused.returncode == 1
    assert "has not returned" in refused.stderr
    assert "AgentRestarted" not in rig.replaced(rig.signal_daemon(SIGKILL))["event_counts"]
    (rig.nvml / "hang-gpu1").unlink()
    rig.cli("hand-over", check=True)


def test_a_config_file_whose_read_blocks_holds_up_nothing(rig):
    agent = configured(rig, 'memory_limit = "900M"')
    (config := rig.dir / "config.toml").unlink()
    os.mkfifo(config)
    agent.send_signal(SIGHUP)
    agent.says("takes more than")
    rig.replaced(rig.signal_daemon(SIGKILL))
    assert "takes more than" in rig.cli("hand-over").stderr
    config.unlink()
    reload(rig, agent, 'memory_limit = "800M"')
    rig.cli("hand-over", check=True)  # though the first read has still not returned
    assert rig.defaults()[0] == "800M"


def test_a_reload_that_changes_something_is_an_event(make_rig):
    parts.need_root()
    rig = make_rig("555")
    agent = configured(rig, 'memory_limit = "2G"')
    reload(rig, agent, 'memory_limit = "1G"\nmulti_user = false')
    status = rig.wait("ready", until=lambda s: not s["multi_user"] and s["restarts"])
    said = {each["code"]: each["message"] for each in rig.events()}
    assert list(said) == ["LimitsChanged", "SettingsChanged", "Reconfigured"]
    assert "from 2048 MiB and no thread limit to 1024 MiB" in said["LimitsChanged"]
    assert "multi_user from true to false" in said["SettingsChanged"]
    assert status["restart_causes"] == {"reconfigured": 1}


def test_newer_programs_on_disk_restart_nothing(rig, replace_agent):
    parts.need_root()
    agent = rig.run()
    daemon = rig.status()["daemon_pid"]
    for program in (parts.nvidia("555") / "bin").iterdir():  # these have a multi-user mode
        (rig.bin / program.name).unlink()
        (rig.bin / program.name).symlink_to(program)
    replace_agent(rig, agent, "gpu0")
    status = rig.heartbeats(3)
    assert (status["daemon_pid"], status["restarts"], status["pending"]) == (daemon, 0, None)
    assert rig.replaced(rig.signal_daemon(SIGKILL))["multi_user"]
