"""What a DaemonSet's agent does after SIGTERM: in a model of the control plane."""

import msgspec
import pytest

from mps_agent.k8s.nodes import DaemonSet, Node
from mps_agent.tenancy import departure
from mps_agent.tenancy.departure import Ending, Prospect, Stay, Use, decide
from tests.simulation.control_plane import EVIDENCE, REPLACEMENTS, daemon_set, play
from tests.simulation.world import Breach

SEEDS = range(300)


def test_no_control_plane_makes_an_agent_end_a_client_without_evidence():
    outcomes = {play(seed) for seed in SEEDS}
    assert outcomes >= {
        *((cause, "END_CLIENTS") for cause in EVIDENCE),
        *((cause, end) for cause in REPLACEMENTS for end in ("handed over", "serves on", "LEAVE")),
        *((cause, "LEAVE") for cause in ("uninstall", "no deletion")),
        ("uninstall", "serves on"),
    }


def mistaking(actual, taken_for):
    """A bug that hands the real decision one wrong observation."""

    def wrong(wait, *rest):
        return decide(wait, *(taken_for if each is actual else each for each in rest))

    return departure, "decide", wrong


async def always(*_):
    return True


async def never(*_):
    return False


NO_EVIDENCE = "clients end only on evidence"
BUGS = {
    "no pod was seen, so none comes": (
        mistaking(Prospect.NO_POD_YET, Prospect.UNWANTED),
        NO_EVIDENCE,
    ),
    "silence is an uninstall": (mistaking(Prospect.UNKNOWN, Prospect.UNWANTED), NO_EVIDENCE),
    "SIGTERM is a shutdown": (mistaking(Prospect.NOT_DELETED, Prospect.SHUTDOWN), NO_EVIDENCE),
    "one look is enough": ((departure, "CONFIRM_FOR", 0), NO_EVIDENCE),
    "no other pool counts": ((departure, "is_agent_pod", lambda *_: False), NO_EVIDENCE),
    "the status is current": ((departure, "_are_idle", always), NO_EVIDENCE),
    "idle is vacant": (mistaking(Use.TENANTS, Use.VACANT), "tenants are kept for the next pod"),
    "silence is no deletion": (
        mistaking(Prospect.UNKNOWN, Prospect.NOT_DELETED),
        "tenants are kept for the next pod",
    ),
    "a pod always comes": (
        mistaking(Prospect.UNKNOWN, Prospect.POD_STARTS),
        "no pod is held for nothing",
    ),
    "every node is wanted": (
        (DaemonSet, "may_want", lambda *_: True),
        "the agent acts on evidence",
    ),
    "nobody is evicted": ((departure.Departure, "_evict_tenants", never), "evicted first"),
    "it never steps out": ((departure.Departure, "_step_out", always), "the next pod comes"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(monkeypatch, bug):
    planted, invariant = BUGS[bug]
    monkeypatch.setattr(*planted)
    with pytest.raises(Breach, match=f"{invariant}$"):
        for seed in SEEDS:
            play(seed)


def test_a_vacant_node_is_served_for_as_long_as_a_broken_pod_is_on_it():
    assert decide(Stay(0), Prospect.POD_STARTS, Use.VACANT, 1e6)[1] is Ending.SERVE


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([{"matchExpressions": [["pool", "In", ["a", "b"]], ["pool", "Exists"]]}], True),
        ([{"matchExpressions": [["pool", "In", ["a"]], ["zone", "Exists"]]}], False),
        ([{"matchExpressions": [["zone", "In", ["a"]]]}], False),
        ([{"matchExpressions": [["zone", "NotIn", ["a"]], ["zone", "DoesNotExist"]]}], True),
        ([{"matchExpressions": [["pool", "DoesNotExist"]]}], False),
        ([{"matchExpressions": [["pool", "Gt", ["1"]]]}], True),
        ([{"matchFields": [["metadata.name", "NotIn", ["node"]]]}], False),
        ([{"matchFields": [["metadata.name", "In", [name]]]} for name in ("x", "node")], True),
    ],
)
def test_node_affinity(terms, expected):
    def requirement(words):
        return dict(zip(("key", "operator", "values"), words, strict=False))

    terms = [{kind: list(map(requirement, own)) for kind, own in term.items()} for term in terms]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    found = msgspec.convert(daemon_set("dra", affinity={"nodeAffinity": required}), DaemonSet)
    node = msgspec.convert({"metadata": {"name": "node", "labels": {"pool": "a"}}}, Node)
    assert found.may_want(node) is expected
