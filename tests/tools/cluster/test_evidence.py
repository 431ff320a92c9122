"""An agent reads its evidence with the chart's rights, from a real API server."""

from uuid import uuid4

import pytest


@pytest.mark.parametrize("evidence", ["no DaemonSet", "shutdown"])
def test_sigterm_alone_ends_no_client_and_evidence_does(on_call, sim, plugin, evidence):
    cluster, node = on_call.cluster, f"node-{uuid4().hex[:8]}"
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": node}})
    sim.env["MPS_AGENT_DAEMON_SET"] = "mps-agent-device-plugin"
    agent, _ = plugin(sim, node)
    client = sim.client()
    sim.wait(until=lambda status: status["clients"])

    agent.terminate()
    sim.wait(until=lambda status: (status["staying"] or {}).get("code") == "not_deleted")
    agent.terminate()  # as a kubelet does when it restarts
    assert sim.heartbeats(2)["state"] == "ready"
    assert client.poll() is None

    if evidence == "shutdown":
        ready = {"type": "Ready", "status": "False", "message": "node is shutting down"}
        cluster.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})
    else:
        cluster.delete(agent.pod, grace=600)
    assert agent.wait(90) == 0
    assert client.wait(30) == 1
    cluster.call("DELETE", f"/api/v1/nodes/{node}")
