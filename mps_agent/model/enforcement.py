"""Reads `--on-violation`, which says which violations get a pod evicted."""

from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import UsageError
from mps_agent.model.parsing import one_of
from mps_agent.model.status import Violation
from mps_agent.model.text import listing

IF_HARMFUL = "evict-if-harmful"  # only while it takes what another pod has booked
# By default a pod is evicted only if it cannot work anyway, or keeps another from working.
DEFAULT_ACTIONS: dict[str, str] = {
    ViolationKind.CUT_OFF: "evict",
    ViolationKind.NO_RESERVATION: "evict",
    ViolationKind.NOT_A_TENANT: "evict",
    ViolationKind.OUTSIDE_MPS: "report",
    ViolationKind.OVER_SHARE: IF_HARMFUL,
}
_action = one_of("report", "evict")
_action_on_excess = one_of("report", "evict", IF_HARMFUL)


def actions(text: str) -> dict[str, str]:
    """Read `report`, `evict`, or pairs as in `over_share=evict`, which change the defaults."""
    if "=" not in text:
        return dict.fromkeys(DEFAULT_ACTIONS, _action(text))
    found = dict(DEFAULT_ACTIONS)
    for pair in text.split(","):
        kind, _, action = pair.partition("=")
        if (kind := kind.strip().replace("-", "_")) not in DEFAULT_ACTIONS:
            raise UsageError(f"{kind!r} is not one of {listing(DEFAULT_ACTIONS)}")
        found[kind] = (_action_on_excess if kind == ViolationKind.OVER_SHARE else _action)(action)
    return found


def evicts(by_kind: dict[str, str], violation: Violation) -> bool:
    """Say whether these `actions` get a pod evicted. Borrowed memory counts as a harmful excess."""
    is_borrowed = violation.kind == ViolationKind.BORROWED
    action = by_kind.get(ViolationKind.OVER_SHARE if is_borrowed else violation.kind)
    is_due = action == "evict" or (action == IF_HARMFUL and violation.harm_rank is not None)
    return is_due and not violation.spared


def on_violation(text: str) -> str:
    """Check the setting, and return one spelling for all that mean the same."""
    by_kind = actions(text)
    if len(alike := set(by_kind.values())) == 1:
        return alike.pop()
    return ",".join(f"{kind}={action}" for kind, action in by_kind.items())


DEFAULT = ",".join(f"{kind}={action}" for kind, action in DEFAULT_ACTIONS.items())
