"""Reads what a workload may ask for beside its share, and gives it its variables."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from mps_agent.model import parsing
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits, refuse_tiny_share
from mps_agent.model.text import count

PRIORITY_VARIABLE = "CUDA_MPS_CLIENT_PRIORITY"
SHARE_MIB_VARIABLE = "GPU_SHARE_MIB"
SHARE_FRACTION_VARIABLE = "GPU_SHARE_FRACTION"
# An engine's own budget leaves out its CUDA context and its graphs, but MPS counts them. On an H100
# those took about 520 and 600 MiB for vLLM, and they grow with the model.
ALLOWANCE_MIB = 1536
ALLOWANCE_PERCENT = 8

# These have each option's name in the two places where a pod can give it.
ANNOTATIONS = {
    "processes": "mps-agent.io/processes",
    "priority": "mps-agent.io/priority",
    "thread_limit": "mps-agent.io/thread-limit",
}
CLAIM_PARAMETERS = {"processes": "processes", "priority": "priority", "thread_limit": "threadLimit"}

parse_processes = parsing.whole_number(1, 48)  # MPS takes no more clients
_PARSERS: dict[str, Callable[[str], Any]] = {
    "processes": parse_processes,
    "priority": parsing.priority,
    "thread_limit": parsing.switch,
}


class ClientOptions(Struct, frozen=True):
    """These options say how a share is given to a workload's processes."""

    processes: int = 1
    priority: str = "normal"
    thread_limit: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, object], names: Mapping[str, str]) -> "ClientOptions":
        """Read the options that are among `given`, under ANNOTATIONS or CLAIM_PARAMETERS."""
        options = {}
        for option, name in names.items():
            try:
                if name in given:
                    options[option] = _PARSERS[option](str(given[name]))
            except UsageError as error:
                raise error.within(name) from None
        return cls(**options)

    def refuse_if_forbidden(self, may_lift_thread_limit: bool) -> None:
        if not (self.thread_limit or may_lift_thread_limit):
            raise UsageError(
                "the pod asks for no thread limit, which this cluster does not allow",
                "Remove that option, or ask an administrator to set the chart's "
                "tenants.threadLimitOptOut.",
            )

    def per_process(self, share: Limits, least_threads: int = 1) -> Limits:
        """Return each process's part of a share. CUDA fails with fewer than `least_threads`."""
        memory, threads = share.memory_mib, share.thread_percentage
        if self.processes == 1:
            return share
        if memory:
            source = f"a share of {memory} MiB in {count(self.processes, 'part')}"
            memory //= self.processes
            refuse_tiny_share(memory, source, "Ask for more memory, or for fewer processes.")
        if threads:
            threads = max(threads // self.processes, min(threads, least_threads))
        return Limits(memory, threads)

    @property
    def priority_variables(self) -> dict[str, str]:
        """A workload can lower its priority, but not raise it above its daemon's default."""
        return {} if self.priority == "normal" else {PRIORITY_VARIABLE: "1"}

    def variables(self, share: Limits, whole_mib: int, least_threads: int = 1) -> dict[str, str]:
        """Return all that a process gets for its workload's share of a GPU of this size."""
        own = self.per_process(share, least_threads)
        planning = planning_variables(own.memory_mib or whole_mib // self.processes, whole_mib)
        return own.variables() | planning | self.priority_variables


def planning_variables(mib: int, whole_mib: int) -> dict[str, str]:
    """Tell an engine what it may plan with, since CUDA reports the whole GPU as the total."""
    usable = max(mib - max(ALLOWANCE_MIB, mib * ALLOWANCE_PERCENT // 100), mib // 2)
    fraction = 10_000 * usable // whole_mib / 10_000
    return {SHARE_MIB_VARIABLE: str(mib), SHARE_FRACTION_VARIABLE: f"{fraction:.4f}"}
