"""A short run of `make chaos`, and proof that its checks can fail."""

import os
from signal import SIGKILL, SIGUSR1

import pytest

from chaos import faults
from chaos.campaign import Campaign
from chaos.lane import Breach
from chaos.starvation import starve


def test_each_fault_once(cluster, token):
    with Campaign() as campaign:
        campaign.add_steady(gpus=4)
        campaign.add_host("535", server=False)
        campaign.add_host("550", server=True)
        campaign.add_reservation(cluster, token)
        campaign.run_each_fault_once(seed=1)
    assert len(campaign.done) == len(
        faults.OF_GROUP | faults.OF_AGENT | faults.OF_HOST | faults.OF_API
    )


def test_starvation_causes_no_restart():
    assert starve(gpus=1, heartbeats=5) > 0


@pytest.mark.parametrize(
    ("invariant", "undeclared"),
    [
        ("needless restart", lambda lane, random: faults.kill_daemon(lane, random) and 0),
        ("keeps its inode", lambda lane, random: faults.delete_directory(lane, random)),
        ("bystander", lambda lane, _: os.kill(lane.bystanders.witness.pid, SIGUSR1)),
        ("agent lives", lambda lane, _: lane.agent.process.stop(SIGKILL)),
    ],
)
def test_a_breach_is_seen(invariant, undeclared):
    with Campaign() as campaign:
        campaign.add_steady(gpus=1)
        campaign.lanes[0].faults = {undeclared: 1}
        with pytest.raises(Breach, match=invariant):
            campaign.run(seed=1, faults=1)
