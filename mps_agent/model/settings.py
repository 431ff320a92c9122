"""Every setting of the long-running commands, once.

A declaration is the flag, its `MPS_AGENT_*` variable, its help and default, and with `config`
also its key in the config file. A command takes all the settings of its class.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, overload

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model import enforcement, parsing
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu, GroupSettings, is_mig_uuid
from mps_agent.model.limits import LimitRequest, Limits, parse_memory, parse_percentage
from mps_agent.model.parsing import one_of, or_none, seconds, switch, whole_number
from mps_agent.model.paths import DEFAULT_ROOT, check_group_name

T = TypeVar("T")
KAI_NAMESPACE = "kai-resource-reservation"
KEY_PARAMETER = "key"  # in a query, it carries `port_key`
SERVER_MIB = 64  # an MPS server takes about half of this
_port = whole_number(1, 65535)


class Setting(Struct, Generic[T], frozen=True):
    """Declares one setting. On a `Settings` it reads as the given value or the default."""

    default: T
    parse: Callable[[Any], T]  # takes the text, or if `repeatable` a list of texts
    metavar: str  # empty for a switch
    help: str
    config: Literal["top", "table", "both"] | None = None  # where the config file may have it
    repeatable: str | None = None  # the flag's name, which is in the singular
    required: bool = False

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Self | T:
        return self if instance is None else self.default  # a given value hides this object


def text(default: str | None, metavar: str, help: str) -> Setting[Any]:
    return Setting(default, str, metavar, help)


def flag(help: str) -> Setting[bool]:
    return Setting(False, switch, "", help)


def repeated_pairs(flag: str, metavar: str, help: str) -> Setting[dict[str, str]]:
    return Setting({}, parsing.pairs, metavar, f"{help} Repeatable.", repeatable=flag)


class Settings:
    """A command's settings hold the parsed values that were given, as attributes."""

    root = Setting(DEFAULT_ROOT, Path, "DIR", "The directory that holds the groups.")

    def __init__(self, **given: object) -> None:
        vars(self).update(given)
        self.check()

    @classmethod
    def declared(cls) -> dict[str, Setting[Any]]:
        members = (item for base in cls.__mro__ for item in vars(base).items())
        return {name: member for name, member in members if isinstance(member, Setting)}

    def over(self, weaker: dict[str, object]) -> Self:
        """Return these settings, with `weaker` wherever they give no value."""
        return type(self)(**(weaker | vars(self)))

    def check(self) -> None:
        """Refuse values that contradict each other."""


class KaiSettings(Settings):
    """These names must match KAI's own configuration."""

    group_label = text("runai-gpu-group", "KEY", "The label by which KAI names a group.")
    kai_namespace = text(KAI_NAMESPACE, "NAME", "The namespace of KAI's reservation pods.")


class ClusterSettings(KaiSettings):
    """A command that also works from outside the nodes takes these settings."""

    cluster = flag("Work on the cluster's groups, through the API server.")
    kubeconfig = text(None, "FILE", "With --cluster: the kubeconfig to use, as for kubectl.")
    context = text(None, "NAME", "With --cluster: the kubeconfig's context to use.")
    agent_namespace = text(None, "NAME", "The chart's namespace. Default: found by its pods.")

    def check(self) -> None:
        if (self.kubeconfig or self.context) and not self.cluster:
            raise UsageError("--kubeconfig and --context choose a cluster", "Add --cluster.")


class ServiceSettings(Settings):
    """Every long-running command takes these settings."""

    log_format = Setting(
        "text", one_of("text", "json"), "text|json", "Write the log in this format.", "top"
    )
    address = Setting(None, str.strip, "IP", "Listen on this address only. Default: all.", "top")
    port_key = text(None, "KEY", "Name pods and users on the port only to callers with ?key=KEY.")


