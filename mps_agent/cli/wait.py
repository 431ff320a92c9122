"""`mps-agent wait` is the gate. It starts before every MPS pod, so it imports little."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE, Limits
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.text import plain
from mps_agent.rundir.gate import gate_blocker
from mps_agent.sources.kai.names import RESERVED_GPU_VARIABLE


def wait(
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this. Default: never.")
    ] = None,
) -> None:
    """Hold a pod until it would get its share.

    The webhook adds this as an init container. It reads the CUDA_MPS_* variables, and needs
    only the pipe mount.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # PID 1 would ignore it
    pipe = Path(os.environ.get(PIPE_VARIABLE) or PIPE_MOUNTS[0])
    share = Limits.from_variables(os.getenv(MEMORY_VARIABLE), os.getenv(THREADS_VARIABLE))
    began = clock()
    said = None
    while why := gate_blocker(pipe, share, gpu_uuid=os.getenv(RESERVED_GPU_VARIABLE)):
        if why != said:
            print(f"waiting: {plain(why)}", flush=True)
            said = why
        if _was_deleted(pipe):
            raise AgentError(f"{pipe} was deleted on the node", "A restart mounts the new one.")
        if timeout is not None and clock() - began >= timeout:
            raise AgentError(f"gave up after {timeout:g} s: {why}")
        time.sleep(0.1)
    print(f"MPS is live; each process here gets {share}")


def _was_deleted(pipe: Path) -> bool:
    try:
        return pipe.stat().st_nlink == 0
    except FileNotFoundError:
        return False
    except OSError as error:
        raise UsageError(f"cannot read {pipe}: {error.strerror}.") from error
