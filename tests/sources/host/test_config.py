"""The config file, and reloading it."""

import codecs
from signal import SIGHUP

import pytest

from mps_agent.model.errors import UsageError
from mps_agent.sources.host.config import MAX_BYTES, TOP_KEYS, parse_config, read_config
from tests.testbed.parts import REPO, need_root
from tests.testbed.rig import uuid
from tests.testbed.waiting import alive, eventually

CLEAN = f"""# Größen
memory_limit = "2G"
thread_percentage = 50
[gpu.{uuid(1)}]
client_priority = "below-normal"
"""


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("50", '"50%"').encode(),
        CLEAN.replace("50", "50.0").encode(),
        CLEAN.replace("_", "-").encode(),
        CLEAN.replace(uuid(1), uuid(1).upper()).encode(),
        CLEAN.replace(uuid(1), uuid(1).lower()).replace("below-n", "BELOW_N").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (path := tmp_path / "config.toml").write_bytes(saved)
    assert read_config(path) == parse_config(CLEAN)


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding, line):
    (path := tmp_path / "config.toml").write_text(f"\n{CLEAN}", encoding)
    with pytest.raises(UsageError, match=f"line {line} is not UTF-8. Save the file as UTF-8"):
        read_config(path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('memory_limt = "2G"', "unknown key memory_limt. The nearest valid one is memory_limit"),
        ("[gpu.0]\nthreads = 5", "gpu.0.threads. The nearest valid one is thread_percentage"),
        ("[gpu.0]\nmetrics_port = 5", "move it above"),
        ('group = "a"', "move it under"),
        ("[defaults]\nx = 1", "Defaults go at the top"),
        ("gpu = 0", "gpus = [0, 1]"),
        ("[[gpu]]\nindex = 0", "such as [gpu.0]"),
        ("memory_limit = 2G", "'memory_limit = 2G'"),
        ("memory_limit\xa0= 1", r"memory_limit\xa0= 1"),
        ("memory_limit = 2048", "memory_limit: the memory limit '2048' has no unit"),
        ("thread_percentage = 0.5", "thread_percentage: "),
        ("thread_percentage = true", "thread_percentage: "),
        ("start_server = 2", "start_server: '2' is not one of true, false"),
        ('[gpu.0]\ngroup = "../x"', "gpu.0.group: "),
        ('[gpu.0]\ngroup = ["a"]', "one value"),
        ("[gpu.0]\n[gpu.00]", "two tables"),
        ("multi-user = true\nmulti_user = false", "given twice"),
        ("gpus = []", "gpus: "),
        pytest.param("#" * (MAX_BYTES + 1), "larger than", id="large"),
        pytest.param("a = " + "[" * 9999, "not TOML", id="deep"),
    ],
)
def test_a_bad_file_names_the_cause(text, said):
    with pytest.raises(UsageError) as error:
        parse_config(text)
    assert said in str(error.value)


def test_the_example_shows_every_key_and_its_true_default():
    text = (REPO / "systemd/config.toml").read_text()
    found = parse_config(text.replace("\n# ", "\n## ").replace("\n#", "\n")).defaults
    assert found.keys() == TOP_KEYS.keys()
    differing = {key for key in found if found[key] != TOP_KEYS[key].default}
    assert differing == {"metrics_port", "address"}


def configured(rig, text, *words, **options):
    (rig.dir / "config.toml").write_text(text)
    return rig.run("--config", rig.dir / "config.toml", *words, **options)


def reload(rig, agent, text, says="reloaded the configuration"):
    before = agent.output.count(says)
    (rig.dir / "config.toml").write_text(text)
    agent.send_signal(SIGHUP)
    eventually(lambda: agent.output.count(says) > before, lambda: agent.output)


