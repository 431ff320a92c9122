"""Slurm's TaskProlog: a task with one GPU becomes a client of that GPU's group.

The tasks of a step divide its shards among them, so one task with 2 shards of 8 gets a quarter.
"""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.inject import process_env
from mps_agent.linux import gpu_nodes
from mps_agent.model.client_options import SHARE_FRACTION_VARIABLE, SHARE_MIB_VARIABLE
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import (
    MEMORY_VARIABLE,
    PIPE_VARIABLE,
    THREADS_VARIABLE,
    Limits,
    lowest,
    refuse_tiny_share,
)
from mps_agent.model.parsing import whole_number
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import plain
from mps_agent.model.visibility import VISIBLE_VARIABLE, VisibleGpu, has_slurm_gpu, own_share
from mps_agent.rundir.status import read_all
from mps_agent.tools.exec import Ask, admit, group_on, opens_only_its_gpu

ASK_DEADLINE = 30.0
# This keeps the limits that the allocation gave. A step or a new job inherits them with the rest of
# the environment, and must not take them for its owner's wish.
GIVEN_VARIABLE = "MPS_AGENT_SLURM_SHARE"
APPTAINER = "APPTAINERENV_"  # with --cleanenv, it passes on only the variables of this prefix
_LIMITS = MEMORY_VARIABLE, THREADS_VARIABLE
_OURS = *_LIMITS, PIPE_VARIABLE, SHARE_MIB_VARIABLE, SHARE_FRACTION_VARIABLE


class Gres(Struct, frozen=True):
    """One line of `slurmd -G`."""

    name: str
    count: int
    files: Sequence[str]  # the card's, and for a MIG instance two more


def prolog(root: Path, env: Mapping[str, str]) -> tuple[list[str], bool]:
    """Return the lines for Slurm to act on, and whether the task may start."""
    if not has_slurm_gpu(env):
        return [], True
    inherited = list(_inherited(env))
    unset = [f"unset {name}" for name in inherited]
    env = {name: value for name, value in env.items() if name not in inherited}
    shards = 0
    try:
        shards = whole_number(0)(env.get("SLURM_SHARDS_ON_NODE", "0"))
        variables = _variables(root, env, shards)
    except AgentError as error:
        if not shards:  # whole GPUs are shared with no one, so they need no limits
            return unset, True
        sorry = "This task was not started, because it cannot get its share of the GPU."
        return [f"print {sorry}", f"print {plain(str(error))}"], False
    return unset + [f"export {name}={value}" for name, value in variables.items()], True


def _inherited(env: Mapping[str, str]) -> Iterator[str]:
    """Name the variables that an earlier prolog has set, and the job has not changed."""
    if GIVEN_VARIABLE not in env:
        return
    yield GIVEN_VARIABLE
    given = env[GIVEN_VARIABLE].split()
    for prefix in ("", APPTAINER):
        for name in _OURS:
            value = env.get(prefix + name)
            if value is not None and (name not in _LIMITS or value in given):
                yield prefix + name
    if env.get("APPTAINER_MOUNT") == _mount(env.get(PIPE_VARIABLE, "")):
        yield "APPTAINER_MOUNT"


def _mount(pipe: str) -> str:
    return f"type=bind,src={pipe},dst={pipe},ro"


