"""`mps-agent run` keeps a group for each GPU. It reloads on SIGHUP, and hands over on SIGUSR2."""

import asyncio
import os
from collections.abc import Sequence

from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.settings import RunSettings
from mps_agent.service.deadlines import in_thread, within
from mps_agent.service.lifecycle import Signals
from mps_agent.service.listeners import listen_on_port
from mps_agent.service.logs import log, set_log_format
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.host import handover, systemd
from mps_agent.sources.host.config import DEFAULT_PATH, Config, read_config
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.root import Backend
from mps_agent.supervisor.selection import MachineGroups, Selection

READ_DEADLINE = 5.0


class Host:
    """Takes its groups from flags and the config file."""

    def __init__(self, flags: RunSettings, backend: Backend) -> None:
        self._flags = flags
        self._path = flags.config
        config = os.path.abspath(flags.config) if flags.config else ""
        self._machine = MachineGroups("run", flags, backend, config)
        self._manager = self._machine.manager
        self._reading: asyncio.Future[Config] | None = None
        self._has_started = False
        self._reload_failed = False
        self._reloads = 0
        self._hand_overs = 0

    async def check(self) -> Sequence[Desired]:
        """Work out the groups, without starting any."""
        selection = await self._load()
        if selection.settings.metrics_port and (address := selection.settings.address):
            try:
                listen_on_port(address, 0).close()  # the running agent may have the port itself
            except OSError as error:
                cause = f"cannot listen on {address}: {error.strerror}"
                raise UsageError(cause, "Give one of this host's addresses.") from None
        return (await self._machine.check(selection)).groups

    async def run(self, signals: Signals) -> None:
        all_tasks.keep("informing systemd", lambda: systemd.keep_informed(self._news))
        await signals.race(self._manager.start(self._serve_metrics, self._configure))
        self._has_started = True
        self._manager.tasks.keep("following signals", lambda: self._follow(signals))
        await signals.until_stopped()
        timeout = (self._machine.selection or self._selection(Config())).settings.drain_timeout
        systemd.notify("STOPPING=1", f"EXTEND_TIMEOUT_USEC={(timeout + 10) * 1e6:.0f}")
        await self._manager.close(timeout, signals.is_urgent)

    async def _serve_metrics(self) -> None:
        settings = (await self._load()).settings
        set_log_format(settings.log_format)
        if settings.metrics_port:
            from mps_agent.metrics import serve_group_metrics

            serve_group_metrics(settings, settings.metrics_port, all_tasks)

    async def _configure(self) -> None:
        await self._machine.apply(self._load)

    async def _follow(self, signals: Signals) -> None:
        while True:
            await signals.changes.until(
                lambda: signals.hangups > self._reloads or signals.hand_overs > self._hand_overs
            )
            if signals.hand_overs > self._hand_overs:
                self._hand_overs = signals.hand_overs
                await self._hand_over()
            if signals.hangups > self._reloads:
                self._reloads = signals.hangups
                await self._reload()

    async def _hand_over(self) -> None:
        try:
            await handover.hand_over(self._manager.groups.values())
        except AgentError as error:
            for group in self._manager.groups.values():
                group.events.record(Code.HAND_OVER_FAILED, f"the old agent stays: {error}")

    async def _reload(self) -> None:
        before = self._machine.selection
        self._reading = None
        try:
            await self._configure()
        except (AgentError, OSError) as error:
            self._reload_failed = True
            log.error("not reloaded, so the running configuration stays in force: %s", error)
            return
        assert self._machine.selection
        settings = self._machine.selection.settings
        set_log_format(settings.log_format)
        for key in ("metrics_port", "address"):
            if before and getattr(before.settings, key) != getattr(settings, key):
                log.warning("%s changes only when the agent starts again", key)
        self._reload_failed = False
        log.info("reloaded the configuration")

    async def _load(self) -> Selection:
        """Return the configuration. The file is read once, and again after SIGHUP or a failure."""
        # Once there, the default file must stay: its loss would lift every limit at a reload.
        if not self._path and not self._flags.simulate and os.path.lexists(DEFAULT_PATH):
            self._path = DEFAULT_PATH
        if not self._path:
            return self._selection(Config())
        while True:
            # A read can block for ever, on a pipe or a network mount, but `exec` can end it.
            reading = self._reading or in_thread(read_config, self._path, holds_up_exec=False)
            self._reading = reading
            if not await within(READ_DEADLINE, [reading]):
                cause = f"reading {self._path} takes more than {READ_DEADLINE:g} s"
                raise UsageError(cause, "Put the file on a local disk, and reload.")
            if reading.exception():
                self._reading = None
            if not isinstance(reading.exception(), BlockingIOError):
                return self._selection(reading.result())
            await asyncio.sleep(0.1)  # no thread is to be had just now

    def _selection(self, config: Config) -> Selection:
        flags = self._flags
        settings = flags.over(config.defaults)
        return Selection(settings, lambda gpus: config.desired(flags, gpus), list(config.tables))

    def _news(self) -> systemd.News:
        groups = [group.status for group in self._manager.groups.values()]
        return systemd.News(groups, self._has_started, self._reload_failed)
