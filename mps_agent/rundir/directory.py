"""Holds a group's directory for its agent: lock, files and `agent.sock`."""

import contextlib
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent.linux import files
from mps_agent.linux.clock import node_monotonic
from mps_agent.linux.files import BadFile, read_document, set_aside
from mps_agent.model.events import Event, History
from mps_agent.model.gpu import Binding, Setup
from mps_agent.model.overrides import Overrides
from mps_agent.model.paths import SHM_MOUNT, ContainerMounts, GroupPaths
from mps_agent.model.status import GateState, GroupStatus, State
from mps_agent.rundir.admin_server import AdminServer, Answer
from mps_agent.rundir.gate import Ceiling, link_to_daemon
from mps_agent.rundir.history import read_history, write_history
from mps_agent.rundir.lock import GroupLock
from mps_agent.rundir.status import MAX_BINDING_BYTES, MAX_BYTES
from mps_agent.service.logs import FailureLog, group_log


def last_status(paths: GroupPaths, uuid: str) -> GroupStatus | None:
    with contextlib.suppress(BadFile, OSError):
        last, alive = read_document(paths.status, GroupStatus, MAX_BYTES)
        if last.gpu.uuid == uuid:
            # One that still holds the group is on its way out, and ends it in order.
            return replace(last, state=State.STOPPING, reason_code="") if alive else last
    return None


def is_stopped(paths: GroupPaths, uuid: str) -> bool:
    """Say whether an operator has stopped this GPU in this directory. Raises OSError."""
    with contextlib.suppress(BadFile, FileNotFoundError):
        overrides = read_document(paths.overrides, Overrides, 4096)[0]
        return overrides.stopped and overrides.gpu == uuid
    return False


class GroupDirectory(GroupLock):
    def __init__(self, paths: GroupPaths, binding: Binding, mounts: ContainerMounts | None) -> None:
        super().__init__(paths, mounts)
        self._log = group_log(paths.name)
        self._status = files.LiveFile(paths.status)
        self._ceiling = files.LiveFile(paths.ceiling)
        self._write_failures = FailureLog(self._log, "writing status.json")
        self._admin = AdminServer(paths.admin_socket)
        self._shm = (mounts and mounts.shm) or Path(SHM_MOUNT)
        self._binding = binding
        self._saved_binding: Binding | None = None
        self.setup: Setup | None = None  # the last agent's, until the group gives its own
        with contextlib.suppress(BadFile, FileNotFoundError):
            last = read_document(paths.binding, Binding, MAX_BINDING_BYTES)[0]
            self.setup = last.setup if last.uuid == binding.uuid else None
        self._no_overrides = Overrides(gpu=binding.uuid)
        self._overrides_unread = False
        self._saved = self._read_overrides()
        self.overrides = self._saved if self._saved.gpu == binding.uuid else self._no_overrides

    def last_status(self) -> GroupStatus | None:
        """Return what the last agent of this group and GPU published, if there was one."""
        return last_status(self.paths, self._binding.uuid)

    def add_events(self, events: Collection[Event]) -> History:
        """Add events to the group's history, and return it. Raises OSError."""
        try:
            history = read_history(self.paths)
        except BadFile as error:
            self._log.warning("starting a new history, since %s", error)
            set_aside(self.paths.history)
            history = History()
        for event in events:
            history = history.with_event(event)
        if events:
            write_history(self.paths, history)
        return history

    def repair(self, answer: Answer) -> None:
        """Make again whatever has been deleted. Raises AgentError or OSError."""
        self.take()
        self._admin.listen(answer)
        self.save_overrides()
        binding = replace(self._binding, setup=self.setup)
        if binding != self._saved_binding or not self.paths.binding.exists():
            with contextlib.suppress(FileNotFoundError):
                try:
                    read_document(self.paths.binding, Binding, MAX_BINDING_BYTES)
                except BadFile:
                    set_aside(self.paths.binding)
            files.replace(self.paths.binding, msgspec.json.encode(binding))
            self._saved_binding = binding

    def save_overrides(self) -> None:
        """Write `overrides` to its file, if that is out of date. Raises OSError."""
        path = self.paths.overrides
        deleted = self.overrides != self._no_overrides and not path.exists()
        if deleted or self.overrides != self._saved:
            if self._overrides_unread:
                set_aside(path)
                self._overrides_unread = False
            try:
                files.replace(path, msgspec.json.encode(self.overrides))
            except OSError:
                if self._saved.stopped and not self.overrides.stopped:
                    path.unlink(missing_ok=True)  # or the next agent would cut off the new clients
                raise
            self._saved = self.overrides

    def publish(self, status: GroupStatus, gate: GateState) -> bool:
        """Write `status.json` and `ceiling.json`, and return whether that worked."""
        if not self.held:
            return False
        try:
            now = datetime.now(UTC)
            status = replace(status, updated_at=now, updated_monotonic=node_monotonic())
            if self._mounts and status.daemon_pid and status.limits_verified_at:
                link_to_daemon(self.paths, self._binding.uuid, status.daemon_pid)
            with contextlib.suppress(FileNotFoundError):  # pipe/ is about to be made again
                ceiling = Ceiling.of(status, gate, files.inode_of(self._shm))
                self._ceiling.write(msgspec.json.encode(ceiling))
            self._status.write(msgspec.json.encode(status))  # last, so the gate is as it says
        except OSError as error:
            self.close_gate()
            self._write_failures.failed(error.strerror)
            return False
        self._write_failures.worked()
        return True

    def close_gate(self) -> None:
        """Let nobody through on a `ceiling.json` that may be out of date. This cannot fail."""
        self._ceiling.close()

    def withdraw(self) -> None:
        """Stop answering, and show readers that this agent no longer stands behind the files."""
        super().withdraw()
        self._admin.close(unlink=self.held)
        self._status.close()
        self._ceiling.close()

    def _read_overrides(self) -> Overrides:
        try:
            return files.read_if_there(self.paths.overrides, Overrides, 4096) or self._no_overrides
        except BadFile as error:
            self._log.warning("going by the configured limits, since %s", error)
            self._overrides_unread = True
        return self._no_overrides
