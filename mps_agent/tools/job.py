"""`mps-agent run -- COMMAND` gives one command an MPS daemon of its own, and needs no root.

This process waits for the command. Its child is an ordinary agent in a private directory, which
reaps and removes that directory even if this process is killed.
"""

import contextlib
import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from mps_agent.inject.render import process_env
from mps_agent.model import parsing
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import RunSettings
from mps_agent.model.status import State
from mps_agent.model.text import plain
from mps_agent.rundir.gate import read_ceiling
from mps_agent.rundir.status import read_status
from mps_agent.service.lifecycle import serve
from mps_agent.sources.host.run import Host
from mps_agent.supervisor.root import Backend
from mps_agent.tools.exec import admit, cannot_run, client_environment, opens_only_its_gpu
from mps_agent.tools.polling import NotYet, poll

START_DEADLINE = 120.0  # NVML alone may take a minute
FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
_CHOOSE = "Choose one with --gpu or CUDA_VISIBLE_DEVICES."


def run_job(
    flags: RunSettings, command: Sequence[str], backend: Callable[[RunSettings], Backend]
) -> int:
    """Run the command as the client of a new daemon, and return its exit status."""
    gpus = flags.gpus or _visible_gpus(os.environ)
    if len(gpus) > 1:
        raise UsageError(f"there are {len(gpus)} GPUs, and MPS serves a command from one", _CHOOSE)
    # $TMPDIR may be too long for a socket, or on a network file system.
    paths = GroupPaths(
        Path(tempfile.mkdtemp(prefix="mps-agent-", dir="/tmp")), flags.group or "job"
    )
    if os.geteuid() == 0:
        paths.root.chmod(0o755)  # root's command may change its user
    # The host's own config file is for the host's own agent.
    own = {"root": paths.root, "group": paths.name, "gpus": gpus}
    settings = RunSettings(**{"config": Path(os.devnull)} | vars(flags) | own)
    parent = os.getpid()
    if not (agent := os.fork()):
        _be_the_agent(settings, backend, parent)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if (status := poll(lambda: _check_start(paths, agent), START_DEADLINE)) is not None:
            return status or 1  # the agent has said why
        edits = admit(paths, LimitRequest(), os.environ, _tell)
        env = process_env(edits, opens_only_its_gpu(paths, hide_others=False))
        return _run(command, client_environment(env | {"MPS_AGENT_ROOT": str(paths.root)}))
    finally:
        with contextlib.suppress(ChildProcessError):  # it has been collected already
            if os.waitpid(agent, os.WNOHANG) == (0, 0):
                os.kill(agent, signal.SIGTERM)
                os.waitpid(agent, 0)
        shutil.rmtree(paths.root, ignore_errors=True)


def _visible_gpus(env: Mapping[str, str]) -> list[int | str]:
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return []
    try:
        return [parsing.gpu(name) for name in visible.split(",")]
    except UsageError as error:
        raise error.within("CUDA_VISIBLE_DEVICES") from None


def _be_the_agent(
    settings: RunSettings, backend: Callable[[RunSettings], Backend], parent: int
) -> NoReturn:
    status = 1
    try:
        os.setsid()  # Ctrl-C is for the command, which must have its server while it shuts down
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)
        os.environ.pop("NOTIFY_SOCKET", None)  # a unit around this waits for the command
        logging.disable(logging.INFO)
        driver = backend(settings)
        if settings.gpus:
            driver.gpus.describe(settings.gpus[0])  # an agent would wait for a missing one
        elif (total := driver.gpus.count()) > 1:
            raise UsageError(f"there are {total} GPUs, and MPS serves a command from one", _CHOOSE)
        if os.getppid() == parent:
            serve(Host(settings, driver).run, settings.log_format)
        status = 0
    except AgentError as error:
        _tell(str(error))
        status = error.exit_status
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        shutil.rmtree(settings.root, ignore_errors=True)
        os._exit(status)


def _check_start(paths: GroupPaths, agent: int) -> int | None:
    """Return None once the group is ready, or the exit status of an agent that has given up."""
    status = read_status(paths)
    # The gate opens a moment after the status says so.
    if status.state is State.READY and read_ceiling(paths.pipe).open:
        return None
    pid, how = os.waitpid(agent, os.WNOHANG)
    if pid:
        return max(0, os.waitstatus_to_exitcode(how))
    failure = AgentError if status.state in (State.DOWN, State.DEGRADED) else NotYet
    raise failure(f"the command was not run, since MPS is {status.state}: {status.reason}")


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object = None) -> None:
        if process is None:
            early.append(number)
        elif number != signal.SIGINT or not _is_in_the_foreground():  # or the terminal has sent it
            process.send_signal(number)

    for each in FORWARDED:
        if signal.getsignal(each) != signal.SIG_IGN:  # under nohup, the command must ignore it too
            signal.signal(each, forward)
    try:
        process = subprocess.Popen(command, env=env, close_fds=False)  # MPI passes descriptors on
    except OSError as error:
        raise cannot_run(command[0], error) from None
    for number in early:
        process.send_signal(number)
    status = process.wait()
    return status if status >= 0 else 128 - status


def _is_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _tell(message: str) -> None:
    print(plain(f"mps-agent: {message}", 4000), file=sys.stderr, flush=True)
