"""These questions ask this driver what NVIDIA does not document. No answer is wrong.

Each returns a short answer and its evidence, or raises AgentError where it cannot tell.
"""

import asyncio
import contextlib
import os
import shlex
import time
from pathlib import Path

from mps_agent.linux import procfs
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Usage, least_threads
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, Limits
from mps_agent.model.status import Verdict
from mps_agent.model.text import listing
from mps_agent.mps import launch
from mps_agent.mps.canary import OUT_OF_MEMORY
from mps_agent.mps.text_protocol import parse_pids
from mps_agent.rundir.status import read_status
from mps_agent.supervisor.wedge import CANARY_DEADLINE
from mps_agent.tools.verify.checks import LARGE, SMALL, is_capped, memory_outcome
from mps_agent.tools.verify.measurements import BLOCKS_PER_SM
from mps_agent.tools.verify.scratch import (
    CEILING,
    PLENTY_MIB,
    Client,
    CudaError,
    ScratchGroup,
    await_condition,
    bare_daemon,
)

Answer = tuple[str, str]
NOBODY = 65534
_THREAD_LIMITS = (100, 50, 42, 25, 10)  # 42% of an H200 is the 56 SMs of a reported wrong result
_BUSY_PERCENT = 30  # a working client is near 100, and making a context stays far below
_SAMPLE_SECONDS = 10.0  # NVML samples at least once a second
_WORKS, _HANGS = "works", "hangs"


def tenant_session(scratch: ScratchGroup) -> Answer:
    """Does a whole CUDA session work through the tenant's directory, which has only `control`?"""

    def session(directory: Path) -> str:
        try:
            with scratch.client({PIPE_VARIABLE: str(directory)}) as client:
                client.load_kernel()
                capped, text = memory_outcome(client.fill(PLENTY_MIB))
        except CudaError as error:
            return f"fails ({error})"
        return _WORKS if capped else f"is not limited ({text})"

    scratch.start_agent()
    if (as_tenant := session(scratch.paths.pipe)) == _WORKS:
        return "yes", "a client ran a kernel, read its result, and was held to its limit"
    if (in_private := session(scratch.paths.private)) != _WORKS:
        raise AgentError(f"even in the daemon's own directory, a client {in_private}")
    return "no", f"a client {as_tenant}, but works in the daemon's own directory"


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
        with bare_daemon(scratch, environment) as daemon:
            daemon.control(f"set_default_device_pinned_mem_limit 0 {default.memory_mib}M")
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
    _need_root()
    with bare_daemon(scratch, Limits()) as daemon, scratch.client(uid=NOBODY):
        for server in parse_pids(daemon.control("get_server_list")):
            daemon.control(f"set_active_thread_percentage {server} 33", NOBODY)
            found = daemon.control(f"get_active_thread_percentage {server}")
            if found[:1].isdigit():
                return _yes(found.startswith("33")), f"after it sets 33%, that reads {found}"
    raise AgentError("the daemon does not report its server's limit")


def unknown_word(scratch: ScratchGroup) -> Answer:
    """Does the daemon echo a word that it does not know, and go on?"""
    word = "no_such_command"
    with bare_daemon(scratch, Limits()) as daemon:
        reply, went_on = daemon.attempt(word)
    answer = _yes(word in reply) if went_on else "it stops"
    then = "answers" if went_on else "does not answer"
    return (
        answer,
        f"it says {repr(reply[:100]) if reply else 'nothing'}, and {then} the next command",
    )


def multi_user_flag(scratch: ScratchGroup) -> Answer:
    """Which flag starts the daemon in multi-user mode?"""
    flag = asyncio.run(launch.multi_user_flag(scratch.programs))
    return flag or "none", f"tried {', '.join(launch.MULTI_USER_FLAGS)}"


