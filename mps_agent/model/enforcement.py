"""This module reads `--on-violation`, which says which violations get a pod evicted."""

from mps_agent.model.errors import UsageError
from mps_agent.model.parsing import one_of
from mps_agent.model.status import ViolationKind
from mps_agent.model.text import listing

# A new pod cures these kinds, so a plain `evict` means them.
CURED_BY_EVICTION = (ViolationKind.OVER_SHARE, ViolationKind.OUTSIDE_MPS, ViolationKind.CUT_OFF)
# A new pod may be just as unfit, but an eviction frees the share that such a pod cannot use.
EVICTABLE = (*CURED_BY_EVICTION, ViolationKind.NOT_A_TENANT)
_action = one_of("report", "evict")


def evicted_kinds(text: str) -> frozenset[str]:
    """Read `report`, `evict`, or pairs as in `cut_off=evict,over_share=report`."""
    if "=" not in text:
        return frozenset(CURED_BY_EVICTION if _action(text) == "evict" else ())
    actions = {}
    for pair in text.split(","):
        kind, _, action = pair.partition("=")
        if (kind := kind.strip().replace("-", "_")) not in EVICTABLE:
            raise UsageError(f"{kind!r} is not one of {listing(EVICTABLE)}")
        actions[kind] = _action(action)
    return frozenset(kind for kind, action in actions.items() if action == "evict")


def on_violation(text: str) -> str:
    """Check the setting, and return it in its shortest spelling."""
    kinds = evicted_kinds(text)
    if kinds == set(CURED_BY_EVICTION):
        return "evict"
    return ",".join(f"{kind}=evict" for kind in sorted(kinds)) or "report"