def _variables(root: Path, env: Mapping[str, str], shards: int) -> dict[str, str]:
    if (minor := _tasks_gpu(env)) is None:
        return {}
    group = _group(root, minor, env)
    part = None
    if shards:
        total = _shards_of(minor)
        if shards > total:
            raise AgentError(f"It has {shards} shards, but `slurmd -G` gives its GPU {total}.")
        part = Fraction(shards, total * len(env.get("SLURM_GTIDS", "").split(",")))
    grant = admit(GroupPaths(root, group.name), group, Ask(part=part, uid=os.geteuid()), Limits())

    for_apptainer = {name: env[APPTAINER + name] for name in _LIMITS if APPTAINER + name in env}
    device = VisibleGpu(0, group.gpu.uuid or "")
    share = lowest([grant.share, own_share(env, device, 0), own_share(for_apptainer, device, 0)])
    refuse_tiny_share(share.memory_mib, MEMORY_VARIABLE, "Correct or unset it.")
    variables = process_env(replace(grant, share=share).edits, opens_only_its_gpu(grant))
    variables |= {APPTAINER + name: variables[name] for name in _OURS if name in variables}
    variables[GIVEN_VARIABLE] = " ".join(grant.share.variables().values()) or "none"

    # Apptainer does not bind /run. Scripts often overwrite APPTAINER_BINDPATH, and seldom this.
    pipe = variables[PIPE_VARIABLE]
    if "APPTAINER_MOUNT" not in env:
        return variables | {"APPTAINER_MOUNT": _mount(pipe)}
    binds = filter(None, [f"{pipe}:{pipe}:ro", env.get("APPTAINER_BINDPATH")])
    return variables | {"APPTAINER_BINDPATH": plain(",".join(binds), 1 << 16)}


def _tasks_gpu(env: Mapping[str, str]) -> int | None:
    """Return the minor number of the task's GPU, or None in a step that has none."""
    nodes = gpu_nodes.gpu_nodes()
    is_open = [minor for minor in nodes if nodes[minor]]
    if nodes and len(is_open) <= 1:  # under a device cgroup, the file that it can open tells
        return next(iter(is_open), None)
    numbers = env.get("SLURM_STEP_GPUS") or env["SLURM_JOB_GPUS"]
    if "," in numbers:
        raise AgentError(
            f"Its shards are on several GPUs ({numbers}), and MPS serves a process on one",
            "Ask for fewer.",
        )
    # Slurm numbers GPUs in the order of gres.conf, which need not be NVML's.
    gpus = {str(n): each for n, each in enumerate(g for g in _ask_slurm() if g.name == "gpu")}
    if numbers not in gpus or (minor := gpu_nodes.minor_of(gpus[numbers].files[0])) is None:
        raise AgentError(f"`slurmd -G` shows no NVIDIA device for GPU {numbers}.")
    return minor


def _group(root: Path, minor: int, env: Mapping[str, str]) -> GroupStatus:
    groups = read_all(root)
    instances = (group for group in groups if group.gpu.card_uuid)
    named = (group for group in instances if group.gpu.uuid == env.get(VISIBLE_VARIABLE))
    return next(named, None) or group_on(root, groups, minor)


def _shards_of(minor: int) -> int:
    """Return a GPU's number of shards. No variable has it, and GPUs can differ."""
    counts = {
        each.count
        for each in _ask_slurm()
        if each.name == "shard" and each.files[0] == gpu_nodes.node(minor)
        if all(os.access(file, os.R_OK) for file in each.files[1:])
    }
    if len(counts) != 1:
        raise AgentError(f"`slurmd -G` does not say how many shards {gpu_nodes.node(minor)} has.")
    return counts.pop()


@functools.cache
def _ask_slurm() -> list[Gres]:
    # Slurm has told us which file it runs with, and nothing else of the job's may count.
    env = {name: os.environ[name] for name in ("SLURM_CONF",) if name in os.environ}
    path = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    argv = [shutil.which("slurmd", path=path) or "slurmd", "-G"]
    if node := os.getenv("SLURMD_NODENAME"):
        argv += ["-N", node]
    try:
        said = subprocess.run(
            argv, env=env, capture_output=True, errors="replace", timeout=ASK_DEADLINE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise AgentError(f"`slurmd -G` fails: {error}.") from None
    return parse_gres(said.stdout + said.stderr)


def parse_gres(text: str) -> list[Gres]:
    lines = re.findall(r"Gres Name=(\S+) .*?Count=([0-9]+) .*?File=(\S+)", text)
    return [Gres(name, int(count), files.split(",")) for name, count, files in lines]
