"""`mps-agent run`: one supervisor per GPU, until a signal."""

import asyncio
import contextlib
from collections.abc import Sequence

from mps_agent.errors import AgentError
from mps_agent.gpu.model import Gpu
from mps_agent.groups.claim import Claim, check_location
from mps_agent.groups.status import read_all
from mps_agent.host.plan import Settings
from mps_agent.host.survey import survey
from mps_agent.supervisor.group import Supervisor
from mps_agent.supervisor.spec import Driver, GroupSpec
from mps_agent.system.logs import log
from mps_agent.system.service import Signals


class Host:
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self._settings, self._driver = settings, driver
        self._groups: list[Supervisor] = []

    async def run(self, signals: Signals) -> None:
        await signals.race(self._supervise())
        await asyncio.gather(*(self._leave(group, signals) for group in self._groups))
        log.info("stopped")

    async def _supervise(self) -> None:
        gpus, stragglers = await survey(self._driver.gpus, self._settings.gpus)
        specs = self._settings.plan(gpus)
        self._driver.find_programs()
        if port := self._settings.metrics_port:
            from mps_agent.metrics import GroupCollector, serve_metrics

            root = self._settings.root
            serve_metrics(GroupCollector(lambda: read_all(root)), self._settings.address, port)
        self._start(specs)
        await asyncio.gather(*map(self._start_late, stragglers), asyncio.Event().wait())

    async def _start_late(self, straggler: "asyncio.Task[Gpu | None]") -> None:
        try:
            if gpu := await straggler:
                self._start([self._settings.spec(gpu)])
        except AgentError as error:
            log.warning("skipping a GPU: %s", error)

    def _start(self, specs: Sequence[GroupSpec]) -> None:
        """All of them, or none and nothing left behind."""
        for spec in specs:
            check_location(spec.paths)
        claims = [Claim(spec.paths) for spec in specs]
        with contextlib.ExitStack() as on_failure:
            for claim in claims:
                on_failure.callback(claim.undo)
                claim.take()
            on_failure.pop_all()
        for spec, claim in zip(specs, claims, strict=True):
            self._groups.append(Supervisor(spec, self._driver, claim))
            self._groups[-1].start()

    async def _leave(self, group: Supervisor, signals: Signals) -> None:
        if self._settings.drain_timeout:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout):
                    await signals.race(group.drain(), stops=2)
        await group.stop()
        group.claim.release()
