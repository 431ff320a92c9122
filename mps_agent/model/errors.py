"""Failures that a person can act on. Each message names the cause and the cure."""


class AgentError(Exception):
    """Something failed. Printed as one message, without a traceback."""

    exit_status = 1


class UsageError(AgentError):
    """The command line or the configuration is wrong."""

    exit_status = 2
