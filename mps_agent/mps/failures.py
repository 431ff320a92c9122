"""This module words why an MPS server could not start, from its log. It does no I/O."""

import re

# A pattern for the server's line, to what it means and what to do.
_CAUSES = {
    r"Failed to allocate shared memory region": (
        "it cannot allocate shared memory in /dev/shm. Free space there, or give the agent's "
        "container a larger /dev/shm that every uid can write to."
    ),
    r"Could not start the mps server: 2$|out of memory": (
        "CUDA reports that it is out of memory (error 2). Look at `nvidia-smi` for what fills the "
        "GPU, and raise a memory limit that is too small for a context."
    ),
    r"operation not supported": (
        "the operation is not supported, so this GPU or platform offers no MPS, as under most vGPU "
        "profiles and WSL. Use a whole or passed-through GPU."
    ),
    r"no CUDA-capable device is detected": (
        "no CUDA-capable device is detected. Check `nvidia-smi -L`, and that the agent may open "
        "the GPU's device files."
    ),
    r"busy or unavailable": (
        "the GPU is busy or unavailable. End the process that holds it in exclusive mode, or raise "
        "a thread percentage that is worth under two SMs."
    ),
}
_FAILURE = re.compile(
    r"Failed to start ?: (.+)|(Failed to allocate shared memory.*|Could not start the mps server.*)"
)


def cause_of(line: str) -> str | None:
    """Return the cause and the cure that a line gives, or None if it tells of no failure."""
    if not (match := _FAILURE.match(line)):
        return None
    known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, line))
    return next(known, f"{(match[1] or match[2]).rstrip('.')}. Check `nvidia-smi` and `dmesg`.")
