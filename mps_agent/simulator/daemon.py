"""Plays the daemon, with the real one's quirks. `control.py -f` loads it."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable

SERVER_OVERRIDE = "CUDA_SIMULATED_MPS_SERVER"  # lets a test supply a server that misbehaves
UNKNOWN_WORD = "CUDA_SIMULATED_UNKNOWN_WORD"  # `silent` or `stop`, as a newer daemon might
FIXED_LIMITS = "CUDA_SIMULATED_FIXED_LIMITS"  # a live server refuses new limits, as r615's may


def log(text: str) -> None:
    line = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}.000 Control {os.getpid():5}] {text}\n"
    with contextlib.suppress(OSError):
        os.write(1, line.encode())


class SimulatedLimits:
    """These limits are the defaults, or one server's own."""

    def __init__(self, memory: int = 0, threads: float = 100.0) -> None:
        self.memory = memory
        self.threads = threads

    def command(self, verb: str, subject: str, words: list[str]) -> str:
        if subject == "active_thread_percentage":
            with contextlib.suppress(ValueError, IndexError):
                if verb == "set" and not 0 < float(words[0]) <= 100:
                    return ""
                self.threads = float(words[0]) if verb == "set" else self.threads
                return f"{self.threads:.1f}"
            return ""
        if verb == "set":
            # Digits, then one letter that counts only if it is G: `1.5G` is 1 MiB.
            size = re.match(r"(\d+)(G?)", words[1]) if words[1:] and words[0] == "0" else None
            self.memory = int(size[1]) * (1024 if size[2] else 1) if size else 0
        elif self.memory:
            return f"{self.memory // 1024}G" if self.memory >= 1024 else f"{self.memory}M"
        return ""


class SimulatedServer:
    def __init__(self, pid: int, uid: int, defaults: SimulatedLimits) -> None:
        self.pid = pid
        self.uid = uid
        self.state = "INITIALIZING"
        self.settings = SimulatedLimits(defaults.memory, defaults.threads)
        if not defaults.memory:  # It inherits this variable, which the daemon's getter never shows.
            inherited = os.getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "")
            self.settings.command("set", "device_pinned_mem_limit", inherited.split("="))
        self.clients: dict[socket.socket, int] = {}
        self.wedging: set[socket.socket] = set()  # the clients that wedge it when they end
        self.wedged = False
        self.hung: list[socket.socket] = []  # the clients that have come since
        self.exiting = False

    def exit(self) -> None:
        self.exiting = True
        os.kill(self.pid, signal.SIGTERM)


