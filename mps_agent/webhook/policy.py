"""What the chart tells the webhook."""

from msgspec import Struct

from mps_agent.k8s import names


class Policy(Struct, frozen=True, kw_only=True):
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    root: str = "/run/mps-agent"
    node_selector: dict[str, str] = {}
    # KAI's own settings
    kai_namespace: str = names.KAI_NAMESPACE
    kai_account: str = names.KAI_NAMESPACE
    kai_app: str = names.KAI_NAMESPACE
    group_label: str = names.GROUP_LABEL
    # Tenants
    thread_limit: bool = True
    shared_shm: bool = False
    hami: bool = False
    # Reservations
    grace_period: int = 300
    priority_class: str | None = None
    resource_limits: tuple[tuple[str, str], ...] = (("cpu", "2"), ("memory", "2Gi"))
    reservation_env: dict[str, str] = {}
    extra_capabilities: tuple[str, ...] = ()
    mount_cgroups: bool = False
    selinux_label: str | None = None
