"""The node service shows and clears the mark of a GPU that needs a reset, while it has no group.

Under KAI a group goes with its last pod, but the mark stays, and would hold the GPU's next pods.
"""

from pathlib import Path

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import is_group_name, reset_record
from mps_agent.model.status import NODE_SERVICE, GpuStatus, GroupStatus, State
from mps_agent.rundir import admin
from mps_agent.rundir.marks import ResetDue, read_mark
from mps_agent.rundir.status import read_all
from mps_agent.supervisor.hardware import needs_reset


def groups_and_resets(root: Path) -> list[GroupStatus]:
    """List the node's groups, and then each such GPU as a group that is named by its UUID."""
    groups = read_all(root)
    gpus = (group.gpu for group in groups if group.state is not State.UNSUPERVISED)
    supervised = {gpu.card_uuid or gpu.uuid for gpu in gpus}
    for path in sorted(reset_record(root, "").glob("*")):
        is_unshown = is_group_name(path.name) and path.name not in supervised
        if is_unshown and (due := read_mark(path, ResetDue)):
            reason = needs_reset(due)
            groups.append(
                GroupStatus(
                    name=path.name,
                    state=State.DOWN,
                    reason=reason.message,
                    reason_code=reason.code,
                    cure=reason.cure,
                    takes_work=False,
                    gpu=GpuStatus(path.name),
                    source=NODE_SERVICE,
                )
            )
    return groups


def answer(root: Path, uuid: str, request: admin.Restart | admin.Stop | admin.Start) -> str:
    """Carry out the runbook's `stop` and `start` for such a GPU."""
    if not any((g.name, g.source) == (uuid, NODE_SERVICE) for g in groups_and_resets(root)):
        raise AgentError(f"{uuid} has got a group meanwhile, or waits for no reset", "Ask again.")
    if isinstance(request, admin.Restart):
        raise UsageError(f"{uuid} has no daemon to restart", "After its reset, run `start`.")
    if isinstance(request, admin.Stop):
        return f"{uuid} has no daemon and no agent, so nothing of ours keeps it from a reset."
    try:
        reset_record(root, uuid).unlink(missing_ok=True)
    except OSError as error:
        raise AgentError(f"cannot remove the mark of {uuid}: {error.strerror}.") from None
    return f"{uuid} counts as reset, and takes pods again."
