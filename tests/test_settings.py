"""One declaration gives a setting its flag, its variable and its config key."""

import os
import re
from unittest.mock import Mock

import pytest

from mps_agent.cli import app, services
from mps_agent.cli.options import meaningless
from mps_agent.model.settings import DraSettings
from mps_agent.sources.host.config import TOP_KEYS
from tests.testbed.parts import REPO

SWITCHES = [name for name, setting in DraSettings.declared().items() if not setting.metavar]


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
        ([], {"MPS_AGENT_START_SERVER": "true"}, True),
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
    assert result.returncode == 2
    assert f"mps-agent: {flag}: " in result.stderr


@pytest.fixture
def dra_with(monkeypatch):
    """Run `dra` with only these variables, and return its settings or its exit status."""

    def run(*words, **variables):
        monkeypatch.setattr(os, "environ", {f"MPS_AGENT_{k}": v for k, v in variables.items()})
        monkeypatch.setattr(services, "backend", backend := Mock(side_effect=SystemExit))
        with pytest.raises(SystemExit) as ended:
            app.dispatch(["dra", *words])
        return backend.call_args.args[0] if backend.called else ended.value.code

    return run


@pytest.mark.parametrize("name", SWITCHES)
def test_every_switch_works_under_its_own_name(dra_with, capsys, name):
    for word, expected in {"true": True, "false": False, "1": True, "0": False}.items():
        assert getattr(dra_with(ON_VIOLATION="evict", **{name.upper(): word}), name) is expected
    assert capsys.readouterr().err == ""


def test_a_switch_and_its_opposite_must_agree_unless_a_flag_decides(dra_with, capsys):
    assert dra_with(NO_MULTI_USER="1").multi_user is False
    assert dra_with(NO_MULTI_USER="true", MULTI_USER="false").multi_user is False
    assert dra_with("--multi-user", NO_MULTI_USER="1", MULTI_USER="1").multi_user is True
    assert dra_with(NO_MULTI_USER="false", MULTI_USER="false") == 2
    assert "MULTI_USER=false contradicts MPS_AGENT_NO_MULTI_USER=false" in capsys.readouterr().err
    assert dra_with(MULTI_USER="maybe") == 2
    assert "MPS_AGENT_MULTI_USER is 'maybe'" in capsys.readouterr().err


def test_a_variable_that_means_nothing_gets_a_warning(dra_with, capsys):
    dra_with(MEMORY_LIMT="1G", XYZZY="1", JSON="1", ALL="1", TLS_KEY="of another command")
    assert capsys.readouterr().err.splitlines() == [
        "mps-agent: warning: no command reads MPS_AGENT_MEMORY_LIMT, so it has no effect. "
        "Did you mean MPS_AGENT_MEMORY_LIMIT?",
        "mps-agent: warning: no command reads MPS_AGENT_XYZZY, so it has no effect.",
    ]


def test_what_we_and_the_kubelet_set_gets_no_warning_and_imports_no_command(monkeypatch):
    files = [*REPO.glob("mps_agent/**/*.py"), *REPO.glob("charts/*/templates/*")]
    texts = "".join(path.read_text() for path in files)
    ours = set(re.findall(r"\bMPS_AGENT_[A-Z_]+", texts)) - {"MPS_AGENT_ALL"}
    links = "PORT", "SERVICE_HOST", "SERVICE_PORT_HTTPS", "PORT_443_TCP", "PORT_443_TCP_ADDR"
    variables = {f"MPS_AGENT_WEBHOOK_{each}": "tcp://10.0.0.1:443" for each in links}
    monkeypatch.setattr(os, "environ", dict.fromkeys(ours, "1") | variables)
    of_commands = Mock(return_value=())
    assert list(meaningless(of_commands)) == []
    of_commands.assert_not_called()
