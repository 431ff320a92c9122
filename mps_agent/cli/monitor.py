"""The node service's command."""

import functools
from typing import Annotated

from typer import Option

from mps_agent.cli.options import Address, GroupLabel, Logs, Root
from mps_agent.groups.paths import DEFAULT_ROOT
from mps_agent.kube.names import GROUP_LABEL


def node(
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="Metrics port.")] = 9450,
    address: Address = None,
    sweep_interval: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How often to look for dead groups.")
    ] = 10,
    group_label: GroupLabel = GROUP_LABEL,
    log_format: Logs = None,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Serve a node's metrics, and sweep up after reservations."""
    from mps_agent.node.service import serve_node
    from mps_agent.system.service import serve

    serve(
        functools.partial(serve_node, root, address, port, group_label, sweep_interval), log_format
    )
