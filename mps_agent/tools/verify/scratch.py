"""This module runs the temporary group of a verification."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from mps_agent.linux.files import is_listening
from mps_agent.linux.procfs import Identity, identify
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GroupStatus, State
from mps_agent.mps.framing import FIRST_NUMBER, FRAMINGS
from mps_agent.mps.programs import Programs
from mps_agent.rundir.status import read_status
from mps_agent.tools.verify.client import DEADLINE, Client

CEILING = Limits(2500, 50)  # not a whole G, which is all that the daemon reads back
PLENTY_MIB = 3200  # a client stops here, so that a GPU without limits is not filled


def await_condition(condition: Callable[[], object], failure: Callable[[], str]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not condition():
        if time.monotonic() > deadline:
            raise AgentError(failure())
        time.sleep(0.02)


class ScratchGroup:
    """A scratch group has either a real agent, or a daemon without one."""

    def __init__(self, root: Path, gpu: Gpu, programs: Programs) -> None:
        self.gpu = gpu
        self.paths = GroupPaths(root, "verify")
        self._programs = programs
        self._env = programs.environment(self.paths.pipe) | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        self._agent: subprocess.Popen[bytes] | None = None
        self._agent_log = root / "agent.log"

    @contextlib.contextmanager
    def client(
        self, env: Mapping[str, str] = {}, uid: int | None = None, prefix: Sequence[str] = ()
    ) -> Iterator[Client]:
        with contextlib.closing(Client({**self._env, **env}, prefix)) as client:
            client.start(uid)
            yield client

    def fill(self, env: Mapping[str, str] = {}, prefix: Sequence[str] = ()) -> int:
        """Return the MiB that one more client gets."""
        with self.client(env, prefix=prefix) as client:
            return client.fill(PLENTY_MIB)

    def start_agent(self, limits: Limits = CEILING) -> GroupStatus:
        self.stop_agent()
        # Neither the host's config nor our variables count: they could set the compute mode.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("MPS_AGENT_", "NOTIFY_"))}
        options = {
            "config": os.devnull,
            "root": self.paths.root,
            "group": self.paths.name,
            "gpu": self.gpu.uuid,
            "memory-limit": f"{limits.memory_mib}M",
            "thread-percentage": limits.thread_percentage,
        }
        argv = [sys.executable, "-m", "mps_agent", "run"]
        argv += [f"--{name}={value}" for name, value in options.items()]
        with self._agent_log.open("wb") as log:
            self._agent = subprocess.Popen(argv, env=env, stdout=log, stderr=log)
        return self.ready()

    def stop_agent(self) -> None:
        if agent := self._agent:
            self._agent = None
            agent.terminate()
            try:
                agent.wait(DEADLINE)
            except subprocess.TimeoutExpired:
                agent.kill()
                raise AgentError(
                    f"the agent hangs. Run `mps-agent reap --force --root {self.paths.root}`."
                ) from None

    def ready(self, until: Callable[[GroupStatus], object] = bool) -> GroupStatus:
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

    @contextlib.contextmanager
    def bare_daemon(self, environment: Limits) -> Iterator[None]:
        """Run a daemon without an agent, which would repair things before they were seen."""
        self.paths.pipe.mkdir(parents=True, exist_ok=True)
        env = self._env | environment.variables() | {"CUDA_MPS_LOG_DIRECTORY": str(self.paths.logs)}
        with subprocess.Popen(
            [*self._programs.control, "-f"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as daemon:
            try:
                await_condition(
                    lambda: is_listening(self.paths.control_socket), lambda: "no daemon starts"
                )
                yield
            finally:
                servers = [child.pid for child in psutil.Process(daemon.pid).children()]
                processes = list(filter(None, map(identify, [daemon.pid, *servers])))
                os.killpg(daemon.pid, signal.SIGKILL)  # our unreaped child's group, so ours
                await_condition(
                    lambda: not any(map(Identity.is_running, processes)),
                    lambda: "a server is stuck",
                )

    def control(self, command: str, uid: int | None = None) -> str:
        """Send a command to a bare daemon. The markers prove that it arrived."""
        framing = FRAMINGS[0]
        replies = None

        def served() -> bool:
            nonlocal replies
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = subprocess.run(
                    self._programs.control,
                    input=framing.batch([command], FIRST_NUMBER).encode(),
                    env=self._env,
                    capture_output=True,
                    timeout=DEADLINE,
                    user=uid,
                ).stdout
                replies = framing.replies(output.decode(errors="replace"), 1, FIRST_NUMBER)
            return replies is not None

        await_condition(served, lambda: f"the daemon does not take `{command}`")
        return "".join(replies or ())
