"""The values by which a platform team fits the chart to its cluster."""

import json
import re
import shutil
from collections import defaultdict

import pytest
import yaml

from mps_agent.k8s.names import CHART_SELECTOR, COMPONENT, DRIVER
from mps_agent.sources.kai import names
from tests.testbed.node import CHART
from tests.testbed.webhook import one, pod_template, render, render_text

pytestmark = pytest.mark.slow

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
COMPONENTS = {"webhook": "webhook", "node": "node", "devicePlugin": "device-plugin", "dra": "dra"}
# Every render of these is the same, and has every part in it.
ALL_PARTS = {
    "certificate.source": "certManager",
    "devicePlugin.enabled": True,
    "dra.enabled": True,
    "networkPolicy.enabled": True,
    "monitoring.rules": True,
    "monitoring.serviceMonitor": True,
    "monitoring.dashboard": True,
}
DIGEST = "sha256:" + "a" * 64


def nested(values):
    document = {}
    for path, value in (ALL_PARTS | values).items():
        *parents, key = path.split(".")
        parent = document
        for name in parents:
            parent = parent.setdefault(name, {})
        parent[key] = value
    return document


@pytest.fixture
def render_with(tmp_path):
    def rendered(values, **options):
        (file := tmp_path / "given.json").write_text(json.dumps(nested(values)))
        return render(values=file, **options)

    return rendered


def make_parent(directory, *dependencies):
    shutil.copytree(CHART, directory / "charts/mps-agent")
    listed = [{"name": "mps-agent", "version": "*", **each} for each in dependencies]
    parent = {"apiVersion": "v2", "name": "p", "version": "1.0.0", "dependencies": listed}
    (directory / "Chart.yaml").write_text(json.dumps(parent))


def render_all(directory, variants):
    """Render each variant as a subchart, since starting Helm takes longer than a render."""
    aliases = {f"v{n}": nested(values) for n, values in enumerate(variants)}
    make_parent(directory, *({"alias": alias} for alias in aliases))
    (directory / "values.yaml").write_text(json.dumps(aliases))
    _, *parts = re.split(
        r"^---\n# Source: p/charts/(\w+)/.*", render_text(chart=directory), flags=re.M
    )
    documents = defaultdict(set)
    for alias, text in zip(parts[::2], parts[1::2], strict=True):
        documents[alias].add(text.strip())
    return [documents[alias] for alias in aliases]


def accepted(schema=SCHEMA, path=()):
    """Yield the path and schema of each value, which is whatever has no named properties."""
    if reference := schema.get("$ref"):
        schema = SCHEMA["definitions"][reference.rpartition("/")[2]]
    if "properties" not in schema:
        yield ".".join(path), schema
    for key, child in schema.get("properties", {}).items():
        yield from accepted(child, (*path, key))


OWN_SECRET = {
    "certificate.source": "secret",
    "certificate.secretName": "own",
    "certificate.caBundle": "PEM",
}
# Values that apply only beside another, as values.yaml says.
NEEDS = {
    "certificate.source": OWN_SECRET | {"certificate.source": "certManager"},
    "certificate.secretName": OWN_SECRET,
    "certificate.caBundle": OWN_SECRET,
    "devicePlugin.chunk": {"devicePlugin.unit": "memory"},
    "selinux.label": {"selinux.enabled": True},
}
# Values whose form a sample of their type would not fit.
SAMPLES = {
    "image.digest": DIGEST,
    "certificate.source": "secret",
    "tenants.threadFactor": 1.5,
    "tenants.headroom": "512M",
    "tenants.sharedShmSize": "1Gi",
    "devicePlugin.chunk": "2Gi",
    "devicePlugin.resourceName": "example.com/gpu",
    "devicePlugin.pools": [{"name": "sample", "nodeSelector": {"sample": "x"}}],
    "devicePlugin.cdiKind": "example.com/gpu",
    "devicePlugin.cdiDirs": ["/sample"],
    "dra.pools": [{"name": "sample", "nodeSelector": {"sample": "x"}}],
    "enforcement.onViolation": {"over_share": "evict"},
    "monitoring.alerts": {"MpsDown": {"for": "9m"}},
    "dra.cdiKind": "example.com/gpu",
    "dra.cdiDirs": ["/sample"],
    "networkPolicy.apiServerPorts": [16443],
    "webhook.disruptionBudget.maxUnavailable": "50%",
    "webhook.namespaceSelector.matchExpressions": [{"key": "a", "operator": "Exists"}],
    "image.pullSecrets": ["sample"],
}


