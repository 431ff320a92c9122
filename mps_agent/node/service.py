"""`mps-agent node`. It reads files only, so it needs neither hostPID nor a GPU."""

import os
from pathlib import Path

from mps_agent.k8s.api import Api
from mps_agent.linux.logs import log
from mps_agent.linux.service import Background, Signals
from mps_agent.model.errors import UsageError
from mps_agent.node.sweep import Sweeper
from mps_agent.rundir.status import read_all
from mps_agent.supervisor.metrics import GroupCollector, serve_metrics


async def serve_node(
    root: Path, address: str | None, port: int, label: str, sweep_interval: float, signals: Signals
) -> None:
    serve_metrics(GroupCollector(lambda: read_all(root)), address, port)
    log.info("serving metrics for %s on port %d", root, port)
    tasks = Background()
    try:
        tasks.run(Sweeper(Api(), root, os.getenv("NODE_NAME"), label).run(sweep_interval))
    except UsageError as error:
        log.warning("not sweeping: %s", error)
    await signals.changes.until(lambda: signals.stops)
