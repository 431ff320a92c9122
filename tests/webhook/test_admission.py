"""The webhook behind a real API server, under the chart's own configuration and permissions."""

import base64
import contextlib
import copy
import http.server
import json
import ssl
import threading
import types
from functools import partial
from pathlib import Path
from uuid import uuid4

import pytest
import yaml

from mps_agent.model.limits import PIPE_VARIABLE, Limits
from mps_agent.webhook.server import MAX_REVIEW_BYTES
from testbed import release
from testbed.cluster import (
    KAI,
    Cluster,
    Refused,
    certificate,
    free_port,
    reservation_pod,
    tenant_pod,
)
from testbed.rig import PROGRAM, SIMULATED, Rig
from testbed.shared_gpu import Shared
from testbed.waiting import eventually
from testbed.webhook import Webhook, by_url, grant, one, render, review

LABEL = "runai-gpu-group"
CHART_SETTINGS = ("nodeSelector.pool=canary",)


class KaisWebhook(http.server.BaseHTTPRequestHandler):
    """Like KAI's, it names a ConfigMap after the GPU container's position."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        pod, response = request["object"], {"uid": request["uid"], "allowed": True}
        name = pod["metadata"].get("annotations", {}).get("gpu-fraction-container-name")
        for index, container in enumerate(pod["spec"].get("initContainers", [])):
            env = container.get("env", [])
            if container["name"] == name and "GPU_PORTION" not in str(env):
                source = {"configMapKeyRef": {"name": f"shared-gpu-i{index}", "key": "portion"}}
                env = [*env, {"name": "GPU_PORTION", "valueFrom": source}]
                patch = [{"op": "add", "path": f"/spec/initContainers/{index}/env", "value": env}]
                encoded = base64.b64encode(json.dumps(patch).encode()).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
        answer = {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }
        self.send_response(200)
        self.send_header("Content-Length", len(body := json.dumps(answer).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def play_kai(api, directory, stack):
    cert, key = certificate(directory, "kai")
    server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), KaisWebhook))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    configuration = one(render(), "MutatingWebhookConfiguration")
    configuration["metadata"]["name"] = "mutating-kai-admission"
    configuration["webhooks"] = [
        h for h in configuration["webhooks"] if h["name"].startswith("tenants")
    ]
    api.apply(by_url(configuration, server.server_port, cert))


def dry_run(api, pod):
    return api.call(
        "POST", f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?dryRun=All", pod
    )


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Refused as error:
        return str(error)
    return ""


def mps_pod(**options):
    return tenant_pod(**{"mps": "true", "gpu_fraction": "0.5", **options})


@pytest.fixture(scope="module")
def installed():
    with contextlib.ExitStack() as stack:
        api = stack.enter_context(contextlib.closing(Cluster()))
        rig = stack.enter_context(contextlib.closing(Rig(SIMULATED)))
        for name, pool in (("node1", "canary"), ("node2", "stable")):
            api.call(
                "POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": {"pool": pool}}}
            )
        early = api.create(mps_pod())
        objects = render(*CHART_SETTINGS)
        grant(api, objects)
        play_kai(api, rig.dir, stack)
        webhook = Webhook(rig, api, objects)

        def point_at(port):
            configuration = one(render(*CHART_SETTINGS), "MutatingWebhookConfiguration")
            api.apply(by_url(configuration, port, webhook.cert))
            up = port == webhook.port
            eventually(
                lambda: ("needs a share" in refusal(dry_run, api, tenant_pod(mps="true"))) is up
            )

        point_at(webhook.port)
        # The API server takes a moment to load policies.
        eventually(lambda: dry_run(api, tenant_pod(MPS="true")) and api.warnings)
        yield types.SimpleNamespace(
            api=api, rig=rig, webhook=webhook, point_at=point_at, early=early, objects=objects
        )


@pytest.fixture
def api(installed):
    return installed.api


def reserved(api, state="ready", node="node1", **more):
    pod = api.create(reservation_pod(group := str(uuid4()), node=node))
    if node == "node1":
        said = {"state": state, "reason": "no driver", "gpu-memory-mib": "15360"} | more
        api.patch(pod, annotations={f"mps-agent.io/{key}": text for key, text in said.items()})
    return group


def test_a_reservation_in_the_pool_becomes_ours(api):
    spec = api.create(reservation_pod("g"))["spec"]
    assert (spec["hostPID"], spec["priority"], spec["terminationGracePeriodSeconds"]) == (
        True,
        2000001000,  # system-node-critical
        300,
    )
    assert spec["containers"][0]["command"] == ["mps-agent", "reserve"]
    assert spec["containers"][0]["resources"]["requests"]["memory"] == "100Mi"
    assert (spec["securityContext"]["runAsUser"], api.warnings) == (0, [])
    assert "hostPID" not in api.create(reservation_pod("g", node="node2"))["spec"]


def test_the_binders_label_brings_the_stamps_and_a_retry_renews_them(api):
    pod = api.create(mps_pod())
    assert (pod["spec"]["nodeSelector"], api.warnings) == ({"pool": "canary"}, [])
    for group in (reserved(api), reserved(api)):
        assert (
            api.patch(pod, labels={LABEL: group})["metadata"]["annotations"].items()
            >= {
                "mps-agent.io/group": group,
                "mps-agent.io/pinned-memory": "0=7680M",
                "mps-agent.io/thread-percentage": "50",
            }.items()
        )
        api.patch(pod, labels={LABEL: None})


def test_beside_kais_webhook_an_init_container_keeps_its_position(api):
    inits = [{"name": name, "image": "x"} for name in ("fetch", "warm")]
    pod = api.create(mps_pod(spec={"initContainers": inits}, gpu_fraction_container_name="warm"))
    assert [c["name"] for c in pod["spec"]["initContainers"]] == ["fetch", "mps-agent-gate", "warm"]
    assert ("shared-gpu-i2" in str(pod["spec"]["initContainers"][2]), api.warnings) == (True, [])


def test_the_stamp_raises_a_share_of_threads_to_two_sms(api):
    group = reserved(api, **{"gpu-sms": "10"})
    pod = api.patch(api.create(mps_pod(gpu_fraction="0.1")), labels={LABEL: group})
    assert stamps(pod) == [group, "0=1536M", "20", None]


def test_a_down_group_is_admitted_and_says_so(api):
    pod = api.create(mps_pod())
    api.patch(pod, labels={LABEL: reserved(api, "down")})
    assert "no driver" in eventually(lambda: api.events(pod, "MpsDown"))[0]


@pytest.mark.parametrize("cause", ["does not run mps-agent", "the GPU has 15360", "not wired"])
def test_what_can_never_work_is_refused_with_one_event(installed, api, cause):
    pod = (
        installed.early
        if cause == "not wired"
        else api.create(tenant_pod(mps="true", gpu_memory="20000"))
    )
    group = reserved(api, node="node2" if cause == "does not run mps-agent" else "node1")
    for _ in range(5):
        assert cause in refusal(api.patch, pod, labels={LABEL: group})
    assert [cause in m for m in eventually(lambda: api.events(pod, "MpsRefused"))] == [True]


def test_a_namespace_can_require_mps(api):
    api.namespace("strict", **{"mps-agent.io/mps": "required"})
    api.account("strict")
    eventually(
        lambda: "initContainers" in dry_run(api, tenant_pod("strict", gpu_memory="9"))["spec"]
    )
    pod = api.create(tenant_pod("strict", gpu_memory="9", mps="false"))
    assert (pod["metadata"]["annotations"]["mps"], "requires MPS" in api.warnings[0]) == (
        "true",
        True,
    )
    assert "initContainers" not in api.create(tenant_pod("strict"))["spec"]
    assert 'exactly "true"' in refusal(api.create, mps_pod(mps="True"))


def test_a_bound_pod_and_a_reservations_image_are_frozen(api):
    pod = api.create(mps_pod())
    api.patch(pod, labels={LABEL: reserved(api)})
    assert "cannot change" in refusal(api.patch, pod, annotations={"mps-agent.io/group": "other"})
    api.bind(pod)
    for key in ("mps", "gpu-fraction", "mps-agent.io/pinned-memory"):
        assert f"{key} cannot change" in refusal(api.patch, pod, annotations={key: None})
    assert "group label" in refusal(api.patch, pod, labels={LABEL: None})
    debug = {"name": "d", "image": "x", "volumeMounts": [{"name": "mps-agent", "mountPath": "/x"}]}
    body = {"spec": {"ephemeralContainers": [debug]}}
    assert "other pods' groups" in refusal(
        api.call, "PATCH", f"{api.path(pod)}/ephemeralcontainers", body
    )

    patch = [{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]
    path = api.path(api.create(reservation_pod("g")))
    assert "image cannot change" in refusal(api.call, "PATCH", path, patch, "json-patch+json")
    assert refusal(api.call, "PATCH", api.path(pod), patch, "json-patch+json") == ""


FORGED = {
    "mps-agent.io/group": "other",
    "mps-agent.io/pinned-memory": "0=15360M",
    "mps-agent.io/thread-percentage": "100",
    "mps-agent.io/hami-memory": "99g",
}


def stamps(pod):
    return [pod["metadata"]["annotations"].get(key) for key in FORGED]


def test_stamps_come_only_from_the_webhook(api):
    group, pod = reserved(api), api.create(mps_pod(gpu_fraction="0.25"))
    # Before any group, under each kind of label, and in the write that adds a second one.
    for labels in ({}, {f"{LABEL}/x": group}, {LABEL: group}):
        if labels:
            written = api.patch(pod, labels=labels, annotations=FORGED)
            assert stamps(written) == [group, "0=3840M", "25", None]
        for key, text in FORGED.items():
            assert "only mps-agent writes" in refusal(api.patch, pod, annotations={key: text})
        for change in ({"gpu-fraction": "0.9"}, {"mps": None}, {"gpu-memory": ""}):
            assert "limits follow from it" in refusal(api.patch, pod, annotations=change)
    removal = {"mps-agent.io/thread-percentage": None}
    assert "only mps-agent writes" in refusal(api.patch, pod, annotations=removal)
    assert "has one GPU" in refusal(api.patch, pod, labels={f"{LABEL}/y": reserved(api)})
    api.bind(pod)
    assert "group label" in refusal(api.patch, pod, labels={f"{LABEL}/x": None})


def test_a_pod_without_mps_gets_no_stamps_and_a_bound_one_no_group(api):
    labels = {LABEL: reserved(api)}
    placed = tenant_pod(spec={"nodeName": "node1"}, labels=labels, gpu_memory="9", **FORGED)
    assert stamps(api.create(placed)) == [None] * 4
    plain = api.create(tenant_pod(gpu_memory="9"))
    assert "only mps-agent writes" in refusal(api.patch, plain, annotations=FORGED)
    assert stamps(api.patch(plain, labels=labels, annotations=FORGED)) == [None] * 4
    assert api.patch(plain, annotations={"gpu-memory": "8"})  # its request is not our business

    api.bind(stray := api.create(mps_pod()))
    for key in (LABEL, f"{LABEL}/x"):
        assert "group label" in refusal(api.patch, stray, labels={key: labels[LABEL]})


KAI_PODS = {
    pod["metadata"]["name"]: pod
    for pod in yaml.safe_load_all(
        Path(__file__).parent.joinpath("inputs/kai-pods.yaml").read_text()
    )
}
REQUEST = "nvidia.com/container.main.gpu-memory.request"
LIMIT = "nvidia.com/container.main.gpu-memory.limit"
PORTION = "kai.scheduler/container.main.gpu-memory.portion.limit"


def kai_pod(name, namespace="default", **more):
    given = KAI_PODS[name]
    return tenant_pod(namespace, given["spec"], **given["metadata"]["annotations"], **more)


@pytest.fixture(scope="module")
def requiring(installed):
    api = installed.api
    api.namespace("requiring", **{"mps-agent.io/mps": "required"})
    api.account("requiring")
    eventually(lambda: "initContainers" in dry_run(api, kai_pod("fraction", "requiring"))["spec"])
    return "requiring"


@pytest.fixture(scope="module")
def owner(installed):
    """The cluster, for a user who may edit pods but not bind them."""
    api = installed.api
    api.account("default", "owner")
    api.kubectl("create", "role", "owner", "--verb=get,patch,update", "--resource=pods")
    api.kubectl("create", "rolebinding", "owner", "--role=owner", "--serviceaccount=default:owner")
    user = copy.copy(api)
    user.headers = {"Authorization": f"Bearer {api.token('owner', 'default')}"}
    eventually(lambda: not refusal(user.get, installed.early))
    return user


@pytest.mark.parametrize(
    ("name", "container", "memory", "threads"),
    [
        ("fraction", "main", 3840, 25),
        ("memory-mib", "main", 4096, 26),
        ("request", "worker", 6144, 40),
        ("request-and-limit", "main", 7680, 20),
        ("fraction-and-portion-limit", "main", 11520, 25),
    ],
)
def test_each_of_kais_forms_is_limited(api, requiring, name, container, memory, threads):
    group = reserved(api)
    for asked in (kai_pod(name, mps="true"), kai_pod(name, requiring)):
        pod = api.create(asked)
        assert api.warnings == []
        assert [c["name"] for c in pod["spec"]["containers"] if "env" in c] == [container]
        assert pod["metadata"]["annotations"]["kai-resource-isolator.io/inject"] == "false"
        stamped = api.patch(pod, labels={LABEL: group})
        assert stamps(stamped) == [group, f"0={memory}M", str(threads), None]


def test_what_cannot_be_limited_does_not_pass_a_required_namespace(api, requiring):
    assert "on 2 GPUs" in refusal(api.create, kai_pod("limit-only-two-gpus", requiring))
    for key in ("nvidia.com/container.main.new", "kai.scheduler/container.a.b", "gpu-memory.new"):
        assert "does not know" in refusal(api.create, tenant_pod(requiring, **{key: "1"}))
        pod = api.create(tenant_pod(requiring, gpu_memory="9", **{key: "1"}))
        assert ("initContainers" in pod["spec"], key in api.warnings[0]) == (True, True)
    mode = {"nvidia.com/container.main.gpu-compute.mode": "sm-sharing"}
    assert "initContainers" not in api.create(tenant_pod(requiring, **mode))["spec"]


def test_the_new_forms_are_frozen_but_kai_may_restate_them(api, owner):
    def frozen(user, pod, change):
        return "limits follow from it" in refusal(user.patch, pod, annotations=change)

    burst = api.create(kai_pod("request-and-limit", mps="true"))
    for change in ({REQUEST: "4Gi"}, {LIMIT: None}, {PORTION: "0.9"}, {"gpu-memory.limit": "9Gi"}):
        assert frozen(owner, burst, change) and frozen(api, burst, change)

    short = api.create(tenant_pod(mps="true", gpu_memory="4096", **{"gpu-memory.limit": "6Gi"}))
    for change in ({REQUEST: "5Gi"}, {REQUEST: "x"}, {REQUEST.replace("main", "other"): "4Gi"}):
        assert frozen(owner, short, change)
    owner.patch(short, annotations={REQUEST: "4Gi", LIMIT: "6144Mi"})
    assert stamps(api.patch(short, labels={LABEL: reserved(api)}))[1:3] == ["0=6144M", "26"]

    fraction = api.create(mps_pod(**{"gpu-fraction.limit": "0.75"}))
    owner.patch(fraction, annotations={PORTION: "0.75"})
    api.patch(fraction, labels={LABEL: reserved(api)})
    binders = {REQUEST: "7680Mi", LIMIT: "11520Mi", "nvidia.com/container.main.gpus.devices": "x"}
    assert frozen(owner, fraction, binders)
    api.patch(fraction, annotations=binders)
    api.bind(fraction)
    assert frozen(api, fraction, {REQUEST: "15Gi"})


def test_where_the_webhook_is_excluded_no_pod_is_created_with_stamps(installed, api):
    configuration = one(render(*CHART_SETTINGS), "MutatingWebhookConfiguration")
    api.kubectl("delete", "mutatingwebhookconfiguration", configuration["metadata"]["name"])
    try:
        for key in list(FORGED)[:3]:
            pod = tenant_pod(**{key: FORGED[key]})
            assert f"cannot have the annotation {key}" in eventually(
                partial(refusal, dry_run, api, pod)
            )
        assert dry_run(api, tenant_pod())
    finally:
        installed.point_at(installed.webhook.port)


@pytest.mark.parametrize(
    ("pod", "said"),
    [
        (mps_pod(spec={"schedulerName": "default-scheduler"}), "Set schedulerName"),
        (tenant_pod(gpu_fraction="0.5", MPS="true"), "annotation about MPS has no effect"),
        (tenant_pod(labels={"mps": "true"}), "label about MPS has no effect"),
        (tenant_pod(labels={"mps": "yes"}, **{REQUEST: "1Gi"}), "label about MPS has no effect"),
        (tenant_pod(labels={"mps": "an-unrelated-app"}), None),
        (mps_pod(labels={"mps": "true"}), None),
    ],
)
def test_a_near_miss_is_admitted_with_a_warning(api, pod, said):
    metadata = {key: pod["metadata"][key] for key in ("labels", "annotations")}
    job = {"template": {"metadata": metadata, "spec": pod["spec"] | {"restartPolicy": "Never"}}}
    cron = {"schedule": "@daily", "jobTemplate": {"spec": job}}
    for path, body in (
        ("/api/v1/namespaces/default/pods", pod),
        ("/apis/batch/v1/namespaces/default/jobs", {"metadata": {"name": "j"}, "spec": job}),
        ("/apis/batch/v1/namespaces/default/cronjobs", {"metadata": {"name": "c"}, "spec": cron}),
    ):
        api.call("POST", f"{path}?dryRun=All", body)
        assert [said in warning for warning in api.warnings] == ([True] if said else [])


def test_mps_on_a_workload_itself_gets_a_warning(api):
    template = {"metadata": {"labels": {"a": "b"}, "annotations": {"gpu-memory": "9"}}}
    spec = {
        "selector": {"matchLabels": {"a": "b"}},
        "template": template | {"spec": tenant_pod()["spec"]},
    }
    deployment = {"metadata": {"name": "d", "annotations": {"mps": "true"}}, "spec": spec}
    api.call("POST", "/apis/apps/v1/namespaces/default/deployments?dryRun=All", deployment)
    assert ["Move it to the pod template" in warning for warning in api.warnings] == [True]


@pytest.fixture(scope="module")
def factor_two(installed):
    """A webhook whose thread factor is 2, which the caller puts in the usual one's place."""
    with contextlib.closing(Rig(SIMULATED)) as rig:
        rig.env["MPS_AGENT_THREAD_FACTOR"] = "2"
        yield Webhook(rig, installed.api, installed.objects)


