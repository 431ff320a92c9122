"""The alerts as the chart renders them, and the fleet dashboard's queries, under promtool."""

import json
import subprocess

import pytest
import yaml

from tests.testbed.metrics import program
from tests.testbed.node import CHART
from tests.testbed.parts import REPO
from tests.testbed.webhook import one, render

pytestmark = pytest.mark.slow

TARGET = {"instance": "10.0.0.7:9450", "node": "node7", "group": "gpu0"}
EXPORTER = {"namespace": "mps-agent", "pod": "exporter"}
TENANT = {"namespace": "team", "pod": "train"}
ALWAYS = "1x200"


def series(name, values=ALWAYS, **labels):
    pairs = ",".join(f'{key}="{text}"' for key, text in (TARGET | EXPORTER | labels).items())
    return {"series": f"mps_agent_{name}{{{pairs}}}", "values": values}


def up(job, values=ALWAYS):
    return {"series": f'up{{job="mps-agent-{job}",instance="i",node="node7"}}', "values": values}


def state(name, code=None, **gauges):
    found = [series("state", state=name), *([series("reason", code=code)] if code else [])]
    return found + [series(gauge, f"{number}x200") for gauge, number in gauges.items()]


def violation(kind):
    return [series("violations", kind=kind), series("pod_violation", kind=kind, **TENANT)]


POD = "Pod team/train on node node7, group gpu0, GPU-1."
NODE = "Node node7, group gpu0, GPU-1."
# What is wrong, the one alert that must fire for it, its severity, and its labels and description.
CASES = [
    (violation("cut_off"), "MpsClientsCutOff", "critical", TENANT | {"kind": "cut_off"}, POD),
    (violation("cut_off")[:1], "MpsClientsCutOff", "critical", {"kind": "cut_off"}, NODE),
    (violation("outside_mps"), "MpsUnlimited", "critical", TENANT | {"kind": "outside_mps"}, POD),
    (violation("over_share"), "MpsViolation", "warning", TENANT | {"kind": "over_share"}, POD),
    (
        violation("not_a_tenant"),
        "MpsTenantStuck",
        "warning",
        TENANT | {"kind": "not_a_tenant"},
        POD,
    ),
    (
        violation("no_reservation") + state("unsupervised", "EvictionRefused", workloads=1),
        "MpsPodsStranded",
        "critical",
        TENANT | {"kind": "no_reservation"},
        POD,
    ),
    ([series("pod_pending", **TENANT)], "MpsTenantStuck", "warning", TENANT, POD),
    (
        state("degraded", "ServerWedged", takes_work=0),
        "MpsServerWedged",
        "critical",
        {"code": "ServerWedged"},
        NODE,
    ),
    (
        state("degraded", "LimitsIgnored", takes_work=0),
        "MpsCannotServe",
        "critical",
        {"state": "degraded"},
        NODE,
    ),
    (
        state("degraded", "GpuUnhealthy", takes_work=0),
        "MpsCannotServe",
        "critical",
        {"state": "degraded"},
        NODE,
    ),
    (
        state("degraded", "NoMemoryLimits", takes_work=1),
        "MpsCannotServe",
        "critical",
        {"state": "degraded"},
        NODE,
    ),
    (
        state("degraded", "UidWaiting", takes_work=1),
        "MpsDegraded",
        "warning",
        {"state": "degraded"},
        NODE,
    ),
    (state("down", "ProgramMissing", takes_work=0), "MpsDown", "critical", {"state": "down"}, NODE),
    (
        state("unsupervised", "NoAgent", workloads=2),
        "MpsUnsupervised",
        "critical",
        {"state": "unsupervised"},
        NODE,
    ),
    (
        state("unsupervised", "NoAgent", workloads=0),
        "MpsIdleGpuUnsupervised",
        "warning",
        {"state": "unsupervised"},
        NODE,
    ),
    (
        [series("restarts_total", "0+1x200", cause="hung")],
        "MpsDaemonRestarting",
        "warning",
        {},
        NODE,
    ),
    (
        [series("events_total", "0+1x200", code="ServerLost")],
        "MpsShortOutages",
        "warning",
        {},
        NODE,
    ),
    (state("ready", usage_known=0), "MpsUsageUnknown", "warning", {}, NODE),
    (state("ready", agent_outdated=1), "MpsAgentOutdated", "warning", {}, NODE),
]
HEALTHY = [series("group_info", gpu_uuid="GPU-1"), up("node"), up("webhook")]
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'


def rendered(*settings):
    spec = one(render("monitoring.rules=true", *settings), "PrometheusRule")["spec"]
    return spec, {rule["alert"]: rule for group in spec["groups"] for rule in group["rules"]}


