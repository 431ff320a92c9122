from hypothesis import given
from hypothesis import strategies as st

from mps_agent.k8s.pod import Metadata, OwnerReference, Pod
from mps_agent.model.fleet import capacity, gpus_needed
from mps_agent.model.limits import Limits
from mps_agent.model.status import GpuStatus, GroupStatus, State, TenantStatus


def group(name, *tenants, state=State.READY):
    gpu = GpuStatus(name="T4", memory_mib=1000)
    known = {"live": True, "tenants_known": True, "node": "n"}
    return GroupStatus(name=name, state=state, gpu=gpu, tenants=list(tenants), **known)


def pod(name, mib, claim=None):
    return TenantStatus("team", name, share=Limits(mib), claim=claim)


def test_shares_are_packed_whole_and_a_claim_counts_once():
    groups = [group(f"g{n}", pod(f"p{n}", mib)) for n, mib in enumerate((600, 600, 600, 100))]
    groups.append(group("shared", pod("a", 100, "claim"), pod("b", 100, "claim")))
    found = capacity([*groups, group("dead", pod("old", 900), state=State.UNSUPERVISED)])
    ((model,), (team,)) = found.models, found.namespaces
    assert (model.gpus, model.booked_mib, model.gpus_needed) == (5, 2000, 3)
    assert (team.pods, team.booked_mib, team.used_mib, found.unknown) == (6, 2000, None, ["n/dead"])


@given(st.lists(st.integers(1, 1000), max_size=40))
def test_no_two_gpus_are_left_half_empty(shares):
    assert sum(shares) / 1000 <= gpus_needed(shares, 1000) < 2 * sum(shares) / 1000 + 1


def test_a_workload_keeps_its_name_over_rollouts_and_runs():
    def workload(kind, name, **labels):
        return Pod(
            Metadata("pod", labels=labels, owner_references=(OwnerReference(kind, name),))
        ).workload

    assert workload("ReplicaSet", "llm-5d4f", **{"pod-template-hash": "5d4f"}) == "llm"
    assert (workload("Job", "nightly-29312345"), workload("StatefulSet", "db")) == ("nightly", "db")
