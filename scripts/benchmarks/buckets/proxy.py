"""A proxy on 127.0.0.1 that makes a local server seem far away, and counts what it passes on."""

import contextlib
import os
import random
import socket
import socketserver
import threading
import time

_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"


class Proxy(socketserver.ThreadingTCPServer):
    """Holds each request back for `latency` seconds. It is a context manager.

    Attributes:
      port: Where it listens.
      fault_share: The share of range requests that fail, stall or are cut, a third each.
      requests: How many requests have come.
      faults: How many of those were spoiled.
      bytes: How many bytes have gone back, headers included.
    """

    daemon_threads, block_on_close, request_queue_size = True, False, 1024

    def __init__(self, upstream: int, latency: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.upstream, self.latency = self.server_address[1], upstream, latency
        self.fault_share, self.requests, self.faults, self.bytes = 0.0, 0, 0, 0
        self._random = random.Random(0)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def fault_for(self, request: bytes) -> str | None:
        """Counts a request, and picks what goes wrong with it."""
        self.requests += 1
        if b"\nrange:" not in request.lower() or self._random.random() >= self.fault_share:
            return None
        self.faults += 1
        return self._random.choice(["fail", "stall", "cut"])


class _Connection(socketserver.BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        self._cuts = False
        upstream = socket.create_connection(("127.0.0.1", self.server.upstream))
        for end in (upstream, self.request):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=self._answer, args=(upstream,), daemon=True)
        answers.start()
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                fault = None
                if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                    fault = self.server.fault_for(data)
                    time.sleep(self.server.latency)
                self._cuts = fault == "cut"
                if fault == "fail":
                    self.request.sendall(_UNAVAILABLE)
                elif fault != "stall":
                    upstream.sendall(data)
        with upstream, contextlib.suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)
            answers.join()

    def _answer(self, upstream: socket.socket) -> None:
        # The bytes go through a pipe within the kernel, so the proxy takes little of a core.
        out, into = os.pipe()
        with contextlib.suppress(OSError):
            while left := os.splice(upstream.fileno(), into, 1 << 20):
                left = (left + 1) // 2 if (cuts := self._cuts) else left
                self.server.bytes += left
                while left:
                    left -= os.splice(out, self.request.fileno(), left)
                if cuts:
                    break
            self.request.shutdown(socket.SHUT_RDWR)
        os.close(out)
        os.close(into)
