"""Labels and annotations: KAI's, and our public ones."""

GROUP_LABEL = "runai-gpu-group"
GPU_UUID = "run.ai/reserve_for_gpu_index"

STATE = "mps-agent.io/state"
REASON = "mps-agent.io/reason"
GPU_MEMORY = "mps-agent.io/gpu-memory-mib"
VERSION = "mps-agent.io/version"
SIMULATED = "mps-agent.io/simulated"
