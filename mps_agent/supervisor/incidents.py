"""Says which events follow from what a group has observed. It does no I/O."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from mps_agent.model.codes import Code
from mps_agent.model.events import RESTARTS, Event, violation_code
from mps_agent.model.gpu import Setup
from mps_agent.model.status import GroupStatus, State, Violation
from mps_agent.model.text import count, listing, sentences
from mps_agent.mps.connections import Loss
from mps_agent.mps.log import ClientHit, ClientRefused, GpuFault, Note, ServerFailed
from mps_agent.supervisor.health import Health

# These reasons get no event of their own. Most are a step of a daemon's replacement, which has one.
_RECORDED_AT_THE_SOURCE = (
    *RESTARTS,
    Code.DAEMON_NOT_ANSWERING,
    Code.DAEMON_NOT_LISTENING,
    Code.GPU_FAULT,
    Code.MEMORY_BORROWED,  # that is what burst is for
)


def of_servers(notes: Sequence[Note], before: Health, after: Health) -> Iterator[Event]:
    """Yield the servers' failures and faults, also those that were over before a probe came."""
    known = {before.failure} if before.failure else set()
    for note in notes:
        if isinstance(note, ServerFailed) and note not in known:
            known.add(note)
            yield Event.of(Code.SERVER_FAILED, sentences(note.reason.message, note.cure))
    if after.failure and after.failure not in known:  # the probes have shown it, and not the log
        yield Event.of(
            Code.SERVER_FAILED, sentences(after.failure.reason.message, after.failure.cure)
        )
    for text in dict.fromkeys(note.text for note in notes if isinstance(note, ClientRefused)):
        cure = "Its CUDA calls fail. Run fewer processes on this GPU."
        message = sentences(f"the server refused a client: {text}", cure)
        yield Event.of(Code.CLIENT_REFUSED, message)
    logged = any(isinstance(note, GpuFault) for note in notes)
    if (logged or after.fault) and not before.fault:
        yield _fault(notes, before, after)


def _fault(notes: Sequence[Note], before: Health, after: Health) -> Event:
    culprits = sorted({note.pid for note in notes if isinstance(note, GpuFault) and note.pid})
    hit = {note.pid for note in notes if isinstance(note, ClientHit)} | after.faulted_clients
    hit = hit or {pid for server in before.servers for pid in server.clients}
    victims = sorted(hit.difference(culprits))
    message = "a fatal GPU error"
    if culprits:
        message = f"pid {listing(culprits)} caused {message}"
    message += f"{', which also' if culprits else ''} hit " if victims else ""
    message += f"pid {listing(victims, 60)}" if victims else ""
    if not culprits and not victims:
        message = f"the server had {message}"
    cure = "Their GPU work is lost, and the GPU takes no new client until they have exited."
    return Event.of(Code.GPU_FAULT, f"{message}. {cure}", [*culprits, *victims])


def of_loss(loss: Loss) -> Event:
    message = f"MPS server {loss.server} has ended"
    if not loss.clients:
        return Event.of(Code.SERVER_LOST, f"{message}; it had no clients")
    clients = f"{count(len(loss.clients), 'client')} (pid {listing(loss.clients, 60)})"
    message += f", and with it the GPU work of {clients}"
    return Event.of(Code.SERVER_LOST, message, loss.clients)


def of_change(before: Setup, after: Setup) -> Iterator[Event]:
    """Yield what a reload, or a new agent's configuration, has changed."""
    if before.limits != after.limits:
        message = f"the configured limits changed from {before.limits} to {after.limits}"
        yield Event.of(Code.LIMITS_CHANGED, message)
    old, new = asdict(before.settings), asdict(after.settings)
    if changes := [f"{key} from {old[key]} to {new[key]}" for key in new if old[key] != new[key]]:
        message = f"the configuration changed {listing(changes).lower()}"
        yield Event.of(Code.SETTINGS_CHANGED, message)


def of_violation(violation: Violation) -> Event:
    pods = [f"{violation.namespace}/{violation.pod}"] if violation.pod else []
    is_harmful = violation.harm_rank is not None
    code = Code.TAKES_BOOKED_MEMORY if is_harmful else violation_code(violation.kind)
    return Event.of(code, str(violation), violation.pids, pods)


def trouble_code(status: GroupStatus, health: Health) -> str | None:
    """Return the code of a group's trouble, unless that has an event from another place."""
    code = status.reason_code
    is_recorded = code == Code.SERVER_FAILED and health.failure
    troubled = status.state in (State.DOWN, State.DEGRADED)
    return code if troubled and code not in _RECORDED_AT_THE_SOURCE and not is_recorded else None


def was_interrupted(last: GroupStatus) -> bool:
    """Say whether the agent that wrote this status ended before it had ended its group."""
    return last.state is not State.STOPPING or last.reason_code == Code.WAITING_FOR_CLIENTS
