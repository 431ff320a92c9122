"""This module renders `ContainerEdits` as a spec of the Container Device Interface."""

from collections.abc import Mapping

from mps_agent.inject.edits import ContainerEdits

VERSION = "0.5.0"  # the first that lets a name begin with a digit


def cdi_spec(kind: str, devices: Mapping[str, ContainerEdits]) -> dict[str, object]:
    """Return a spec. Other vendors' CDI devices cannot be part of one, and are named beside it."""
    listed = [{"name": name, "containerEdits": _edits(edits)} for name, edits in devices.items()]
    return {"cdiVersion": VERSION, "kind": kind, "devices": listed}


def _edits(edits: ContainerEdits) -> dict[str, object]:
    mounts = [
        {
            "hostPath": mount.source,
            "containerPath": mount.destination,
            "options": ["bind", "nosuid", "ro" if mount.read_only else "rw"],
        }
        for mount in edits.mounts
    ]
    return {
        "env": [f"{name}={text}" for name, text in edits.env.items()],
        "mounts": mounts,
        "deviceNodes": [{"path": node, "permissions": "rw"} for node in edits.access.nodes],
    }
