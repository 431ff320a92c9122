"""This is a short run of `make chaos`, and proof that its checks can fail."""

import os
from signal import SIGKILL, SIGUSR1

import pytest

from mps_agent.simulator.driver import table
from tests.chaos import checks, journal
from tests.chaos.campaign import Campaign
from tests.chaos.catalog import FAULTS, Fault
from tests.chaos.checks import Breach
from tests.chaos.faults import clients, group, outages
from tests.chaos.starvation import starve
from tests.testbed.rig import SIMULATED

pytestmark = [pytest.mark.slow, pytest.mark.confined]


def test_each_fault_once(cluster, token):
    with Campaign() as campaign:
        campaign.add_steady("550", gpus=3)
        campaign.add_steady(SIMULATED, gpus=3)
        campaign.add_host("535", second_gpu=True)
        campaign.add_host("550", stuck_server=True)
        campaign.add_host(SIMULATED)
        campaign.add_reservation(cluster, token)
        campaign.run_each_fault_once(seed=1)
    assert len(campaign.done) == len(FAULTS)
    assert all(fault.name in journal.PATH.read_text() for fault in FAULTS)


def test_starvation_causes_no_restart():
    assert starve(gpus=1, heartbeats=5) > 0


def join_under_raised_limits(lane, random):
    """Let a client in while the agent cannot set the server's limits back."""
    with outages.freeze_agent(lane, random):
        lane.rig.control(f"set_device_pinned_mem_limit {lane.clients.server} 0 8G")
        lane.clients.arrive()
        lane.clients.running()


def breach(driver, strike, invariant):
    with Campaign() as campaign:
        campaign.add_steady(driver, gpus=1)
        campaign.lanes[0].faults = [Fault(strike)]
        with pytest.raises(Breach, match=invariant):
            campaign.run(seed=1, faults=1)


@pytest.mark.parametrize(
    ("invariant", "undeclared"),
    [
        ("needless restart", lambda lane, random: group.kill_daemon(lane, random) and 0),
        ("keeps its inode", group.delete_directory),
        ("bystander", lambda lane, _: os.kill(lane.bystanders.witness.pid, SIGUSR1)),
        ("agent lives", lambda lane, _: lane.agent.process.stop(SIGKILL)),
    ],
)
def test_a_breach_is_seen(invariant, undeclared):
    breach("550", undeclared, invariant)


def test_a_client_that_is_cut_off_is_seen():
    breach(SIMULATED, clients.kill_server, "no client is cut off")


def test_an_open_gate_on_a_gpu_that_cannot_serve_is_seen():
    def hold_the_pipe_which_leaves_the_gate_open(lane, random):
        lane.rig.hold_control_pipe(lane.group)
        lane.require_no_admission("ControlPipeHeld")

    breach("550", hold_the_pipe_which_leaves_the_gate_open, "no workload is admitted")


def test_a_client_with_higher_limits_is_seen():
    breach(SIMULATED, join_under_raised_limits, "unlimited unreported.*8192 MiB")


def test_an_unreported_client_without_mps_is_seen(monkeypatch):
    def hide_it_from_nvml(lane, random):
        with outages.freeze_agent(lane, random):
            group.kill_daemon(lane, random)
            lane.clients.arrive()
            on_the_gpu = table(lane.rig.root, lane.settled["gpu"]["uuid"])
            for client in lane.clients.running():
                if "WITHOUT" in client.output:
                    (on_the_gpu / str(client.pid)).unlink()
        lane.supervised()
        monkeypatch.setattr(checks, "PATIENCE", 1)  # The report can never come.
        lane.clients.require_unlimited_reported(witnessed=True)

    breach(SIMULATED, hide_it_from_nvml, "unlimited unreported.*WITHOUT")
