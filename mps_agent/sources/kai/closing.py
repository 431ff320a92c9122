"""Decides when a GPU is closed to KAI's scheduler. It does no I/O.

KAI picks the fullest GPU that has room, whether or not that can serve. But it counts a fraction on
a running reservation as it does on any pod, and then the GPU looks full. Only the node service
writes that fraction. Others ask for it, and only until a deadline, so a crash leaves no GPU closed.
"""

import contextlib
from datetime import UTC, datetime, timedelta

from mps_agent.k8s.pod import Pod
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import has_crashed

FULL = "0.99"  # KAI takes no fraction of 1
LONGEST_REQUEST = timedelta(hours=1)  # a later deadline is a mistake, or from a wrong clock
_REQUESTS = {
    names.CLOSE_FOR_REFUSAL: "it has no MPS, and has just turned an MPS pod away",
    names.CLOSE_FOR_RENEWAL: "`renew` is about to replace its reservation",
}


def deadline_in(seconds: float) -> str:
    """Return the value of a request to keep a GPU closed for this long."""
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(timespec="seconds")


def is_requested(reservation: Pod, key: str, now: datetime) -> bool:
    with contextlib.suppress(KeyError, ValueError, TypeError):  # the last, for want of a time zone
        deadline = datetime.fromisoformat(reservation.metadata.annotations[key])
        return now < deadline <= now + LONGEST_REQUEST
    return False


def reason_to_close(reservation: Pod, has_pods: bool, now: datetime) -> str | None:
    """Say why KAI must pass a GPU over. `has_pods` leaves out those that are ending."""
    # KAI adds no pod to a GPU whose pods are all ending. It must see that this GPU is about to be
    # free, or it would preempt others to make room.
    if not has_pods:
        return None
    if reservation.metadata.annotations.get(names.TAKES_WORK) == "false":
        return "it takes no new work"
    if names.STATE in reservation.metadata.annotations and has_crashed(reservation):
        return "its reservation's container is not running"
    return next(
        (why for key, why in _REQUESTS.items() if is_requested(reservation, key, now)), None
    )


def changes(reservation: Pod, why: str | None) -> dict[str, str | None]:
    """Return the annotations that close or open a GPU. A fraction that is not ours stays."""
    present = reservation.metadata.annotations
    wanted = {names.FRACTION: why and FULL, names.CLOSED: why}
    is_ours = names.CLOSED in present or names.FRACTION not in present
    differs = any(present.get(key) != text for key, text in wanted.items())
    return wanted if is_ours and differs else {}
