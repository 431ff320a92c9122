"""The chart and its webhook on a real API server, under the rules that clusters have."""

import base64
import contextlib
import random
import socket
import ssl
import types
from uuid import uuid4

import pytest

from mps_agent.k8s.names import CHART_SELECTOR
from tests.testbed.cluster import KAI, Cluster, Refused, reservation_pod, tenant_pod
from tests.testbed.rig import SIMULATED, Rig
from tests.testbed.waiting import eventually
from tests.testbed.webhook import Webhook, by_url, grant, one, pod_template, render
from tests.webhook.pods import FORGED, LABEL, dry_run, mps_pod, refusal

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


@pytest.fixture(scope="module")
def installed():
    with contextlib.closing(Cluster()) as api, contextlib.closing(Rig(SIMULATED)) as rig:
        grant(api, render())
        served = {}

        def serve(*settings):
            """Let a webhook with these values answer, and wait until the API server calls it."""
            if settings not in served:
                tag = f"v{len(served)}"
                objects = render(f"image.tag={tag}", *settings)
                webhook = Webhook(rig, api, objects)
                hooks = one(objects, "MutatingWebhookConfiguration")
                served[settings] = tag, by_url(hooks, webhook.port, webhook.cert)
            tag, hooks = served[settings]
            api.apply(hooks)
            eventually(lambda: f"mps-agent:{tag}'" in str(attempt(api, reservation_pod("g"))))
            return api

        yield types.SimpleNamespace(api=api, rig=rig, serve=serve)


def attempt(api, pod):
    """Return the pod as it would be admitted, or why it would not be."""

    def verdict():
        try:
            return dry_run(api, pod)
        except Refused as error:  # the API server may not have seen a new quota's status yet
            return "status unknown for quota" not in str(error) and str(error)

    return eventually(verdict)


def namespace_with(api, limits=None, quota=None):
    api.namespace(name := f"rules-{uuid4().hex[:8]}")
    api.account(name)
    path, metadata = f"/api/v1/namespaces/{name}", {"name": "rule"}
    if limits:
        api.call("POST", f"{path}/limitranges", {"metadata": metadata, "spec": {"limits": limits}})
    if quota:  # no controller runs here to write its status
        api.call("POST", f"{path}/resourcequotas", {"metadata": metadata, "spec": quota})
        status = {"hard": quota["hard"], "used": dict.fromkeys(quota["hard"], "0")}
        api.call("PATCH", f"{path}/resourcequotas/rule/status", {"status": status})
    return name


SIZES = {
    "cpu": ["10m", "100m", "500m", "1", "4"],
    "memory": ["32Mi", "48Mi", "128Mi", "1Gi", "4Gi"],
    "ephemeral-storage": ["1Mi", "10Mi", "100Mi", "1Gi", "4Gi"],
}
TRACKED = [f"{kind}.{name}" for kind in ("requests", "limits") for name in SIZES]


def ascending(rng, keys, chance, resources=SIZES):
    """Give some of the keys some resources, so that no key has more than a later one."""
    found = {}
    for name in resources:
        steps = sorted(rng.choices(range(5), k=len(keys)))
        for key, step in zip(keys, steps, strict=True):
            if rng.random() < chance:
                found.setdefault(key, {})[name] = SIZES[name][step]
    return found


def random_rules(rng):
    container = ascending(rng, ["min", "defaultRequest", "default", "max"], 0.2)
    pod = ascending(rng, ["min", "max"], 0.07)
    for rule in (container, pod):
        if rng.random() < 0.2 and "min" not in rule:
            rule["maxLimitRequestRatio"] = {rng.choice(["cpu", "memory"]): rng.choice("148")}
    hard = {key: rng.choice(SIZES[key.partition(".")[2]][3:]) for key in rng.sample(TRACKED, 2)}
    quota = rng.choice(
        [
            None,
            {"hard": hard},
            {"hard": {"limits.memory": "4Gi"}, "scopes": ["NotTerminating"]},
            {"hard": {"pods": "0"}, "scopes": [rng.choice(["BestEffort", "NotBestEffort"])]},
        ]
    )
    limits = [{"type": "Container", **container}, {"type": "Pod", **pod}]
    # Most LimitRanges give defaults, and so leave no pod BestEffort.
    return limits if rng.random() < 0.75 else None, quota


def random_pod(rng):
    """Return a spec, and the name of the container that gets the GPU."""
    kinds, chance = rng.choice(
        [(["limits"], 1), *((["requests", "limits"], p) for p in (0, 0.5, 1))]
    )

    def container(name):
        return {"name": name, "image": "x", "resources": ascending(rng, kinds, chance)}

    containers = [container(f"main{n}") for n in range(rng.randint(1, 2))]
    inits = [container(f"init{n}") for n in range(rng.randint(0, 3))]
    for each in inits:
        if rng.random() < 0.5:
            each["restartPolicy"] = "Always"
    spec = {"containers": containers, "initContainers": inits}
    if rng.random() < 0.3:
        spec["resources"] = ascending(rng, ["requests", "limits"], 0.7, ["cpu", "memory"])
    return spec, rng.choice([*containers, *inits])["name"]


