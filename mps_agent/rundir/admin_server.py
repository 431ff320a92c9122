"""Answers on `agent.sock`."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path

import msgspec

from mps_agent import __version__
from mps_agent.linux import files
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.rundir.admin import MAX_REQUEST_BYTES, SILENCE_LIMIT, Progress, Reply, Request
from mps_agent.service.listeners import Connection, serve_connections
from mps_agent.service.tasks import all_tasks

Answer = Callable[[Request, Progress], Coroutine[object, object, str]]
MAX_CONNECTIONS = 64


class AdminServer:
    """Takes one request on each connection, and reports until it is done."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tasks = all_tasks.branch()
        self._inode: int | None = None

    def listen(self, answer: Answer) -> None:
        """Listen on the socket, unless this server still does."""
        if self._inode is not None and files.socket_inode(self._path) == self._inode:
            return
        self.close(unlink=True)
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            os.fchmod(listener.fileno(), 0o600)  # before bind, so it is never open to others
            listener.bind(str(self._path))
            listener.listen(512)
            on_failure.pop_all()
        self._inode = files.socket_inode(self._path)

        def ended(_: object) -> None:
            listener.close()
            if task is self._task:
                self._inode = None  # so that the next call listens anew

        serving = serve_connections(listener, lambda c: self._serve(answer, c), MAX_CONNECTIONS)
        task = self._task = self._tasks.once("answering on agent.sock", serving)
        task.add_done_callback(ended)

    def close(self, unlink: bool) -> None:
        self._tasks.cancel()
        self._inode = None
        if unlink:
            with contextlib.suppress(OSError):
                files.remove(self._path)

    async def _serve(self, answer: Answer, connection: Connection) -> None:
        reader, writer = await asyncio.open_unix_connection(
            sock=connection.socket, limit=MAX_REQUEST_BYTES
        )

        def send(message: str = "", exit_status: int | None = None) -> None:
            writer.write(msgspec.json.encode(Reply(message, exit_status)) + b"\n")

        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, asyncio.CancelledError):
            stack.callback(writer.transport.abort)
            send()
            try:
                request = await _read(reader)
                connection.busy = True
                work = all_tasks.spawn(answer(request, send))
                hung_up = all_tasks.spawn(_end_of(reader))
                try:
                    while not work.done() and not hung_up.done():
                        send()
                        await asyncio.wait(
                            [work, hung_up], timeout=1, return_when="FIRST_COMPLETED"
                        )
                    if work.done():
                        send(work.result(), 0)
                finally:
                    work.cancel()  # Ctrl-C calls off whatever is still being waited for
                    hung_up.cancel()
            except AgentError as error:
                send(str(error), error.exit_status)
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), SILENCE_LIMIT)  # for a long reply


async def _end_of(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        while await reader.read(4096):
            pass


async def _read(reader: asyncio.StreamReader) -> Request:
    try:
        async with asyncio.timeout(SILENCE_LIMIT):
            line = await reader.readline()
    except ValueError:
        raise UsageError(f"the request is larger than {MAX_REQUEST_BYTES} bytes.") from None
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"this agent (version {__version__}) does not understand the request: {error}."
        ) from None
    return request
