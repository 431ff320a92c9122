"""The admission webhook's command."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Option

from mps_agent.cli.options import (
    Address,
    GroupLabel,
    KaiNamespace,
    Logs,
    MetricsPort,
    Root,
    SelinuxLabel,
)
from mps_agent.k8s.names import GROUP_LABEL, KAI_NAMESPACE
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT


def _many(metavar: str, help: str) -> object:
    return Option(metavar=metavar, help=f"{help} Repeatable.")


def webhook(
    tls_cert: Annotated[Path, Option(metavar="FILE", help="Reloaded when it changes.")],
    tls_key: Annotated[Path, Option(metavar="FILE", help="The certificate's key.")],
    image: Annotated[str, Option(metavar="REF", help="Image for reservations and gates.")],
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="HTTPS port.")] = 8443,
    metrics_port: MetricsPort = None,
    address: Address = None,
    pull_policy: Annotated[str, Option(metavar="POLICY", help="For --image.")] = "IfNotPresent",
    pull_secret: Annotated[list[str] | None, _many("NAME", "A pull secret for the image.")] = None,
    node_selector: Annotated[list[str] | None, _many("KEY=VALUE", "Confine MPS to nodes.")] = None,
    no_thread_limit: Annotated[
        bool, Option("--no-thread-limit", help="Limit tenants' memory only.")
    ] = False,
    shared_shm: Annotated[
        bool, Option("--shared-shm", help="Give tenants the group's /dev/shm by default.")
    ] = False,
    hami: Annotated[
        bool, Option("--hami", help="Give sharing pods without MPS their HAMi-core limit.")
    ] = False,
    grace_period: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long a drained reservation may serve on.")
    ] = 300,
    priority_class: Annotated[str | None, Option(metavar="NAME", help="Of reservations.")] = None,
    reservation_cpu: Annotated[str, Option(metavar="CPU", help="A reservation's limit.")] = "2",
    reservation_memory: Annotated[
        str, Option(metavar="SIZE", help="A reservation's limit.")
    ] = "2Gi",
    reservation_env: Annotated[
        list[str] | None, _many("NAME=VALUE", "Set in reservations.")
    ] = None,
    capability: Annotated[list[str] | None, _many("NAME", "One more for reservations.")] = None,
    mount_cgroups: Annotated[
        bool, Option("--mount-cgroups", help="Show reservations the node's cgroups.")
    ] = False,
    selinux_label: SelinuxLabel = None,
    kai_namespace: KaiNamespace = KAI_NAMESPACE,
    kai_account: Annotated[
        str, Option(metavar="NAME", help="The service account of KAI's reservations.")
    ] = KAI_NAMESPACE,
    kai_app: Annotated[
        str, Option(metavar="VALUE", help="Reservations' `app` label.")
    ] = KAI_NAMESPACE,
    group_label: GroupLabel = GROUP_LABEL,
    log_format: Logs = None,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Serve the admission webhook. The chart runs this."""
    from kubernetes.utils import parse_quantity

    from mps_agent.linux.service import serve
    from mps_agent.webhook.policy import Policy
    from mps_agent.webhook.server import serve_webhook

    limits = {"cpu": reservation_cpu, "memory": reservation_memory}
    for name, quantity in limits.items():
        try:
            parse_quantity(quantity)
        except ValueError:
            raise UsageError(f"--reservation-{name} is {quantity!r}, not a quantity.") from None
    policy = Policy(
        image=image,
        pull_policy=pull_policy,
        pull_secrets=tuple(pull_secret or ()),
        root=str(root.absolute()),
        node_selector=_pairs("--node-selector", node_selector),
        kai_namespace=kai_namespace,
        kai_account=kai_account,
        kai_app=kai_app,
        group_label=group_label,
        thread_limit=not no_thread_limit,
        shared_shm=shared_shm,
        hami=hami,
        grace_period=grace_period,
        priority_class=priority_class,
        resource_limits=tuple(limits.items()),
        reservation_env=_pairs("--reservation-env", reservation_env),
        extra_capabilities=tuple(capability or ()),
        mount_cgroups=mount_cgroups,
        selinux_label=selinux_label,
    )
    serve(
        functools.partial(serve_webhook, policy, address, port, metrics_port, tls_cert, tls_key),
        log_format,
    )


def _pairs(option: str, words: list[str] | None) -> dict[str, str]:
    for word in words or ():
        if "=" not in word[1:]:
            raise UsageError(f"{option} takes KEY=VALUE, not {word!r}.")
    return {key: text for key, _, text in (word.partition("=") for word in words or ())}