def promtool(directory, rules, tests):
    (directory / "rules.yaml").write_text(json.dumps(rules))
    (path := directory / "test.yaml").write_text(
        json.dumps({"rule_files": ["rules.yaml"], "tests": tests})
    )
    result = subprocess.run(
        [program("promtool"), "test", "rules", path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def fires_only(inputs, *alerts):
    samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
    check = {"expr": FIRING, "eval_time": "40m", "exp_samples": samples}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_trouble_fires_one_alert_that_names_its_node_gpu_and_reason(tmp_path):
    spec, rules = rendered("monitoring.alerts.MpsAgentOutdated.for=30m")
    tests = []
    for inputs, alert, severity, labels, where in CASES:
        codes = [
            each["series"].split('code="')[1][:-2] for each in inputs if "_reason" in each["series"]
        ]
        description = where + "".join(
            f" Violation: {labels['kind']}." for key in labels if key == "kind"
        )
        description += "".join(f" Reason: {code}." for code in codes)
        expected = {
            "exp_labels": TARGET | labels | {"gpu_uuid": "GPU-1", "severity": severity},
            "exp_annotations": rules[alert]["annotations"] | {"description": description},
        }
        check = {"alertname": alert, "eval_time": "40m", "exp_alerts": [expected]}
        tests.append(fires_only(HEALTHY + inputs, alert) | {"alert_rule_test": [check]})
    refused = series("admissions_total", "0+60x200", outcome="refused", operation="update")
    services = "MpsExporterDown", "MpsWebhookDown", "MpsPodsRefused"
    tests.append(fires_only([up("node", "0x200"), up("webhook", "0x200"), refused], *services))
    tests.append(fires_only([], *services[:2]))
    promtool(tmp_path, spec, tests)
    assert {case[1] for case in CASES} | set(services) == set(rules)
    runbook = (REPO / "docs/runbook.md").read_text()
    for name, rule in rules.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"
        assert f"\n### {name}\n" in runbook


def test_a_blip_requested_restarts_and_a_stopped_gpu_are_quiet(tmp_path):
    inputs = [
        *HEALTHY,
        *state("stopped", "StoppedByOperator", takes_work=0, usage_known=0),
        series("state", "0x38 1 0 0", state="down"),
        series("restarts_total", "0+1x200", cause="requested"),
        series("events_total", "0x9 1x190", code="AgentRestarted"),
        series("events_total", "0+1x200", code="LimitRepaired"),
        series("violations", "0x200", kind="cut_off"),
    ]
    promtool(tmp_path, rendered()[0], [fires_only(inputs)])


def test_thresholds_and_severities_are_values(tmp_path):
    own = "MpsDaemonRestarting.threshold=20", "MpsDown.severity=page", "MpsViolation.enabled=false"
    spec, rules = rendered(*(f"monitoring.alerts.{each}" for each in own))
    assert rules["MpsDown"]["labels"] == {"severity": "page"}
    assert "MpsViolation" not in rules
    rare, often = ([*HEALTHY, series("restarts_total", f"0+{n}x200", cause="died")] for n in (1, 2))
    promtool(tmp_path, spec, [fires_only(rare), fires_only(often, "MpsDaemonRestarting")])
    for setting, cause in (
        ("MpsDwon.for=1m", "no such alert"),
        ("MpsDown.threshold=2", "no threshold"),
    ):
        assert cause in render("monitoring.rules=true", f"monitoring.alerts.{setting}", check=False)


def test_a_rollout_does_not_double_a_workloads_weekly_peak(tmp_path):
    """The old pod peaks at 6 on one GPU, and overlaps with the new one on another."""
    own = {"namespace": "team", "workload": "llm"}
    inputs = [
        series("workload_memory_used_bytes", "2 6 5 stale", **own),
        series("workload_memory_share_bytes", "8 8 8 stale", **own),
        series("workload_memory_used_bytes", "_ _ 4x50", group="gpu1", **own),
        series("workload_memory_share_bytes", "_ _ 8x50", group="gpu1", **own),
    ]
    panels = yaml.safe_load((CHART / "files/fleet.json").read_text())["panels"]
    (query,) = (each["targets"][0]["expr"] for each in panels if "Weekly peak" in each["title"])
    sample = {"labels": '{namespace="team",workload="llm"}', "value": 0.75}
    checks = [{"expr": query, "eval_time": at, "exp_samples": [sample]} for at in ("2m", "40m")]
    promtool(
        tmp_path,
        {"groups": []},
        [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}],
    )