def other_than(present, schema):
    if "enum" in schema:
        return next(each for each in schema["enum"] if each != present)
    if "number" in schema["type"]:
        return 7
    if schema["type"] == "boolean":
        return not present
    if schema["type"] == "integer":
        return present + 1
    if schema["type"] == "object":
        return {"sample": "x"}
    if schema["type"] == "array":
        return [{"kind": "Group", "name": "sample"}]
    return "/sample" if "/" in schema.get("pattern", "")[:3] else "sample"


def test_every_value_that_the_schema_accepts_changes_the_render(tmp_path):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    # A value that repeats its default shows that this test can tell when nothing changes.
    changes = {"control": {"node.port": defaults["node"]["port"]}}
    for path, schema in accepted():
        present = defaults
        for key in path.split("."):
            assert key in present or not present, f"values.yaml lacks {path}"
            present = present.get(key, {})
        sample = SAMPLES.get(path) or other_than(ALL_PARTS.get(path, present), schema)
        changes[path] = NEEDS.get(path, {}) | {path: sample}
    assert len(changes) > 100

    usual, *renders = render_all(tmp_path, [{}, *NEEDS.values(), *changes.values()])
    before = dict(zip(NEEDS, renders[: len(NEEDS)], strict=True))
    after = dict(zip(changes, renders[len(NEEDS) :], strict=True))
    assert [path for path in changes if after[path] == before.get(path, usual)] == ["control"]


def test_a_disabled_chart_has_no_objects(render_with):
    values = {"enabled": False, "openshift.scc": True}
    assert render_with(values) == []


def test_it_works_as_a_subchart(tmp_path):
    make_parent(tmp_path, {"condition": "mps-agent.enabled"})
    objects = render("global.imageRegistry=mirror.test,global.other=1", chart=tmp_path)
    assert "--image=mirror.test/mps-agent:" in str(pod_template(objects, "webhook"))
    assert render("mps-agent.enabled=false", chart=tmp_path) == []


@pytest.mark.parametrize("more", [{"openshift.scc": True}, {}])
def test_names_and_labels_reach_every_object(render_with, more):
    values = {"fullnameOverride": "zoo", "commonLabels": {"team": "gpu"}}
    values |= {"access.operators": [{"kind": "Group", "name": "sre"}], **more}
    objects = render_with(values)
    assert {each["metadata"]["labels"]["team"] for each in objects} == {"gpu"}
    others = {o["kind"]: name for o in objects if (name := o["metadata"]["name"])[:3] != "zoo"}
    assert others.pop("CSIDriver", DRIVER) == DRIVER
    assert others == {
        "MutatingWebhookConfiguration": "0-zoo",  # still before KAI's and HAMi's
        "DeviceClass": DRIVER,  # claims name it
        "Service": "mps-agent-shares",  # a user without rights here cannot look it up
    }
    # Alerts go by job names, which stay.
    text = str([each for each in objects if each["kind"] not in ("PrometheusRule", "ConfigMap")])
    assert [name for name in COMPONENTS.values() if f"mps-agent-{name}" in text] == []
    key, _, value = CHART_SELECTOR.partition("=")
    for name in COMPONENTS.values():
        labels = pod_template(objects, name)["metadata"]["labels"]
        assert labels == {key: value, COMPONENT: name, "team": "gpu"}


