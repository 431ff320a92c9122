"""This module holds a group's directory for its agent: lock, files and `agent.sock`."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent.linux import files
from mps_agent.linux.logs import FailureLog, group_log
from mps_agent.model.overrides import Overrides
from mps_agent.model.paths import ContainerMounts, GroupPaths
from mps_agent.model.status import GroupStatus
from mps_agent.rundir.admin_server import AdminServer, Answer
from mps_agent.rundir.gate import Ceiling
from mps_agent.rundir.lock import GroupLock


class GroupDirectory(GroupLock):
    """This adapter does all that an agent reads or writes in one group's directory."""

    def __init__(self, paths: GroupPaths, gpu_uuid: str, mounts: ContainerMounts | None) -> None:
        super().__init__(paths, mounts)
        self._log = group_log(paths.name)
        self._status = files.LiveFile(paths.status)
        self._ceiling = files.LiveFile(paths.ceiling)
        self._write_failures = FailureLog(self._log, "writing status.json")
        self._admin = AdminServer(paths.admin_socket)
        self._shm = files.inode_of(Path("/dev/shm"))
        self._no_overrides = Overrides(gpu=gpu_uuid)
        self._saved = self._read_overrides()
        self.overrides = self._saved if self._saved.gpu == gpu_uuid else self._no_overrides

    async def repair(self, answer: Answer) -> None:
        """Make again whatever has been deleted. Raises AgentError or OSError."""
        self.take()
        await self._admin.listen(answer)
        self.save_overrides()

    def save_overrides(self) -> None:
        """Write `overrides` to its file, if that is out of date. Raises OSError."""
        path = self.paths.overrides
        lost = self.overrides != self._no_overrides and not path.exists()
        if lost or self.overrides != self._saved:
            files.replace(path, msgspec.json.encode(self.overrides))
            self._saved = self.overrides

    def publish(self, status: GroupStatus, gate_open: bool) -> bool:
        """Write `status.json` and `ceiling.json`, and return whether that worked."""
        if not self.held:
            return False
        status = replace(status, updated_at=datetime.now(UTC))
        try:
            self._status.write(msgspec.json.encode(status))
            with contextlib.suppress(FileNotFoundError):  # pipe/ is about to be made again
                self._ceiling.write(msgspec.json.encode(Ceiling.of(status, gate_open, self._shm)))
        except OSError as error:
            self._ceiling.close()  # what it says may be out of date, so let nobody through on it
            self._write_failures.failed(error.strerror)
            return False
        self._write_failures.worked()
        return True

    def withdraw(self) -> None:
        """Stop answering, and show readers that no agent stands behind the files."""
        self._admin.close(unlink=self.held)
        self._status.close()
        self._ceiling.close()

    def _read_overrides(self) -> Overrides:
        try:
            return msgspec.json.decode(
                files.read_live(self.paths.overrides, 4096)[0], type=Overrides
            )
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, RecursionError) as error:
            self._log.warning("ignoring %s: %s", self.paths.overrides, error)
        return self._no_overrides
