# A container with a share of a GPU. `exec` waits for the group, and gives Compose the variables:
#   mps-agent exec gpu0 --wait 120 --share 1/4 -- docker compose -f examples/compose.yaml up
# Use no restart policy, since Docker would not wait for a daemon. Restart that command instead.
services:
  model:
    image: ubuntu:24.04
    command: [sh, -c, "env | grep -E '^(CUDA_MPS|GPU_SHARE)_' | sort"]
    ipc: host # only for drivers before 580
    environment:
      CUDA_MPS_PIPE_DIRECTORY: /tmp/nvidia-mps
      CUDA_MPS_PINNED_DEVICE_MEM_LIMIT:
      CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:
      GPU_SHARE_MIB:
      GPU_SHARE_FRACTION:
      MPS_AGENT_BOOKING:
    volumes:
      - "${CUDA_MPS_PIPE_DIRECTORY:?start this through mps-agent exec}:/tmp/nvidia-mps:ro"
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${NVIDIA_VISIBLE_DEVICES}"]}
