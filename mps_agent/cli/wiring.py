"""From options to the parts that every supervising command needs."""

from pathlib import Path

from mps_agent.cli.options import ViolationAction
from mps_agent.model.errors import UsageError
from mps_agent.supervisor.desired import Backend, Rules


def rules(
    hold_down: float, sanction: ViolationAction, grace: float, terminate: bool, cgroups: Path | None
) -> Rules:
    if terminate and sanction is not ViolationAction.EVICT:
        raise UsageError("--terminate-clients is a step of eviction. Add --on-violation evict.")
    return Rules(
        hold_down, grace if sanction is ViolationAction.EVICT else None, terminate, cgroups
    )


def driver(root: Path, simulated_gpus: int) -> Backend:
    if simulated_gpus:
        from mps_agent.simulator.driver import PROGRAMS, SimulatedGpus

        return Backend(SimulatedGpus(root, simulated_gpus), lambda: PROGRAMS, simulated=True)

    from mps_agent.mps.programs import find_programs
    from mps_agent.nvml.library import Nvml

    return Backend(Nvml(), find_programs)
