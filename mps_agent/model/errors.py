"""These are the failures that a person can act on. Each names its cause and its cure."""

from mps_agent.model.reasons import Code, Reason


class AgentError(Exception):
    """Something failed. The command line prints it as one message, without a traceback."""

    exit_status = 1

    def __init__(self, message: str, code: Code | None = None) -> None:
        super().__init__(message)
        self.code = code

    def reason(self, default: Code = Code.UNKNOWN) -> Reason:
        """Return this error as a group's reason, with `default` if it has no code of its own."""
        return Reason(self.code or default, str(self))


class UsageError(AgentError):
    """The command line or the configuration is wrong."""

    exit_status = 2
