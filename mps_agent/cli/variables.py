"""This module reads a switch's variables, and finds the variables that mean nothing."""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from mps_agent.model import settings
from mps_agent.model.errors import UsageError

PREFIX = "MPS_AGENT_"
# The keeper, `exec`, the webhook and the chart set these, and no option reads them.
_INTERNAL = (
    "ASKED_BY_FRACTION",
    "BOOKING",
    "SLURM_SHARE",
    "DAEMON_LINK",
    "LAST_END",
    "RESERVED_GPU",
    "SETTINGS_CHECKSUM",
)
_TRUE, _FALSE = ("true", "1", "yes", "on", "t", "y"), ("false", "0", "no", "off", "f", "n")


def read_switch(name: str) -> bool | None:
    """Read a switch that is on by default, from its own variable or from its opposite."""
    own, opposite = PREFIX + name.upper(), f"{PREFIX}NO_{name.upper()}"
    on, off = _read_truth(own), _read_truth(opposite)
    if on is not None and on == off:
        raise UsageError(
            f"{own}={os.environ[own]} contradicts {opposite}={os.environ[opposite]}",
            f"Set only {own}.",
        )
    return on if off is None else not off


def _read_truth(variable: str) -> bool | None:
    if not (word := os.getenv(variable, "").strip().lower()):
        return None
    if word not in _TRUE + _FALSE:
        raise UsageError(f"{variable} is {word!r}", "Write true or false.")
    return word in _TRUE


def meaningless(of_commands: Callable[[], Iterable[str]]) -> Iterator[str]:
    """Yield a warning for each variable that no command reads.

    `of_commands` has to import every command, so it is called only if no setting explains one.
    """
    ours = (name for name in os.environ if name.startswith(PREFIX) and not _is_service_link(name))
    if not (given := {name.removeprefix(PREFIX) for name in ours}):
        return
    known = {*_INTERNAL, *(name.upper() for name in _of_settings())}
    if given - known:
        import difflib

        known |= {name.removeprefix(PREFIX) for name in of_commands()}
        for name in sorted(given - known):
            close = difflib.get_close_matches(name.upper(), known - {*_INTERNAL}, 1)
            hint = f" Did you mean {PREFIX}{close[0]}?" if close else ""
            yield f"no command reads {PREFIX}{name}, so it has no effect.{hint}"


def _of_settings() -> Iterator[str]:
    classes = (each for each in vars(settings).values() if isinstance(each, type))
    for name, setting in (item for each in classes for item in vars(each).items()):
        if isinstance(setting, settings.Setting):
            yield setting.repeatable or name
            if setting.default is True:
                yield f"no_{name}"


def _is_service_link(name: str) -> bool:
    """Say whether the kubelet has set this for a Service whose name begins with mps-agent."""
    is_port = name.endswith("_PORT") and "://" in os.environ[name]
    return is_port or bool(re.search(r"_SERVICE_(HOST|PORT)|_PORT_[0-9]+_", name))