@pytest.mark.parametrize(("section", "component"), COMPONENTS.items())
def test_a_components_pod_settings_reach_only_its_pods(render_with, section, component):
    own = {
        "podLabels": {"sample": "label"},
        "podAnnotations": {"sample": "note"},
        "priorityClassName": "sample",
        "env": {"MPS_AGENT_ROOT": "/sample", "BIG": 1000000, "OFF": False},
    }
    objects = render_with({f"{section}.{key}": value for key, value in own.items()})
    metadata, spec = map(pod_template(objects, component).get, ("metadata", "spec"))
    assert (metadata["labels"]["sample"], metadata["annotations"]["sample"]) == ("label", "note")
    assert spec["priorityClassName"] == "sample"
    env = [(v["name"], v["value"]) for v in spec["containers"][0]["env"] if v["name"] in own["env"]]
    assert env == [("BIG", "1000000"), ("MPS_AGENT_ROOT", "/sample"), ("OFF", "false")]
    assert sum("sample" in str(each) for each in objects) == 1


@pytest.mark.parametrize(
    ("values", "image"),
    [
        ({"image.digest": DIGEST}, f"localhost/mps-agent@{DIGEST}"),
        ({"image.digest": DIGEST, "image.tag": "1"}, f"localhost/mps-agent:1@{DIGEST}"),
        *[
            (
                {"global.imageRegistry": "m.test/", "image.repository": name, "image.tag": "1"},
                "m.test/team/agent:1",
            )
            for name in ("team/agent", "r.test/team/agent", "host:5000/team/agent")
        ],
    ],
)
def test_the_image(render_with, values, image):
    objects = render_with(values)
    (container,) = pod_template(objects, "webhook")["spec"]["containers"]
    assert container["image"] == image
    assert f"--image={image}" in container["args"]


def test_the_thread_factor_reaches_webhook_reservations_and_device_plugin():
    variable = {"name": "MPS_AGENT_THREAD_FACTOR", "value": "1.5"}
    usual, objects = (
        render("devicePlugin.enabled=true", f"tenants.threadFactor={n}") for n in ("1.0", "1.5")
    )
    assert variable["name"] not in str(usual)
    for component in ("device-plugin", "webhook"):
        (container,) = pod_template(objects, component)["spec"]["containers"]
        assert variable in container["env"]
    assert "--reservation-env=MPS_AGENT_THREAD_FACTOR=1.5" in container["args"]
    before, after = (
        pod_template(each, "webhook")["metadata"]["annotations"][names.SETTINGS]
        for each in (usual, objects)
    )
    assert before != after


def test_network_policies_open_each_port_that_is_served(render_with):
    values = {"webhook.port": 10250, "webhook.metricsPort": 9451, "node.port": 9452}
    objects = render_with(values | {"devicePlugin.env": {"MPS_AGENT_METRICS_PORT": "9453"}})
    served = {"webhook": [10250, 9451], "node": [9452], "device-plugin": [9453]}
    for component, ports in served.items():
        policy = one(objects, "NetworkPolicy", component)["spec"]
        pod = pod_template(objects, component)
        assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
        assert policy["ingress"] == [{"ports": [{"protocol": "TCP", "port": n} for n in ports]}]
        assert {p["containerPort"] for p in pod["spec"]["containers"][0].get("ports", [])} <= {
            *ports
        }
        assert {"protocol": "TCP", "port": 6443} in policy["egress"][0]["ports"]
    assert "ingress" not in one(render_with({}), "NetworkPolicy", "device-plugin")["spec"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"tenants.threadFactor": 0.5}, "threadFactor"),
        ({"tenants.threadFactor": "0.5"}, "threadFactor"),
        ({"image.digest": "abc"}, "digest"),
        ({"fullnameOverride": "Zoo"}, "fullnameOverride"),
        ({"webhook.port": 9450}, "webhook.port and webhook.metricsPort are the same"),
        ({"commonLabels": {"app.kubernetes.io/name": "x"}}, "commonLabels cannot set"),
        ({"node.podLabels": {COMPONENT: "x"}}, "podLabels (node) cannot set"),
        ({"webhook.podAnnotations": {names.SETTINGS: "x"}}, "podAnnotations (webhook) cannot set"),
        ({"reservation.podLabels": {"app": "x"}}, "reservation.podLabels cannot set app"),
    ],
)
def test_values_that_would_break_it_are_refused(render_with, values, said):
    assert said in render_with(values, check=False)