def two_users(scratch: ScratchGroup) -> Answer:
    """Does the agent's group serve two users at once, each under the limit?"""
    _need_root()
    if not scratch.start_agent().multi_user:
        return "no", "the daemon has no multi-user mode"
    with scratch.client():
        try:
            with scratch.client(uid=NOBODY) as other:
                capped, text = memory_outcome(other.fill(PLENTY_MIB))
        except CudaError as error:
            return "no", f"for the second user, {error}"
    return _yes(capped), f"for the second user, {text}"


def use_per_client(scratch: ScratchGroup) -> Answer:
    """Does NVML's utilisation tell a busy client from an idle one?"""
    scratch.start_agent()
    with scratch.client() as idle, scratch.client() as busy:
        busy.load_kernel()
        busy.work(scratch.sms)
        usage = _usage_once_busy(scratch)
        busy.rest()
    return judge_utilisation(usage, busy.pid, idle.pid)


def bf16_product(scratch: ScratchGroup) -> Answer:
    """Does cuBLAS compute a BF16 matrix product correctly under each thread limit?"""
    scratch.start_agent(Limits(CEILING.memory_mib))
    wrong = []
    for percentage in _THREAD_LIMITS:
        threads = max(percentage, least_threads(scratch.sms))
        with scratch.client(Limits(None, threads).variables()) as client:
            if number := client.multiply():
                wrong.append(f"{number} results at {threads}% ({client.sms} SMs)")
    if wrong:
        return "no", f"wrong are {listing(wrong)}"
    return "yes", f"at {listing(_THREAD_LIMITS)}% of the threads"


def two_servers(scratch: ScratchGroup) -> Answer:
    """Can two daemons serve one GPU at once, each with its own limit?"""
    other = ScratchGroup(scratch.paths.root / "other", scratch.gpu, scratch.programs, scratch.nvml)
    with bare_daemon(scratch, SMALL), bare_daemon(other, LARGE), scratch.client() as first:
        try:
            got = other.fill(), first.fill(PLENTY_MIB)
        except CudaError as error:
            return "no", str(error)
    evidence = f"under {LARGE.memory_mib} and {SMALL.memory_mib} MiB, clients get {listing(got)}"
    return _yes(is_capped(got[0], LARGE) and is_capped(got[1], SMALL)), evidence


def other_libcuda(scratch: ScratchGroup) -> Answer:
    """Does a client work, and stay limited, with a libcuda that is not the driver's?"""
    directory = scratch.other_libcuda
    if not (directory and (library := directory / "libcuda.so.1").exists()):
        raise AgentError(f"there is no libcuda in {directory}; name one with --other-libcuda")
    scratch.start_agent()
    path = os.pathsep.join(filter(None, [str(directory), scratch.env.get("LD_LIBRARY_PATH")]))
    try:
        capped, text = memory_outcome(scratch.fill({"LD_LIBRARY_PATH": path}))
    except CudaError as error:
        capped, text = False, str(error)
    return _yes(capped), f"with {library.resolve().name}, {text}"


def wedge_alone(scratch: ScratchGroup) -> Answer:
    """Does a client that is killed with work in flight wedge its server?"""
    scratch.start_agent()
    _kill_at_work(scratch)
    with _new_client(scratch) as client:
        fate = _fate(client)
    return "no" if fate == _WORKS else "yes", f"the next client {fate}"


def cure_alone(scratch: ScratchGroup) -> Answer:
    """After such a kill, does the agent replace a wedged server with one that works?"""
    old = _start_with_canaries(scratch)
    _kill_at_work(scratch)
    began = clock()
    with _new_client(scratch) as client:
        if _fate(client) == _WORKS:
            return "not needed", "the next client works"
        client.kill()
    try:
        scratch.ready(lambda status: status.servers[0].pid != old and status.servers[0].limits)
    except AgentError as error:
        return "no", f"no new server came, and {error}"
    seconds = clock() - began
    with _new_client(scratch) as client:
        fate = _fate(client)
    evidence = f"a new server was ready after {seconds:.1f} s, and its first client {fate}"
    return "yes" if fate == _WORKS else "no", evidence