def both_ways(api, namespace, spec, target):
    options = {"spec": spec, "gpu_fraction": "0.5", "gpu_fraction_container_name": target}
    pod = tenant_pod(namespace, **options)
    without = attempt(api, pod)
    pod["metadata"]["annotations"]["mps"] = "true"
    return without, lambda: attempt(api, pod)


def test_whatever_is_admitted_without_mps_is_admitted_with_it_in_the_same_class(installed):
    api, rng, admitted = installed.serve(), random.Random(1), []
    for _ in range(24):
        rules = random_rules(rng)
        namespace = namespace_with(api, *rules)
        for _ in range(9):
            without, with_mps = both_ways(api, namespace, *random_pod(rng))
            if isinstance(without, str):
                continue
            pod = with_mps()
            assert not isinstance(pod, str), (pod, rules, without["spec"])
            assert pod["status"]["qosClass"] == without["status"]["qosClass"], (rules, pod["spec"])
            admitted.append((pod["status"]["qosClass"], "resources" in pod["spec"]))
    assert len(admitted) > 40
    assert {qos for qos, _ in admitted} == {"BestEffort", "Burstable", "Guaranteed"}
    assert any(pod_level for _, pod_level in admitted)


def test_mps_adds_nothing_to_what_a_quota_counts(installed):
    api, rng, compared = installed.serve(), random.Random(2), 0
    defaults = {"type": "Container", "default": {name: SIZES[name][4] for name in SIZES}}
    namespace = namespace_with(api, [defaults], {"hard": dict.fromkeys(TRACKED, "0")})
    for _ in range(50):
        without, with_mps = both_ways(api, namespace, *random_pod(rng))
        if "exceeded quota" in without:  # the refusal says how much the pod asks for
            assert with_mps() == without
            compared += 1
    assert compared > 25


CUSTOM = (
    "reservation.podLabels.a=b,reservation.podAnnotations.c=d",
    r"webhook.namespaceSelector.matchLabels.kubernetes\.io/metadata\.name=default",
    "webhook.timeoutSeconds=20",
)


def test_values_shape_reservations(installed):
    pod = installed.serve(*CUSTOM).create(reservation_pod("g"))
    assert (pod["metadata"]["labels"]["a"], pod["metadata"]["annotations"]["c"]) == ("b", "d")


def test_outside_the_selector_no_pod_has_stamps_or_is_bound_without_its_limit(installed):
    api = installed.serve(*CUSTOM)
    outside = namespace_with(api)
    forged = tenant_pod(outside, {"nodeName": "node1"}, {LABEL: "g"}, **FORGED)
    assert "only mps-agent writes it" in refusal(api.create, forged)
    pod = api.create(mps_pod(namespace=outside))
    assert "'csi'" not in str(pod)
    api.create(reservation_pod("outside"))
    assert "not wired" in refusal(api.patch, pod, labels={LABEL: "outside"})
    assert eventually(lambda: api.events(pod, "MpsRefused"))


def test_offline_renders_can_be_applied_one_over_the_other(installed):
    api, webhook, checksums = installed.api, None, set()
    changed = (
        "image.tag=two,image.pullSecrets[0]=pull,commonLabels.a=b",
        "enforcement.driverTotals=true,networkPolicy.enabled=true,devicePlugin.enabled=true",
        "webhook.hostNetwork=true,webhook.port=10260",
    )

    for settings in ((), changed):
        api.apply(*(objects := render(*settings)))
        webhook = webhook or Webhook(installed.rig, api, objects)
        secret = api.call("GET", "/api/v1/namespaces/mps-agent/secrets/mps-agent-webhook")["data"]
        for key, file in (("tls.crt", webhook.cert), ("tls.key", webhook.key)):
            file.write_bytes(base64.b64decode(secret[key]))  # as the kubelet would
        hooks = api.call("GET", f"{CONFIGURATIONS}/0-mps-agent")["webhooks"]
        (bundle,) = {hook["clientConfig"]["caBundle"] for hook in hooks}
        eventually(lambda port=webhook.port, bundle=bundle: trusts(bundle, port))
        checksums.add(pod_template(objects, "webhook")["metadata"]["annotations"]["checksum/ca"])
    assert len(checksums) == 2  # so each new certificate brings new pods
    pods = api.call("GET", f"/api/v1/namespaces/{KAI}/pods?labelSelector={CHART_SELECTOR}")
    assert len(pods["items"]) == 2


def trusts(bundle, port):
    context = ssl.create_default_context(cadata=base64.b64decode(bundle).decode())
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the API server is not strict either
    with contextlib.suppress(ssl.SSLError), socket.create_connection(("127.0.0.1", port)) as raw:
        context.wrap_socket(raw, server_hostname="mps-agent-webhook.mps-agent.svc").close()
        return True
    return False
