"""What a KAI pod may ask for beside its share, through the real API server."""

import pytest

from tests.webhook.pods import LABEL, dry_run, mps_pod, refusal, reserved


def test_a_divided_share_keeps_its_total_and_the_fraction_is_of_the_whole_gpu(api):
    group = reserved(api, **{"gpu-memory-mib": "14000", "gpu-total-mib": "15360", "gpu-sms": "40"})
    pod = api.create(mps_pod(**{"mps-agent.io/processes": "14"}))
    stamped = api.patch(pod, labels={LABEL: group})["metadata"]["annotations"]
    keys = "pinned-memory", "process-pinned-memory", "process-thread-percentage", "share-fraction"
    assert [stamped[f"mps-agent.io/{key}"] for key in keys] == ["0=7000M", "0=500M", "5", "0.0162"]


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("processes", "0", "mps-agent.io/processes: '0'"),
        ("processes", "41", "in 41 parts gives 97 MiB"),
        ("priority", "high", "normal, below-normal"),
        ("thread-limit", "false", "tenants.threadLimitOptOut"),
    ],
)
def test_an_option_that_cannot_work_is_refused(api, key, text, cause):
    pod = mps_pod(gpu_fraction="", gpu_memory="4000", **{f"mps-agent.io/{key}": text})
    assert cause in refusal(dry_run, api, pod)
