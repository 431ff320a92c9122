"""What `exec` makes of its caller's words and variables, and how `status` shows its clients."""

import re

import pytest

from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE
from tests.testbed.rig import MPS_AGENT

SHOW = "sh", "-c", f"echo ${MEMORY_VARIABLE} ${THREADS_VARIABLE}"


def test_no_call_raises_the_callers_share(rig):
    rig.gpus(2)
    rig.run("--memory-limit=8G")
    rig.wait("ready", "gpu1")
    held = {MEMORY_VARIABLE: "0=2048m,1=1G", THREADS_VARIABLE: "33.3"}

    def share(*words, env=held):
        return rig.cli("exec", "gpu0", *words, "--", *SHOW, env=env).stdout.strip()

    assert share() == share("--memory-limit=none", "--thread-percentage=none") == "0=2048M 33"
    assert share("--memory-limit=1G") == "0=1024M 33"
    assert share(env={MEMORY_VARIABLE: "0=9G", THREADS_VARIABLE: ""}) == "0=8192M"
    for form in ("--print-env", "--print-docker"):
        assert f"{MEMORY_VARIABLE}=0=2048M" in rig.cli("exec", "gpu0", form, env=held).stdout
    for words, env in (
        (["--memory-limit=3G"], held),
        (["--thread-percentage=100"], held),
        ([], held | {"MPS_AGENT_MEMORY_LIMIT": "3G"}),
    ):
        result = rig.cli("exec", "gpu0", *words, "--", *SHOW, env=env)
        assert (result.returncode, result.stdout) == (1, "")
        assert "already has a share (2048 MiB and 33% of threads)" in result.stderr
    unclear = rig.cli("exec", "gpu0", "--", *SHOW, env={MEMORY_VARIABLE: "0=1.5G"})
    assert unclear.returncode == 2
    assert "Correct or unset it" in unclear.stderr

    rig.cli("limits", "gpu1", "--memory-limit=1G", check=True)
    assert share(env={PIPE_VARIABLE: str(rig.pipe("gpu1"))}) == "0=1024M"


@pytest.mark.parametrize(
    "words",
    [
        "gpu0 echo train.py --lr 3",
        "gpu0 --memory-limit 2G echo -c x -- y",
        "gpu0 --memory-limit=2G echo --memory-limit 8G",
    ],
)
def test_a_forgotten_separator_gets_a_hint(rig, words):
    result = rig.cli("exec", *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert "Put `--` before the command: mps-agent exec [GROUP] [OPTIONS] --" in result.stderr


def test_what_needs_no_separator_still_runs(rig):
    rig.run()
    plain = rig.cli("exec", "--memory-limit", "1G", "gpu0", "echo", "ran")
    assert (plain.stdout, plain.stderr) == ("ran\n", "")
    late = rig.cli("exec", "gpu0", "printenv", MEMORY_VARIABLE, "--memory-limit=1G")
    assert late.stdout == "0=1024M\n"
    assert "does not go to the command" in late.stderr
    assert "To name none, put `--`" in rig.cli("exec", "--share=1/2", "sh", "train").stderr
    assert "--memory-limit" in rig.cli("exec", "gpu0", "--memry-limit=1G", "--", "true").stderr


def test_status_shows_each_clients_use_against_its_own_share(sim):
    def bars():
        return sorted(
            re.findall(r"\] (\d+/\d+)M", sim.cli("status", "gpu0").stdout.split("PID")[1])
        )

    sim.run("--memory-limit=4G")
    client = MPS_AGENT, "simulate-client", "gpu0", "--allocate=1500M"
    sim.start("exec", "gpu0", "--memory-limit=2G", "--", *client).says("holds")
    sim.client("--allocate=200M")
    sim.client("--allocate=300M", env={MEMORY_VARIABLE: "0=9G"})
    sim.wait(until=lambda s: sum(c["memory_mib"] or 0 for c in s["clients"]) == 2000)
    assert bars() == ["1500/2048", "200/4096", "300/4096"]
    sim.cli("limits", "gpu0", "--memory-limit=1G", check=True)
    sim.wait(until=lambda status: status["limits"]["memory_mib"] == 1024)
    assert "1500/2048" in bars()


def test_a_part_of_the_gpu_and_one_that_fits_no_context(sim):
    sim.run()
    said = sim.cli("exec", "gpu0", "--share=1/4", "--thread-percentage=50", "--print-env").stdout
    assert {"MEM_LIMIT=0=3840M", "PERCENTAGE=50"} < set(
        re.findall(r"(?:MEM_LIMIT|PERCENTAGE|DIRECTORY)=.*", said)
    )
    for words, cause in (("--share=5/4", "not a part"), ("--memory-limit=4M", "gives 4 MiB")):
        result = sim.cli("exec", "gpu0", words, "--", "true")
        assert result.returncode == 2
        assert cause in result.stderr


def test_exec_waits_for_an_agent_that_starts_later_and_divides_the_share(sim):
    show = (
        "sh",
        "-c",
        f"echo ${MEMORY_VARIABLE} ${THREADS_VARIABLE} $GPU_SHARE_MIB $GPU_SHARE_FRACTION",
    )
    assert "no group gpu0" in sim.cli("exec", "gpu0", "--wait=0.2", "--", "true").stderr
    client = sim.start("exec", "gpu0", "--wait=60", "--share=1/2", "--processes=4", "--", *show)
    client.says("waiting, since there is no group gpu0")
    sim.run()
    assert (client.wait(30), client.output.splitlines()[-1]) == (0, "0=1920M 12 1920 0.0625")
    hopeless = sim.cli("exec", "gpu0", "--wait=600", "--memory-limit=99G", "--", "true")
    assert hopeless.returncode == 2


def test_exec_loads_no_retry_library_unless_it_has_to_wait(sim):
    def imports(*words):
        return sim.cli("exec", *words, "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr

    sim.run()
    assert "tenacity" not in imports("gpu0", "--wait=60")
    assert "tenacity" in imports("gpu7", "--wait=0.1")


def test_shares_that_add_up_to_more_than_the_gpu_are_reported(sim):
    sim.run("--memory-limit=60%")
    sim.client()
    sim.client(env={MEMORY_VARIABLE: "0=6144M"})
    assert sim.wait(until=lambda s: len(s["clients"]) == 2)["violations"] == []
    sim.client(env={MEMORY_VARIABLE: "0=1024M"})
    assert "add up to 16384 MiB" in sim.event("Oversubscribed")["message"]
    assert "oversubscribed" in sim.cli("status").stdout
