"""From options to the parts that every supervising command needs."""

from pathlib import Path

from mps_agent.cli.options import Sanction
from mps_agent.errors import UsageError
from mps_agent.supervisor.spec import Driver, Rules


def rules(
    hold_down: float, sanction: Sanction, grace: float, terminate: bool, cgroups: Path | None
) -> Rules:
    if terminate and sanction is not Sanction.EVICT:
        raise UsageError("--terminate-clients is a step of eviction. Add --on-violation evict.")
    return Rules(hold_down, grace if sanction is Sanction.EVICT else None, terminate, cgroups)


def driver(root: Path, simulated_gpus: int) -> Driver:
    if simulated_gpus:
        from mps_agent.simulator.driver import PROGRAMS, SimulatedGpus

        return Driver(SimulatedGpus(root, simulated_gpus), lambda: PROGRAMS, simulated=True)

    from mps_agent.gpu.nvml import Nvml
    from mps_agent.mps.programs import find_programs

    return Driver(Nvml(), find_programs)