@pytest.mark.parametrize(("own_factor", "threads"), [("release", 40), ("1.5", 30), ("3", 40)])
def test_a_burst_pod_passes_the_gate_of_any_reservation(
    installed, api, rig, factor_two, own_factor, threads
):
    program = release.program() if own_factor == "release" else PROGRAM
    env = {"MPS_AGENT_THREAD_FACTOR": "1" if own_factor == "release" else own_factor}
    group = Shared(rig, api, api.token(KAI), program=program, env=env)
    api.annotated(group.pod, "ready")
    pod = api.create(
        kai_pod("request-and-limit", mps="true", **{"mps-agent.io/thread-factor": "9"})
    )
    labelling = {"metadata": {"labels": {LABEL: group.name}}}
    configuration = one(render(*CHART_SETTINGS), "MutatingWebhookConfiguration")
    api.apply(by_url(configuration, factor_two.port, factor_two.cert))

    def would_get():
        return stamps(api.call("PATCH", f"{api.path(pod)}?dryRun=All", labelling))[2]

    try:
        eventually(lambda: would_get() != "20")
        _, memory, stamped_threads, _ = stamps(api.call("PATCH", api.path(pod), labelling))
    finally:
        installed.point_at(installed.webhook.port)
        probe = api.create(kai_pod("request-and-limit", mps="true"))
        path = f"{api.path(probe)}?dryRun=All"
        eventually(lambda: stamps(api.call("PATCH", path, labelling))[2] == "20")
    assert (memory, stamped_threads) == ("0=7680M", str(threads))
    api.bind(pod)
    group.ceiling(7680, threads)
    variables = Limits(7680, threads).variables() | {PIPE_VARIABLE: str(rig.pipe(group.name))}
    assert rig.cli("wait", "--timeout=20", env=variables).returncode == 0
    if own_factor == "1.5":
        assert "is 1.5" in eventually(lambda: api.events(pod, "MpsOldThreadFactor"))[0]


