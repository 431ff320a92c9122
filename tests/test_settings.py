"""One declaration gives a setting its flag, its variable and its config key."""

import pytest

from mps_agent.sources.host.config import TOP_KEYS


@pytest.mark.parametrize("way", ["flag", "variable", "config"])
def test_a_setting_arrives_by_any_way(sim, way):
    (sim.dir / "config.toml").write_text('client_priority = "below-normal"')
    words = {
        "flag": ["--client-priority=below-normal"],
        "variable": [],
        "config": ["--config", sim.dir / "config.toml"],
    }[way]
    env = {"MPS_AGENT_CLIENT_PRIORITY": "below-normal"} if way == "variable" else {}
    assert "below-normal priority" in sim.cli("run", "--check", *words, env=env).stdout


@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ([], {}, False),
        (["--start-server"], {}, True),
        ([], {"MPS_AGENT_NO_START_SERVER": "false"}, True),
        (["--no-start-server"], {"MPS_AGENT_NO_START_SERVER": "false"}, False),
    ],
)
def test_a_switch_can_be_turned_either_way_over_the_file(sim, words, env, expected):
    (sim.dir / "config.toml").write_text("start_server = false")
    sim.run("--config", sim.dir / "config.toml", *words, env=env)
    assert bool(sim.heartbeats(1)["servers"]) is expected


def test_a_variable_can_turn_a_switch_off(rig):
    assert rig.cli("run", "--check", env={"MPS_AGENT_SIMULATE": "false"}).stdout.count("Tesla") == 1


@pytest.mark.parametrize("key", [k for k, s in TOP_KEYS.items() if s.metavar and k != "address"])
def test_a_bad_value_names_its_flag(sim, key):
    flag = "--" + (TOP_KEYS[key].repeatable or key).replace("_", "-")
    result = sim.cli("run", f"{flag}=-1")
    assert (result.returncode, f"mps-agent: {flag}: " in result.stderr) == (2, True)
