"""Asks a host's agent to hand over, and waits for the outcome in its events."""

import contextlib
import os
import signal
from datetime import UTC, datetime
from pathlib import Path

from mps_agent.linux import syscalls
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.events import Event
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GroupStatus, State
from mps_agent.rundir.admin import agent_pid
from mps_agent.rundir.history import read_events
from mps_agent.rundir.status import groups_under, read_all, read_status
from mps_agent.tools.polling import NotYet, poll

DEADLINE = 300.0  # the new agent looks at every GPU twice


def hand_over(root: Path) -> list[GroupStatus]:
    """Replace each `run` agent under the root, and return its groups once they are supervised."""
    by_agent: dict[int, list[GroupPaths]] = {}
    for paths in groups_under(root):
        status = read_status(paths)
        if status.source == "run" and status.state is not State.UNSUPERVISED:
            by_agent.setdefault(agent_pid(paths), []).append(paths)
    if not by_agent:
        raise AgentError(f"no `mps-agent run` supervises {root}", "Start one, or check --root.")
    return [status for pid, groups in by_agent.items() for status in _replace(pid, groups[0])]


def _replace(pid: int, one_group: GroupPaths) -> list[GroupStatus]:
    """Hand one agent over. Its groups are known by its pid, since the next may rename them."""
    root = one_group.root
    own_pid = read_status(one_group).agent_pid  # in its own PID namespace
    began = datetime.now(UTC)  # an earlier attempt's events may still be on their way to disk

    def outcome() -> list[GroupStatus]:
        groups = [each for each in read_all(root) if each.agent_pid == own_pid]
        events = read_events(GroupPaths(root, each.name) for each in groups)[0]
        news = [event for event in events if event.time >= began]
        if failure := _first(news, Code.HAND_OVER_FAILED):
            raise AgentError(failure.message)
        # A group that is being renamed or dropped passes through `stopping`.
        passing = any(each.state in (State.STARTING, State.STOPPING) for each in groups)
        taken = any(each.state is not State.UNSUPERVISED for each in groups)
        if _first(news, Code.AGENT_RESTARTED) and taken and not passing:
            return groups
        if not os.path.exists(f"/proc/{pid}"):
            raise AgentError("the new agent has exited; its daemons run on", "Read its log.")
        raise NotYet(f"no new agent has reported in {DEADLINE:.0f} s", "Read the agent's log.")

    _send_signal(pid, one_group)
    return poll(outcome, DEADLINE, pause=0.05)


def _send_signal(pid: int, paths: GroupPaths) -> None:
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
        pidfd = syscalls.pidfd_open(pid)
        stack.callback(os.close, pidfd)
        if agent_pid(paths) == pid:  # asked after opening, so the pidfd is the agent's
            syscalls.pidfd_send_signal(pidfd, signal.SIGUSR2)


def _first(events: list[Event], code: Code) -> Event | None:
    return next((event for event in events if event.code == code), None)
