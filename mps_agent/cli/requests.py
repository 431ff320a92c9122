"""This module has what the commands share that send a request through `agent.sock`."""

import sys
from typing import Annotated

from typer import Option

from mps_agent.model.errors import UsageError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.text import plain
from mps_agent.rundir import admin

Force = Annotated[bool, Option("--force", help="Cut off the clients; with --drain, at the end.")]
Drain = Annotated[bool, Option("--drain", help="Wait for the clients to leave. Ctrl-C gives up.")]
Timeout = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="End of the drain. Default: never.")
]


def drain_timeout(timeout: float | None, drain: bool) -> float | None:
    if timeout is not None and not drain:
        raise UsageError("--timeout ends a drain. Add --drain.")
    return timeout


def send(paths: GroupPaths, request: admin.Request) -> None:
    for line in admin.ask(paths, request, remark).splitlines():
        print(plain(line), flush=True)


def remark(line: str) -> None:
    print(plain(line, 4000), file=sys.stderr)
