"""The one table of codes: why a group is not ready, what has happened, and what a pod is told.

Programs go by a code. Its message and its cure are for people, and no code reads them.
"""

from enum import StrEnum
from typing import NamedTuple, Self

from msgspec import Struct

_AS_FOUND = "{}"  # the message is that of the error behind it, which may have a cure of its own
_PASSES = "This passes by itself."
_REPLACED = "The agent replaces the daemon by itself."
_READ_LOG = "Read the agent's log."
_READ_POD_LOG = "Read `kubectl logs {pod}`."


class Reason(Struct, frozen=True):
    """A code and its message. Both are empty where there is nothing to explain."""

    code: str = ""
    message: str = ""
    cure: str = ""  # only where it is more exact than the code's own


class Row(NamedTuple):
    code: str  # it never changes
    message: str = ""  # only a reason has one; an event's is written where it happens
    cure: str = ""
    finding: str = ""  # the id in `doctor`, where that is not the group's state
    remote_cure: str = ""  # for someone who works through `kubectl mps`


class Code(StrEnum):
    message: str
    cure: str
    finding: str
    remote_cure: str

    def __new__(cls, code: str, *columns: str) -> Self:
        row = str.__new__(cls, code)
        row._value_ = code
        row.message, row.cure, row.finding, row.remote_cure = columns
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
    PROGRAM_MISSING = Row("ProgramMissing", _AS_FOUND, "Install NVIDIA's MPS programs.")
    DIRECTORY_UNUSABLE = Row("DirectoryUnusable", _AS_FOUND, "Check --root, and its permissions.")
    GROUP_BUSY = Row(
        "GroupBusy",
        "another mps-agent already supervises group {} in {}",
        "Stop that agent first, or see it with `mps-agent status`.",
    )
    FOREIGN_DAEMON = Row(
        "ForeignDaemon", "a daemon that mps-agent did not start is serving {}", "Stop that daemon."
    )
    UNSUITABLE_GPU = Row("UnsuitableGpu", _AS_FOUND, "Use a Volta or newer GPU.")
    GPU_CHANGED = Row(
        "GpuChanged",
        "this pod reserved {}, but now has {}",
        "Delete the group's pods. KAI then deletes the reservation.",
    )
    BAD_SETTING = Row("BadSetting", _AS_FOUND, "Correct the setting.")
    LAUNCH_FAILED = Row(
        "LaunchFailed", "cannot start the daemon: {}", _READ_LOG, remote_cure=_READ_POD_LOG
    )
    # The daemon is being replaced.
    DAEMON_DIED = Row("DaemonDied", "the daemon {}", _REPLACED)
    DAEMON_HUNG = Row("DaemonHung", "the daemon missed {} probes in a row", _REPLACED)
    SOCKET_GONE = Row("SocketGone", "the daemon's control socket is gone", _REPLACED)
    DAEMON_CANNOT_FORK = Row(
        "DaemonCannotFork",
        "the daemon has failed to fork, after which it starts no server",
        "The agent replaces the daemon. If this repeats, raise the limit on pids or on memory.",
    )
    RESTART_REQUESTED = Row("RestartRequested", "an operator asked for a restart", _REPLACED)
    RECONFIGURED = Row(
        "Reconfigured", "the daemon is not in the configured multi-user mode", _REPLACED
    )
    DAEMON_MOVED = Row(
        "DaemonMoved", "the idle daemon moves from a replaced pod to this one", _REPLACED
    )
    LIMITS_RENEWED = Row("LimitsRenewed", "the idle server refuses its new limits", _REPLACED)
    # The agent has adopted the group, and the rest of its start is not done.
    SETTING_UP = Row("SettingUp", "the agent is reading its configuration and the GPUs", _PASSES)
    SETUP_FAILED = Row(
        "SetupFailed",
        "the agent supervises the daemon that it adopted, but {}",
        "Correct that. The agent tries again by itself.",
        finding="setup-failed",
    )
    # A daemon runs.
    DAEMON_NOT_ANSWERING = Row(
        "DaemonNotAnswering",
        "the daemon does not answer",
        "The agent replaces it; `{tool} restart {group}` is faster.",
        finding="hung-daemon",
    )
    DAEMON_NOT_LISTENING = Row(
        "DaemonNotListening", "the daemon does not listen on its socket", _REPLACED
    )
    CONTROL_PIPE_HELD = Row(
        "ControlPipeHeld",
        "another nvidia-cuda-mps-control holds the control pipe{}",
        "Close that front end, and use `mps-agent ctl` instead.",
    )
    FRONT_END_FAILED = Row("FrontEndFailed", _AS_FOUND, "Check that nvidia-cuda-mps-control runs.")
    LIMIT_MISMATCH = Row(
        "LimitMismatch",
        "{} reads back {}, after being set to {}",
        "Run `{tool} restart {group} --drain`, and test this driver with `mps-agent verify`.",
    )
    LIMIT_REFUSED = Row(
        "LimitRefused",
        "the live server refuses new limits, and keeps {} instead of {}",
        "The agent replaces it once its clients have left. Larger shares wait until then.",
    )
    LIMITS_IGNORED = Row(
        "LimitsIgnored",
        "CUDA ignores limits here, so the GPU takes no new work: {}",
        "Run `mps-agent verify`, and try another driver. `{tool} restart {group}` tests again.",
        finding="limits-ignored",
    )
    CANARY_OVERDUE = Row(
        "CanaryOverdue",
        "a test client is slow to start on server {}, so new work waits for the verdict",
        _PASSES,
    )
    SERVER_STARTING = Row("ServerStarting", "waiting for the MPS server", _PASSES)
    SERVER_STUCK = Row(
        "ServerStuck",
        "server {} {}, so new clients wait",
        "Look at `dmesg`, then run `{tool} restart {group} --force`.",
        finding="server-stuck",
    )
    SERVER_WEDGED = Row(
        "ServerWedged",
        "server {} looks healthy, but new clients hang as they start CUDA{}",
        "The agent replaces it once those clients have left. `{tool} restart {group} --force` does "
        "so now, and ends their GPU work.",
        finding="server-wedged",
    )
    SERVER_FAILED = Row(
        "ServerFailed",
        "the MPS server fails: {}",
        "Read `{tool} logs {group}`, and check `nvidia-smi`.",
        finding="server-fails",
    )
    SERVER_ORPHANED = Row(
        "ServerOrphaned",
        "server {} outlived its daemon{}",
        "Let its clients finish, or run `{tool} restart {group} --force`.",
        finding="orphan",
    )
    GPU_FAULT = Row(
        "GpuFault",
        "the server is in FAULT ({}); it takes no new clients until those it hit have exited{}",
        "Restart the clients that it hit.",
        finding="fault",
    )
    GPU_UNHEALTHY = Row(
        "GpuUnhealthy",
        "{}, so it takes no new tenants until it works again",
        "Look at `dmesg`, then reset the GPU as the runbook says.",
        finding="gpu-unhealthy",
    )
    NO_GPU_ACCESS = Row(
        "NoGpuAccess",
        "containers cannot get the GPU: {}",
        "Check the device list strategy.",
        finding="gpu-access",
    )
    NO_MEMORY_LIMITS = Row(
        "NoMemoryLimits",
        "driver {} has no MPS memory limits, so a share of memory would not hold",
        "Use driver 495 or later.",
    )
    MEMORY_TAKEN = Row(
        "MemoryTaken",
        "{} MiB of what its pods have booked is held by {}, so it takes no new work",
        "A pod that stays over its share is evicted, unless enforcement.onViolation or its "
        "disruption budget forbids that. `{tool} status {group}` shows who holds what.",
    )
    MEMORY_BORROWED = Row(
        "MemoryBorrowed",
        "{} MiB of what its pods have booked is lent to {}, so it takes no new work",
        "Nothing is needed. A pod that bursts is evicted only once a neighbour needs that memory.",
    )
    UID_WAITING = Row(
        "UidWaiting",
        "uid {} is waiting until another uid's clients have left",
        "Run all clients as one uid, or use multi-user mode (driver 555 or later).",
        finding="uid-waiting",
    )
    SETTING_COMPUTE_MODE = Row("SettingComputeMode", "setting the compute mode", _PASSES)
    COMPUTE_MODE_FAILED = Row("ComputeModeFailed", _AS_FOUND, "Check `nvidia-smi`.")
    OUT_OF_RESOURCES = Row(
        "OutOfResources",
        "the agent is out of resources: {}",
        "Raise its limits, or free what has run out. It then recovers by itself.",
    )
    INTERNAL_ERROR = Row("InternalError", "internal error: {}", "Report it, with the agent's log.")
    # The group is ending.
    STOPPED_BY_OPERATOR = Row(
        "StoppedByOperator",
        "an operator stopped it",
        "`{tool} start {group}` shares the GPU again.",
        finding="stopped",
    )
    WAITING_FOR_CLIENTS = Row("WaitingForClients", "waiting for {} to leave", _PASSES)
    CUTTING_OFF_CLIENTS = Row("CuttingOffClients", "cutting off {}", "Restart them.")
    # The reader finds no word from an agent.
    NO_AGENT = Row(
        "NoAgent",
        _AS_FOUND,
        "Start an agent, or clean up with `{tool} reap {group}`.",
        finding="no-agent",
        remote_cure="Read `kubectl describe pod {pod}`, and its log. If the GPU is gone for good, "
        "run `{tool} reap {group}`.",
    )
    AGENT_FAILS = Row(
        "AgentFails",
        "the agent in pod {} keeps failing as it starts",
        "Read that pod's log, and check `nvidia-smi` on the node.",
        remote_cure=_READ_POD_LOG,
    )
    AGENT_HUNG = Row(
        "AgentHung",
        "the agent's heartbeat is stale{}",
        "The agent is hung. systemd replaces it within 30 s, and its clients keep running. To do "
        "that now, run `systemctl restart mps-agent`, or without systemd SIGKILL it.",
        finding="hung-agent",
        remote_cure=_READ_POD_LOG,
    )
    NOT_REPORTED = Row("NotReported", _AS_FOUND, _READ_LOG, remote_cure=_READ_POD_LOG)
    STATUS_UNREADABLE = Row(
        "StatusUnreadable", _AS_FOUND, "Use a newer mps-agent, or start an agent."
    )
    RESERVATION_WITHOUT_MPS = Row(
        "ReservationWithoutMps",
        "reservation {} has no MPS: it is from before the install, or was made without the "
        "webhook; {}",
        "`kubectl mps renew {group}` evicts those pods together, so that KAI makes a new one.",
    )
    RESERVATION_LOST = Row(
        "ReservationLost",
        "its reservation {}",
        "mps-agent evicts the group's MPS pods, unless enforcement.onViolation forbids that. Then "
        "delete the reservation, and after it the pods.",
        finding="no-reservation",
    )
    EVICTION_REFUSED = Row(
        "EvictionRefused",
        "its reservation {}, and {} cannot be evicted: {}",
        "Delete that pod, which can never run again. A disruption budget lets such pods go if it "
        "has unhealthyPodEvictionPolicy: AlwaysAllow.",
        finding="eviction-refused",
    )
    UNKNOWN = Row("Unknown", _AS_FOUND, "See the runbook.")
    # `--cluster` gets no news, or only some, from a node service.
    NODE_SILENT = Row(
        "NodeSilent",
        "the node service is silent ({})",
        "Check the node, that service's pod, and that the API server can reach that pod's port.",
        finding="node-silent",
    )
    NO_NODE_SERVICE = Row(
        "NoNodeService",
        "no node service runs there",
        "Check that the chart's nodeSelector selects that node.",
        finding="no-node-service",
    )
    FORBIDDEN = Row("Forbidden", _AS_FOUND, "Ask for the chart's viewer role.", finding="forbidden")
    HISTORY_UNREADABLE = Row("HistoryUnreadable", _AS_FOUND, "Use a newer mps-agent.")

    # Events. A reason or a violation that begins is one too.
    AGENT_RESTARTED = Row("AgentRestarted")
    HAND_OVER_FAILED = Row("HandOverFailed")
    SERVER_LOST = Row("ServerLost")
    CLIENT_REFUSED = Row("ClientRefused")
    XID = Row("Xid")
    NVML_FAILING = Row("NvmlFailing")
    LIMIT_REPAIRED = Row("LimitRepaired")
    LIMITS_CHANGED = Row("LimitsChanged")
    SETTINGS_CHANGED = Row("SettingsChanged")
    RENAMED = Row("Renamed")
    START_REQUESTED = Row("StartRequested")
    TAKES_BOOKED_MEMORY = Row("TakesBookedMemory")
    EVICTED = Row("Evicted")
    RECOVERED = Row("Recovered")

    # Only pods are told these. One that has a cure holds for as long as the pod does.
    CLOSED = Row("Closed")
    OPENED = Row("Opened")
    REFUSED = Row("Refused")
    DOWN = Row("Down")
    NO_NEW_WORK = Row("NoNewWork")
    OLD_THREAD_FACTOR = Row("OldThreadFactor")
    SHARE_RESIZED = Row("ShareResized", cure="Ask for a size that this GPU can give.")
    TOO_FEW_THREADS = Row("TooFewThreads", cure="Ask for more threads, or for a larger share.")
    NEEDS_SHARED_SHM = Row(
        "NeedsSharedShm", cure="Give the pod its server's /dev/shm, or use driver 580 or later."
    )
    SHM_REPLACED = Row("ShmReplaced", cure="Keep secrets out of it, or use driver 580 or later.")
    VARIABLE_REPLACED = Row(
        "VariableReplaced",
        cure="To lower a limit, set its variable in the command, as in `env NAME=VALUE PROGRAM`.",
    )
    ANNOTATION_IGNORED = Row(
        "AnnotationIgnored",
        cure="With DRA, use the claim's parameters. With the device plugin, set CUDA's variables.",
    )
    AT_LIMIT = Row(
        "AtLimit", cure="Ask for a larger share, or have the program plan with GPU_SHARE_MIB."
    )
    UID_MUST_WAIT = Row(
        "UidMustWait", cure="Give all MPS pods the same runAsUser, or use driver 555 or later."
    )


class ViolationKind(StrEnum):
    """Status and metrics spell these as here, an event as `OverShare`, `doctor` as `over-share`."""

    OVER_SHARE = "over_share"
    BORROWED = "borrowed"
    OUTSIDE_MPS = "outside_mps"
    SHORT_SHARE = "short_share"
    OVERSUBSCRIBED = "oversubscribed"
    CLIENT_CAP = "client_cap"
    FOREIGN_SERVER = "foreign_server"
    CUT_OFF = "cut_off"
    NO_DAEMON = "no_daemon"
    NO_RESERVATION = "no_reservation"
    WRONG_GPU = "wrong_gpu"
    NOT_A_TENANT = "not_a_tenant"
    OVERRIDDEN = "overridden"
