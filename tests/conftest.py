import contextlib

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster, Link
from tests.support.rig import SIMULATED, Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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


@pytest.fixture
def link(cluster):
    with contextlib.closing(Link(cluster.port)) as link:
        yield link


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # one worker, and so one API server, for all that need it
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))
