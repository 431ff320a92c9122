"""This module drives a CUDA process under deadlines, whatever MPS does to it."""

import contextlib
import re
import select
import subprocess
from collections.abc import Mapping, Sequence

from mps_agent.model.errors import AgentError

DEADLINE = 30.0


class CudaError(AgentError):
    """CUDA refused, or never answered."""

    def __init__(self, message: str, result: int | None = None) -> None:
        super().__init__(message)
        self.result = result


class Client:
    """A client is one running `mps/cuda.py`, and each method is one of its commands."""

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
