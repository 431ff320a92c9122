import pytest

from tests.testbed.dra import DraNode


@pytest.fixture
def driver(rig, gated):
    rig.gpus(2)
    with DraNode(rig, gated) as driver:
        driver.offers(0, 1)
        yield driver
