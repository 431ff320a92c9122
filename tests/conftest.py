import contextlib
import signal
import sys
from collections import Counter

import pytest
from hypothesis import settings

from mps_agent.model.text import count
from tests.testbed.cluster import Cluster, Link
from tests.testbed.confinement import is_confined, run_confined
from tests.testbed.dra import GATE, grant_driver
from tests.testbed.node import Node
from tests.testbed.rig import SIMULATED, Rig
from tests.testbed.shared_gpu import ACCOUNT, PodCgroups, grant_reservations

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda driver: stack.enter_context(contextlib.closing(Rig(driver)))


@pytest.fixture(params=["535", "550"])
def real(request, make_rig):
    """NVIDIA's daemon, in each supported build."""
    return make_rig(request.param)


@pytest.fixture
def rig(make_rig):
    """NVIDIA's daemon, where its build makes no difference."""
    return make_rig("550")


@pytest.fixture
def sim(make_rig):
    """The simulator, for what needs a live server."""
    return make_rig(SIMULATED)


@pytest.fixture(scope="session")
def cluster():
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def gated():
    """A cluster with consumable capacity."""
    with contextlib.closing(Cluster(f"{GATE},DRAExtendedResource=true")) as cluster:
        grant_driver(cluster)
        yield cluster


@pytest.fixture(scope="session")
def grants(cluster):
    grant_reservations(cluster)


@pytest.fixture
def token(cluster, grants):
    """Of a reservation account that has the chart's permissions too."""
    return cluster.token(ACCOUNT)


@pytest.fixture
def pod_cgroups():
    with contextlib.closing(PodCgroups()) as cgroups:
        yield cgroups


@pytest.fixture(scope="session")
def node():
    with contextlib.closing(Node(retries_after="5s")) as node:
        node.start()
        yield node


@pytest.fixture
def link(cluster):
    with contextlib.closing(Link(cluster.port)) as link:
        yield link


CLUSTERS = {"chart_roles", "cluster", "installed", "gated"}
SLOW_FIXTURES = {*CLUSTERS, "node", "make_rig", "host", "pod_cgroups"}


def group_of(item):
    return "_".join(sorted(mark.args[0] for mark in item.iter_markers("xdist_group")))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Give the tests that share a cluster to one worker, and start with the longest groups."""
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        # Tests on a real kubelet take longest, so their modules are divided among three.
        lane = {getattr(item.module, "NODE", "node")} if "node" in item.fixturenames else None
        for group in lane or CLUSTERS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(group))
    yield
    items.sort(
        key=lambda item: ("node" not in item.fixturenames, not group_of(item), group_of(item))
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a `confined` test in a pytest of its own."""
    if is_confined() or not pyfuncitem.get_closest_marker("confined"):
        return None
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    argv = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", test]
    result = run_confined(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    if "1 passed" not in result.stdout:
        pytest.skip(result.stdout.splitlines()[-1].removeprefix("Skipped 1 test: "))
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """End what the next test must not inherit. pytest has no public way to do that early."""
    fixtures = item.session._setupstate
    if group_of(item) and nextitem and group_of(nextitem) != group_of(item):
        fixtures.teardown_exact(None)  # the group's clusters too, since even idle ones are costly
    elif item.get_closest_marker("spends") and nextitem:
        fixtures.teardown_exact(item.session)


def pytest_unconfigure(config):
    """End the output with what was skipped and why, so that a green run hides nothing."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    skipped = terminal.stats.get("skipped", []) if terminal else []
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, number in reasons.most_common():
        terminal.write_line(f"Skipped {count(number, 'test')}: {reason}", yellow=True)
