"""The end of an agent's whole container on the real kubelet, as one of its tenants meets it."""

from tests.testbed.node import SHARE
from tests.testbed.waiting import eventually

HELD = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError", "StartError")


def restart_without_the_agent(node, group, tenant):
    """End the agent's container and then the tenant's. Return what the tenant gets afterwards.

    The tenant must not start in between, and its owner must be told why.
    """

    def container():
        return node.get(tenant)["status"]["containerStatuses"][0]

    def is_held():
        states = *container()["state"].values(), *container()["lastState"].values()
        return any(state.get("reason") in HELD for state in states)

    keeper = node.parent_of(node.group(group)["agent_pid"])
    (no_driver := node.driver / "nvml/fail-init").write_text("9")  # so the next one cannot start
    try:
        node.box.inside("kill", "-KILL", keeper)
        eventually(lambda: not list((node.root / group).glob("live-daemon-on-*/control")))
        told = eventually(lambda: node.events(tenant, "MpsNoDaemon"), timeout=60, pause=0.2)
        assert "containers cannot start" in told[0]
        node.box.inside("kill", "-KILL", *node.pids(tenant))
        eventually(is_held, container, 60, 0.2)
        assert node.pids(tenant) == []
        report = node.mps("doctor", "{namespace}/{name}".format(**tenant["metadata"]))
        assert report.returncode == 1, report.stdout
        assert "[no-daemon]" in report.stdout
    finally:
        no_driver.unlink()
    eventually(lambda: container()["ready"], container, 120, 0.2)
    return node.sh(tenant, f"{SHARE}; cuinit").split()
