"""This module declares the node service's routes and their replies. Fields are only ever added."""

from msgspec import Struct

from mps_agent.model.events import Event
from mps_agent.model.status import GroupStatus

STATUS_ROUTE = "/v1/status"
EVENTS_ROUTE = "/v1/events"
LOG_ROUTE = "/v1/log"
KEY_PARAMETER = "key"


class NodeStatus(Struct, frozen=True):
    """This is the reply at `STATUS_ROUTE`."""

    groups: list[GroupStatus]
    service_version: str | None = None


class NodeEvents(Struct, frozen=True):
    """This is the reply at `EVENTS_ROUTE`, with a message for each unreadable history."""

    events: list[Event]
    problems: list[str] = []


class NodeLog(Struct, frozen=True):
    """This is the reply at `LOG_ROUTE`. A request with its `position` gets only later lines."""

    lines: list[str]
    position: str