def test_with_the_webhook_down_only_mps_pods_wait(installed, api):
    group, waiting, running = reserved(api), api.create(mps_pod()), api.create(mps_pod())
    api.patch(running, labels={LABEL: group})
    api.bind(running)
    installed.point_at(free_port())
    try:
        assert "failed calling webhook" in refusal(api.create, mps_pod())
        assert "failed calling webhook" in refusal(api.patch, waiting, labels={LABEL: group})
        assert "hostPID" not in api.create(reservation_pod("g"))["spec"]
        api.create(kai_pod("request", MPS="true"))
        assert "has no effect" in api.warnings[0]
        plain = api.create(tenant_pod(gpu_fraction="0.5"))
        api.patch(plain, labels={LABEL: group})
        api.bind(plain)
        for pod in (waiting, running, plain, api.create(tenant_pod())):
            assert api.patch(pod, labels={"a": "b"})["metadata"]["labels"]["a"] == "b"
            api.delete(pod)
    finally:
        installed.point_at(installed.webhook.port)


def test_hami_never_binds_a_pod_whose_limit_is_unknown(installed, api, sim):
    key, objects = "mps-agent.io/hami-memory", render(*CHART_SETTINGS, "hami.enabled=true")
    webhook = Webhook(sim, api, objects)
    configuration = one(objects, "MutatingWebhookConfiguration")
    assert configuration["metadata"]["name"] < "kai-resource-isolator"
    api.apply(by_url(configuration, webhook.port, webhook.cert))
    try:
        eventually(lambda: key in str(dry_run(api, tenant_pod(gpu_fraction="0.5"))))
        pod, labels = (
            api.create(tenant_pod(gpu_fraction="0.5")),
            {LABEL: reserved(api, node="node2")},
        )
        assert "memory is unknown" in refusal(api.patch, pod, labels=labels)
        assert "nvidia.com/gpu.memory" in eventually(lambda: api.events(pod, "MpsRefused"))[0]
        api.kubectl("label", "node", "node2", "nvidia.com/gpu.memory=23028")
        assert "cannot change" in refusal(api.patch, pod, annotations={key: None})
        for label, forged in ((LABEL, None), (f"{LABEL}/x", "99g")):
            written = api.patch(pod, labels={label: labels[LABEL]}, annotations={key: forged})
            assert written["metadata"]["annotations"][key] == "11514m"
        assert "'1907m'" in str(dry_run(api, kai_pod("limit-only-two-gpus"))["spec"])
        burst = api.patch(api.create(kai_pod("fraction-and-portion-limit")), labels=labels)
        assert burst["metadata"]["annotations"][key] == "17271m"
        api.apply(one(objects, "ValidatingAdmissionPolicy", "mps-agent"))
        fixed, change = api.create(tenant_pod(gpu_memory="9000")), {"gpu-memory": "9"}
        path = f"{api.path(fixed)}?dryRun=All"
        eventually(lambda: refusal(api.call, "PATCH", path, {"metadata": {"annotations": change}}))
        assert "cannot change" in refusal(api.patch, pod, annotations={key: None})
    finally:
        api.apply(one(installed.objects, "ValidatingAdmissionPolicy", "mps-agent"))
        installed.point_at(installed.webhook.port)
        eventually(lambda: refusal(dry_run, api, tenant_pod(gpu_fraction="nonsense")) == "")


