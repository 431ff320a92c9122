import json
import re

import pytest
import yaml

from mps_agent import __version__
from mps_agent.model import enforcement
from mps_agent.sources.kai.webhook.reservation import CAPABILITIES
from tests.testbed.node import CHART
from tests.testbed.webhook import one, render

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        ["certificate.source=certManager"],
        ["certificate.source=secret", "certificate.secretName=own", "certificate.caBundle=PEM"],
    ],
)
def test_two_renders_are_identical_for_gitops(settings):
    assert render(*settings) == render(*settings)
    assert "Secret" not in {each["kind"] for each in render(*settings)}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("tenants.threadLimt=false", "threadLimt"),
        ("reservation.failurePolicy=ignore", "failurePolicy"),
        ("root=relative", "root"),
        ("devicePlugin.slices=49", "slices"),
        ("hami.enabled=true,kai.enabled=false,dra.enabled=true", "needs kai.enabled"),
        ("kai.enabled=false", "no mode is on"),
        ("certificate.source=secret", "certificate.secretName"),
    ],
)
def test_bad_values_are_named(setting, named):
    assert named in render(setting, check=False)


def test_kais_names_are_values():
    settings = "kai.namespace=a", "kai.serviceAccount=b", "kai.appLabel=c", "kai.groupLabel=d"
    text = str(render(*settings))
    assert "kai-resource-reservation" not in text
    assert "runai-gpu-group" not in text


def test_the_chart_agrees_with_the_code():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    scc = one(render("openshift.scc=true"), "SecurityContextConstraints")
    assert scc["allowedCapabilities"] == list(CAPABILITIES)


@pytest.mark.parametrize(
    "removed",
    [
        "tenants.delivery=csi",
        "gate.resources.limits.memory=64Mi",
        "dra.handOver=true",
        "devicePlugin.pools[0].handOver=true",
        "enforcement.terminateClients=false",
        "node.csi=true",
        "node.enabled=true",
        "node.nodeSelector.a=b",
        "reservation.limits.memory=4Gi",
        "reservation.nodeCritical=true",
    ],
)
def test_a_removed_value_is_named(removed):
    keys = re.split(r"[.=]", removed)
    said = render(removed, check=False)
    assert any(f"additional properties '{key}' not allowed" in said for key in keys), said


def test_the_chart_and_the_agent_evict_the_same_by_default():
    assert f"MPS_AGENT_ON_VIOLATION={enforcement.DEFAULT}" in str(one(render(), "Deployment"))


@pytest.mark.parametrize("section", ["reservation", "dra", "devicePlugin"])
def test_rights_follow_an_option_that_is_set_as_a_variable(section):
    def rights(*variables):
        settings = "dra.enabled=true,devicePlugin.enabled=true,tenants.sharedShm=false"
        own = (f"{section}.env.MPS_AGENT_{each}" for each in variables)
        objects = render(settings, "enforcement.onViolation=report", *own)
        text = str([each for each in objects if each["kind"] != "ValidatingAdmissionPolicy"])
        return text.count("pods/eviction"), "SYS_ADMIN" in text

    assert rights() == (1, False)  # the renewer's
    assert rights("ON_VIOLATION=evict") == (2, False)
    assert rights("COMPUTE_MODE=exclusive") == rights("DRIVER_TOTALS=1") == (1, True)


@pytest.mark.parametrize(
    "setting",
    [
        "wedgeRecovery=false",
        "reservation.env.MPS_AGENT_WEDGE_RECOVERY=false",
        "reservation.env.MPS_AGENT_NO_WEDGE_RECOVERY=true",
    ],
)
def test_running_reservations_follow_each_spelling_of_a_switch(setting):
    def follows(*settings):
        return json.loads(one(render(*settings), "ConfigMap")["data"]["settings.json"])

    assert (follows()["wedge_recovery"], follows(setting)["wedge_recovery"]) == ("true", "false")


def test_no_alert_is_about_a_part_that_is_not_installed():
    def alerts(*settings):
        groups = one(render("monitoring.rules=true", *settings), "PrometheusRule")["spec"]["groups"]
        return {rule["alert"] for group in groups for rule in group["rules"]}

    assert alerts() - alerts("kai.enabled=false,dra.enabled=true") == {
        "MpsWebhookDown",
        "MpsPodsRefused",
    }