class AgentSettings(ServiceSettings):
    """Every command that supervises groups takes these settings."""

    memory_limit = Setting(
        None,
        or_none(parse_memory),
        "Q",
        "Limit each client's GPU memory, as in 2G, 512M, 25% or none.",
        "both",
    )
    thread_percentage = Setting(
        None,
        or_none(parse_percentage),
        "P",
        "Limit each client to this percentage of the GPU's threads, or none.",
        "both",
    )
    client_priority = Setting(
        "normal",
        parsing.priority,
        "normal|below-normal",
        "The priority of clients that set none themselves.",
        "both",
    )
    start_server = Setting(
        True, switch, "", "Start no MPS server until the first client comes.", "both"
    )
    multi_user = Setting(True, switch, "", "Serve one uid at a time, even on driver 555+.", "both")
    wedge_recovery = Setting(
        True,
        switch,
        "",
        "Run no canary, so that limits stay unproved and a wedged server is never replaced.",
        "both",
    )
    compute_mode = Setting(
        "keep",
        one_of("keep", "exclusive"),
        "keep|exclusive",
        "With `exclusive`, processes that skip MPS cannot use the GPU.",
        "both",
    )
    headroom: Setting[int | None] = Setting(
        None,
        parsing.headroom,
        "SIZE|auto|none",
        "Take this much off the GPU's memory before it is divided into shares. Default: auto.",
        "both",
    )
    gpu_memory: Setting[int | None] = Setting(
        None,
        parsing.size_or_auto,
        "SIZE|auto",
        "The size of a GPU that uses system memory. Default: all of that.",
        "both",
    )
    metrics_port = Setting(None, _port, "N", "Serve Prometheus metrics on this port.", "top")
    simulate = flag("Use a simulated GPU and MPS. Nothing real is limited.")

    def sized(self, gpu: Gpu) -> Gpu:
        """Return the GPU with the memory that shares are parts of."""
        total = gpu.memory_mib if gpu.has_own_memory else self.gpu_memory or gpu.memory_mib
        automatic = (gpu.reserved_mib or 0) + SERVER_MIB
        headroom = automatic if self.headroom is None else self.headroom
        if headroom >= total:
            raise UsageError(f"a headroom of {headroom} MiB leaves nothing of {total}", "Lower it.")
        physical = gpu.physical_mib or gpu.memory_mib
        return replace(
            gpu, memory_mib=total - headroom, physical_mib=physical, headroom_mib=headroom
        )

    def of_group(self) -> GroupSettings:
        return GroupSettings(
            self.client_priority,
            self.start_server,
            self.multi_user,
            self.compute_mode,
            self.wedge_recovery,
        )

    def limits_on(self, gpu: Gpu) -> Limits:
        return LimitRequest(self.memory_limit, self.thread_percentage).on(gpu.memory_mib)


class MachineSettings(AgentSettings):
    """A command that supervises all of a machine's GPUs takes these settings."""

    gpus: Setting[list[int | str]] = Setting(
        [],
        parsing.gpus,
        "INDEX|UUID",
        "Supervise only this GPU. Repeatable. Default: all.",
        "top",
        "gpu",
    )
    drain_timeout = Setting(
        0.0,
        seconds(),
        "SECONDS",
        "After SIGTERM, keep serving clients for this many seconds.",
        "top",
    )
    simulated_gpus = Setting(1, whole_number(1, 128), "N", "How many GPUs --simulate has.")
    mig = Setting(False, switch, "", "Give each MIG instance a group of its own.", "top")

    @property
    def uses_mig(self) -> bool:
        """Whether MIG instances get groups. Selecting one by its UUID asks for that too."""
        return self.mig or any(map(is_mig_uuid, self.gpus))

    def selects(self, *names: int | str | None) -> bool:
        """Say whether a GPU is wanted that has this UUID or number, or is on such a card."""
        return not self.gpus or any(name in self.gpus for name in names)


