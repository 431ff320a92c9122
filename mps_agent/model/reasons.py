"""A reason says why a group is not ready, as a code for programs and a message for people."""

from enum import StrEnum

from msgspec import Struct


class Code(StrEnum):
    """These are the values of `reason_code`. They never change; docs/reference.md explains each."""

    # The daemon cannot be started.
    PROGRAM_MISSING = "ProgramMissing"
    DIRECTORY_UNUSABLE = "DirectoryUnusable"
    GROUP_BUSY = "GroupBusy"
    FOREIGN_DAEMON = "ForeignDaemon"
    UNSUITABLE_GPU = "UnsuitableGpu"
    GPU_CHANGED = "GpuChanged"
    BAD_SETTING = "BadSetting"
    LAUNCH_FAILED = "LaunchFailed"
    # The daemon is being replaced.
    DAEMON_DIED = "DaemonDied"
    DAEMON_HUNG = "DaemonHung"
    SOCKET_GONE = "SocketGone"
    RESTART_REQUESTED = "RestartRequested"
    # A daemon runs.
    DAEMON_NOT_ANSWERING = "DaemonNotAnswering"
    DAEMON_NOT_LISTENING = "DaemonNotListening"
    CONTROL_PIPE_HELD = "ControlPipeHeld"
    FRONT_END_FAILED = "FrontEndFailed"
    LIMIT_MISMATCH = "LimitMismatch"
    SERVER_STARTING = "ServerStarting"
    SERVER_STUCK = "ServerStuck"
    SERVER_FAILED = "ServerFailed"
    SERVER_ORPHANED = "ServerOrphaned"
    GPU_FAULT = "GpuFault"
    GPU_UNHEALTHY = "GpuUnhealthy"
    NO_MEMORY_LIMITS = "NoMemoryLimits"
    UID_WAITING = "UidWaiting"
    SETTING_COMPUTE_MODE = "SettingComputeMode"
    COMPUTE_MODE_FAILED = "ComputeModeFailed"
    OUT_OF_RESOURCES = "OutOfResources"
    INTERNAL_ERROR = "InternalError"
    # The group is ending.
    STOPPED_BY_OPERATOR = "StoppedByOperator"
    WAITING_FOR_CLIENTS = "WaitingForClients"
    CUTTING_OFF_CLIENTS = "CuttingOffClients"
    # The reader finds no word from an agent.
    NO_AGENT = "NoAgent"
    AGENT_HUNG = "AgentHung"
    NOT_REPORTED = "NotReported"
    STATUS_UNREADABLE = "StatusUnreadable"
    RESERVATION_WITHOUT_MPS = "ReservationWithoutMps"
    UNKNOWN = "Unknown"
    # `--cluster` gets no news, or only some, from a node service.
    NODE_SILENT = "NodeSilent"
    NO_NODE_SERVICE = "NoNodeService"
    OLD_NODE_SERVICE = "OldNodeService"
    FORBIDDEN = "Forbidden"
    HISTORY_UNREADABLE = "HistoryUnreadable"


class Reason(Struct, frozen=True):
    """A reason is a code and its message. Both are empty where there is nothing to explain."""

    code: str = ""
    message: str = ""


_PHRASES = {
    "is in FAULT": Code.GPU_FAULT,
    "server fails": Code.SERVER_FAILED,
    "stuck in": Code.SERVER_STUCK,
    "is waiting until": Code.UID_WAITING,
    "outlived its daemon": Code.SERVER_ORPHANED,
    "daemon does not answer": Code.DAEMON_NOT_ANSWERING,
    "holds the control pipe": Code.CONTROL_PIPE_HELD,
    "an operator stopped it": Code.STOPPED_BY_OPERATOR,
}


def code_from_message(message: str) -> str:
    """Infer the code of a reason from an agent that is too old to publish codes."""
    codes = (code for phrase, code in _PHRASES.items() if phrase in message)
    return next(codes, Code.UNKNOWN) if message else ""
