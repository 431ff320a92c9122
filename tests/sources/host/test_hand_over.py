"""An upgrade on a host, with a live client."""

import sys

from mps_agent import __version__
from tests.testbed import release


def install(rig, before=""):
    """Put a version of the program where the agent was started from."""
    path = rig.bin / "mps-agent"
    lines = [f"#!{sys.executable}", before, "from mps_agent.__main__ import main", "main()"]
    path.write_text("\n".join(lines))
    path.chmod(0o755)
    return (path,)


def test_the_installed_version_takes_over_and_a_broken_one_does_not(sim):
    (config := sim.dir / "config.toml").write_text('memory_limit = "1G"')
    agent = sim.run("--config", config, "--simulated-gpus=2", program=install(sim))
    client, before = sim.client(), sim.wait("ready", "gpu1") and sim.status()

    install(sim, "import no_such_module")
    refused = sim.cli("hand-over")
    assert refused.returncode == 1
    assert "no_such_module" in refused.stderr
    install(sim, "import mps_agent; mps_agent.__version__ = '9.9'")
    config.write_text("memory_limt = 1")
    assert "the old agent stays" in (said := sim.cli("hand-over").stderr) and "memory_limt" in said
    assert sim.status()["agent_version"] == before["agent_version"]

    config.write_text('memory_limit = "1G"')
    for _ in range(2):
        done = sim.cli("hand-over")
        assert f"gpu0: ready, daemon {before['daemon_pid']}, agent 9.9" in done.stdout, done.stderr
    assert (agent.poll(), client.poll(), sim.status()["servers"]) == (None, None, before["servers"])
    assert "handed over" in sim.event("AgentRestarted", "gpu1")["message"]
    client.stop()
    assert (agent.stop(), sim.processes()) == (0, [])


def test_an_upgrade_from_the_release_ends_no_client(sim):
    release.source()
    old = install(sim, f"import sys; sys.path.insert(0, {str(release.SITE)!r})")
    (config := sim.dir / "config.toml").write_text('memory_limit = "1G"')
    agent = sim.run("--config", config, program=old)
    client, before = sim.client(), sim.wait(until=lambda status: status["clients"])

    install(sim)
    sim.cli("hand-over", check=True)
    after = sim.wait("ready", until=lambda status: status["clients"])
    assert (before["agent_version"], after["agent_version"]) == ("0.3.0", __version__)
    for kept in ("daemon_pid", "servers", "limits"):
        assert after[kept] == before[kept]
    assert client.poll() is None
    client.stop()
    assert agent.stop() == 0


def test_without_an_agent(rig):
    assert "no `mps-agent run` supervises" in rig.cli("hand-over").stderr