def test_bad_reviews_get_an_error_and_the_server_goes_on(installed):
    webhook = installed.webhook
    malformed = mps_pod(spec={"containers": [{"name": "main", "env": [5]}]})
    for body in ("", "{", "[]", "{}", b"\xff", "[" * 10**5, review({"spec": 5}), review(malformed)):
        status, text = webhook.request("POST", "/mutate", body)
        assert (status, "not an AdmissionReview" in text) == (400, True)
    assert webhook.request("POST", "/mutate", " " * (MAX_REVIEW_BYTES + 1))[0] == 413
    assert webhook.request("POST", "/mutate", iter([b" " * (MAX_REVIEW_BYTES + 1)]))[0] == 413
    assert json.loads(webhook.request("POST", "/mutate", review(mps_pod()))[1])["response"]["patch"]
    assert "Traceback" not in webhook.process.output


def test_certificate_reload_and_graceful_shutdown(installed, sim):
    webhook = Webhook(sim, installed.api, installed.objects)
    webhook.key.write_text("half written")
    webhook.process.says("reloading the certificate fails")
    assert webhook.request("GET", "/healthz")[0] == 200
    certificate(sim.dir, "webhook")
    webhook.process.says("loaded a new certificate")
    assert webhook.request("GET", "/readyz")[0] == 200

    with contextlib.closing(webhook.connect()) as connection:
        body = review(mps_pod()).encode()
        connection.request("POST", "/mutate", body[:10], {"Content-Length": len(body)})
        webhook.request("GET", "/healthz")
        webhook.process.terminate()
        webhook.process.says("stopping")
        connection.send(body[10:])
        assert connection.getresponse().status == 200
    assert webhook.process.wait(30) == 0
