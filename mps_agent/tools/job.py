"""`mps-agent run -- COMMAND` makes sure of a daemon, books, and becomes the command.

Where the host's agent serves the GPU, that is the daemon. Otherwise it is `own_agent.py`'s.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from msgspec.structs import asdict, replace

from mps_agent.inject import process_env
from mps_agent.linux import keeper
from mps_agent.linux.files import is_listening
from mps_agent.model.client_options import ClientOptions
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import RunSettings
from mps_agent.model.status import State
from mps_agent.model.visibility import VISIBLE_VARIABLE, VisibleGpu, ordinals, own_share
from mps_agent.nvml.api import Gpus
from mps_agent.rundir.status import read_all, read_binding, read_status
from mps_agent.service.stderr import tell
from mps_agent.sources.host.config import Config, read_config
from mps_agent.supervisor.root import Backend
from mps_agent.supervisor.selection import as_configured
from mps_agent.tools import own_agent
from mps_agent.tools.booking import Booker
from mps_agent.tools.exec import Ask, become, die_of_interrupts, opens_only_its_gpu


def run_job(
    flags: RunSettings, command: Sequence[str], backend: Callable[[RunSettings], Backend]
) -> NoReturn:
    die_of_interrupts()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, keeper.SIGNALS)
    gpu, ordinal = _callers_gpu(backend(flags).gpus, flags.gpus, os.environ)
    # The host's own config file is for the host's own agent.
    settings = (read_config(flags.config) if flags.config else Config()).settings_for(flags, gpu)
    as_configured(gpu, "run", settings)  # refuses a limit that does not fit, before any start
    paths = _hosts_group(settings, gpu) or own_agent.join(settings, gpu, backend)
    _compare_settings(settings, paths)

    # The GPU is settled, and its number may be another among the groups of that root.
    held = own_share(os.environ, _device(gpu), ordinal)
    env = {**os.environ, VISIBLE_VARIABLE: gpu.uuid, **held.variables()}
    limits = LimitRequest(settings.memory_limit, settings.thread_percentage)
    ask = Ask(limits, options=ClientOptions(priority=settings.client_priority), uid=os.geteuid())
    booker = Booker(paths.root, ask, env, lambda _: read_status(paths))
    grant = booker.book()
    variables = process_env(grant.edits, opens_only_its_gpu(grant)) | booker.hand_down()
    become(command, variables | {"MPS_AGENT_ROOT": str(paths.root)})


def _device(gpu: Gpu) -> VisibleGpu:
    return VisibleGpu(gpu.index, gpu.uuid, gpu.name, gpu.card_uuid if gpu.instance else None)


def _callers_gpu(
    nvml: Gpus, names: Sequence[int | str], env: Mapping[str, str]
) -> tuple[Gpu, int | None]:
    """Return the one GPU that the caller has or names, and its number as the caller counts."""
    gpus: list[Gpu] = []
    failures = []
    for index in range(total := nvml.count()):
        try:
            card = nvml.describe(index)
            gpus += card.numbered_instances() or [card]
        except AgentError as error:  # it may be someone else's
            failures.append(error)
    if gpus:
        with contextlib.suppress(AgentError):
            nvml.release(gpus[0].uuid)  # neither a fork nor the command may inherit NVML's files
    given = ordinals([_device(gpu) for gpu in gpus], env)
    found = [
        (gpu, given[device])
        for gpu in gpus
        if (device := _device(gpu)) in given
        if not names or any(replace(device, number=given[device]).is_called(str(n)) for n in names)
    ]
    if len(found) > 1:
        raise UsageError(
            f"there are {len(found)} GPUs, and MPS serves a command from one",
            f"Choose one with --gpu, which counts from 0 among those in {VISIBLE_VARIABLE}.",
        )
    if failures and not found:
        raise failures[0]
    if not found:
        visible = env.get(VISIBLE_VARIABLE)
        among = f"the machine's {total}" if visible is None else f"{VISIBLE_VARIABLE}={visible}"
        raise UsageError(
            " ".join(["there is no GPU", *map(str, names), "among", among]),
            "`nvidia-smi -L` lists the GPUs, and --gpu counts from 0 among the visible ones.",
        )
    if blocker := found[0][0].blocker:
        raise blocker
    return found[0]


def _hosts_group(settings: RunSettings, gpu: Gpu) -> GroupPaths | None:
    """Return the host's group for this GPU, also if only its daemon lives just now."""
    for group in read_all(settings.root):
        paths = GroupPaths(settings.root, group.name)
        lives = group.state is not State.UNSUPERVISED or is_listening(paths.control_socket)
        if group.gpu.uuid == gpu.uuid and lives:
            return paths
    return None


def _compare_settings(settings: RunSettings, paths: GroupPaths) -> None:
    """Say which of the job's settings a daemon that was there before it does not have."""
    if not ((binding := read_binding(paths)) and binding.setup):
        return
    for key, value in asdict(binding.setup.settings).items():
        if key != "client_priority" and vars(settings).get(key, value) != value:
            cause = (
                f"the daemon in {paths.directory} already runs with {key} = {str(value).lower()}"
            )
            if key == "compute_mode" and value == "keep":
                raise AgentError(cause, "Leave out --compute-mode, or wait for its jobs to end.")
            tell(f"{cause}, and that holds for this job too.")
