"""`mps-agent run`: one supervisor per GPU, until a signal. SIGHUP reads the settings again."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from mps_agent.linux.logs import log, set_log_format
from mps_agent.linux.service import Background, Signals
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.nvml.discovery import discover, refuse_unknown
from mps_agent.rundir.lock import check_location
from mps_agent.rundir.status import read_all
from mps_agent.sources.host import systemd
from mps_agent.sources.host.plan import Settings
from mps_agent.supervisor.desired import Backend, GroupSpec
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.manager import GroupManager

Stragglers = list["asyncio.Task[Gpu | None]"]
CONVERGE_INTERVAL = 1.0


async def make_plan(
    settings: Settings, driver: Backend, known: Sequence[Gpu] = ()
) -> tuple[list[GroupSpec], Stragglers]:
    gpus, stragglers = await discover(driver.gpus, settings["gpus"], known)
    await refuse_unknown(driver.gpus, settings.config.sections, [*gpus, *known])
    specs = settings.plan(gpus)
    driver.find_programs()
    for spec in specs:
        check_location(spec.paths)
    return specs, stragglers


class Host:
    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], fleet: GroupManager
    ) -> None:
        self._settings, self._reread = settings, reread
        self._fleet, self._tasks = fleet, Background()
        self._specs: list[GroupSpec] = []
        self._stragglers: Stragglers = []
        self._remark = ""

    async def run(self, signals: Signals) -> None:
        await signals.race(self._supervise(signals))
        timeout = self._settings["drain_timeout"]
        systemd.notify("STOPPING=1", f"EXTEND_TIMEOUT_USEC={(timeout + 5) * 1e6:.0f}")
        await asyncio.gather(*(leave(group, timeout, signals) for group in self._fleet.groups))
        log.info("stopped")

    async def _supervise(self, signals: Signals) -> None:
        settings, fleet = self._settings, self._fleet
        self._specs, self._stragglers = await make_plan(settings, fleet.driver)
        if port := settings["metrics_port"]:
            from mps_agent.supervisor.metrics import GroupCollector, serve_metrics

            collector = GroupCollector(lambda: read_all(settings.root))
            serve_metrics(collector, settings["address"], port)
        fleet.start(self._specs)
        self._tasks.run(
            systemd.keep_informed(lambda: [g.status for g in fleet.groups], lambda: self._remark)
        )
        reloads = 0
        while True:
            if signals.hangups == reloads:
                await signals.changes.next(CONVERGE_INTERVAL)
            try:
                if signals.hangups > reloads:
                    reloads = signals.hangups
                    await self._reload()
                self._admit_stragglers()
                await fleet.converge(self._specs)
            except Exception:  # supervision goes on as it was
                log.exception("internal error")

    async def _reload(self) -> None:
        known = [group.loop.spec.gpu for group in self._fleet.groups]
        try:
            settings = self._reread()
            self._specs, self._stragglers = await make_plan(settings, self._fleet.driver, known)
        except AgentError as error:
            self._remark = "the last reload failed; "
            log.error("not reloaded, so the running configuration stays in force: %s", error)
            return
        set_log_format(settings["log_format"])
        for key in ("metrics_port", "address"):
            if settings[key] != self._settings[key]:
                log.warning("%s changes only when the agent starts again", key)
        self._settings, self._remark = settings, ""
        log.info("reloaded the configuration")

    def _admit_stragglers(self) -> None:
        for straggler in [each for each in self._stragglers if each.done()]:
            self._stragglers.remove(straggler)
            try:
                if gpu := straggler.result():
                    self._specs = self._settings.plan([*(spec.gpu for spec in self._specs), gpu])
            except AgentError as error:
                log.warning("skipping a GPU: %s", error)


async def leave(group: Group, drain_timeout: float, signals: Signals) -> None:
    """A second signal cuts the drain short."""
    if drain_timeout:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_timeout):
                await signals.race(group.drain(), stops=2)
    await group.stop()
    group.claim.release()
