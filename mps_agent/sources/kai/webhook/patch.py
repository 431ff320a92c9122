"""Edits a pod, and makes the JSON patch that results.

Each edit states how things must end up, and changes nothing that is so already. That makes the
webhook idempotent, which matters because the API server calls it again after other webhooks.
Values are spelt with the API server's defaults filled in, for the same reason.
"""

import posixpath
from typing import Any

import jsonpatch
import msgspec

from mps_agent.k8s.pod import Pod, drop_nulls
from mps_agent.sources.kai import names

Json = dict[str, Any]


def value(name: str, text: str) -> Json:
    return {"name": name, "value": text}


def from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def from_annotation(name: str, key: str) -> Json:
    return from_field(name, f"metadata.annotations['{key}']")


def is_within(path: str, directory: str) -> bool:
    return f"{posixpath.normpath('/' + path.lstrip('/'))}/".startswith(f"{directory}/")


class PodPatch:
    """A patch keeps a pod as it came and as it is edited, and yields the difference."""

    def __init__(self, document: Json, pod: Pod | None = None) -> None:
        """Take a pod's document, and the `Pod` in it if that has been read already."""
        self._original = document if pod else drop_nulls(document)
        self._document: Json = msgspec.to_builtins(document)  # a deep copy
        self.pod = pod or msgspec.convert(document, Pod)  # as it came
        self.warnings: list[str] = []

    @property
    def spec(self) -> Json:
        spec: Json = self._document.setdefault("spec", {})
        return spec

    def containers(self) -> list[Json]:
        return [*self.spec.get("containers", []), *self.spec.get("initContainers", [])]

    def container(self, name: str) -> Json:
        return next(each for each in self.containers() if each.get("name", "") == name)

    def label(self, key: str, text: str) -> None:
        self._document.setdefault("metadata", {}).setdefault("labels", {})[key] = text

    def annotate(self, key: str, text: str | None) -> None:
        metadata = self._document.setdefault("metadata", {})
        if text is None:
            metadata.get("annotations", {}).pop(key, None)
        else:
            metadata.setdefault("annotations", {})[key] = text

    def put(self, parent: Json, key: str, item: Json, what: str | None = None) -> None:
        """Make `item` the only one of its name. With `what`, warn if that displaces another."""
        items = parent.setdefault(key, [])
        same_name = [each for each in items if each.get("name") == item["name"]]
        if same_name == [item]:
            return
        if same_name and what:
            self.warnings.append(f"mps-agent replaced the pod's own {what} {item['name']}")
        others = [each for each in items if each.get("name") != item["name"]]
        # Variables go first, so that the pod's own can refer to them.
        parent[key] = [item, *others] if key == "env" else [*others, item]

    def drop(self, parent: Json, key: str, name: str) -> None:
        """Leave no item of this name."""
        if any(each.get("name") == name for each in parent.get(key, [])):
            parent[key] = [each for each in parent[key] if each.get("name") != name]

    def mount(self, container: Json, mounts: list[Json]) -> None:
        """Make these the container's only mounts of our volume, and alone at their paths."""
        kept = []
        missing = list(mounts)
        for found in container.get("volumeMounts", []):
            path = found.get("mountPath", "")
            in_the_way = any(is_within(path, mount["mountPath"]) for mount in mounts)
            if found in missing:
                missing.remove(found)
                kept.append(found)
            elif in_the_way or found.get("name") == names.VOLUME:
                self.warnings.append(f"mps-agent removed the pod's own mount at {path}")
            else:
                kept.append(found)
        kept += missing
        if kept != container.get("volumeMounts", []):
            container["volumeMounts"] = kept

    def operations(self) -> list[Json]:
        return list(
            jsonpatch.make_patch(_whole_lists(self._original), _whole_lists(self._document))
        )


def _whole_lists(part: Any) -> Any:
    """Have lists replaced whole. Item by item, one new first variable would move all the others."""
    if isinstance(part, dict):
        return {key: _whole_lists(item) for key, item in part.items()}
    return tuple(part) if isinstance(part, list) else part
