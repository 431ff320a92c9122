"""Finds NVIDIA's programs, and gives them their environment."""

import os
import shutil
import sys
from pathlib import Path

from msgspec import Struct

from mps_agent.linux.files import inode_of
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import PIPE_VARIABLE

CONTROL = "nvidia-cuda-mps-control"
SERVER = "nvidia-cuda-mps-server"
_USUAL_PLACES = ("/usr/bin", "/usr/sbin", "/usr/local/nvidia/bin")  # Debian's sbin; GKE's path


class Programs(Struct, frozen=True):
    control: tuple[str, ...]
    server_directory: str
    cuda_script: Path = Path(__file__).with_name("cuda.py")

    @property
    def cuda(self) -> tuple[str, ...]:
        """The command that starts a CUDA process of our own."""
        return sys.executable, "-I", "-S", str(self.cuda_script)

    def environment(self, pipe: os.PathLike[str] | str) -> dict[str, str]:
        """Return a program's variables. Few of ours get in: other users' servers inherit them."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if name == "TZ" or name.startswith(("LD_", "CUDA_", "NVIDIA_"))
            if not name.startswith("CUDA_MPS_")
        }
        return kept | {
            # The daemon finds its server through PATH only.
            "PATH": os.pathsep.join([self.server_directory, *os.get_exec_path()]),
            PIPE_VARIABLE: os.fspath(pipe),
        }


def find_programs() -> Programs:
    return Programs((_find(CONTROL),), os.path.dirname(_find(SERVER)))


def _find(name: str) -> str:
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *_USUAL_PLACES]))
    if not found:
        raise AgentError(
            f"{name} was not found on PATH",
            "Install it (nvidia-cuda-mps on Debian, nvidia-compute-utils on Ubuntu); in a "
            "container, add `compute` to NVIDIA_DRIVER_CAPABILITIES.",
            code=Code.PROGRAM_MISSING,
        )
    return os.path.abspath(found)


def reply_name(pipe: Path) -> str:
    """Name our front ends' output, by which the next agent knows one that we left behind."""
    return f"mps-agent reply {inode_of(pipe)}"
