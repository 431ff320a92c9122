"""Plain values for the tests of pure functions."""

from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.overrides import Overrides
from mps_agent.settings import AgentSettings
from mps_agent.supervisor.desired import Desired, Tenant
from testbed.rig import uuid

T4 = Gpu(0, uuid(0), "Tesla T4", 15360, None, (7, 5))
NO_OVERRIDES = Overrides(gpu=T4.uuid)


def desired(gpu=T4, name="gpu0", limits=None, tenancy=None, **settings):
    return Desired(name, gpu, "test", AgentSettings(**settings), limits or Limits(), tenancy)


def tenant(share, mps=True, name="pod"):
    return Tenant("default", name, f"uid-of-{name}", mps, share)
