"""This module makes KAI's reservation pod run the agent. It does no I/O."""

from kubernetes.utils import parse_quantity

from mps_agent.inject.edits import Mount
from mps_agent.k8s.pod import Pod
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai import names
from mps_agent.sources.kai.webhook.patch import Json, PodPatch, from_annotation, from_field, value
from mps_agent.sources.kai.webhook.tenant import group_mount

# tests/sources/kai/test_capabilities.py shows what fails without each.
CAPABILITIES = (
    "SETUID",  # the daemon starts each server as its client's user
    "KILL",  # and the agent ends those servers
    "DAC_OVERRIDE",  # and removes what tenants left in the shared /dev/shm
)

LIVE_SETTINGS = "/etc/mps-agent-live"


def is_reservation(pod: Pod, settings: WebhookSettings) -> bool:
    labels = pod.metadata.labels
    return (
        pod.metadata.namespace == settings.kai_namespace
        and pod.spec.service_account_name == settings.kai_account
        and labels.get("app") == settings.kai_app
        and bool(labels.get(settings.group_label) and pod.spec.containers)
    )


def host_mps(patch: PodPatch, settings: WebhookSettings) -> None:
    spec = patch.spec
    container = patch.spec["containers"][0]
    patch.add_image_and_volume(container, "reserve", settings)
    patch.label(names.RESERVATION_LABEL, "true")
    _add_metadata(patch, settings)
    for variable in _variables(settings):
        patch.put(container, "env", variable)
    # shm/ is always there, since any one tenant may ask for it.
    root = {"name": names.VOLUME, "mountPath": str(settings.root.absolute())}
    mounts = [root, group_mount(Mount("shm", SHM_MOUNT, read_only=False))]
    if settings.mount_cgroups:  # at the path that the driver expects
        name = f"{names.VOLUME}-cgroups"
        path = "/sys/fs/cgroup"
        patch.put(spec, "volumes", {"name": name, "hostPath": {"path": path, "type": "Directory"}})
        mounts.append({"name": name, "mountPath": path})
    if settings.live_config_map:
        name = f"{names.VOLUME}-settings"
        source = {"name": settings.live_config_map, "optional": True, "defaultMode": 0o644}
        patch.put(spec, "volumes", {"name": name, "configMap": source})
        mounts.append({"name": name, "mountPath": LIVE_SETTINGS, "readOnly": True})
        patch.put(container, "env", value("MPS_AGENT_LIVE_SETTINGS", f"{LIVE_SETTINGS}/live.json"))
    patch.mount(container, mounts)
    # A container restart would kill every client, and the keeper replaces a hung agent itself.
    for probe in ("livenessProbe", "startupProbe"):
        container.pop(probe, None)
    _make_room(container.setdefault("resources", {}), settings)
    _run_as_root(spec, container, settings)

    spec["terminationGracePeriodSeconds"] = settings.grace_period
    if settings.priority_class and spec.get("priorityClassName") != settings.priority_class:
        spec["priorityClassName"] = settings.priority_class
        for derived in ("priority", "preemptionPolicy"):  # the API server fills them in again
            spec.pop(derived, None)


def _add_metadata(patch: PodPatch, settings: WebhookSettings) -> None:
    """Add the configured labels and annotations. KAI's own stay, since it finds the pod by them."""
    metadata = patch.pod.metadata
    for key, text in settings.reservation_labels.items():
        patch.label(key, metadata.labels.get(key, text))
    for key, text in settings.reservation_annotations.items():
        patch.annotate(key, metadata.annotations.get(key, text))


def _variables(settings: WebhookSettings) -> list[Json]:
    literal = {
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        "MPS_AGENT_ROOT": str(settings.root.absolute()),
        "MPS_AGENT_GROUP_LABEL": settings.group_label,
        **({"MPS_AGENT_SELINUX_LABEL": settings.selinux_label} if settings.selinux_label else {}),
        **settings.reservation_env,
    }
    return [
        *(value(name, text) for name, text in literal.items()),
        # Enough to start the daemon while the API server is away.
        from_field("POD_UID", "metadata.uid"),
        from_field("NODE_NAME", "spec.nodeName"),
        from_field(names.GROUP_VARIABLE, f"metadata.labels['{settings.group_label}']"),
        from_annotation(names.RESERVED_GPU_VARIABLE, names.GPU_UUID),
    ]


def _make_room(resources: Json, settings: WebhookSettings) -> None:
    limits = resources.setdefault("limits", {})
    requests = resources.setdefault("requests", {})
    requests.update(settings.reservation_requests)
    for name, wanted in (
        ("cpu", settings.reservation_cpu),
        ("memory", settings.reservation_memory),
    ):
        # A missing request would default to the new limit. KAI leaves no room for any, so on a full
        # node even 1m would fail the reservation, or have another pod killed.
        requests.setdefault(name, "0")
        limits[name] = max(limits.get(name, wanted), wanted, requests[name], key=parse_quantity)


def _run_as_root(spec: Json, container: Json, settings: WebhookSettings) -> None:
    spec["hostPID"] = True  # the daemon and NVML name clients by their host pids
    for conflicting in ("shareProcessNamespace", "hostUsers"):
        spec.pop(conflicting, None)
    root = {"runAsUser": 0, "runAsGroup": 0, "runAsNonRoot": False}
    spec.setdefault("securityContext", {}).update(root)
    security = container.setdefault("securityContext", {})
    security.update(
        root,
        privileged=False,
        allowPrivilegeEscalation=False,
        capabilities={"drop": ["ALL"], "add": [*CAPABILITIES, *settings.capabilities]},
    )
    if settings.selinux_label:
        security["seLinuxOptions"] = {"type": "spc_t"}  # may write to, and label, a hostPath