class SimulatedDaemon:
    def __init__(self, multi_user: bool) -> None:
        self.multi_user = multi_user
        self.defaults = SimulatedLimits(
            threads=float(os.getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
        )
        self.priority = os.getenv("CUDA_MPS_CLIENT_PRIORITY", "0")
        self.server: SimulatedServer | None = None
        self.pending: dict[socket.socket, tuple[int, int]] = {}
        self.front_end: socket.socket | None = None
        self.quitting = False
        self.selector = selectors.DefaultSelector()

    def run(self) -> None:
        while self.server or not self.quitting:
            for key, _ in self.selector.select():
                key.data()
            self.schedule()

    def watch(self, file: socket.socket | int, callback: Callable[[], None]) -> None:
        self.selector.register(file, selectors.EVENT_READ, callback)

    def accept(self, listener: socket.socket) -> None:
        peer, _ = listener.accept()
        log("Accepting connection...")
        unread = bytearray()

        def readable() -> None:
            with contextlib.suppress(OSError):
                if data := peer.recv(65536):
                    *lines, rest = (unread + data).split(b"\n")
                    unread[:] = rest
                    if all(self.hear(peer, line.decode(errors="replace")) for line in lines):
                        return
            self.hang_up(peer)

        self.watch(peer, readable)

    def hear(self, peer: socket.socket, line: str) -> bool:
        """Handle one line, and say whether to keep the connection."""
        if peer is self.front_end:
            log(f"Cmd:{line}")
            reply = self.command(*line.split()) if line.split() else ""
            if reply.startswith("Unknown command") and UNKNOWN_WORD in os.environ:
                if os.environ[UNKNOWN_WORD] == "stop":
                    return False
                reply = ""
            for each in reply.splitlines():
                log(each)
            peer.sendall(f"{reply}\n\0\n".lstrip("\n").encode())
            return True
        match line.split():
            case ["ui"] if self.front_end is None:
                self.front_end = peer
                log("NEW UI")
            case ["server", pid] if self.server and pid == str(self.server.pid):
                self.server.state = "ACTIVE"
                log(f"NEW SERVER {pid}: Ready")
            case ["client", pid, claimed]:
                uid = 0 if self.multi_user else int(claimed)
                self.pending[peer] = int(pid), uid
                server = None if not self.server or self.server.exiting else self.server
                served = server and (server.uid, server.state) == (uid, "ACTIVE")
                outcome = (
                    "already exists" if served else "is not ready, push client to pending list"
                )
                log(f"NEW CLIENT {pid} from user {uid}: Server {outcome}")
            case ["wedge"] if self.server:
                self.server.wedging.add(peer)
            case ["fault"] if self.server and peer in self.server.clients:
                self.server.state = "FAULT"
                log(f"Client process {self.server.clients[peer]} encountered a fatal GPU error.")
                for hit in self.server.clients.values():
                    log(f"Status of client {{{hit}, 1}} is INACTIVE")
            case _:
                return False
        return True

    def hang_up(self, peer: socket.socket) -> None:
        self.selector.unregister(peer)
        peer.close()
        self.pending.pop(peer, None)
        if peer is self.front_end:
            self.front_end = None
            log("UI closed")
        if self.server and self.server.clients.pop(peer, None):
            log("Client process disconnected")
            self.server.wedged |= peer in self.server.wedging
            if self.server.state == "FAULT" and not self.server.clients:
                self.server.state = "ACTIVE"

    def schedule(self) -> None:
        """Start, feed or end the server. There is one server, of one uid, at a time."""
        server = self.server
        if server is None:
            if self.pending:
                self.start_server(next(iter(self.pending.values()))[1])
            return
        if server.state == "INITIALIZING" or server.exiting:
            return
        for peer, (pid, uid) in list(self.pending.items()):
            if uid == server.uid and server.wedged:  # it is listed, but never gets its context
                server.clients[peer] = self.pending.pop(peer)[0]
                server.hung.append(peer)
            elif uid == server.uid:
                del self.pending[peer]
                limits = f"{server.settings.memory} {server.settings.threads:.0f}"
                reply = "807" if server.state == "FAULT" else f"0 {server.pid} {limits}"
                if server.state == "ACTIVE":
                    server.clients[peer] = pid
                with contextlib.suppress(OSError):
                    peer.sendall(f"{reply}\n".encode())
        if (self.pending or self.quitting) and not server.clients:
            server.exit()

    def start_server(self, uid: int) -> None:
        script = os.path.join(os.path.dirname(__file__), "server.py")
        argv = [sys.executable, "-I", "-S", script]
        argv = [os.environ[SERVER_OVERRIDE]] if SERVER_OVERRIDE in os.environ else argv
        pid = os.posix_spawn(argv[0], argv, os.environ)
        log(f"Starting new server {pid} for user {uid}")
        server = self.server = SimulatedServer(pid, uid, self.defaults)
        pidfd = ctypes.CDLL(None).syscall(434, pid, 0)  # pidfd_open, which some Pythons lack

        def ended() -> None:
            self.selector.unregister(pidfd)
            os.close(pidfd)
            self.server = None
            status = max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            log(f"Server {pid} exited with status {status}")
            for peer in server.hung:
                with contextlib.suppress(OSError):
                    peer.sendall(b"806\n")

        self.watch(pidfd, ended)

    def command(self, name: str, *words: str) -> str:
        server = self.server
        limit = re.fullmatch(
            r"(get|set)_(default_)?(active_thread_percentage|device_pinned_mem_limit)", name
        )
        if limit and limit[2]:
            return self.defaults.command(limit[1], limit[3], list(words))
        if limit or name in ("get_server_status", "get_client_list", "terminate_client"):
            if not server or words[:1] != (str(server.pid),):
                return f"Server {' '.join(words[:1])} not found"
            if name == "get_server_status":
                return server.state
            if server.state == "INITIALIZING":
                return ""
            if limit and limit[1] == "set" and FIXED_LIMITS in os.environ:
                log(f"Server {server.pid} rejects a new limit")
                return ""
            if limit:
                return server.settings.command(limit[1], limit[3], list(words[1:]))
            if name == "terminate_client":
                known = words[1:] and words[1] in map(str, server.clients.values())
                return "0" if known else f"Invalid process {' '.join(words[1:2])}!"
            return "\n".join(map(str, server.clients.values()))
        match name, words:
            case "get_server_list", _:
                return str(server.pid) if server else ""
            case "start_server", ("-uid", uid) if not server and uid.isdigit():
                self.start_server(int(uid))
            case "set_default_client_priority", (("0" | "1") as priority,):
                self.priority = priority
            case "get_default_client_priority", _:
                return self.priority
            case "ps", _ if server and server.state != "INITIALIZING":
                rows = [f"{pid:<10}{server.pid}" for pid in server.clients.values()]
                return "\n".join(["PID       SERVER", *rows])
            case "ps", _:
                return "Server not found"
            case "quit", _:
                self.quitting = True
            case "start_server" | "get_device_client_list" | "set_default_client_priority", _:
                pass
            case _:
                return f'Unknown command "{name}"'
        return ""


def serve(pipe: str, multi_user: bool) -> int:
    try:
        lock = os.open(f"{pipe}/control_lock", os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print("An instance of this daemon is already running")
        return 1
    except OSError:
        print(f"Cannot access CUDA_MPS_PIPE_DIRECTORY={pipe}")
        return 1
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    daemon = SimulatedDaemon(multi_user)
    for name, mode in (("control_privileged", 0o755), ("control", 0o666)):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{pipe}/{name}")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"{pipe}/{name}")
        os.chmod(f"{pipe}/{name}", mode)
        listener.listen(128)
        daemon.watch(listener, functools.partial(daemon.accept, listener))
    log(f"Starting control daemon using socket {pipe}/control (SIMULATED)")
    daemon.run()
    return 0
