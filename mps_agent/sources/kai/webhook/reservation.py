"""Makes KAI's reservation pod run the agent. It does no I/O."""

from mps_agent.k8s.pod import Pod
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai import names
from mps_agent.sources.kai.webhook.patch import Json, PodPatch, from_annotation, from_field, value

# tests/sources/kai/test_capabilities.py shows what fails without each.
CAPABILITIES = (
    "SETUID",  # the daemon starts each server as its client's user
    "KILL",  # and the agent ends those servers
    "DAC_OVERRIDE",  # and removes what tenants left in the shared /dev/shm
)

LIVE_SETTINGS = "/etc/mps-agent-live"
PRIORITY_CLASS = "system-node-critical"  # the kubelet never evicts it, and the OOM killer last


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
    container.update(
        image=settings.image, imagePullPolicy=settings.pull_policy, command=["mps-agent", "reserve"]
    )
    container.pop("args", None)
    for secret in settings.pull_secrets:
        patch.put(spec, "imagePullSecrets", {"name": secret})
    patch.label(names.RESERVATION_LABEL, "true")
    _add_metadata(patch, settings)
    for variable in _variables(settings):
        patch.put(container, "env", variable)
    root = {"path": str(settings.root.absolute()), "type": "DirectoryOrCreate"}
    patch.put(spec, "volumes", {"name": names.VOLUME, "hostPath": root}, "volume")
    # The kubelet mounts a tmpfs of this size. It is always there, since any tenant may ask for it.
    shm = {"medium": "Memory", "sizeLimit": settings.shared_shm_size}
    patch.put(spec, "volumes", {"name": names.SHM_VOLUME, "emptyDir": shm})
    mounts: list[Json] = [
        {"name": names.VOLUME, "mountPath": root["path"]},
        {"name": names.SHM_VOLUME, "mountPath": SHM_MOUNT},
    ]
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
        patch.put(
            container, "env", value("MPS_AGENT_LIVE_SETTINGS", f"{LIVE_SETTINGS}/settings.json")
        )
    patch.mount(container, mounts)
    # A container restart would kill every client, and the keeper replaces a hung agent itself.
    for probe in ("livenessProbe", "startupProbe"):
        container.pop(probe, None)
    # KAI's limits are for its own idle program. Running out would end all of the GPU's clients.
    for resource in ("cpu", "memory"):
        container.get("resources", {}).get("limits", {}).pop(resource, None)
    _run_as_root(spec, container, settings)

    spec["terminationGracePeriodSeconds"] = settings.grace_period
    if spec.get("priorityClassName") != PRIORITY_CLASS:
        spec["priorityClassName"] = PRIORITY_CLASS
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
    # `put` reverses the order, so POD_UID comes before this reference to it.
    shm = names.empty_dir(str(settings.kubelet_dir), "$(POD_UID)", names.SHM_VOLUME)
    literal = {
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        "MPS_AGENT_ROOT": str(settings.root.absolute()),
        "MPS_AGENT_GROUP_LABEL": settings.group_label,
        "MPS_AGENT_SHM_VOLUME": shm,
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
