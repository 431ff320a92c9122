"""A container's own variables and mounts, against its share."""

import msgspec
import pytest

from mps_agent.inject import VISIBLE_DEVICES
from mps_agent.k8s.pod import Container
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE, Limits
from mps_agent.tenancy.containers import overrides


def found(env, mount="/tmp"):
    own = {"env": [{"name": name, "value": text} for name, text in env.items()]}
    container = msgspec.convert(own | {"volumeMounts": [{"mountPath": mount}]}, Container)
    return " ".join(map(str, overrides(container, Limits(2048, 20), "GPU-a")))


@pytest.mark.parametrize(
    "env",
    [
        {},
        {PIPE_VARIABLE: "/tmp/nvidia-mps/"},
        {VISIBLE_DEVICES: "GPU-a"},
        {MEMORY_VARIABLE: "0=1G", THREADS_VARIABLE: "20"},
    ],
)
def test_what_keeps_to_the_share_is_no_violation(env):
    assert found(env) == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (PIPE_VARIABLE, "/mps"),
        (VISIBLE_DEVICES, "all"),
        (MEMORY_VARIABLE, "0=3G"),
        (MEMORY_VARIABLE, "0=1G,1=1G"),
        (THREADS_VARIABLE, "21"),
    ],
)
def test_a_variable_that_defeats_the_share_is_named(name, text):
    assert f"sets {name}" in found({name: text})


def test_a_volume_over_the_pipe_is_named():
    assert "a volume at /run/nvidia-mps" in found({}, "/run/nvidia-mps/")
