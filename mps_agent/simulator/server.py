"""This script plays `nvidia-cuda-mps-server`: it holds its clients' connections.

Like the real one it is a process of its own, in its daemon's session, and outlives that daemon.
"""

import os
import socket


def main() -> None:
    pipe = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as daemon:
        listener.bind(f"\0simulated-mps-server-{os.getpid()}")
        listener.listen(128)
        daemon.connect(f"{pipe}/control_privileged")
        daemon.sendall(f"server {os.getpid()}\n".encode())
        while True:
            client, _ = listener.accept()
            client.detach()  # stays open until this process ends, which is how clients notice


if __name__ == "__main__":
    main()
