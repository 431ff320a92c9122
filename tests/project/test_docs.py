"""The manual, held to the code."""

import re
import shlex
import subprocess

import pytest
import typer
import yaml

from mps_agent.cli.app import COMMANDS, build
from mps_agent.k8s import names as k8s_names
from mps_agent.model import client_options, status
from mps_agent.model.codes import Code, ViolationKind
from mps_agent.mps.control import MAX_COMMAND
from mps_agent.rundir import admin
from mps_agent.rundir.status import MAX_BYTES as MAX_STATUS_BYTES
from mps_agent.sources.host import config
from mps_agent.sources.kai import names
from mps_agent.sources.kai.webhook.server import MAX_REVIEW_BYTES
from scripts import reference
from tests.testbed.metrics import program
from tests.testbed.node import CHART
from tests.testbed.parts import REPO
from tests.testbed.webhook import render

PAGES = [*REPO.glob("*.md"), *REPO.glob("docs/**/*.md")]


def rows(heading, page="reference"):
    text = (REPO / f"docs/{page}.md").read_text().partition(f"## {heading}\n")[2]
    lines = text.partition("\n## ")[0].splitlines()
    return [line.split("|")[1:-1] for line in lines if line.startswith("|")][2:]


def listed(*where):
    return {word for row in rows(*where) for word in re.findall(r"`([^`]+)`", row[0])}


def test_the_generated_part_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


def test_the_tables_are_complete():
    texts = (text for text in (vars(names) | vars(k8s_names)).values() if isinstance(text, str))
    ours = {text for text in texts if text.startswith(("mps-agent.io/", "close."))}
    ours |= set(client_options.ANNOTATIONS.values())
    theirs = {names.MPS, names.FRACTION, names.GPU_UUID, names.ISOLATOR_INJECT}
    assert listed("Annotations") == ours | theirs
    assert listed("Config file") == {*config.TABLE_KEYS, *config.TOP_KEYS}
    assert listed("Status") == set(status.GroupStatus.__struct_fields__)
    assert listed("States") == set(status.State)
    assert listed("Reason codes") == {code for code in Code if code.message}
    assert listed("Events") >= {code for code in Code if not code.message}
    assert listed("Violations", "operate/enforcement") == set(ViolationKind)
    sizes = config.MAX_BYTES, MAX_STATUS_BYTES, admin.MAX_REQUEST_BYTES, MAX_COMMAND
    stated = [int(row[1].split()[0]) << 10 for row in rows("Size limits")]
    assert stated == [*sizes, MAX_REVIEW_BYTES]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^-\w ]", "", h).replace(" ", "-") for h in headings], link


def test_every_command_shown_has_the_options_shown():
    commands, seen = typer.main.get_command(build()).commands, set()
    pattern = rf"(?:mps-agent|kubectl mps) ({'|'.join(COMMANDS)})\b((?: [^\n`;)&|>#]*)?)"
    for page in [*PAGES, REPO / "examples/slurm-task-prolog"]:
        for name, rest in re.findall(pattern, page.read_text()):
            known = {spelling for option in commands[name].params for spelling in option.opts}
            used = {w for w in shlex.split(rest.partition(" -- ")[0]) if w.startswith("--")}
            assert used <= known, (page.name, name)
            seen |= used
    assert "--print-docker" in seen


def test_the_api_server_and_the_chart_take_the_examples(cluster):
    cluster.kubectl("create", "namespace", "examples")
    cluster.kubectl(
        "label", "namespace", "examples", "pod-security.kubernetes.io/enforce=restricted"
    )
    cluster.account("examples")
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.apply(runtime | {"metadata": {"name": "nvidia"}})
    for path in REPO.glob("examples/*.yaml"):
        *_, document = yaml.safe_load_all(path.read_text())
        # The install pages' tests use the queue and the production values.
        if document.get("kind") not in (None, "Queue"):
            restricted = path.name.endswith("-pod.yaml")
            document["metadata"]["namespace"] = "examples" if restricted else "default"
            words = "create", "--dry-run=server", "-f", "-"
            assert "created" in cluster.kubectl(*words, stdin=yaml.dump(document))
    canary = render(values=REPO / "examples/canary-values.yaml")
    assert "--node-selector=pool=canary" in str(canary)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] in (
        (REPO / "examples/verify-job.yaml").read_text()
    )


@pytest.mark.parametrize(
    ("page", "rendered"),
    [
        ("install/mixed-fleets", "mps-agent-device-plugin-a100"),
        ("operate/on-call", "'name': 'sre'"),
        ("operate/monitoring", "git.example.com/mps-agent/docs/runbook.md#mpsdown"),
        ("move", "--resource-name=nvidia.com/gpu.shared"),
    ],
)
def test_the_chart_takes_the_values_that_a_page_shows(tmp_path, page, rendered):
    files = []
    for text in re.findall(r"```yaml\n(.*?)```", (REPO / f"docs/{page}.md").read_text(), re.S):
        files.append(tmp_path / f"{len(files)}.yaml")
        files[-1].write_text(text)
    objects = render("devicePlugin.enabled=true", values=",".join(map(str, files)))
    assert rendered in str(objects)


def test_prometheus_answers_the_joins(tmp_path):
    pod = 'namespace="a",pod="p"'
    series = {
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-1",pod="reservation"}': 70,
        'mps_agent_group_info{group="g",gpu_uuid="GPU-1"}': 1,
        f"mps_agent_pod_memory_share_bytes{{{pod}}}": 9,
        f"mps_agent_pod_memory_used_bytes{{{pod}}}": 4,
        f'mps_agent_pod_violation{{{pod},kind="cut_off"}}': 1,
        'kube_namespace_labels{namespace="a",label_team="t"}': 1,
        f'kube_pod_owner{{{pod},owner_kind="Job",owner_name="j"}}': 1,
    }
    answers = {
        '{UUID="GPU-1",gpu_uuid="GPU-1",group="g"}': 70,
        '{label_team="t"}': 5,
        f'{{{pod},kind="cut_off",owner_kind="Job",owner_name="j"}}': 1,
    }
    queries = re.findall(
        r"```promql\n(.*?)```", (REPO / "docs/operate/monitoring.md").read_text(), re.S
    )
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": str(value)} for name, value in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": "0m", "exp_samples": [{"labels": labels, "value": value}]}
            for query, (labels, value) in zip(queries, answers.items(), strict=True)
        ],
    }
    (path := tmp_path / "test.yaml").write_text(yaml.dump({"tests": [test]}))
    subprocess.run([program("promtool"), "test", "rules", path], check=True)
