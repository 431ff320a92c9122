"""Names the labels, annotations and variables in pods: KAI's, and ours."""

GPU_UUID = "run.ai/reserve_for_gpu_index"

# What a pod asks for.
MPS = "mps"
FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
FRACTION_LIMIT = "gpu-fraction.limit"
MEMORY_LIMIT = "gpu-memory.limit"
# A container's name takes the place of the braces.
CONTAINER_REQUEST = "nvidia.com/container.{}.gpu-memory.request"
CONTAINER_LIMIT = "nvidia.com/container.{}.gpu-memory.limit"
CONTAINER_FRACTION_LIMIT = "kai.scheduler/container.{}.gpu-memory.portion.limit"
SHARED_SHM = "mps-agent.io/shared-shm"

# Only in its NvFractions mode does KAI's binder write a container's key with this ending.
BOUND_DEVICES_SUFFIX = ".gpus.devices"

# The label of a reservation that the webhook has made run MPS.
RESERVATION_LABEL = "mps-agent.io/reservation"

# What a reservation says about itself.
STATE = "mps-agent.io/state"
REASON = "mps-agent.io/reason"
REASON_CODE = "mps-agent.io/reason-code"
TAKES_WORK = "mps-agent.io/takes-work"
GPU_MEMORY = "mps-agent.io/gpu-memory-mib"
GPU_TOTAL = "mps-agent.io/gpu-total-mib"  # the same, before a headroom is taken off
SMS = "mps-agent.io/gpu-sms"
VERSION = "mps-agent.io/version"
THREAD_FACTOR = "mps-agent.io/thread-factor"
SIMULATED = "mps-agent.io/simulated"
SETTINGS = "mps-agent.io/settings"  # the chart's checksum; the webhook's pods have the present one

# On a reservation whose GPU is closed to the scheduler: why, and who has asked for that until when.
CLOSED = "close.mps-agent.io/reason"
CLOSE_FOR_REFUSAL = "close.mps-agent.io/refused"
CLOSE_FOR_RENEWAL = "close.mps-agent.io/renew"

# What the webhook stamps on a tenant.
GROUP_STAMP = "mps-agent.io/group"
MEMORY_STAMP = "mps-agent.io/pinned-memory"
THREADS_STAMP = "mps-agent.io/thread-percentage"
GPU_STAMP = "mps-agent.io/gpu-uuid"  # KAI can make a lost group again, on another GPU
SHARE_MIB_STAMP = "mps-agent.io/share-mib"
SHARE_FRACTION_STAMP = "mps-agent.io/share-fraction"
# Each process's part, for a pod that divides its share. The stamps above stay the pod's total.
PROCESS_MEMORY_STAMP = "mps-agent.io/process-pinned-memory"
PROCESS_THREADS_STAMP = "mps-agent.io/process-thread-percentage"
# The pod's own variables and mounts that the webhook has replaced, so that its agent can tell it.
REPLACED = "mps-agent.io/replaced"

# Beside HAMi-core.
HAMI_STAMP = "mps-agent.io/hami-memory"
ISOLATOR_INJECT = "kai-resource-isolator.io/inject"
NODE_GPU_MEMORY = "nvidia.com/gpu.memory"

STAMPS = (
    GROUP_STAMP,
    MEMORY_STAMP,
    THREADS_STAMP,
    GPU_STAMP,
    HAMI_STAMP,
    SHARE_MIB_STAMP,
    SHARE_FRACTION_STAMP,
    PROCESS_MEMORY_STAMP,
    PROCESS_THREADS_STAMP,
)

# What the webhook adds to a pod's spec.
VOLUME = "mps-agent"
SHM_VOLUME = "mps-agent-shm"
OWN_SHM_VOLUME = "mps-agent-own-shm"  # for a pod that has no emptyDir at /dev/shm itself
# The attribute that says what a CSI volume shows, if not the pipe: the server's /dev/shm, or that
# only on a driver that needs it, and otherwise the pod's own emptyDir whose name follows.
DIRECTORY_ATTRIBUTE = "directory"
SHM_ALWAYS = "shm"
SHM_IF_NEEDED = "shm-or/"
WAIT_CONTAINER = "mps-agent-gate"  # the init container of pods that version 0.3 gave a hostPath
GROUP_VARIABLE = "MPS_AGENT_GROUP"
SETTINGS_VARIABLE = "MPS_AGENT_SETTINGS_CHECKSUM"
RESERVED_GPU_VARIABLE = "MPS_AGENT_RESERVED_GPU"
# Marks a pod that was created with a fraction alone. KAI may add a size later, but not to its spec.
FRACTION_VARIABLE = "MPS_AGENT_ASKED_BY_FRACTION"


def empty_dir(kubelet_dir: str, pod_uid: str, volume: str) -> str:
    """Return where the kubelet keeps a pod's emptyDir."""
    return f"{kubelet_dir}/pods/{pod_uid}/volumes/kubernetes.io~empty-dir/{volume}"
