"""These questions ask this driver what NVIDIA does not document. No answer is wrong.

Each returns a short answer and its evidence, or raises AgentError where it cannot tell.
"""

import os
import shlex

from mps_agent.linux import procfs
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import MEMORY_VARIABLE, Limits
from mps_agent.mps.text_protocol import parse_pids
from mps_agent.tools.verify.checks import LARGE, SMALL, is_capped, memory_outcome
from mps_agent.tools.verify.client import CudaError
from mps_agent.tools.verify.cuda import OUT_OF_MEMORY
from mps_agent.tools.verify.scratch import CEILING, PLENTY_MIB, ScratchGroup

Answer = tuple[str, str]
NOBODY = 65534


def mib_precision(scratch: ScratchGroup) -> Answer:
    """Is a limit kept to the MiB, though it reads back in whole G?"""
    scratch.start_agent()
    before = scratch.fill()
    scratch.start_agent(Limits((CEILING.memory_mib or 0) - 100, CEILING.thread_percentage))
    less = before - scratch.fill()
    return _yes(abs(less - 100) <= 16), f"a limit 100 MiB lower gives {less} MiB less"


def managed_memory(scratch: ScratchGroup) -> Answer:
    """Does managed memory count against the limit?"""
    scratch.start_agent()
    with scratch.client() as client:
        try:
            client.manage(PLENTY_MIB)
        except CudaError as error:
            if error.result != OUT_OF_MEMORY:
                raise
            return "yes", f"{PLENTY_MIB} MiB of it are refused"
    return "no", f"{PLENTY_MIB} MiB of it were written under a limit of {CEILING.memory_mib}"


def unseen_gpu(scratch: ScratchGroup) -> Answer:
    """Does an entry for a GPU that a client cannot see void its limits?"""
    scratch.start_agent()
    entries = f"0={SMALL.memory_mib}M,1={SMALL.memory_mib}M"
    try:
        got = scratch.fill({MEMORY_VARIABLE: entries})
    except CudaError as error:
        return "it fails", f"with {entries}, {error}"
    answer = "no" if is_capped(got, SMALL) else "its own" if got < PLENTY_MIB else "all of them"
    return answer, f"with {entries} it gets {got} MiB"


def read_only_mount(scratch: ScratchGroup) -> Answer:
    """Does a client work, and stay limited, through a read-only mount?"""
    pipe = shlex.quote(str(scratch.paths.pipe))
    return _in_namespaces(scratch, f"mount --bind -o ro {pipe} {pipe}")


def own_dev_shm(scratch: ScratchGroup) -> Answer:
    """Does a client work, and stay limited, without its server's /dev/shm?"""
    return _in_namespaces(scratch, "mount -t tmpfs tmpfs /dev/shm", "--ipc")


def daemon_death(scratch: ScratchGroup) -> Answer:
    """Does a running client go on when only the daemon dies?"""
    scratch.start_agent()
    with scratch.client() as client:
        client.fill(128)
        server = scratch.kill_daemon().servers[0].pid
        try:
            answer = "yes"
            text = memory_outcome(client.fill(PLENTY_MIB))[1]
        except CudaError as error:
            answer = "no"
            text = str(error)
        fate = "lives on" if procfs.identify(server) else "is gone"
    return answer, f"its server {fate}; {text}"


def environment_or_default(scratch: ScratchGroup) -> Answer:
    """For a new server, does the daemon's environment win, or a later default?"""
    winners = []
    got = []
    for environment, default in ((SMALL, LARGE), (LARGE, SMALL)):
        with scratch.bare_daemon(environment):
            scratch.control(f"set_default_device_pinned_mem_limit 0 {default.memory_mib}M")
            got.append(scratch.fill())
        rivals = {"the default": default, "the environment": environment}
        winners.append(next((k for k, v in rivals.items() if is_capped(got[-1], v)), "neither"))
    mixed = "the lower" if winners == ["the environment", "the default"] else "it varies"
    return winners[0] if winners[0] == winners[1] else mixed, (
        f"of {SMALL.memory_mib} and {LARGE.memory_mib} MiB, a client gets {got[0]} with the higher "
        f"as default, and {got[1]} with the lower"
    )


def tenant_setters(scratch: ScratchGroup) -> Answer:
    """Can a tenant that is not root change its server's limits?"""
    if os.geteuid() != 0:
        raise AgentError("this needs root")
    with scratch.bare_daemon(Limits()), scratch.client(uid=NOBODY):
        for server in parse_pids(scratch.control("get_server_list")):
            scratch.control(f"set_active_thread_percentage {server} 33", NOBODY)
            found = scratch.control(f"get_active_thread_percentage {server}")
            if found[:1].isdigit():
                return _yes(found.startswith("33")), f"after it sets 33%, that reads {found}"
    raise AgentError("the daemon does not report its server's limit")


ALL = (
    mib_precision,
    managed_memory,
    unseen_gpu,
    read_only_mount,
    own_dev_shm,
    daemon_death,
    environment_or_default,
    tenant_setters,
)


def _in_namespaces(scratch: ScratchGroup, setup: str, *more: str) -> Answer:
    scratch.start_agent()
    prefix = "unshare", "--mount", *more, "sh", "-c", f'{setup} && exec "$@"', "-"
    try:
        capped, text = memory_outcome(scratch.fill(prefix=prefix))
    except CudaError as error:
        return "no", str(error)
    except AgentError as error:
        raise AgentError(f"this needs CAP_SYS_ADMIN, to mount ({error})") from None
    return _yes(capped), text


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"