class RunSettings(MachineSettings):
    group = Setting(
        None,
        check_group_name,
        "NAME",
        "With a single GPU, give its group this name. Default: gpuN.",
        "table",
    )
    overbooking = Setting(
        1.0, parsing.factor, "F", "Let jobs book this multiple of a GPU's memory.", "both"
    )
    allowance: Setting[int | None] = Setting(
        None,
        or_none(parsing.size),
        "SIZE|none",
        "Let one user book this much memory, over all GPUs. Default: none, which is no limit.",
        "top",
    )
    config = Setting(
        None, Path, "FILE", "The config file. Default: /etc/mps-agent/config.toml, if it exists."
    )


class TenantSettings(AgentSettings):
    """A command whose groups have tenants takes these settings."""

    hold_down = Setting(
        10.0,
        seconds(),
        "SECONDS",
        "Keep the ceiling for this long after its largest tenant has left.",
    )
    thread_factor = Setting(
        1.0, parsing.factor, "F", "Give each tenant this multiple of its share of threads."
    )
    on_violation = Setting(
        enforcement.DEFAULT,
        enforcement.on_violation,
        "report|evict",
        "What to do with a pod that breaks a rule. For single kinds, write over_share=evict.",
    )
    violation_grace = Setting(
        60.0, seconds(), "SECONDS", "Evict a pod only once its violation has lasted this long."
    )
    driver_totals = flag("Have the driver (615+) cap each pod's total.")
    selinux_label = text(None, "LABEL", "Give this SELinux context to what containers mount.")


class ReserveSettings(TenantSettings):
    resync = Setting(
        1800, whole_number(1), "SECONDS", "Renew the watch on tenants at least this often."
    )
    group_label = KaiSettings.group_label
    live_settings = Setting(
        None, Path, "FILE", "Reread the settings for enforcement and wedge recovery from this file."
    )
    shm_volume = Setting(
        None, Path, "DIR", "Where the node has this pod's /dev/shm, which tenants may then share."
    )


class NodeAgentSettings(MachineSettings, TenantSettings):
    """A command that hands a node's GPUs to the kubelet takes these settings."""

    device_list_strategy = Setting(
        "auto",
        one_of("auto", "envvar", "cdi", "runtime-cdi", "volume-mounts", "device-nodes"),
        "NAME",
        "How a container gets its GPU: envvar, cdi, runtime-cdi, volume-mounts or device-nodes.",
    )
    cdi_kind = Setting(
        "nvidia.com/gpu", parsing.cdi_kind, "KIND", "The kind of the GPUs' CDI devices."
    )
    cdi_dirs: Setting[list[Path]] = Setting(
        [Path("/etc/cdi"), Path("/var/run/cdi")],
        lambda words: [Path(word) for word in words],
        "DIR",
        "Look for CDI specs here. Repeatable; `dra` writes its own to the last.",
        repeatable="cdi_dir",
    )
    driver_dir = Setting(
        Path("/home/kubernetes/bin/nvidia"),
        Path,
        "DIR",
        "The node's driver directory, which device-nodes mounts in containers.",
    )
    shared_shm = Setting(
        "auto",
        one_of("auto", "true", "false"),
        "auto|true|false",
        "Give tenants their MPS server's /dev/shm. With auto, only on drivers before 580.",
    )
    thread_limit = Setting(True, switch, "", "Limit tenants' memory, but not their threads.")
    daemon_set = text(
        None, "NAME", "When this pod is deleted, hand over to the next pod of this DaemonSet."
    )
    ready_file = Setting(None, Path, "FILE", "Create this file once the agent serves the node.")
    kubelet_dir = Setting(Path("/var/lib/kubelet"), Path, "DIR", "The kubelet's own directory.")


