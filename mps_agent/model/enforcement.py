"""This module reads `--on-violation`, which says which violations get a pod evicted."""

from mps_agent.model.errors import UsageError
from mps_agent.model.parsing import one_of
from mps_agent.model.status import ViolationKind
from mps_agent.model.text import listing

# By default a pod is evicted only if it cannot work anyway.
DEFAULT_ACTIONS: dict[str, str] = {
    ViolationKind.CUT_OFF: "evict",
    ViolationKind.NO_RESERVATION: "evict",
    ViolationKind.NOT_A_TENANT: "evict",
    ViolationKind.OUTSIDE_MPS: "report",
    ViolationKind.OVER_SHARE: "report",
}
EVICTABLE = tuple(DEFAULT_ACTIONS)
_action = one_of("report", "evict")


def evicted_kinds(text: str) -> frozenset[str]:
    """Read `report`, `evict`, or pairs as in `over_share=evict`, which change the defaults."""
    if "=" not in text:
        return frozenset(EVICTABLE if _action(text) == "evict" else ())
    actions = dict(DEFAULT_ACTIONS)
    for pair in text.split(","):
        kind, _, action = pair.partition("=")
        if (kind := kind.strip().replace("-", "_")) not in EVICTABLE:
            raise UsageError(f"{kind!r} is not one of {listing(EVICTABLE)}")
        actions[kind] = _action(action)
    return frozenset(kind for kind, action in actions.items() if action == "evict")


def on_violation(text: str) -> str:
    """Check the setting, and return one spelling for all that mean the same."""
    kinds = evicted_kinds(text)
    if len(kinds) in (0, len(EVICTABLE)):
        return "evict" if kinds else "report"
    return ",".join(f"{kind}={'evict' if kind in kinds else 'report'}" for kind in EVICTABLE)


DEFAULT = ",".join(f"{kind}={action}" for kind, action in DEFAULT_ACTIONS.items())
