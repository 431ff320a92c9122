"""The node service closes GPUs and clears dead groups, with the chart's rights on an API server."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import msgspec
import pytest

from mps_agent.k8s.pod import Pod
from mps_agent.sources.kai import closing, names
from tests.testbed.cluster import KAI, Refused, free_port, reservation_pod, tenant_pod
from tests.testbed.kai import LABEL
from tests.testbed.waiting import eventually

NOW = datetime(2030, 1, 1, tzinfo=UTC)
OURS = {names.STATE: "ready", names.TAKES_WORK: "true", names.GPU_UUID: "GPU-1"}
SICK = OURS | {names.TAKES_WORK: "false"}
FAILED = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}


def later(**span):
    return (NOW + timedelta(**span)).isoformat()


def reservation(annotations, phase="Running", state="running"):
    status = {"phase": phase, "containerStatuses": [{"state": {state: {}}}]}
    return msgspec.convert({"metadata": {"annotations": annotations}, "status": status}, Pod)


@pytest.mark.parametrize(
    ("pod", "why"),
    [
        (reservation(OURS), None),
        (reservation({}), None),
        (reservation(SICK), "no new work"),
        (reservation(OURS, state="waiting"), "not running"),
        (reservation(OURS, "Pending", "waiting"), None),
        (reservation({names.CLOSE_FOR_REFUSAL: later(seconds=1)}), "turned an MPS pod away"),
        (reservation(OURS | {names.CLOSE_FOR_RENEWAL: later(minutes=5)}), "renew"),
        (reservation({names.CLOSE_FOR_RENEWAL: later(seconds=-1)}), None),
        (reservation({names.CLOSE_FOR_RENEWAL: later(days=400)}), None),
        (reservation({names.CLOSE_FOR_RENEWAL: "2030-01-01T00:01:00"}), None),
        (reservation({names.CLOSE_FOR_RENEWAL: "soon"}), None),
    ],
)
def test_a_gpu_is_closed_only_for_a_present_reason_and_while_a_pod_stays(pod, why):
    found = closing.reason_to_close(pod, True, NOW)
    assert why in found if why else found is None
    assert closing.reason_to_close(pod, False, NOW) is None


def test_a_fraction_that_an_administrator_has_set_stays():
    by_hand = reservation({names.FRACTION: "0.99"})
    assert closing.changes(by_hand, None) == closing.changes(by_hand, "sick") == {}


class Group:
    """A reservation that no agent runs in, with one running pod."""

    def __init__(self, cluster, said=OURS, status=None, stamped_gpu="GPU-1", mps=True):
        self.cluster, self.name = cluster, str(uuid4())
        self.reservation = cluster.create(reservation_pod(self.name))
        self.says(said)
        if status:
            cluster.call("PATCH", f"{cluster.path(self.reservation)}/status", {"status": status})
        stamps = {names.GROUP_STAMP: self.name, names.GPU_STAMP: stamped_gpu} if mps else {}
        pod = tenant_pod(spec={"nodeName": "node1"}, labels={LABEL: self.name}, **stamps)
        self.pod = cluster.create(pod)

    def says(self, annotations):
        self.cluster.patch(self.reservation, annotations=annotations)

    @property
    def is_closed(self):
        return self.cluster.annotations(self.reservation).get(names.FRACTION) == "0.99"

    @property
    def is_evicted(self):
        return "deletionTimestamp" in self.cluster.get(self.pod)["metadata"]

    @property
    def has_reservation(self):
        return self.name in str(self.cluster.call("GET", f"/api/v1/namespaces/{KAI}/pods"))


@pytest.fixture
def serve(on_call, sim):
    def start(*words):
        for name in ("pods", "plugins_registry"):
            (sim.dir / "kubelet" / name).mkdir(parents=True, exist_ok=True)
        token = on_call.cluster.token("mps-agent-node", "mps-agent")
        config = on_call.cluster.kubeconfig(sim.dir / "node", token)
        words += "--csi", f"--kubelet-dir={sim.dir}/kubelet", f"--port={free_port()}"
        env = {"NODE_NAME": "node1", "KUBECONFIG": str(config)}
        return sim.start("node", "--address=127.0.0.1", *words, env=env)

    return start


def has_looked(cluster):
    """Wait until the service has been through all groups that there are now."""
    for _ in range(2):
        group = Group(cluster, SICK)
        eventually(lambda group=group: group.is_closed)


def test_only_pods_that_can_never_run_again_are_evicted(on_call, serve):
    cluster = on_call.cluster
    doomed = {
        "has ended (UnexpectedAdmissionError)": Group(cluster, status=FAILED),
        "is gone": Group(cluster),
        "was made again on another GPU": Group(cluster, stamped_gpu="GPU-2"),
        "was made again without MPS": Group(cluster, {names.GPU_UUID: "GPU-1"}),
    }
    cluster.delete(doomed["is gone"].reservation)
    unneeded, ending = Group(cluster, status=FAILED, mps=False), Group(cluster)
    cluster.delete(ending.reservation, grace=300)
    spared = [unneeded, ending, Group(cluster), Group(cluster, SICK)]
    serve()
    for fate, group in doomed.items():
        assert fate in eventually(lambda group=group: cluster.events(group.pod, "MpsEvicted"))[0]
        assert group.is_evicted
    has_looked(cluster)
    assert [group.has_reservation for group in doomed.values()] == [False, False, True, True]
    assert [(group.is_evicted, group.has_reservation) for group in spared] == [(False, True)] * 4

    unneeded.says({names.CLOSE_FOR_REFUSAL: closing.deadline_in(120)})
    eventually(lambda: not unneeded.has_reservation)
    assert not unneeded.is_evicted


def test_with_report_a_dead_group_without_a_directory_is_shown_and_left(on_call, sim, serve):
    group = Group(on_call.cluster, status=FAILED)
    sim.root.mkdir(exist_ok=True)
    serve("--on-violation=no_reservation=report")
    eventually(lambda: on_call.cluster.events(group.pod, "MpsNoReservation"))
    eventually(lambda: "ReservationLost" in sim.cli("status", "--json", group.name[:8]).stdout)
    has_looked(on_call.cluster)
    assert (group.is_evicted, group.has_reservation) == (False, True)


def test_no_crash_leaves_a_gpu_closed(on_call, serve):
    sick, renewed = Group(on_call.cluster, SICK), Group(on_call.cluster)
    renewed.says({names.CLOSE_FOR_RENEWAL: closing.deadline_in(600)})
    service = serve()
    eventually(lambda: sick.is_closed and renewed.is_closed)
    service.stop(9)
    sick.says(OURS)
    renewed.says({names.CLOSE_FOR_RENEWAL: closing.deadline_in(3)})  # its writer has died
    serve()
    eventually(lambda: not (sick.is_closed or renewed.is_closed))
    assert names.CLOSED not in on_call.cluster.annotations(sick.reservation)


def test_who_may_close_a_gpu_may_change_nothing_else(on_call):
    pod = on_call.cluster.create(reservation_pod("g"))
    for user in ("tenant", "viewer", "operator"):
        for key in (names.FRACTION, names.CLOSE_FOR_RENEWAL):
            with pytest.raises(Refused, match="403"):
                on_call.api(user).patch(pod, annotations={key: "0.99"})
    renewer = on_call.api("renewer")
    assert renewer.patch(pod, annotations={names.CLOSE_FOR_RENEWAL: later(minutes=1)})
    for change in ({"labels": {LABEL: "other"}}, {"annotations": {names.GPU_UUID: "GPU-2"}}):
        with pytest.raises(Refused, match="may change only"):
            renewer.patch(pod, **change)
