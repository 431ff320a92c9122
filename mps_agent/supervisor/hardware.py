"""Judges the GPU itself, by NVML's errors and the driver's Xids. It does no I/O."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason
from mps_agent.model.events import Event
from mps_agent.nvml.device import Sample
from mps_agent.rundir.marks import ResetDue

# These sets follow the immediate action in NVIDIA's Xid catalogue of October 2025. The exception is
# 109, which NVIDIA's own device plugin ignores too, since one stuck application can cause it.
NEED_A_RESET = {46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
END_AN_APPLICATION = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 45, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80),
    *(82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139),
}
NEED_NO_ACTION = {
    *(14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 109),
    *(121, 137, 141, 152, 153, 157, 160, 161),
}
QUIET_FOR = 15.0  # nothing says that any other Xid is over, so the GPU must go this long without
NVML_FAILING_AFTER = 30.0
_MEANINGS = {48: "a double-bit ECC error", 74: "an NVLink error", 79: "it has fallen off the bus"}
_RESET_CURE = "Reset the GPU as the runbook says, and then run `start` on it."


class Hardware(Struct, frozen=True):
    """What is wrong with the GPU, if anything."""

    trouble: str | None = None  # this passes once NVML answers, but not before `until`
    until: float = 0.0
    last_xid: int | None = None  # while the driver may yet ask for a recovery because of it
    last_xid_at: float = 0.0
    reset_due: ResetDue | None = None
    failing_since: float | None = None  # NVML has not answered since then

    @property
    def had_an_xid(self) -> bool:
        return self.reset_due is not None or self.last_xid is not None

    @property
    def problem(self) -> Reason | None:
        if self.reset_due:
            return needs_reset(self.reset_due)
        return Code.GPU_UNHEALTHY.reason(self.trouble) if self.trouble else None


def needs_reset(due: ResetDue) -> Reason:
    trouble = f"the GPU reports {_describe(due.xid)} and needs a reset"
    return Code.GPU_UNHEALTHY.reason(trouble, cure=_RESET_CURE)


def observe_xids(h: Hardware, xids: Sequence[int], now: float) -> Hardware:
    for xid in xids:
        if xid not in END_AN_APPLICATION:
            h = replace(h, last_xid=xid, last_xid_at=now)
        if xid in NEED_A_RESET:
            h = replace(h, reset_due=h.reset_due or ResetDue(xid=xid))
        elif xid not in END_AN_APPLICATION and xid not in NEED_NO_ACTION:
            h = replace(h, trouble=f"the GPU reports {_describe(xid)}", until=now + QUIET_FOR)
    return h


def observe(h: Hardware, sample: Sample, now: float) -> Hardware:
    """Fold in one sample. Only one that NVML has answered can end the trouble."""
    if h.last_xid is not None and sample.asks_for_recovery:
        h = replace(h, reset_due=h.reset_due or ResetDue(xid=h.last_xid))
    elif sample.asks_for_recovery is False and now >= h.last_xid_at + QUIET_FOR:
        h = replace(h, last_xid=None)
    if due := h.reset_due:
        # A reset is seen when damage that NVML has shown is gone.
        if (sample.lost and not sample.is_removed) or sample.damaged:
            h = replace(h, reset_due=replace(due, damage_shown=True))
        elif sample.damaged is False and due.damage_shown:
            h = replace(h, reset_due=None)
    if sample.lost:
        return replace(h, trouble=h.trouble or sample.lost, failing_since=None)
    if sample.usage is None:
        return replace(h, failing_since=now if h.failing_since is None else h.failing_since)
    return replace(h, trouble=h.trouble if now < h.until else None, failing_since=None)


def xid_events(xids: Sequence[int]) -> Iterator[Event]:
    for xid in dict.fromkeys(xids):
        message = f"the driver reports {_describe(xid)}"
        if xid in END_AN_APPLICATION:
            message += "; restart the application that it hit, and the GPU works on"
        elif xid in NEED_NO_ACTION:
            message += ", which needs no action"
        yield Event.of(Code.XID, message)


def nvml_failure(h: Hardware, sample: Sample, now: float) -> Event | None:
    """Return the event for an NVML that has hung or failed for long."""
    if h.failing_since is None or now - h.failing_since < NVML_FAILING_AFTER:
        return None
    return Event.of(
        Code.NVML_FAILING,
        f"the GPU's use and its violations have been unknown for {NVML_FAILING_AFTER:g} s: "
        f"{sample.failure}. Look at `dmesg` and `nvidia-smi`.",
    )


def _describe(xid: int) -> str:
    return f"Xid {xid} ({_MEANINGS[xid]})" if xid in _MEANINGS else f"Xid {xid}"
