"""`status -n` and `doctor -n`, for a user who has rights in one namespace only."""

import json

from tests.testbed.on_call import KUBECTL_MPS, node_service
from tests.testbed.waiting import eventually


def test_where_no_node_service_answers_for_owners_past_events_are_shown_as_such(
    rig, on_call, reserve, pod_cgroups
):
    group = reserve(rig)
    node_service(on_call.cluster, rig)
    mount = {"name": "mps-agent", "mountPath": "/run/nvidia-mps"}
    wired = {"containers": [{"name": "main", "image": "x", "volumeMounts": [mount]}]}
    wired["volumes"] = [{"name": "mps-agent", "csi": {"driver": "mps-agent.io"}}]
    greedy, quiet = group.join(1000, 10, spec=wired), group.join(2000, 20)
    name = greedy["metadata"]["name"]
    group.ceiling(2000, 20)
    rig.gpu_processes(f"0 mps {rig.spawn(*pod_cgroups.enter(greedy), 'sleep', 600).pid} 1500 5")
    eventually(lambda: on_call.cluster.events(greedy, "MpsOverShare"))

    result = on_call.run(rig, "-n", "default", "status", user="tenant")
    assert result.returncode == 0, result.stderr
    for words in (
        "? of 1000M",
        "? of 2000M",
        f"{name}: over_share (reported at",
        "Present use is unknown",
    ):
        assert words in result.stdout
    one = on_call.run(rig, "status", "-n", "default", quiet["metadata"]["name"], user="tenant")
    assert one.returncode == 0
    assert name not in one.stdout
    report = on_call.json(rig, "doctor", "-n", "default", name, user="tenant")
    assert "over-share" in [each["id"] for each in report["findings"]]
    assert "could not be checked" in report["summary"]

    assert "forbidden" in on_call.run(rig, "status", "-n", "kube-system", user="tenant").stderr
    assert "status -n NAMESPACE" in on_call.run(rig, "status", user="tenant").stderr
    assert on_call.json(rig, "status", "-n", "kube-system")["pods"] == []
    config = json.loads(on_call.configs["viewer"].read_text())
    config["contexts"][0]["context"]["namespace"] = "team-b"
    (path := rig.dir / "other").write_text(json.dumps(config))
    elsewhere = rig.cli("status", f"pod/{name}", f"--kubeconfig={path}", program=[KUBECTL_MPS])
    assert elsewhere.returncode == 2
    assert "team-b has no pod" in elsewhere.stderr
