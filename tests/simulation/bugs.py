"""Bugs that the simulation must find. Each misleads one decision, and leaves its code alone."""

from msgspec.structs import replace

from mps_agent.model.limits import Limits
from mps_agent.model.status import GateState
from mps_agent.supervisor import gpu, group, hardware, health, machine, plan, policy, proof, wedge

CUT_OFF = "no client is cut off"


def misled(owner, name, position, change):
    """Return what to patch so that a function gets one of its arguments changed."""
    right = getattr(owner, name)

    def wrong(*arguments):
        return right(*arguments[:position], change(arguments[position]), *arguments[position + 1 :])

    return owner, name, wrong


def blind(owner, name, position, **fields):
    return misled(owner, name, position, lambda given: replace(given, **fields))


def blind_plan(**fields):
    return misled(plan, "_obstacles", 0, lambda given: [replace(x, **fields) for x in given])


def _no_name_is_taken(existing, targets, right=plan._obstacles):
    found = right(existing, targets)
    return {name: why for name, why in found.items() if why is not plan.Obstacle.NAME_TAKEN}


def _one_verdict_is_enough(watch):
    return replace(watch, hangs=2 * watch.hangs)


def _all_are_measured(result):
    return replace(result, measured=result.listed | result.arrived)


def _any_mps_tenant_is_enough(desired):
    if not desired.tenancy:
        return desired
    tenants = tuple(replace(each, mps=True) for each in desired.tenants)
    return replace(desired, tenancy=replace(desired.tenancy, tenants=tenants))


def _a_seen_tenant_is_enough(*arguments):
    decision = policy.decide(*arguments)
    if decision.gate is GateState.AWAITING_TENANTS and decision.needs.present != Limits():
        return replace(decision, gate=GateState.OPEN)
    return decision


def _any_sample_shows_a_reset(state, sample, now, right=hardware.observe):
    after = right(state, sample, now)
    return after if sample.lost or sample.damaged else replace(after, reset_due=None)


# By name: what to patch, and the invariant that must break.
BUGS = {
    "orphan": ((gpu.UsageTracker, "_orphans_clients", lambda self: set()), CUT_OFF),
    "one miss": ((machine, "MAX_MISSES", 1), "no needless restart"),
    "early gate": (
        (group, "decide", _a_seen_tenant_is_enough),
        "the ceiling is there before the gate opens",
    ),
    "exclusive": (
        misled(policy, "_wants_exclusive", 0, _any_mps_tenant_is_enough),
        "the mode is right",
    ),
    "clients": (blind_plan(has_clients=False), CUT_OFF),
    "mount": (blind_plan(mounted=False), "a directory that is in use stays"),
    "name": ((plan, "_obstacles", _no_name_is_taken), "a name has one directory"),
    "drop": (
        blind(plan, "_target", 0, dropped=False),
        "(a dropped GPU is let go|status shows what waits)",
    ),
    "wedge": (
        blind(policy, "_refusal", 0, verdict=None, suspicion=None),
        "(no work is admitted after a hung canary|the gate is right again)",
    ),
    "fault": (blind(health, "refusal", 0, fault=None), "no work is admitted after a GPU fault"),
    "lost server": (
        blind(health, "refusal", 0, failure=None),
        "no work is admitted after a failed server",
    ),
    "fork": (
        blind(health, "refusal", 0, cannot_fork=False),
        "no work is admitted after a failed fork",
    ),
    "Xid": (
        (hardware, "observe", _any_sample_shows_a_reset),
        "no work is admitted after an Xid that needs a reset",
    ),
    "holder": (blind(wedge, "next_step", 1, holders=frozenset()), CUT_OFF),
    "slow canary": (misled(wedge, "next_step", 0, _one_verdict_is_enough), CUT_OFF),
    "a listed client is served": (
        misled(wedge, "observe", 1, _all_are_measured),
        "(an idle wedged server is replaced|the group is degraded)",
    ),
    "ignored limits": (
        blind(proof, "judge", 0, exceeded_its_share=False),
        "limits are proved, or found to be ignored",
    ),
}