class PluginSettings(NodeAgentSettings):
    # MPS takes 48 clients.
    vgpu = Setting(
        None, whole_number(1, 48), "N", "Offer each GPU as this many slices. Default: 10."
    )
    vgpu_memory = flag("Offer chunks of memory, and not slices.")
    chunk = Setting(
        None,
        parse_memory,
        "SIZE",
        "The size of a unit of --vgpu-memory, from 128M up. Default: 1G.",
    )
    by_model = flag("Name the resource after each GPU's model.")
    resource_name = text(
        None, "NAME", "The resource's name. Default: mps-agent.io/vgpu or vgpu-memory."
    )
    placement = Setting(
        "pack", one_of("pack", "spread"), "pack|spread", "Fill one GPU first, or use the emptiest."
    )


class DraSettings(NodeAgentSettings):
    thread_limit_opt_out = flag("Let a pod ask for no thread limit.")


class NodeSettings(ServiceSettings):
    port = Setting(9450, _port, "N", "Serve metrics, status, events and logs on this port.")
    sweep_interval = Setting(10.0, seconds(0.1), "SECONDS", "How often to look for dead groups.")
    csi = flag("Serve KAI's pods: be their CSI driver, close GPUs, and clear dead groups.")
    on_violation = TenantSettings.on_violation
    kubelet_dir = NodeAgentSettings.kubelet_dir
    group_label = KaiSettings.group_label
    kai_namespace = KaiSettings.kai_namespace


class WebhookSettings(ServiceSettings, KaiSettings):
    tls_cert = Setting(
        Path(),
        Path,
        "FILE",
        "The TLS certificate, which is reloaded when it changes.",
        required=True,
    )
    tls_key = Setting(Path(), Path, "FILE", "The certificate's key.", required=True)
    image = Setting("", str, "REF", "The image that reservations run.", required=True)
    port = Setting(8443, _port, "N", "Take reviews on this HTTPS port.")
    metrics_port = AgentSettings.metrics_port
    pull_policy = text("IfNotPresent", "POLICY", "The pull policy of --image.")
    pull_secrets: Setting[list[str]] = Setting(
        [], list, "NAME", "A pull secret for the image. Repeatable.", repeatable="pull_secret"
    )
    node_selector = repeated_pairs(
        "node_selector", "KEY=VALUE", "Confine MPS to nodes with this label."
    )
    thread_limit = NodeAgentSettings.thread_limit
    thread_limit_opt_out = DraSettings.thread_limit_opt_out
    thread_factor = TenantSettings.thread_factor
    shared_shm = NodeAgentSettings.shared_shm
    shared_shm_size = text("8Gi", "SIZE", "The size of each reservation's /dev/shm.")
    kubelet_dir = NodeAgentSettings.kubelet_dir
    hami = flag("Give sharing pods without MPS their HAMi-core limit.")
    grace_period = Setting(
        300,
        whole_number(0),
        "SECONDS",
        "After its deletion, a reservation keeps serving clients for this long.",
    )
    reservation_labels = repeated_pairs(
        "reservation_label", "KEY=VALUE", "Put this label on reservations."
    )
    reservation_annotations = repeated_pairs(
        "reservation_annotation", "KEY=VALUE", "Put this annotation on reservations."
    )
    review_timeout = Setting(
        5.0, seconds(1), "SECONDS", "How long the API server waits for a review."
    )
    reservation_env = repeated_pairs(
        "reservation_env", "NAME=VALUE", "Set this variable in reservations."
    )
    capabilities: Setting[list[str]] = Setting(
        [],
        list,
        "NAME",
        "Give reservations this capability too. Repeatable.",
        repeatable="capability",
    )
    live_config_map = text(None, "NAME", "The ConfigMap whose settings reach running reservations.")
    mount_cgroups = flag("Mount the node's cgroups in reservations.")
    selinux_label = TenantSettings.selinux_label
    kai_account = text(KAI_NAMESPACE, "NAME", "The service account of KAI's reservations.")
    kai_app = text(KAI_NAMESPACE, "VALUE", "The value of reservations' `app` label.")
