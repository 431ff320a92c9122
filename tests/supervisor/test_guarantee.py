"""Who gives way when a pod's request is not there for it: the pure decision."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mps_agent.model.status import Violation
from mps_agent.supervisor.guarantee import SLACK_MIB, Holding, Pressure, pressure
from mps_agent.tenancy.enforcement import next_to_evict

T4 = 14910
NEIGHBOUR = Holding(10240, 10240, 0)


def gives_way(found):
    return [*found.over_limit, *(found.borrowers if found.is_needed else ())]


def test_four_workers_give_way_to_a_neighbour_but_not_when_alone():
    workers = Holding(3500, 3500, 13600)
    assert pressure([workers], T4, 0) == Pressure()
    assert pressure([NEIGHBOUR, workers], T4, 0) == Pressure(8930, over_limit=(1,))


def test_an_excess_that_fits_in_unbooked_memory_takes_nothing():
    assert pressure([NEIGHBOUR, Holding(3500, 3500, 4600)], T4, 0) == Pressure()


def test_a_small_error_in_the_figures_of_a_full_gpu_is_no_excess():
    assert (
        pressure([Holding(7423, 7423, 7423 + SLACK_MIB), Holding(7423, 7423, 0)], T4, 0)
        == Pressure()
    )


def test_a_pod_that_bursts_gives_way_only_on_real_need():
    bursting = Holding(2000, T4, 8000)
    lent = pressure([bursting, NEIGHBOUR], T4, 0)
    assert (lent.shortfall_mib, gives_way(lent)) == (3330, [])
    for needy in (replace(NEIGHBOUR, waits_to_start=True), replace(NEIGHBOUR, used_mib=6700)):
        assert gives_way(pressure([bursting, needy], T4, 0)) == [0]


def test_the_furthest_above_its_limit_comes_first_and_a_borrower_last():
    holdings = [Holding(1000, T4, 6000), Holding(1000, 1000, 3000), Holding(2000, 2000, 5000)]
    waiting = replace(NEIGHBOUR, waits_to_start=True)
    assert gives_way(pressure([*holdings, waiting], T4, 0)) == [2, 1, 0]


def test_no_other_pod_is_evicted_while_one_gives_its_memory_back():
    first, second = (Violation("over_share", "", pod_uid=str(n), harm_rank=n) for n in (0, 1))
    both = [second, first]
    assert next_to_evict(both, both, (), ()) == first
    assert next_to_evict(both, both, {"0"}, ()) is None
    assert next_to_evict(both, both, (), {"0"}) == second  # its budget has refused


@st.composite
def holdings(draw):
    request = draw(st.integers(100, 9000))
    limit = request + draw(st.sampled_from([0, 0, 3000, 9000]))
    flags = draw(st.tuples(st.booleans(), st.booleans()))
    used = draw(st.integers(0, 12000))
    return Holding(
        request, limit, used, draw(st.integers(1, 4)), flags[0], False, flags[1] and not used
    )


@given(st.lists(holdings(), max_size=6), st.sampled_from([0, 0, 300, 4000]))
def test_no_pod_within_its_request_gives_way_and_every_shortfall_ends_or_is_reported(pods, others):
    while leaving := gives_way(found := pressure(pods, T4, others)):
        pod = pods.pop(leaving[0])
        assert pod.mps
        assert pod.used_mib > pod.request_mib + SLACK_MIB
        assert any(each.used_mib < each.request_mib for each in pods)

    free = T4 - others - sum(each.used_mib for each in pods)
    owed = sum(max(0, each.request_mib - each.used_mib) for each in pods)
    overbooked = max(0, sum(each.request_mib for each in pods) - T4)  # reported as oversubscribed
    tolerated = SLACK_MIB * (1 + sum(each.processes for each in pods)) + overbooked
    if any(each.mps and each.used_mib < each.request_mib for each in pods):
        assert found.shortfall_mib or owed - free <= tolerated
    assert not found.over_limit
