"""KAI's sharing annotations, as shares of a T4."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity as clients_quantity

from mps_agent.k8s.pod import Pod, parse_quantity
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits, ThreadRule
from mps_agent.sources.kai.request import parse_request
from mps_agent.sources.kai.sharing import entitlement
from tests.testbed.cluster import tenant_pod

FRACTION, MEMORY = "gpu-fraction", "gpu-memory"
REQUEST = "nvidia.com/container.main.gpu-memory.request"
LIMIT = "nvidia.com/container.main.gpu-memory.limit"
PORTION = "kai.scheduler/container.main.gpu-memory.portion.limit"


@given(st.from_regex(r"[0-9]{1,6}(\.[0-9]{1,3})?([KMGTPE]i|[numkMGTPE]|e-?[0-9])?", fullmatch=True))
def test_quantities_agree_with_the_kubernetes_client(text):
    assert parse_quantity(text) == clients_quantity(text)


@pytest.mark.parametrize(
    ("annotations", "request_mib", "limit_mib", "threads"),
    [
        ({REQUEST: "1.5Gi"}, 1536, 1536, 10),
        ({REQUEST: "1073741824"}, 1024, 1024, 6),
        ({LIMIT: "2G"}, 1907, 1907, 12),
        ({REQUEST: "3Gi", LIMIT: "80Gi"}, 3072, 15360, 20),
        ({MEMORY: "4096", REQUEST: "4Gi", FRACTION: ""}, 4096, 4096, 26),
        ({FRACTION: "0.9", REQUEST: "3Gi"}, 3072, 3072, 20),
        ({FRACTION: "0.25", "gpu-fraction.limit": "0.5"}, 3840, 7680, 25),
        ({FRACTION: "0.25", "gpu-fraction.limit": "0.5", PORTION: ".5"}, 3840, 7680, 25),
        ({FRACTION: "0.25", PORTION: "0.5", REQUEST: "3840Mi", LIMIT: "7680Mi"}, 3840, 7680, 25),
        ({MEMORY: "4096", "gpu-memory.limit": "6Gi"}, 4096, 6144, 26),
        ({MEMORY: "4096", "gpu-memory.limit": "6Gi", REQUEST: "4Gi", LIMIT: "6Gi"}, 4096, 6144, 26),
    ],
)
def test_forms(annotations, request_mib, limit_mib, threads):
    request = parse_request(annotations)
    assert (request.request_mib(15360), request.on(15360)) == (
        request_mib,
        Limits(limit_mib, threads),
    )


@pytest.mark.parametrize(
    ("annotations", "cure"),
    [
        *[({REQUEST: text}, "counts bytes") for text in ("4096", "", "-1Gi", "4GB", "9Ei")],
        ({REQUEST: "2Gi", LIMIT: "2G"}, "Raise the limit"),
        ({FRACTION: "0.5", PORTION: "0.25"}, "Raise the limit"),
        ({MEMORY: "4096", "gpu-memory.limit": "1Gi"}, "Raise the limit"),
        ({FRACTION: "0.5", PORTION: "1"}, "between 0 and 1"),
        ({MEMORY: "4096", REQUEST: "4G"}, "Keep one"),
        ({MEMORY: "4096", LIMIT: "6Gi"}, "Replace the latter"),
        ({REQUEST: "1Gi", PORTION: "0.5"}, "a limit for gpu-fraction"),
        ({"gpu-memory.limit": "1Gi"}, "a limit for gpu-memory"),
        ({REQUEST: "1Gi", "gpu-fraction-container-name": "other"}, "Name the same"),
        ({REQUEST: "1Gi", LIMIT.replace("main", "other"): "2Gi"}, "Name the same"),
        ({"nvidia.com/container.main.\x1b": "1"}, r"does not know .*\\x1b"),
    ],
)
def test_refusals_name_the_cure(annotations, cure):
    with pytest.raises(UsageError, match=cure):
        parse_request(annotations)


@pytest.mark.parametrize(("factor", "threads"), [(1, 29), (1.1, 31), (2, 58), (4, 100)])
def test_the_factor_multiplies_only_the_threads(factor, threads):
    assert parse_request({FRACTION: "0.29"}).on(15360, ThreadRule(factor)) == Limits(4454, threads)


@pytest.mark.parametrize(
    "later", [{REQUEST: "4454Mi"}, {REQUEST: "4000Mi"}, {REQUEST: "junk"}, {"gpu-memory.new": "1"}]
)
def test_what_is_written_after_the_stamps_does_not_move_the_share(later):
    stamps = {"mps-agent.io/pinned-memory": "0=4454M", "mps-agent.io/thread-percentage": "29"}
    pod = msgspec.convert(tenant_pod(mps="true", gpu_fraction="0.29", **stamps, **later), Pod)
    granted = entitlement(pod, "g", 15360)
    assert (granted.mps, granted.share) == (True, Limits(4454, 29))
