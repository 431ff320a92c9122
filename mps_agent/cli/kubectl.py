"""`kubectl-mps` starts here. It is those commands that work on a cluster, with `--cluster`."""

import sys

from mps_agent.cli.app import build, invoke
from mps_agent.service.startup import skip_needless_collections

COMMANDS = (
    "status",
    "events",
    "logs",
    "doctor",
    "capacity",
    "restart",
    "stop",
    "start",
    "renew",
    "reap",
)
_GLOBAL_OPTIONS = ("--context", "--kubeconfig", "--namespace", "-n")
HELP = """See and steer the MPS groups of a cluster.

Each command takes --context and --kubeconfig. A group is named as GROUP or NODE/GROUP, by its
GPU's UUID, or by one of its pods as NAMESPACE/POD.
"""


def main() -> None:
    skip_needless_collections()
    arguments = sys.argv[1:]
    # As with kubectl, the choice of a cluster may come before the command.
    at = 0
    while at < len(arguments) and arguments[at].startswith(_GLOBAL_OPTIONS):
        at += 1 if "=" in arguments[at] else 2
    command = arguments[at : at + 1]
    if known := [name for name in command if name in COMMANDS]:
        arguments = [*command, "--cluster", *arguments[:at], *arguments[at + 1 :]]
    app = build(known or COMMANDS, completion=False)
    app.info.help = HELP
    invoke(app, arguments, "kubectl mps")
