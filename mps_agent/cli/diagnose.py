"""These commands look for faults: `doctor` for known ones, and `verify` on a real GPU."""

import signal
import sys
import textwrap
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mps_agent.cli.options import (
    AnyGroup,
    Json,
    Namespace,
    Root,
    in_namespace,
    option,
    print_json,
    with_settings,
)
from mps_agent.model import parsing
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.settings import AgentSettings, ClusterSettings, RunSettings
from mps_agent.model.text import count, plain


@with_settings
def doctor(
    settings: ClusterSettings,
    group: AnyGroup = None,
    namespace: Namespace = None,
    client: Annotated[
        bool, Option("--client", help="Only say which limits a CUDA process would get here.")
    ] = False,
    pid: Annotated[
        int | None, Option(min=1, metavar="N", help="Only say which limits this process has.")
    ] = None,
    json: Json = False,
    config: Annotated[Path | None, option(RunSettings.config)] = None,
) -> None:
    """Look for known faults, and name each cure.

    It works out whether it is on a host, in a reservation pod or in a client's container, and
    changes nothing. Exits 1 if it finds an error; warnings leave the status at 0. With
    --cluster and a pod, it explains why that pod waits or has no limit.

    \b
    Examples:
      sudo mps-agent doctor
      mps-agent exec gpu0 -- mps-agent doctor
      sudo mps-agent doctor --pid 41207
      kubectl mps doctor -n team-a trainer-0
    """
    if own := in_namespace(settings, namespace, group):
        if own[1] is None:
            raise UsageError("name a pod", f"`kubectl mps status -n {own[0]}` lists them.")
        group = f"{own[0]}/{own[1]}"
    if settings.cluster:
        if client or pid:
            raise UsageError(
                "--client and --pid look at this machine", "Name NAMESPACE/POD instead."
            )
        from mps_agent.tools.doctor.cluster import examine_cluster

        report = examine_cluster(settings, group)
    elif group is not None:
        raise UsageError("`doctor` takes a group or a pod only with --cluster.")
    else:
        from mps_agent.tools.doctor.machine import examine

        report = examine(settings.root, config, client, pid)
    if json:
        print_json(report)
    else:
        from mps_agent.cli import tables

        tables.show(tables.diagnosis(report))
    raise Exit(0 if report.ok else 1)


def verify(
    gpu: Annotated[
        str, Option(metavar="INDEX|UUID", help="An idle GPU, or a MIG instance's UUID.")
    ] = "0",
    other_libcuda: Annotated[
        Path, Option(metavar="DIR", help="Also try a client with the libcuda in this directory.")
    ] = Path("/usr/local/cuda/compat"),
    json: Json = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Show on a real GPU that limits hold.

    It runs CUDA clients in a temporary group, and keeps the GPU's own group stopped meanwhile.
    It also reports what this driver does where NVIDIA does not say, the time to recover, and
    how much a neighbour slows a client. It changes no GPU setting. Exits 1 if a check fails.

    \b
    Example:
      sudo mps-agent verify --gpu 1
    """
    from mps_agent.cli.services import backend
    from mps_agent.tools.verify.verification import (
        Check,
        Question,
        Result,
        Verification,
        borrowed,
        suitable_gpu,
    )

    def say(label: str, text: str) -> None:
        if not json:
            print(f"{label:6}" + "\n      ".join(textwrap.wrap(plain(text), 74)), flush=True)

    def tell(result: Result) -> None:
        if isinstance(result, Check):
            say("ok" if result.passed else "FAIL", f"{result.id}: {result.detail}")
        elif isinstance(result, Question):
            say("?", result.question)
            answer = result.answer or "not settled"
            say("", f"{answer[0].upper()}{answer[1:]}: {result.detail}.")
        else:
            say("=", result.description)
            say("", f"{result.figure or 'Not measured'}: {result.detail}.")

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the temporary group is reaped
        signal.signal(number, lambda *_: sys.exit(1))
    driver = backend(AgentSettings())
    found = suitable_gpu(driver.gpus, parsing.gpu(gpu))
    verification = Verification(driver, found, other_libcuda, tell)
    with borrowed(driver.gpus, found, root, lambda line: print(plain(line), file=sys.stderr)):
        say("GPU", f"{found.name}, driver {found.driver_version}, {found.uuid}")
        report = verification.run()
    if json:
        print_json(report)
    else:
        print(f"\nThe row for the table in docs/install/verify.md:\n{report.table_row}")
        failed = sum(not check.passed for check in report.checks)
        print("\nLimits hold on this GPU." if report.ok else f"\n{count(failed, 'check')} FAILED.")
    raise Exit(0 if report.ok else 1)
