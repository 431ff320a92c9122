"""The product on pure cgroup v2, in an emulated guest. `make test-v2` runs these."""

import contextlib
import json
import re
import shutil

import pytest

from tests.testbed import confinement
from tests.testbed.guest import GuestNode
from tests.testbed.node import SHARE
from tests.testbed.rollout import SECTIONS, Rollout
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually

pytestmark = [pytest.mark.v2, pytest.mark.slow]
# It leaves its sandbox running, for the confinement to end.
SUITE = """
import subprocess
from tests.testbed.confinement import run_confined
subprocess.run("tests/testbed/scripts/sandbox.sh up && cat $WORK/cgroups", shell=True, check=True)
caps = "cat /proc/self/cgroup /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/../pids.max"
run_confined(["sh", "-c", caps], check=True)
"""


@pytest.fixture(scope="module")
def guest():
    with contextlib.closing(GuestNode()) as node:
        node.start()
        assert node.run("stat", "-fc%T", "/sys/fs/cgroup") == "cgroup2fs"
        yield node


def test_a_pod_gets_its_share_and_its_use_is_counted(guest):
    guest.helm("webhook.replicas=1")
    reservation = guest.place_first(pod := guest.workload(gpu_fraction="0.5", mps="true"))
    guest.running(pod)
    assert guest.sh(pod, f"{SHARE}; cuinit").split() == ["0=7680M", "50", "805"]
    guest.gpu_processes(f"0 mps {guest.pids(pod)[0]} 9000 10")
    status = guest.wait(reservation, lambda status: status["violations"])
    assert [v["pod"] for v in status["violations"]] == [pod["metadata"]["name"]]
    guest.uninstall()


def test_a_leaking_agent_is_ended_before_its_container_whose_loss_is_named(guest):
    def group(condition):
        return eventually(lambda: condition(guest.group("gpu0")), None, guest.patience, 1)

    def told(words):
        history = "cat", "/run/mps-agent/.events/gpu0.json"
        eventually(lambda: words in guest.run(*history, check=False), words, guest.patience, 1)

    own = "enabled=true", f"driverDir={guest.driver}", "resources.limits.memory=400Mi"
    guest.helm("kai.enabled=false", *(f"devicePlugin.{each}" for each in own))
    plugin = guest.ours("device-plugin")
    assert guest.sh(plugin, "cat /sys/fs/cgroup/memory.oom.group") == "1"
    daemon = group(lambda status: status["daemon_pid"])
    (leak := guest.driver / "nvml/leak").write_text("40")
    told("grew to")
    leak.write_text("0")
    assert guest.restarts(plugin) == 0
    group(lambda status: status["daemon_pid"] == daemon)

    # Another process than the agent grows here, and the kernel ends the whole container.
    with contextlib.suppress(AssertionError):
        guest.sh(plugin, "python3 -c 'b\"x\" * (600 << 20)'")
    told("whole container")
    group(lambda status: status["state"] == "ready")
    guest.uninstall()


@pytest.mark.parametrize("component", SECTIONS)
def test_a_client_keeps_its_server_through_an_upgrade(guest, component):
    rollout = Rollout(guest, component)
    rollout.helm(wait="400s")
    client = rollout.start_client()
    servers = rollout.group_of(client)["servers"]
    rollout.helm("podLabels.version=second", wait="400s")
    rollout.until_the_new_pod_serves()
    assert [s["pid"] for s in rollout.group_of(client)["servers"]] == [s["pid"] for s in servers]
    assert (rollout.restarts(client), len(rollout.old_pods())) == (0, 1)
    rollout.end(client)
    rollout.until(lambda: not rollout.old_pods())
    guest.uninstall()
    rollout.until(lambda: "control.py" not in guest.run("ps", "-eo", "args"))


def test_the_unit_adopts_and_reaps(guest):
    def group():
        return json.loads(guest.run("mps-agent", "status", "--json", check=False))["groups"][0]

    driver = guest.driver
    settings = [f"PATH={driver}/bin:/usr/bin", f"LD_LIBRARY_PATH={driver}/lib64"]
    settings += [f"NVML_STAND_IN={driver}/nvml", "MPS_AGENT_NO_START_SERVER=1"]
    settings += ["MPS_AGENT_MEMORY_LIMIT=2G"]
    lines = ["[Service]", *(f"Environment={each}" for each in settings)]
    unit = "\n".join([guest.run("mps-agent", "template", "unit"), *lines, ""])
    (guest.share / "mps-agent.service").write_text(unit)
    guest.run("rm", "-rf", "/run/mps-agent")
    guest.run("cp", guest.share / "mps-agent.service", "/etc/systemd/system")
    guest.run("systemctl", "start", "mps-agent")
    first = group()
    assert (first["state"], first["limits"]["memory_mib"]) == ("ready", 2048)
    guest.run("systemctl", "kill", "--kill-who=main", "--signal=KILL", "mps-agent")
    eventually(lambda: group()["agent_pid"] != first["agent_pid"], group, guest.patience)
    eventually(lambda: group()["daemon_pid"] == first["daemon_pid"], group, guest.patience)
    guest.run("systemctl", "stop", "mps-agent")
    assert guest.run("pgrep", "-r", "R,S,T,D", "nvidia-cuda-mps", check=False) == ""


def test_the_sandbox_runs_a_kubelet_on_such_a_machine(guest):
    """The guest plays a user's machine. A static pod spares it a control plane of its own."""
    scripts = shutil.copytree(TESTBED, guest.share / "scripts")
    env = "env", "WORK=/data/box", "K8S_BIN=/data/bin", "NODE=inner"
    handed_down = guest.run("cat", "/sys/fs/cgroup/cgroup.subtree_control")
    guest.run(*env, scripts / "sandbox.sh", "up")
    try:
        inside = *env, scripts / "sandbox.sh", "exec"
        limit = guest.run(*inside, scripts / "static-pod.sh", guest.share / "pause-image.tar")
        assert limit.splitlines()[-1] == str(64 << 20)
    finally:
        guest.run(*env, scripts / "sandbox.sh", "down")
    assert guest.run("find", "/sys/fs/cgroup", "-name", "sandbox-*") == ""
    assert guest.run("cat", "/sys/fs/cgroup/cgroup.subtree_control") == handed_down


def test_a_suite_is_confined_on_such_a_machine(guest):
    """A confined test and a sandbox both get their cgroups below the suite's."""
    checkout = guest.share / "checkout"
    shutil.copytree(TESTBED.parent, checkout / "tests/testbed")
    (checkout / "pytest.py").touch()  # the guest has none, and nothing here skips
    (checkout / "suite.py").write_text(SUITE)
    python = "/opt/mps-agent/bin/python"
    env = "env", "-C", checkout, "WORK=/data/confined-box", "K8S_BIN=/data/bin"
    handed_down = guest.run("cat", "/sys/fs/cgroup/cgroup.subtree_control")
    said = guest.run(*env, python, "-m", "tests.testbed.confinement", python, "suite.py")
    *_, sandbox, test, pids = said.splitlines()
    assert re.fullmatch(r"/sys/fs/cgroup/(.*/)?confined-\w+/sandbox-[^/]+", sandbox)
    assert re.fullmatch(r"0::/(.*/)?confined-\w+/confined-\w+/main", test)
    assert int(pids) == confinement.PROGRAM.pids
    assert guest.run("find", "/sys/fs/cgroup", "-name", "confined-*") == ""
    assert guest.run("cat", "/sys/fs/cgroup/cgroup.subtree_control") == handed_down
