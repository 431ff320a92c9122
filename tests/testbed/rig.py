"""A scratch machine: a root, a driver, and the agents and clients started on it."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from mps_agent.__main__ import KEPT
from mps_agent.model.limits import Limits
from mps_agent.rundir.gate import gate_blocker
from tests.testbed import findings, parts
from tests.testbed.waiting import alive, eventually

MPS_AGENT = str(Path(sys.executable).with_name("mps-agent"))
PROGRAM = (MPS_AGENT,)  # what `program=` is, unless a test runs another version
SIMULATED = "simulated"
# NVIDIA's server finds no GPU here, so after one client the group would take no more work. This one
# says that it was ready and exits, which still gives a client the 805 that shows it was wired up.
STAND_IN_SERVER = 'echo "[2026-01-01 00:00:00.000 Control $$] NEW SERVER $$: Ready"'


def _open_the_checkout():
    """Return a script whose mounts let any user read this checkout and Python."""
    above = {each for path in (parts.REPO, Path(sys.base_prefix)) for each in (path, *path.parents)}
    closed = [shlex.quote(str(path)) for path in sorted(above) if not path.stat().st_mode & 1]
    steps = [f"mount -t overlay overlay -o lowerdir=/mnt:{path} {path}" for path in closed]
    return " && ".join(["mount -t tmpfs tmpfs /mnt", *steps])


OPEN_THE_CHECKOUT = _open_the_checkout()  # only for a mount namespace of its own
_BECOME_NOBODY = 'exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@"'
AS_NOBODY = "unshare", "--mount", "sh", "-c", f"{OPEN_THE_CHECKOUT} && {_BECOME_NOBODY}", "-"


def uuid(index):
    return f"GPU-5d1c90aa-73be-0f42-aaaa-{index:012x}"


A100_IN_MIG_MODE = "40960 8 1 NVIDIA A100"


def mig_uuid(card, gpu_instance):
    return f"MIG-7e0c3b1d-2a44-5f10-{card:04x}-{gpu_instance:012x}"


def write_mig_layout(nvml, card, sizes):
    """Give a card one instance for each GPU instance id in `sizes`, with that many of 7 slices."""
    lines = (
        f"{gi % 7} {mig_uuid(card, gi)} {gi} 0 {4864 * n} {14 * n} {n} {n}\n"
        for gi, n in sizes.items()
    )
    (nvml / "draft").write_text("".join(lines))
    (nvml / "draft").replace(nvml / f"mig-{card}")


def nest(directory, depth):
    """Make a chain of directories, which may be longer than any path."""
    here = os.open(directory, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=here)
        below = os.open("d", os.O_RDONLY, dir_fd=here)
        os.close(here)
        here = below
    os.close(here)


class Started(subprocess.Popen):
    def __init__(self, argv, output, **options):
        self.output_path = output
        with output.open("ab") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **options}
            super().__init__(argv, **options)

    @property
    def output(self):
        return self.output_path.read_text()

    @property
    def agent_pid(self):
        """The pid of the agent: under a keeper, that of the child with the same command line."""
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self.pid)
            for child in own.children() if set(KEPT) & set(own.cmdline()) else ():
                with contextlib.suppress(psutil.Error):
                    if child.cmdline() == own.cmdline():
                        return child.pid
        return self.pid

    def says(self, text, **options):
        eventually(lambda: text in self.output, lambda: f"{text!r} in:\n{self.output}", **options)

    def stop(self, number=signal.SIGTERM):
        agent = self.agent_pid
        self.send_signal(number)
        code = self.wait(30)
        if number == signal.SIGKILL:  # a keeper's agent dies later, and its status counts till then
            eventually(lambda: not alive(agent))
        return code


class Rig:
    """`driver` is NVIDIA's 535, 550 or 555 with the NVML stand-in, or SIMULATED."""

    def __init__(self, driver):
        self.simulated = driver == SIMULATED
        self.has_multi_user_mode = self.simulated or int(driver) >= 555
        self.nvidia = None if self.simulated else parts.nvidia(driver)
        # pytest's own directories are too long for sockets, and closed to other users.
        self.dir = Path(tempfile.mkdtemp(prefix="mps-", dir=parts.SCRATCH))
        self.dir.chmod(0o755)
        self.root, self.nvml, self.bin = self.dir / "root", self.dir / "nvml", self.dir / "bin"
        self.nvml.mkdir()
        self.bin.mkdir()
        self.started, self._numbers = [], itertools.count()
        self.env = {
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "MPS_AGENT_ROOT": str(self.root),
            # Round numbers are easier to follow, and a shared /dev/shm needs root.
            "MPS_AGENT_HEADROOM": "none",
            "MPS_AGENT_SHARED_SHM": "false",
            "NVML_STAND_IN": str(self.nvml),
            "NVIDIA_TEST_RIG": str(self.dir),  # reaches daemons and servers too
        }
        if self.simulated:
            self.env["MPS_AGENT_SIMULATE"] = "1"
        else:
            for program in (self.nvidia / "bin").iterdir():
                (self.bin / program.name).symlink_to(program)
            self.env["LD_LIBRARY_PATH"] = f"{parts.nvml_stand_in().parent}:{self.nvidia}/lib"
            self.gpus(1)

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
            if process.stdin:
                process.stdin.close()
        self.signal_all(signal.SIGKILL)
        if self.root.is_mount() and self.root.is_relative_to(self.dir):
            subprocess.run(["umount", "--lazy", self.root], check=True)
        subprocess.run(["rm", "-rf", self.dir])  # unlike shutil, it takes a tree of any depth

    # The machine

    def gpus(self, *kinds):
        """A number of T4s, or one `MIB MAJOR MIG NAME` each."""
        kinds = ["15360 7 0 Tesla T4"] * kinds[0] if isinstance(kinds[0], int) else kinds
        self._put("gpus", [f"{uuid(index)} {kind}" for index, kind in enumerate(kinds)])

    def keep_gpus(self, *indexes):
        """Leave only these T4s on the bus, which NVML then numbers from 0."""
        self._put("gpus", [f"{uuid(index)} 15360 7 0 Tesla T4" for index in indexes])

    def small_root(self, options):
        """Put the root on a tmpfs of its own, until the rig is closed."""
        parts.need_root()
        self.root.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"{options},mode=755", "x", self.root], check=True
        )

    def with_shm_tmpfs(self):
        """A command prefix that mounts the tmpfs for tenants' /dev/shm, as the chart does."""
        parts.need_root()
        (shm := self.root / ".dev-shm").mkdir(parents=True)
        return "unshare", "--mount", "sh", "-c", f'mount -t tmpfs x {shm} && exec "$@"', "-"

    def gate(self, memory, threads=None, group="gpu0"):
        """Why a tenant with this share would be held, or the empty string."""
        return gate_blocker(self.pipe(group), Limits(memory, threads)) or ""

    def gpu_processes(self, *lines):
        self._put("processes", lines)

    def _put(self, name, lines):
        (self.nvml / "draft").write_text("".join(f"{line}\n" for line in lines))
        (self.nvml / "draft").replace(self.nvml / name)

    def program(self, name, script):
        path = self.bin / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def stand_in_server(self):
        self.program("nvidia-cuda-mps-server", STAND_IN_SERVER)

    def stand_in_cuda(self):
        """Play the daemon and libcuda as well as NVML, so that the real canary gets a context."""
        from mps_agent.simulator.driver import PROGRAMS

        self.program("nvidia-cuda-mps-control", f'exec {shlex.join(PROGRAMS.control)} "$@"')
        cuda = parts.compiled("cuda.c", "cuda/libcuda.so.1", "-shared", "-fPIC")
        (self.bin / "libcublas.so.12").symlink_to(cuda)
        (self.nvml / "live-only").touch()
        self.env["LD_LIBRARY_PATH"] = f"{cuda.parent}:{parts.nvml_stand_in().parent}:{self.bin}"

    def stuck_server(self):
        """A server that lives, but never reports to its daemon."""
        path = self.program("nvidia-cuda-mps-server", "exec sleep 600")
        self.env["CUDA_SIMULATED_MPS_SERVER"] = str(path)

    def processes(self):
        """Every live process that descends from this rig."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("NVIDIA_TEST_RIG") == str(self.dir):
                    found.append(process)
        return found

    def signal_all(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def daemons(self):
        """The pids of the control daemons. Any process may end while it is being read."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:2] == ["-f"]:
                    found.append(process.pid)
        return found

    # Running things

    def spawn(self, *argv, env=None, **options):
        output, argv = self.dir / f"output-{next(self._numbers)}", [str(word) for word in argv]
        self.started.append(process := Started(argv, output, env=self.env | (env or {}), **options))
        return process

    def start(self, *words, prefix=(), program=PROGRAM, **options):
        return self.spawn(*prefix, *program, *words, **options)

    def run(self, *words, state="ready", **options):
        """An agent, once its first group has the state. Only the simulator can run a server."""
        quiet = [] if self.simulated or state != "ready" else ["--no-start-server"]
        agent = self.start("run", *quiet, *words, **options)
        self.wait(state)
        return agent

    def cli(self, *words, env=None, prefix=(), program=PROGRAM, timeout=60, **options):
        argv = [*prefix, *program, *map(str, words)]
        options |= {"env": self.env | (env or {}), "timeout": timeout}
        return findings.note(subprocess.run(argv, capture_output=True, text=True, **options))

    def client(self, *words, group="gpu0", **options):
        client = self.start("simulate-client", group, *words, **options)
        client.says("holds")
        return client

    def pipe(self, group="gpu0"):
        return self.root / group / "pipe"

    @property
    def control_program(self):
        if self.simulated:
            from mps_agent.simulator.driver import PROGRAMS

            return PROGRAMS.control
        return (self.nvidia / "bin/nvidia-cuda-mps-control",)

    def private(self, group="gpu0"):
        """The daemon's own directory, which is pipe/ itself unless this version has started it."""
        own = self.root / group / "mps"
        return own if (own / "control").exists() else self.pipe(group)

    def front_end(self, text, group="gpu0", timeout=30, as_tenant=False):
        directory = self.pipe(group) if as_tenant else self.private(group)
        env = self.env | {"CUDA_MPS_PIPE_DIRECTORY": str(directory)}
        options = {"capture_output": True, "text": True, "timeout": timeout}
        return subprocess.run(self.control_program, input=text, env=env, **options)

    def control(self, *commands, group="gpu0"):
        """Ask the daemon behind the agent's back."""
        end = 'Unknown command "end"'

        def served():
            output = self.front_end("\n".join([*commands, "end\n"]), group).stdout
            return end in output and [output.partition(end)[0].strip()]

        return eventually(served)[0]

    def defaults(self, group="gpu0"):
        getters = "get_default_device_pinned_mem_limit 0", "get_default_active_thread_percentage"
        return self.control(*getters, group=group).split()

    def hold_control_pipe(self, group="gpu0"):
        log = self.root / group / "log/control.log"
        if daemon := self.status(group)["daemon_pid"]:
            log = Path(f"/proc/{daemon}/fd/1")  # even if it was deleted
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(self.pipe(group))}
        while True:  # the agent's own front end may have the pipe just now
            holder = self.spawn(*self.control_program, env=env, stdin=subprocess.PIPE, bufsize=0)
            word = f"held-by-{holder.pid}"
            with contextlib.suppress(AssertionError, BrokenPipeError):
                holder.stdin.write(f"{word}\n".encode())
                eventually(lambda word=word: word in log.read_text(), timeout=2)
                return holder
            holder.kill()

    def cuinit(self, group="gpu0", uid=None):
        env = self.env | {"CUDA_MPS_PIPE_DIRECTORY": str(self.pipe(group))}
        argv = [parts.cuinit(), *([] if uid is None else [str(uid)])]
        return int(subprocess.check_output(argv, env=env, timeout=30))

    # Watching

    def status(self, group="gpu0"):
        """What `mps-agent status --json` would say, without starting an interpreter."""
        import msgspec

        from mps_agent.model.paths import GroupPaths
        from mps_agent.rundir.status import read_status

        return json.loads(msgspec.json.encode(read_status(GroupPaths(self.root, group))))

    def wait(self, state=None, group="gpu0", reason="", until=lambda status: True, **options):
        def reached():
            status = self.status(group)
            matches = state in (None, status["state"]) and reason in status["reason"]
            return matches and until(status) and status

        def story():
            return f"{state} {reason!r}: {self.status(group)}\n" + "".join(
                process.output for process in self.started
            )

        return eventually(reached, story, **options)

    def events(self, group="gpu0"):
        path = self.root / ".events" / f"{group}.json"
        return json.loads(path.read_text())["events"] if path.exists() else []

    def event(self, code, group="gpu0"):
        """The last event with this code, once there is one."""

        def found():
            return [each for each in self.events(group) if each["code"] == code]

        return eventually(found, lambda: f"{code} in {self.events(group)}")[-1]

    def replaced(self, old, group="gpu0", state="ready", **options):
        def new(status):
            return status["daemon_pid"] not in (None, old["daemon_pid"])

        return self.wait(state, group, until=new, **options)

    def heartbeats(self, number, group="gpu0", **options):
        """The status after the agent has had this many more chances to act."""
        for _ in range(number):
            last = self.status(group)["updated_at"]
            status = self.wait(
                group=group, until=lambda s, last=last: s["updated_at"] != last, **options
            )
        return status

    def signal_daemon(self, number, group="gpu0"):
        status = self.status(group)
        os.kill(status["daemon_pid"], number)
        return status
