"""Runs a verification's temporary group and its CUDA clients, all under deadlines."""

import asyncio
import contextlib
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from mps_agent.linux.files import is_listening
from mps_agent.linux.procfs import Identity, identify
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu, Usage
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GroupStatus, State
from mps_agent.mps.programs import Programs
from mps_agent.mps.protocol import FIRST_NUMBER, FRAMINGS
from mps_agent.nvml import inventory
from mps_agent.nvml.api import Gpus
from mps_agent.rundir.status import read_status
from mps_agent.tools.polling import NotYet, poll

DEADLINE = 30.0


class CudaError(AgentError):
    """CUDA refused, or never answered."""

    def __init__(self, message: str, result: int | None = None) -> None:
        super().__init__(message)
        self.result = result


class Client:
    """A running `mps/cuda.py`. Each method is one of its commands, under a deadline."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], deadline: float = DEADLINE
    ) -> None:
        self._deadline = deadline
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            argv, 0, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        )
        self.pid = self._process.pid
        self.sms = 0

    def start(self, uid: int | None = None) -> None:
        if uid is not None:
            self._ask(f"become {uid}")
        self.sms = self._ask("start")

    def multiply(self) -> int:
        """Multiply two BF16 matrices with cuBLAS, and return how many results are wrong."""
        return self._ask("multiply")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait(DEADLINE)

    def fill(self, most_mib: int) -> int:
        return self._ask(f"fill {most_mib}")

    def manage(self, mib: int) -> None:
        self._ask(f"manage {mib}")

    def load_kernel(self) -> None:
        if not self._ask("load"):
            raise AgentError("the kernel computes a wrong value")

    def time_kernels(self, blocks: int, launches: int) -> float:
        """Return the seconds that a number of kernels take together."""
        return self._ask(f"measure {blocks} {launches}") / 1e6

    def work(self, blocks: int) -> None:
        """Keep the GPU busy until `rest`."""
        self._ask(f"work {blocks}")

    def rest(self) -> float:
        """End the work, and return the most seconds between two kernels, or raise if one failed."""
        return self._ask("rest") / 1e6

    def close(self) -> None:
        """End the process in order if possible, since killing a client can hang the others."""
        try:
            self._process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                self._process.communicate(timeout=5)

    def _ask(self, command: str) -> int:
        stdin = self._process.stdin
        stdout = self._process.stdout
        said = ""
        assert stdin and stdout
        with contextlib.suppress(BrokenPipeError):
            stdin.write(f"{command}\n".encode())
        while select.select([stdout], [], [], self._deadline)[0]:
            line = stdout.readline().decode(errors="replace")
            if not line:
                raise AgentError(f"the CUDA client ended: {said or 'without a word'}")
            if reply := re.fullmatch(r"([0-9]+) ([0-9]+)\n", line):
                if code := int(reply[1]):
                    raise CudaError(f"CUDA returned error {code}", code)
                return int(reply[2])
            said = line.strip()
        raise CudaError(f"CUDA did not answer within {self._deadline:.0f} s")


CEILING = Limits(2500, 50)  # not a whole G, which is all that the daemon reads back
PLENTY_MIB = 3200  # a client stops here, so that a GPU without limits is not filled
_PROGRAM = sys.executable, "-m", "mps_agent"


def await_condition(condition: Callable[[], object], failure: Callable[[], str]) -> None:
    def attempt() -> None:
        if not condition():
            raise NotYet(failure())

    poll(attempt, DEADLINE)


def _own_environment() -> dict[str, str]:
    """Return variables for our own commands, without settings: one could set the compute mode."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MPS_AGENT_", "NOTIFY_"))}
    return env | {"PYTHONPATH": os.pathsep.join(sys.path)}  # a bundle is not installed


def _limit_options(limits: Limits) -> list[str]:
    threads = limits.normal().thread_percentage or "none"
    memory = f"{limits.memory_mib}M" if limits.memory_mib else "none"
    return [f"--memory-limit={memory}", f"--thread-percentage={threads}"]


