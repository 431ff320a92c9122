"""The one function that decides limits, compute mode, gate, state and reason."""

import pytest
from msgspec.structs import replace

from mps_agent.model.codes import Reason
from mps_agent.model.limits import Limits
from mps_agent.model.status import GateState, State
from mps_agent.supervisor.desired import Tenancy
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.machine import Machine, Phase
from mps_agent.supervisor.policy import Decision, Observed, Orphans, Shutdown, decide
from tests.testbed.values import NO_OVERRIDES, desired, tenant

ANSWERING = Machine(Phase.RUNNING, answered=True)
HEALTHY = Observed(ANSWERING, Health(has_served=True), last=Decision(state=State.READY))
SMALL, WIDE, LARGE = Limits(2000, 13), Limits(1000, 60), Limits(7680, 50)


def test_the_ceiling_rises_at_once_and_falls_after_the_hold_down():
    history = [
        (0, [], Limits()),
        (1, [SMALL], Limits()),  # a client runs without a ceiling
        (11, [SMALL], SMALL),
        (12, [SMALL, LARGE], LARGE),
        (13, [SMALL, WIDE], Limits(7680, 60)),
        (22, [SMALL], Limits(7680, 60)),
        (23, [SMALL], Limits(2000, 60)),
        (32, [SMALL], SMALL),
        (33, [], Limits()),
    ]
    decision = Decision()
    for now, shares, expected in history:
        tenancy = Tenancy(True, tuple(map(tenant, shares)), hold_down=10)
        observed = Observed(last=decision, has_clients=True)
        decision = decide(desired(tenancy=tenancy), NO_OVERRIDES, observed, now)
        assert decision.limits == expected, now


def test_without_a_current_list_the_ceiling_stays_and_no_gate_opens_on_the_whole_gpu():
    history = [
        (0, Tenancy(False), Limits(), GateState.AWAITING_TENANTS),
        (100, Tenancy(False), Limits(), GateState.AWAITING_TENANTS),
        (101, Tenancy(True, (tenant(SMALL),)), SMALL, GateState.OPEN),
        (102, Tenancy(False), SMALL, GateState.OPEN),
        (1000, Tenancy(False, expected=(LARGE,)), LARGE, GateState.OPEN),  # the kubelet starts one
        (2000, Tenancy(False, (tenant(SMALL),)), LARGE, GateState.OPEN),
        (2001, Tenancy(True, (tenant(SMALL),)), SMALL, GateState.OPEN),
    ]
    decision = Decision()
    for now, tenancy, limits, gate in history:
        observed = replace(HEALTHY, last=decision, probed=limits)
        decision = decide(desired(tenancy=tenancy), NO_OVERRIDES, observed, now)
        assert (decision.limits, decision.gate) == (limits, gate), now


def test_the_limit_is_the_lower_of_the_ceiling_and_the_configured_or_overridden_one():
    tenancy = Tenancy(True, (tenant(LARGE), tenant(Limits(15000, 99), mps=False)))
    wanted = desired(limits=Limits(4000, 80), tenancy=tenancy)
    assert decide(wanted, NO_OVERRIDES, HEALTHY, 0).limits == Limits(4000, 50)
    overrides = NO_OVERRIDES.with_limits(Limits(None, 10), SMALL)
    assert decide(desired(limits=SMALL), overrides, HEALTHY, 0).limits == Limits(None, 10)


@pytest.mark.parametrize(
    ("tenancy", "expected"),
    [
        (None, True),
        (Tenancy(True, (tenant(SMALL),)), True),
        (Tenancy(False, (tenant(SMALL),)), False),
        (Tenancy(True, ()), False),
        (Tenancy(True, (tenant(SMALL), tenant(SMALL, mps=False))), False),
    ],
)
def test_the_exclusive_mode_never_shuts_out_a_pod_without_mps(tenancy, expected):
    wanted = desired(tenancy=tenancy, compute_mode="exclusive")
    assert decide(wanted, NO_OVERRIDES, HEALTHY, 0).exclusive is expected
    assert not decide(wanted, replace(NO_OVERRIDES, stopped=True), HEALTHY, 0).exclusive


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, (True, "ready", "")),
        ({"draining": True}, (False, "ready", "")),
        ({"health": Health()}, (False, "starting", "ServerStarting")),
        ({"health": Health(fault="x")}, (False, "degraded", "GpuFault")),
        ({"orphans": Orphans([7], [8])}, (True, "degraded", "ServerOrphaned")),
        ({"mode_problem": Reason("ComputeModeFailed")}, (True, "degraded", "ComputeModeFailed")),
        ({"machine": replace(ANSWERING, misses=1, reason=Reason("A"))}, (False, "degraded", "A")),
        ({"machine": Machine(Phase.WAITING, reason=Reason("B"))}, (False, "down", "B")),
        ({"shutdown": Shutdown(True, 1)}, (False, "stopping", "WaitingForClients")),
        ({"shutdown": Shutdown(False, 1)}, (False, "stopping", "CuttingOffClients")),
    ],
)
def test_gate_state_and_reason(change, expected):
    decision = decide(desired(), NO_OVERRIDES, replace(HEALTHY, **change), 0)
    assert (decision.gate is GateState.OPEN, decision.state, decision.reason.code) == expected


def test_an_adopted_daemon_is_not_ready_before_it_has_the_new_limits():
    def state(**known):
        return decide(desired(limits=LARGE), NO_OVERRIDES, replace(HEALTHY, **known), 0).state

    assert state(last=Decision(state=State.STARTING), probed=SMALL) == "starting"
    assert state(last=Decision(state=State.STARTING), probed=LARGE) == "ready"
    assert (
        state(last=Decision(state=State.READY), probed=SMALL) == "ready"
    )  # a moving ceiling makes no flicker
