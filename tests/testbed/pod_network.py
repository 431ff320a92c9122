"""A pod network for the loopback cluster, in which every pod's port is that port on loopback.

The API server's pod proxy takes no loopback address, but it does take HTTP_PROXY. So pods get
`POD_IP`, which nothing ever dials, and the API server hands their requests to this proxy.
"""

import contextlib
import re
import socket
import threading

POD_IP = "192.0.2.1"  # reserved for documentation


class PodNetwork:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with contextlib.suppress(OSError), near, near.makefile("rb") as lines:
            head = b"".join(iter(lambda: lines.readline().removeprefix(b"\r\n"), b""))
            # The request's own URL still names the API server, so the port is in this header only.
            if target := re.search(rb"X-Forwarded-Uri: \S+:(\d+)/proxy/", head):
                with socket.create_connection(("127.0.0.1", int(target[1]))) as far:
                    # The connection's next request may be for another pod.
                    head = re.sub(rb"http://[^/]+", b"", head, count=1) + b"Connection: close\r\n"
                    far.sendall(head + b"\r\n")
                    while data := far.recv(65536):
                        near.sendall(data)