class ScratchGroup:
    """A scratch group runs a real agent and CUDA clients, in a temporary directory."""

    def __init__(self, root: Path, gpu: Gpu, programs: Programs, nvml: Gpus) -> None:
        self.gpu = gpu
        self.nvml = nvml
        self.other_libcuda: Path | None = None  # its directory
        self.sms = 0  # of the whole GPU, once `count_sms` has run
        self.paths = GroupPaths(root, "verify")
        self.programs = programs
        self.env = programs.environment(self.paths.pipe) | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        self._agent: subprocess.Popen[bytes] | None = None
        self._agent_log = root / "agent.log"

    @contextlib.contextmanager
    def client(
        self, env: Mapping[str, str] = {}, uid: int | None = None, prefix: Sequence[str] = ()
    ) -> Iterator[Client]:
        with contextlib.closing(
            Client([*prefix, *self.programs.cuda], {**self.env, **env})
        ) as client:
            client.start(uid)
            yield client

    def count_sms(self) -> None:
        """Count the GPU's SMs with a process outside MPS. No daemon may be running yet."""
        with self.client() as plain:
            self.sms = plain.sms

    def usage(self) -> Usage:
        return asyncio.run(inventory.ask(self.nvml.usage, self.gpu.uuid))

    def fill(self, env: Mapping[str, str] = {}, prefix: Sequence[str] = ()) -> int:
        """Return the MiB that one more client gets."""
        with self.client(env, prefix=prefix) as client:
            return client.fill(PLENTY_MIB)

    def start_agent(self, limits: Limits = CEILING, wedge_recovery: bool = False) -> GroupStatus:
        """Start a new agent. Most steps follow one server, which no canary may disturb."""
        self.stop_agent()
        options = {
            "config": os.devnull,
            "root": self.paths.root,
            "group": self.paths.name,
            "gpu": self.gpu.uuid,
        }
        argv = [*_PROGRAM, "run", *(f"--{name}={value}" for name, value in options.items())]
        argv += [] if wedge_recovery else ["--no-wedge-recovery"]
        with self._agent_log.open("wb") as log:
            self._agent = subprocess.Popen(
                [*argv, *_limit_options(limits)], env=_own_environment(), stdout=log, stderr=log
            )
        return self.ready()

    def change_limits(self, limits: Limits) -> GroupStatus:
        """Change the limits as an operator would, and wait until the server reads them back."""
        argv = [*_PROGRAM, "limits", self.paths.name, f"--root={self.paths.root}"]
        result = subprocess.run(
            [*argv, *_limit_options(limits)],
            env=_own_environment(),
            capture_output=True,
            timeout=DEADLINE,
        )
        if result.returncode:
            raise AgentError(result.stderr.decode(errors="replace").strip()[-500:])
        return self.ready(lambda status: status.servers[0].limits == limits)

    def stop_agent(self) -> None:
        if agent := self._agent:
            self._agent = None
            agent.terminate()
            try:
                agent.wait(DEADLINE)
            except subprocess.TimeoutExpired:
                agent.kill()
                raise AgentError(
                    "the agent hangs", f"Run `mps-agent reap --force --root {self.paths.root}`."
                ) from None

    def ready(self, until: Callable[[GroupStatus], object] = lambda status: True) -> GroupStatus:
        status = read_status(self.paths)

        def reached() -> object:
            nonlocal status
            status = read_status(self.paths)
            if self._agent and self._agent.poll() is not None:
                raise AgentError(self._agent_log.read_text(errors="replace").strip()[-500:])
            return status.state is State.READY and status.servers and until(status)

        await_condition(reached, lambda: f"the group stays {status.state}: {status.reason}")
        return status

    def kill_daemon(self) -> GroupStatus:
        """Kill the daemon, wait for the next one, and return the status from before."""
        before = self.ready()
        assert self._agent
        for child in psutil.Process(self._agent.pid).children():
            if child.pid == before.daemon_pid:
                child.kill()
        await_condition(
            lambda: read_status(self.paths).daemon_pid not in (None, before.daemon_pid),
            lambda: "no new daemon came",
        )
        return before


class BareDaemon:
    """A bare daemon has no agent, which would repair things before they were seen."""

    def __init__(self, scratch: ScratchGroup) -> None:
        self._scratch = scratch

    def control(self, command: str, uid: int | None = None) -> str:
        """Return the reply to a command that the daemon knows."""
        reply, went_on = self.attempt(command, uid)
        if not went_on:
            raise AgentError(f"the daemon stops answering at `{command}`")
        return reply

    def attempt(self, command: str, uid: int | None = None) -> tuple[str, bool]:
        """Return the reply to a command, and whether the daemon answered the next one too."""
        framing = FRAMINGS[0]
        text = framing.batch([command], FIRST_NUMBER)
        first, last = (framing.reply.format(FIRST_NUMBER + n) for n in (0, 1))
        output = ""

        def served() -> bool:
            nonlocal output
            output = subprocess.run(
                self._scratch.programs.control,
                input=text.encode(),
                env=self._scratch.env,
                capture_output=True,
                timeout=DEADLINE,
                user=uid,
            ).stdout.decode(errors="replace")
            return first in output

        try:
            await_condition(served, lambda: f"`{text.splitlines()[0]}` gives {output[:200]!r}")
        except subprocess.TimeoutExpired:
            raise AgentError(f"the front end hangs at `{command}`") from None
        reply, went_on, _ = output.partition(first)[2].partition(last)
        return reply.strip(), bool(went_on)


@contextlib.contextmanager
def bare_daemon(scratch: ScratchGroup, environment: Limits, *flags: str) -> Iterator[BareDaemon]:
    """Run a daemon with these limits in its environment, and end it with its servers."""
    paths = scratch.paths
    paths.pipe.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(
        [*scratch.programs.control, "-f", *flags],
        env=scratch.env | environment.variables() | {"CUDA_MPS_LOG_DIRECTORY": str(paths.logs)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as daemon:
        try:
            await_condition(lambda: is_listening(paths.control_socket), lambda: "no daemon starts")
            yield BareDaemon(scratch)
        finally:
            servers = [child.pid for child in psutil.Process(daemon.pid).children()]
            processes = list(filter(None, map(identify, [daemon.pid, *servers])))
            os.killpg(daemon.pid, signal.SIGKILL)  # our unreaped child's group, so ours
            await_condition(
                lambda: not any(map(Identity.is_running, processes)), lambda: "a server is stuck"
            )
