"""This module has the one table of reasons, which say why a group is not ready.

Programs go by a reason's code. Its message and its cure are for people, and no code reads them.
"""

from enum import StrEnum
from typing import Self

from msgspec import Struct

_AS_FOUND = "{}"  # the message is that of the error behind it, which may have a cure of its own
_PASSES = "This passes by itself."
_REPLACED = "The agent replaces the daemon by itself."
_READ_LOG = "Read the agent's log."
_READ_POD_LOG = "Read `kubectl logs {pod}`."


class Reason(Struct, frozen=True):
    """A reason is a code and its message. Both are empty where there is nothing to explain."""

    code: str = ""
    message: str = ""
    cure: str = ""  # only where it is more exact than the code's own


class Code(StrEnum):
    """Each row has a `reason_code`, which never changes, and then its message and its cure.

    A fourth column is the id of `doctor`'s finding, where that is not the group's state. A fifth
    is the cure for someone who works through `kubectl mps`.
    """

    message: str
    cure: str
    finding: str
    remote_cure: str

    def __new__(
        cls, code: str, message: str = "", cure: str = "", finding: str = "", remote_cure: str = ""
    ) -> Self:
        row = str.__new__(cls, code)
        row._value_ = code
        row.message, row.cure, row.finding, row.remote_cure = message, cure, finding, remote_cure
        return row

    @classmethod
    def of(cls, code: str) -> "Code":
        """Return the row of a code. A newer agent's code may be unknown here."""
        return next((row for row in cls if row == code), cls.UNKNOWN)

    def cure_for(self, group: str = "GROUP", tool: str = "mps-agent", agent_pod: str = "") -> str:
        """Return the cure, with its commands filled in. `agent_pod` is NAMESPACE/NAME."""
        namespace, _, pod = agent_pod.partition("/")
        text = (agent_pod and self.remote_cure) or self.cure
        return text.format(tool=tool, group=group, pod=f"-n {namespace} {pod}")

    def reason(self, *details: object, cure: str = "") -> Reason:
        """Return this reason, with the details in its message."""
        return Reason(self, self.message.format(*details), cure)

    # The daemon cannot be started.
    PROGRAM_MISSING = "ProgramMissing", _AS_FOUND, "Install NVIDIA's MPS programs."
    DIRECTORY_UNUSABLE = "DirectoryUnusable", _AS_FOUND, "Check --root, and its permissions."
    GROUP_BUSY = (
        "GroupBusy",
        "another mps-agent already supervises group {} in {}",
        "Stop that agent first, or see it with `mps-agent status`.",
    )
    FOREIGN_DAEMON = (
        "ForeignDaemon",
        "a daemon that mps-agent did not start is serving {}",
        "Stop that daemon.",
    )
    UNSUITABLE_GPU = "UnsuitableGpu", _AS_FOUND, "Use a Volta or newer GPU."
    GPU_CHANGED = (
        "GpuChanged",
        "this pod reserved {}, but now has {}",
        "Delete the group's pods. KAI then deletes the reservation.",
    )
    BAD_SETTING = "BadSetting", _AS_FOUND, "Correct the setting."
    LAUNCH_FAILED = "LaunchFailed", "cannot start the daemon: {}", _READ_LOG, "", _READ_POD_LOG
    # The daemon is being replaced.
    DAEMON_DIED = "DaemonDied", "the daemon {}", _REPLACED
    DAEMON_HUNG = "DaemonHung", "the daemon missed {} probes in a row", _REPLACED
    SOCKET_GONE = "SocketGone", "the daemon's control socket is gone", _REPLACED
    DAEMON_CANNOT_FORK = (
        "DaemonCannotFork",
        "the daemon has failed to fork, after which it starts no server",
        "The agent replaces the daemon. If this repeats, raise the limit on pids or on memory.",
    )
    RESTART_REQUESTED = "RestartRequested", "an operator asked for a restart", _REPLACED
    RECONFIGURED = "Reconfigured", "the daemon is not in the configured multi-user mode", _REPLACED
    DAEMON_MOVED = "DaemonMoved", "the idle daemon moves from a replaced pod to this one", _REPLACED
    LIMITS_RENEWED = "LimitsRenewed", "the idle server refuses its new limits", _REPLACED
    # The agent has adopted the group, and the rest of its start is not done.
    SETTING_UP = "SettingUp", "the agent is reading its configuration and the GPUs", _PASSES
    SETUP_FAILED = (
        "SetupFailed",
        "the agent supervises the daemon that it adopted, but {}",
        "Correct that. The agent tries again by itself.",
        "setup-failed",
    )
    # A daemon runs.
    DAEMON_NOT_ANSWERING = (
        "DaemonNotAnswering",
        "the daemon does not answer",
        "The agent replaces it; `{tool} restart {group}` is faster.",
        "hung-daemon",
    )
    DAEMON_NOT_LISTENING = (
        "DaemonNotListening",
        "the daemon does not listen on its socket",
        _REPLACED,
    )
    CONTROL_PIPE_HELD = (
        "ControlPipeHeld",
        "another nvidia-cuda-mps-control holds the control pipe{}",
        "Close that front end, and use `mps-agent ctl` instead.",
    )
    FRONT_END_FAILED = "FrontEndFailed", _AS_FOUND, "Check that nvidia-cuda-mps-control runs."
    LIMIT_MISMATCH = (
        "LimitMismatch",
        "{} reads back {}, after being set to {}",
        "Run `{tool} restart {group} --drain`, and test this driver with `mps-agent verify`.",
    )
    LIMIT_REFUSED = (
        "LimitRefused",
        "the live server refuses new limits, and keeps {} instead of {}",
        "The agent replaces it once its clients have left. Larger shares wait until then.",
    )
    LIMITS_IGNORED = (
        "LimitsIgnored",
        "CUDA ignores limits here, so the GPU takes no new work: {}",
        "Run `mps-agent verify`, and try another driver. `{tool} restart {group}` tests again.",
        "limits-ignored",
    )
    CANARY_OVERDUE = (
        "CanaryOverdue",
        "a test client is slow to start on server {}, so new work waits for the verdict",
        _PASSES,
    )
    SERVER_STARTING = "ServerStarting", "waiting for the MPS server", _PASSES
    SERVER_STUCK = (
        "ServerStuck",
        "server {} {}, so new clients wait",
        "Look at `dmesg`, then run `{tool} restart {group} --force`.",
        "server-stuck",
    )
    SERVER_WEDGED = (
        "ServerWedged",
        "server {} looks healthy, but new clients hang as they start CUDA{}",
        "The agent replaces it once those clients have left. `{tool} restart {group} --force` does "
        "so now, and ends their GPU work.",
        "server-wedged",
    )
    SERVER_FAILED = (
        "ServerFailed",
        "the MPS server fails: {}",
        "Read `{tool} logs {group}`, and check `nvidia-smi`.",
        "server-fails",
    )
    SERVER_ORPHANED = (
        "ServerOrphaned",
        "server {} outlived its daemon{}",
        "Let its clients finish, or run `{tool} restart {group} --force`.",
        "orphan",
    )
    GPU_FAULT = (
        "GpuFault",
        "the server is in FAULT ({}); it takes no new clients until those it hit have exited{}",
        "Restart the clients that it hit.",
        "fault",
    )
    GPU_UNHEALTHY = (
        "GpuUnhealthy",
        "{}, so it takes no new tenants until it works again",
        "Look at `dmesg`, then reset the GPU as the runbook says.",
        "gpu-unhealthy",
    )
    NO_GPU_ACCESS = (
        "NoGpuAccess",
        "containers cannot get the GPU: {}",
        "Check the device list strategy.",
        "gpu-access",
    )
    NO_MEMORY_LIMITS = (
        "NoMemoryLimits",
        "driver {} has no MPS memory limits, so a share of memory would not hold",
        "Use driver 495 or later.",
    )
    MEMORY_TAKEN = (
        "MemoryTaken",
        "{} MiB of what its pods have booked is held by {}, so it takes no new work",
        "A pod that stays over its share is evicted, unless enforcement.onViolation or its "
        "disruption budget forbids that. `{tool} status {group}` shows who holds what.",
    )
    MEMORY_BORROWED = (
        "MemoryBorrowed",
        "{} MiB of what its pods have booked is lent to {}, so it takes no new work",
        "Nothing is needed. A pod that bursts is evicted only once a neighbour needs that memory.",
    )
    UID_WAITING = (
        "UidWaiting",
        "uid {} is waiting until another uid's clients have left",
        "Run all clients as one uid, or use multi-user mode (driver 555 or later).",
        "uid-waiting",
    )
    SETTING_COMPUTE_MODE = "SettingComputeMode", "setting the compute mode", _PASSES
    COMPUTE_MODE_FAILED = "ComputeModeFailed", _AS_FOUND, "Check `nvidia-smi`."
    OUT_OF_RESOURCES = (
        "OutOfResources",
        "the agent is out of resources: {}",
        "Raise its limits, or free what has run out. It then recovers by itself.",
    )
    INTERNAL_ERROR = "InternalError", "internal error: {}", "Report it, with the agent's log."
    # The group is ending.
    STOPPED_BY_OPERATOR = (
        "StoppedByOperator",
        "an operator stopped it",
        "`{tool} start {group}` shares the GPU again.",
        "stopped",
    )
    WAITING_FOR_CLIENTS = "WaitingForClients", "waiting for {} to leave", _PASSES
    CUTTING_OFF_CLIENTS = "CuttingOffClients", "cutting off {}", "Restart them."
    # The reader finds no word from an agent.
    NO_AGENT = (
        "NoAgent",
        _AS_FOUND,
        "Start an agent, or clean up with `{tool} reap {group}`.",
        "no-agent",
        "Read `kubectl describe pod {pod}`, and its log. If the GPU is gone for good, run `{tool} "
        "reap {group}`.",
    )
    AGENT_FAILS = (
        "AgentFails",
        "the agent in pod {} keeps failing as it starts",
        "Read that pod's log, and check `nvidia-smi` on the node.",
        "",
        _READ_POD_LOG,
    )
    AGENT_HUNG = (
        "AgentHung",
        "the agent's heartbeat is stale{}",
        "Under systemd, run `systemctl restart mps-agent`. Elsewhere, SIGKILL the agent. The next "
        "agent adopts the daemon, and its clients keep running.",
        "hung-agent",
        _READ_POD_LOG,
    )
    NOT_REPORTED = "NotReported", _AS_FOUND, _READ_LOG, "", _READ_POD_LOG
    STATUS_UNREADABLE = "StatusUnreadable", _AS_FOUND, "Use a newer mps-agent, or start an agent."
    RESERVATION_WITHOUT_MPS = (
        "ReservationWithoutMps",
        "reservation {} has no MPS: it is from before the install, or was made without the "
        "webhook; {}",
        "`kubectl mps renew {group}` evicts those pods together, so that KAI makes a new one.",
    )
    RESERVATION_LOST = (
        "ReservationLost",
        "its reservation {}",
        "mps-agent evicts the group's MPS pods, unless enforcement.onViolation forbids that. Then "
        "delete the reservation, and after it the pods.",
        "no-reservation",
    )
    EVICTION_REFUSED = (
        "EvictionRefused",
        "its reservation {}, and {} cannot be evicted: {}",
        "Delete that pod, which can never run again. A disruption budget lets such pods go if it "
        "has unhealthyPodEvictionPolicy: AlwaysAllow.",
        "eviction-refused",
    )
    UNKNOWN = "Unknown", _AS_FOUND, "See the runbook."
    # `--cluster` gets no news, or only some, from a node service.
    NODE_SILENT = (
        "NodeSilent",
        "the node service is silent ({})",
        "Check the node, that service's pod, and that the API server can reach that pod's port.",
        "node-silent",
    )
    NO_NODE_SERVICE = (
        "NoNodeService",
        "no node service runs there",
        "Check that the chart's nodeSelector selects that node.",
        "no-node-service",
    )
    FORBIDDEN = "Forbidden", _AS_FOUND, "Ask for the chart's viewer role.", "forbidden"
    HISTORY_UNREADABLE = "HistoryUnreadable", _AS_FOUND, "Use a newer mps-agent."
