import pytest

from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE
from mps_agent.model.visibility import VISIBLE_VARIABLE, VisibleGpu, ordinals, own_share

GPUS = [VisibleGpu(n, f"GPU-a000000{n}-73be-0f42-aaaa-000000000000", "T4") for n in range(4)]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,3", {2: 0, 3: 1}),
        (" 3 , 0", {3: 0, 0: 1}),
        ("GPU-a0000001", {1: 0}),
        ("GPU-a000", {}),  # the start of several
        ("0,2,-1,1", {0: 0, 2: 1}),
        ("7,1", {1: 1}),  # no group has GPU 7
        ("", {}),
        ("NoDevFiles", {}),
    ],
)
def test_the_visible_gpus_and_their_numbers(visible, expected):
    found = ordinals(GPUS, {VISIBLE_VARIABLE: visible})
    assert {device.number: ordinal for device, ordinal in found.items()} == expected


def test_a_number_among_different_models_needs_the_order_of_the_bus():
    mixed = [*GPUS, VisibleGpu(4, "GPU-b0000000", "A100")]
    with pytest.raises(UsageError, match="CUDA_DEVICE_ORDER"):
        ordinals(mixed, {VISIBLE_VARIABLE: "0"})
    assert ordinals(mixed, {VISIBLE_VARIABLE: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == {
        GPUS[0]: 0
    }
    assert list(ordinals(mixed, {VISIBLE_VARIABLE: "GPU-b"})) == mixed[4:]


@pytest.mark.parametrize(
    ("text", "ordinal", "mib"),
    [
        ("0=6G,1=2G", 0, 6144),
        ("0=6G,1=2G", 1, 2048),
        ("0=1G,GPU-a0000002=3G", 1, 3072),
        ("0=6G,1=2G", 2, 2048),
    ],
)
def test_the_memory_entry_of_that_gpu_counts(text, ordinal, mib):
    assert own_share({MEMORY_VARIABLE: text}, GPUS[2], ordinal).memory_mib == mib