def test_a_flag_beats_a_table_which_beats_the_defaults(real):
    real.gpus(3)
    table = f'[gpu.{uuid(1).lower()}]\ngroup = "batch"\nmemory_limit = "1g"\nclient_priority = 1'
    text = f'gpus = [0, 1]\nmemory_limit = "2G"\n{table}\nthread_percentage = 10'
    configured(real, text, env={"MPS_AGENT_THREAD_PERCENTAGE": "30"})
    assert real.wait("ready", "batch")["client_priority"] == "below-normal"
    assert (real.defaults(), real.defaults("batch")) == (["2G", "30.0"], ["1G", "30.0"])
    priorities = [real.control("get_default_client_priority", group=g) for g in ("gpu0", "batch")]
    assert priorities == ["0", "1"]
    assert sorted(path.name for path in real.root.iterdir()) == ["batch", "gpu0"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[gpu.GPU-5d1c90aa-73be]", "there is no GPU"),
        (f"[gpu.0]\n[gpu.{uuid(0)}]", "the same GPU"),
        ('[gpu.0]\ngroup = "gpu1"', "both in group gpu1"),
        ('[gpu.1]\nmemory_limit = "1T"', "GPU 1 (Tesla T4): the memory limit 1T is more"),
        (None, "cannot read"),
    ],
)
def test_a_file_that_does_not_fit_the_gpus_starts_nothing(rig, text, said):
    rig.gpus(2)
    if text:
        (rig.dir / "config.toml").write_text(text)
    for check in ([], ["--check"]):
        result = rig.cli("run", "--config", rig.dir / "config.toml", *check)
        assert result.returncode == 2
        assert said in result.stderr
        assert rig.root.exists() is False


def test_a_reload_restarts_nothing_and_a_bad_one_changes_nothing(real):
    agent = configured(real, 'memory_limit = "2G"\nclient_priority = 1')
    daemon = real.status()["daemon_pid"]
    reload(real, agent, "thread_percentage = 20\nlog_format = 'json'", '"reloaded the')
    wanted = {"memory_mib": None, "thread_percentage": 20}
    real.wait(until=lambda s: (s["limits"], s["client_priority"]) == (wanted, "normal"))
    reload(real, agent, "thread_percentge = 70", "nearest valid one is thread_percentage")
    status = real.heartbeats(2)
    assert (status["limits"], status["daemon_pid"]) == (wanted, daemon)


def test_a_reload_adds_renames_and_drops_groups_but_cuts_no_client_off(sim):
    agent = configured(sim, "gpus = [0, 1]", "--simulated-gpus=3")
    dropped, client = sim.wait("ready", "gpu1")["daemon_pid"], sim.client()
    reload(sim, agent, 'gpus = [0, 2]\n[gpu.0]\ngroup = "new"\nmemory_limit = "1G"')
    sim.wait("ready", "gpu2")
    assert (alive(dropped), (sim.root / "gpu1").exists()) == (False, False)
    sim.wait("ready", until=lambda status: status["limits"]["memory_mib"] == 1024)
    assert "it becomes new once its clients have left" in sim.cli("status").stdout
    assert client.poll() is None
    client.stop()
    assert sim.wait("ready", "new")["limits"]["memory_mib"] == 1024
    assert not (sim.root / "gpu0").exists()


def test_a_change_of_multi_user_mode_restarts_only_where_it_matters(make_rig):
    need_root()
    new, old = make_rig("555"), make_rig("550")
    agents = [configured(rig, "multi_user = false") for rig in (new, old)]
    reload(new, agents[0], "")
    reload(old, agents[1], "")
    assert new.wait("ready", until=lambda status: status["multi_user"])["restarts"] == 1
    assert old.heartbeats(2)["restarts"] == 0


def test_the_template_leaves_a_job_the_whole_gpu_without_a_warning(rig):
    agent = configured(rig, rig.cli("template", "config").stdout)
    assert rig.heartbeats(2)["limits"] == {"memory_mib": None, "thread_percentage": None}
    assert rig.cli("exec", "gpu0", "--memory-limit=14G", "--", "true").returncode == 0
    assert "limit is set" not in agent.output
