"""This module tells a shortage of resources, which passes, from a bug or a missing thing."""

import errno

_SHORTAGES = frozenset(
    (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
)


def is_shortage(error: BaseException) -> bool:
    """Say whether descriptors, pids, threads, memory, disk space or inodes ran out."""
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    return isinstance(error, MemoryError)


def raise_if_shortage(error: OSError) -> None:
    """Keep a caller from taking a file that could not be opened for one that is not there."""
    if is_shortage(error):
        raise error
