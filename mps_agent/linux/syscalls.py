"""Makes the system calls that not every Python has a function for.

Builds that are made for old systems, such as conda's, leave them out whatever kernel they run on.
"""

import ctypes
import os

P_PIDFD = 3  # for `os.waitid`
_PIDFD_SEND_SIGNAL = 424  # these two numbers are the same on x86-64 and arm64
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def memfd_create(name: str) -> int:
    return call("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def _syscall(*arguments: int) -> int:
    return call("syscall", *map(ctypes.c_long, arguments))


def call(function: str, *arguments: object) -> int:
    """Call a function of libc, and raise OSError if it fails."""
    result: int = getattr(_libc, function)(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
