"""The failures that a person can act on, and tells shortages from bugs."""

import errno
from typing import Self

from mps_agent.model.codes import Code, Reason
from mps_agent.model.text import sentences


class AgentError(Exception):
    """Something failed. The command line prints it as one message, without a traceback."""

    exit_status = 1

    def __init__(self, cause: str, cure: str = "", code: Code | None = None) -> None:
        super().__init__(sentences(cause, cure))
        self.cause = cause
        self.cure = cure
        self.code = code

    @classmethod
    def of(cls, code: Code, *details: object, cure: str = "") -> Self:
        """Return the error whose words are in the table of reasons."""
        return cls(code.reason(*details).message, cure or code.cure_for(), code)

    def within(self, place: object) -> Self:
        """Return this error, with the place where it was found in front."""
        return type(self)(f"{place}: {self.cause}", self.cure, self.code)

    def reason(self, default: Code = Code.UNKNOWN) -> Reason:
        """Return this error as a group's reason, with `default` if it has no code of its own."""
        code = self.code or default
        return Reason(code, self.cause, "" if self.cure == code.cure_for() else self.cure)


class UsageError(AgentError):
    """The command line or the configuration is wrong."""

    exit_status = 2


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
