"""This module works out where `doctor` runs, and makes the checks for that place."""

import os
from pathlib import Path

from mps_agent.k8s.names import GROUP_VARIABLE
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import CEILING_FILE, PIPE_MOUNTS
from mps_agent.model.text import count
from mps_agent.rundir.status import groups_under
from mps_agent.tools.doctor import client, groups, machine
from mps_agent.tools.doctor.findings import Place, Report, has_no_error, tally


def examine(root: Path, config: Path | None, as_client: bool, pid: int | None) -> Report:
    wired = PIPE_VARIABLE in os.environ or os.path.exists(f"{PIPE_MOUNTS[1]}/{CEILING_FILE}")
    if as_client or pid or wired:
        limits, findings = client.check(client.View.of(pid))
        ok = has_no_error(findings)
        who = f"A CUDA context of process {pid}" if pid else "CUDA here"
        outcome = "run without limits" if limits is None else f"get {limits}"
        doubt = "" if ok or limits is None else " as far as its settings go"
        summary = f"{who} would {outcome}{doubt}."
        return Report(place="client", ok=ok, summary=summary, limits=limits, findings=findings)

    place = _place()
    own = os.environ.get(GROUP_VARIABLE) if place == "reservation" else None
    found = [paths for paths in groups_under(root) if own in (None, paths.name)]
    findings = [*machine.check(root, config, place), *groups.check(root, found)]
    what = "host" if place == "host" else "pod"
    return tally(place, f"this {what} and {count(len(found), 'group')}", findings)


def _place() -> Place:
    """Tell the place by the variables that KAI, or the chart, gives a pod."""
    if {"POD_NAME", "POD_NAMESPACE"} <= os.environ.keys():
        return "reservation"
    return "node-agent" if {"NODE_NAME", "POD_UID"} <= os.environ.keys() else "host"
