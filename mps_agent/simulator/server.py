"""Plays `nvidia-cuda-mps-server`, whose clients fail when it ends.

Like the real one it is a process of its own, in its daemon's session, and outlives that daemon.
"""

import os
import signal
import socket


def main() -> None:
    pipe = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(f"{pipe}/control_privileged")
        daemon.sendall(f"server {os.getpid()}\n".encode())
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
