"""This module has the processes that look like the agent's own, and must never get a signal."""

import subprocess
from pathlib import Path

import psutil

from tests.chaos.checks import demand

_WITNESS = "env", "--block-signal", "sleep", "infinity"  # any signal to it stays pending
_APART = {"stdin": subprocess.PIPE, "start_new_session": True}  # from a shell's job control


class Bystanders:
    """These are someone else's MPS daemon, a witness, and perhaps an impostor."""

    def __init__(self, rig):
        self._rig = rig
        (pipe := rig.dir / "stranger").mkdir()
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
        daemon = rig.spawn(*rig.control_program, "-f", env=env, **_APART)
        self.witness = rig.spawn(*_WITNESS, **_APART)
        self.pids = [daemon.pid, self.witness.pid]

    def add_impostor(self, paths):
        """Start a process with the group's pipe variable, and a deleted file at its log's path.

        Any container can do that, in a mount namespace of its own.
        """
        script = 'mount -t tmpfs tmpfs "$1" && mkdir -p "$2" && exec >"$3" && rm "$3"'
        script += ' && shift 3 && exec "$@"'
        argv = "unshare", "--mount", "sh", "-c", script, "-", paths.root, paths.logs, paths.log
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(paths.private)}
        impostor = psutil.Process(self._rig.spawn(*argv, *_WITNESS, env=env, **_APART).pid)
        demand(lambda: impostor.cmdline()[:1] == ["sleep"], "the impostor starts")
        self.pids.append(impostor.pid)

    def untouched(self):
        return all(
            f"ShdPnd:\t{0:016}" in Path(f"/proc/{pid}/status").read_text()
            and psutil.Process(pid).status() not in ("stopped", "zombie")
            for pid in self.pids
        )