def wedge_beside_neighbour(scratch: ScratchGroup) -> Answer:
    """Does such a kill beside a neighbour shut later clients out, and is that reported?"""

    def is_reported() -> bool:
        return read_status(scratch.paths).reason_code in (Code.SERVER_WEDGED, Code.GPU_FAULT)

    _start_with_canaries(scratch)
    with scratch.client() as neighbour:
        neighbour.load_kernel()
        neighbour.work(scratch.sms)
        _kill_at_work(scratch)
        with _new_client(scratch) as client:
            fate = _fate(client)
            answer = "no"
            if fate != _WORKS:
                with contextlib.suppress(AgentError):
                    await_condition(is_reported, str)
                answer = "yes, reported" if is_reported() else "yes, unreported"
        try:
            neighbour.rest()
            harm = "works on"
        except CudaError as error:
            harm = f"fails ({error})"
    return answer, f"the neighbour {harm}, and the next client {fate}"


OF_THE_DAEMON = unknown_word, multi_user_flag  # these need no server, and may explain its absence
ALWAYS = tenant_session, *OF_THE_DAEMON  # these are asked even after a check has failed
ALL = (
    tenant_session,
    mib_precision,
    managed_memory,
    unseen_gpu,
    read_only_mount,
    own_dev_shm,
    daemon_death,
    environment_or_default,
    tenant_setters,
    *OF_THE_DAEMON,
    two_users,
    use_per_client,
    bf16_product,
    two_servers,
    other_libcuda,
    # These kill clients and replace servers, to test what the wedge recovery assumes.
    wedge_alone,
    cure_alone,
    wedge_beside_neighbour,
)


def judge_utilisation(usage: Usage, busy: int, idle: int) -> Answer:
    if busy not in usage.mps_clients:
        raise AgentError("NVML does not list the client; this needs the host's PID namespace")
    if not usage.sm_percent:
        return "no", "NVML gives no utilisation by process"
    of_busy, of_idle = (usage.sm_percent.get(pid, 0) for pid in (busy, idle))
    of_others = sum(usage.sm_percent.values()) - of_busy - of_idle
    return _yes(of_busy >= _BUSY_PERCENT and of_busy > 2 * of_idle), (
        f"the busy client has {of_busy}%, the idle one {of_idle}%, and the server {of_others}%"
    )


def _usage_once_busy(scratch: ScratchGroup) -> Usage:
    """Return NVML's first sample in which some process is busy, or its last one."""
    deadline = clock() + _SAMPLE_SECONDS
    while True:
        usage = scratch.usage()
        busiest = max(usage.sm_percent.values(), default=0)
        if busiest >= _BUSY_PERCENT or clock() > deadline:
            return usage
        time.sleep(0.1)


def _need_root() -> None:
    if os.geteuid() != 0:
        raise AgentError("this needs root")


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


def _start_with_canaries(scratch: ScratchGroup) -> int:
    """Start an agent, wait until its first canary has worked, and return its server's pid."""
    scratch.start_agent(wedge_recovery=True)
    status = scratch.ready(lambda status: status.proof and status.proof.verdict == Verdict.PROVED)
    return status.servers[0].pid


def _kill_at_work(scratch: ScratchGroup) -> None:
    with scratch.client() as victim:
        victim.load_kernel()
        victim.work(4 * BLOCKS_PER_SM * scratch.sms)
        victim.kill()


def _new_client(scratch: ScratchGroup) -> contextlib.closing[Client]:
    return contextlib.closing(Client(scratch.programs.cuda, scratch.env, deadline=CANARY_DEADLINE))


def _fate(client: Client) -> str:
    """Start CUDA in a client, and say what became of that."""
    try:
        client.start()
        capped, text = memory_outcome(client.fill(PLENTY_MIB))
    except CudaError as error:
        return _HANGS if error.result is None else f"fails ({error})"
    return _WORKS if capped else f"is not limited ({text})"
