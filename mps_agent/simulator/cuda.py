"""Plays `mps/cuda.py` as far as the canary uses it, on a T4 that honours limits."""

import os
import select
import socket
import sys

SMS = 40
OUT_OF_MEMORY = 2


def join(daemon: socket.socket, uid: int) -> int:
    """Become a client, and return CUDA's result. Like the real one, it ends with its agent."""
    daemon.connect(f"{os.environ['CUDA_MPS_PIPE_DIRECTORY']}/control")
    daemon.sendall(f"client {os.getpid()} {uid}\n".encode())
    watch = select.poll()
    watch.register(daemon, select.POLLIN)
    watch.register(sys.stdin, select.POLLHUP)
    if sys.stdin.fileno() in dict(watch.poll()):
        sys.exit(1)
    return int((daemon.recv(64) or b"805").split()[0])


def main() -> None:
    limit = int(os.getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=15360M")[2:-1])
    threads = int(os.getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100"))
    uid = os.getuid()
    with socket.socket(socket.AF_UNIX) as daemon:
        for line in sys.stdin:
            result, value = 0, 0
            match line.split():
                case ["become", number]:
                    uid = int(number)
                case ["start"]:
                    result, value = join(daemon, uid), SMS * threads // 100
                case ["free"]:
                    value = limit
                case ["allocate", mib]:
                    result = OUT_OF_MEMORY if int(mib) > limit else 0
                case ["exit"]:
                    return
            print(result, value, flush=True)


if __name__ == "__main__":
    main()
