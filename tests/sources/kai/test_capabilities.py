"""Each capability that a reservation gets is needed, and together they are enough."""

import os

import psutil
import pytest

from mps_agent.sources.kai.webhook.reservation import CAPABILITIES
from tests.testbed import parts
from tests.testbed.cluster import reservation_pod
from tests.testbed.waiting import alive, eventually


@pytest.mark.parametrize("missing", [None, *CAPABILITIES])
def test_a_reservations_life_with_another_users_client(rig, cluster, missing):
    parts.need_root()
    rig.stuck_server()
    pod = cluster.create(reservation_pod("g"))
    kept = "".join(f",+{name.lower()}" for name in CAPABILITIES if name != missing)
    agent = cluster.reserve(
        rig, pod, prefix=["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}"]
    )
    daemon = psutil.Process(rig.wait("ready", "g")["daemon_pid"])
    left = rig.root / "g/left"
    (left / "behind").mkdir(parents=True)
    os.chown(left, 1000, 1000)

    rig.spawn(parts.cuinit(), 1000, env={"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe("g"))})
    if missing == "SETUID":
        rig.wait("degraded", "g", reason="Failed to start server using uid 1000")
        return
    (server,) = eventually(lambda: [each for each in daemon.children() if each.name() == "sleep"])
    assert server.uids().real == 1000
    cluster.delete(pod)
    assert agent.stop() == 0
    assert (alive(server.pid), left.exists()) == (missing == "KILL", missing == "DAC_OVERRIDE")
