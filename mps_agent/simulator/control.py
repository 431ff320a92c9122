"""Plays `nvidia-cuda-mps-control`: the front end, or with `-f` the daemon."""

import os
import socket
import sys

MULTI_USER = "-multiuser-server"


def front_end(pipe: str) -> int:
    connection = socket.socket(socket.AF_UNIX)
    if all(connection.connect_ex(f"{pipe}/{name}") for name in ("control_privileged", "control")):
        print("Cannot find MPS control daemon process", file=sys.stderr)
        return 1
    try:
        connection.sendall(b"ui\n")
        replies = connection.makefile("rb")
        for line in sys.stdin.buffer:
            connection.sendall(line.rstrip(b"\n") + b"\n")
            while (reply := replies.readline()) not in (b"\0\n", b""):
                sys.stdout.buffer.write(reply)
    except OSError:
        pass  # turned away, which the real one also keeps quiet about as often as not
    return 0


def main() -> int:
    pipe = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    flags = set(sys.argv[1:])
    if "-f" not in flags or flags - {"-f", MULTI_USER}:
        return front_end(pipe)
    sys.path.insert(0, os.path.dirname(__file__))
    return int(__import__("daemon").serve(pipe, MULTI_USER in flags))


if __name__ == "__main__":
    sys.exit(main())
