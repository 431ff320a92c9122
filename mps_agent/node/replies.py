"""The node service's routes and their replies. Fields are only ever added."""

from msgspec import Struct

from mps_agent.model.events import Event
from mps_agent.model.status import GroupStatus

STATUS_ROUTE = "/v1/status"
EVENTS_ROUTE = "/v1/events"
LOG_ROUTE = "/v1/log"
# These two need no key. Every user may reach them through this Service of the chart's.
OWNERS_SERVICE = "mps-agent-shares"
OWN_ROUTE = "/v1/own"
OFFERS_ROUTE = "/v1/offers"
MAX_OWN_PODS = 50  # in one request


class NodeGroups(Struct, frozen=True):
    """The reply at `STATUS_ROUTE`."""

    groups: list[GroupStatus]
    service_version: str | None = None


class NodeEvents(Struct, frozen=True):
    """The reply at `EVENTS_ROUTE`, with a message for each unreadable history."""

    events: list[Event]
    problems: list[str] = []


class NodeLog(Struct, frozen=True):
    """The reply at `LOG_ROUTE`. A request with its `position` gets only later lines."""

    lines: list[str]
    position: str


class OwnGroups(Struct, frozen=True):
    """The reply at `OWN_ROUTE`: the groups of some pods, without anybody else's."""

    groups: list[GroupStatus]
    silent_nodes: list[str] = []


class Offer(Struct, frozen=True, order=True):
    """One kind of GPU, and how to ask for a share of it."""

    model: str
    memory_mib: int  # the most that one share can have
    ask_by: str


class Offers(Struct, frozen=True):
    """The reply at `OFFERS_ROUTE`."""

    offers: list[Offer]
    silent_nodes: int = 0
