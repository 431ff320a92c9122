"""The node service's command."""

import functools
from typing import Annotated

from typer import Option

from mps_agent.cli.options import Address, GroupLabel, Logs, Root
from mps_agent.k8s.names import GROUP_LABEL
from mps_agent.model.paths import DEFAULT_ROOT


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
    from mps_agent.linux.service import serve
    from mps_agent.node.service import serve_node

    serve(
        functools.partial(serve_node, root, address, port, group_label, sweep_interval), log_format
    )
