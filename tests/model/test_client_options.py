import pytest
from hypothesis import given
from hypothesis import strategies as st

from mps_agent.linux.cgroups import Owner, parse_owner
from mps_agent.model.client_options import ANNOTATIONS, CLAIM_PARAMETERS, ClientOptions
from mps_agent.model.enforcement import DEFAULT, actions, evicts, on_violation
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits
from mps_agent.model.status import Violation


@given(st.integers(4800, 200_000), st.integers(0, 200_000), st.integers(1, 48), st.integers(1, 100))
def test_the_parts_fit_the_share_and_an_engine_that_plans_by_them_fits_its_part(
    mib, rest, n, threads
):
    env = ClientOptions(n).variables(Limits(mib, threads), mib + rest, least_threads=5)
    part = int(env["GPU_SHARE_MIB"])
    assert mib - n < n * part <= mib
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == f"0={part}M"
    assert min(threads, 5) <= int(env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]) <= threads
    assert 0 < float(env["GPU_SHARE_FRACTION"]) * (mib + rest) <= part - min(1536, part // 2) + 1e-6


def test_one_request_fits_an_l4_and_an_h100():
    for total, fraction in ((23034, "0.2889"), (81559, "0.0816")):
        assert ClientOptions().variables(Limits(8192), total)["GPU_SHARE_FRACTION"] == fraction


def test_a_large_share_leaves_eight_percent_and_a_small_one_half():
    for mib, fraction in ((40000, "0.4600"), (2000, "0.0125")):
        assert ClientOptions().variables(Limits(mib), 80000)["GPU_SHARE_FRACTION"] == fraction


def test_annotations_and_parameters_read_alike():
    texts = dict(zip(ANNOTATIONS.values(), (" 4", "Below_Normal", "False"), strict=True))
    values = {"processes": 4, "priority": "below-normal", "threadLimit": False}
    wanted = ClientOptions(4, "below-normal", False)
    assert ClientOptions.parse(texts, ANNOTATIONS) == wanted
    assert ClientOptions.parse(values, CLAIM_PARAMETERS) == wanted
    for key, bad in (
        ("processes", 0),
        ("processes", 2.5),
        ("priority", "high"),
        ("threadLimit", 0),
    ):
        with pytest.raises(UsageError, match=key):
            ClientOptions.parse({key: bad}, CLAIM_PARAMETERS)


@pytest.mark.parametrize(
    ("setting", "evicted"),
    [
        (DEFAULT, {"cut_off", "harmful", "borrowed"}),
        ("over-share=evict", {"cut_off", "harmless", "harmful", "borrowed"}),
        ("over_share=report", {"cut_off"}),
        ("cut-off=report", {"harmful", "borrowed"}),
        ("evict", {"cut_off", "harmless", "harmful", "borrowed"}),
        ("report", set()),
    ],
)
def test_a_named_kind_changes_only_its_own_default(setting, evicted):
    violations = {
        "cut_off": Violation("cut_off", ""),
        "short": Violation("short_share", ""),
        "harmless": Violation("over_share", ""),
        "harmful": Violation("over_share", "", harm_rank=0),
        "borrowed": Violation("borrowed", "", harm_rank=1),
    }
    by_kind = actions(on_violation(setting))
    assert {name for name, each in violations.items() if evicts(by_kind, each)} == evicted


def test_only_some_kinds_can_be_named():
    assert on_violation(",".join(f"{kind}=report" for kind in actions(DEFAULT))) == "report"
    with pytest.raises(UsageError, match="client_cap"):
        on_violation("client_cap=evict")


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        ("/system.slice/triton.service", Owner("triton.service")),
        ("/user.slice/user-7.slice/user@7.service/app.slice/a.service/x", Owner("a.service")),
        ("/user.slice/user-7.slice/session-3.scope", Owner()),
        (f"/system.slice/docker-{'ab' * 32}.scope", Owner(container="ab" * 6)),
        (f"/docker/{'ab' * 32}", Owner(container="ab" * 6)),
        ("/system.slice/gpu07_slurmstepd.scope/job_7", Owner("Slurm job 7")),
        ("/system.slice/slurmstepd.scope/job_41/step_0/user/task_0", Owner("Slurm job 41")),
    ],
)
def test_a_clients_unit_or_container(path, owner):
    assert parse_owner(f"3:cpu:/\n0::{path}\n") == owner
