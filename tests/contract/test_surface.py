"""Every command, option, status field, metric and chart value of each release still exists."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.testbed import release
from tests.testbed.cluster import free_port
from tests.testbed.metrics import scrape
from tests.testbed.node import CHART
from tests.testbed.parts import REPO
from tests.testbed.rig import PROGRAM
from tests.testbed.shared_gpu import Shared
from tests.testbed.webhook import render

pytestmark = pytest.mark.slow

EVERYTHING_ON = (
    "devicePlugin.enabled=true",
    "hami.enabled=true",
    "monitoring.serviceMonitor=true,monitoring.rules=true,monitoring.dashboard=true",
    "openshift.scc=true,selinux.enabled=true",
    "enforcement.onViolation=evict,enforcement.driverTotals=true",
)
# A default that is not a value is described in --help. These mean the same in other words.
REWORDED = {
    "everywhere": "all",
    "the system's": "all of that",
    "/etc/mps-agent/config.toml, if there": "/etc/mps-agent/config.toml, if it exists",
}


def leaves(document, path=""):
    """Yield the path and the value of every leaf. All items of a list share one path."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield from leaves(value, f"{path}/{key}")
    elif isinstance(document, list):
        for item in document:
            yield from leaves(item, f"{path}[]")
    else:
        yield path, document


def fields(document):
    return {(path, type(value)) for path, value in leaves(document)}


def series(text):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    enumerated = ("state", "cause", "kind", "mps")  # labels whose values alerts match on
    return {
        (s.name, *sorted(f"{k}={v}" if k in enumerated else k for k, v in s.labels.items()))
        for s in samples
    }


def get(port, route):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{route}", timeout=30) as response:
        return json.load(response)


def test_commands_and_options(commit):
    script = Path(__file__).with_name("list_options.py")
    old, new = (
        json.loads(subprocess.check_output([*python, script]))
        for python in (release.python(commit), [sys.executable])
    )
    assert Path(old["file"]).is_relative_to(release.home(commit))
    assert not Path(new["file"]).is_relative_to(release.home(commit))
    released = {
        (path, REWORDED.get(value, value))
        for path, value in leaves(old["commands"])
        if value is not None
    }
    assert len(released) > 500
    # Changed on purpose. Bookmarks show that a watch lives, so it is renewed less often.
    changed = {("/reserve/--resync/default", "45")}
    # And only a flag may change a running group's limits.
    changed |= {
        (f"/limits/--{flag}/variable", f"MPS_AGENT_{flag.upper().replace('-', '_')}")
        for flag in ("memory-limit", "thread-percentage", "reset")
    }
    assert released - set(leaves(new["commands"])) == (
        changed if commit == release.FIRST else set()
    )
    assert new["commands"]["reserve"]["--resync"]["default"] == "1800"


def test_status_fields_annotations_and_metrics(make_rig, cluster, token, pod_cgroups, commit):
    def published(program):
        rig = make_rig("550")
        group = Shared(rig, cluster, token, program=program)
        pod = group.join(1000, 10)
        tenant, stranger = (rig.spawn(*at, "sleep", 600) for at in (pod_cgroups.enter(pod), ()))
        rig.gpu_processes(f"0 mps {tenant.pid} 2000 5", f"0 compute {stranger.pid} 10 5")
        group.violation("over_share")
        group.ceiling(1000, 10)
        port = free_port()
        rig.start("node", f"--port={port}", "--address=127.0.0.1", program=program).says("serving")
        status = json.loads(rig.cli("status", "--json", program=program).stdout)
        ceiling = json.loads((rig.pipe(group.name) / "ceiling.json").read_text())
        annotations = cluster.annotated(group.pod, "ready")
        documents = [status, ceiling, annotations]
        if commit != release.FIRST:
            rig.event("OverShare", group.name)
            events = rig.cli("events", "--json", program=program).stdout.splitlines()
            binding = json.loads((rig.root / group.name / "gpu.json").read_text())
            documents += [json.loads(events[0]), binding]
            documents += [get(port, route) for route in ("/v1/status", "/v1/events")]
        return fields(documents) | series(scrape(port))

    old = published(release.program(commit))
    assert ("[]/groups[]/violations[]/pod", str) in old
    assert ("mps_agent_pod_violation", "group", "kind=over_share", "namespace", "pod") in old
    assert old - published(PROGRAM) == set()


def test_chart_values(commit):
    def accepted(chart):
        schema = json.loads((chart / "values.schema.json").read_text())
        return {
            each for each in leaves(schema) if each[0].endswith(("/type", "/type[]", "/enum[]"))
        }

    old = accepted(release.chart(commit))
    assert ("/properties/tenants/properties/threadLimit/type", "boolean") in old
    # These two take more forms now. `EVERYTHING_ON` and the old values file give their old ones.
    widened = {each for each in old if "/onViolation/" in each[0] or "/sharedShm/" in each[0]}
    assert old - accepted(CHART) == widened


@pytest.mark.parametrize("settings", [(), EVERYTHING_ON], ids=["defaults", "everything on"])
def test_the_old_values_file_renders_the_same_objects_and_labels(settings, commit):
    def identities(chart):
        objects = render(*settings, chart=chart, values=release.chart(commit) / "values.yaml")
        return {
            (each["kind"], each["metadata"]["name"], path, value)
            for each in objects
            for path, value in leaves([each["metadata"], each.get("spec", {}).get("selector")])
            if not path.endswith("/version")
        }

    old = identities(release.chart(commit))
    assert len(old) > 30
    assert old - identities(CHART) == set()


@pytest.mark.parametrize(
    "mode", [("tenants.delivery=csi",), ("kai.enabled=false", "dra.enabled=true")]
)
def test_the_modes_of_the_last_release_keep_their_objects(mode):
    test_the_old_values_file_renders_the_same_objects_and_labels(mode, release.LAST)


def test_every_code_of_the_last_release_is_still_documented():
    def codes(checkout):
        page = (checkout / "docs/reference.md").read_text()
        return set(re.findall(r"`((?:[A-Z][a-z]+)+)`", page.partition("## Config file")[0]))

    old = codes(release.source(release.LAST))
    assert (len(old) > 50, old - codes(REPO)) == (True, set())
