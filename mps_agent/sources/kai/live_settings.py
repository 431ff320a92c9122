"""This module brings the settings that only steer the agent to a running reservation.

The chart keeps them in a ConfigMap, which the kubelet keeps current in the reservation's container.
Settings that size shares or need a capability are not among them.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent.model.errors import UsageError
from mps_agent.model.events import EventCode
from mps_agent.model.settings import ReserveSettings
from mps_agent.model.text import listing
from mps_agent.supervisor.group import Group

LIVE = ("on_violation", "violation_grace", "wedge_recovery")
LOOK_INTERVAL = 2.0


def update(settings: ReserveSettings, path: Path) -> dict[str, object]:
    """Apply the file to the settings, all or nothing, and return the values that it has replaced.

    Without the file, as after an uninstall, the last values stay. A newer chart may add keys.
    """
    try:
        texts = msgspec.json.decode(path.read_bytes(), type=dict[str, str])
        declared = settings.declared()
        given = {name: declared[name].parse(texts[name]) for name in LIVE if name in texts}
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"keeping the last settings, since {path} is wrong: {error}") from None
    before = {name: getattr(settings, name) for name in given}
    vars(settings).update(given)
    return {name: old for name, old in before.items() if old != given[name]}


async def follow(settings: ReserveSettings, path: Path, group: Group) -> None:
    """Apply the file to a running group. Its other parts read the settings as they go."""
    if not (before := update(settings, path)):
        return
    group.update(replace(group.desired, settings=settings.of_group()))
    before.pop("wedge_recovery", None)  # the group records a change of its own settings
    if changes := [
        f"{name} from {old} to {getattr(settings, name)}" for name, old in before.items()
    ]:
        message = f"the configuration changed {listing(changes).lower()}"
        group.events.record(EventCode.SETTINGS_CHANGED, message)
