"""A TCP relay on loopback that counts every byte, and can slow, hold or cut what passes."""

import contextlib
import math
import socket
import threading
import time


class Relay:
    def __init__(self, port, bytes_per_second=None):
        self.counted = {"up": 0, "down": 0}
        self.connections = 0
        self.swallowed = {"up": 0, "down": 0}
        self._allowed = {}
        self._target = ("127.0.0.1", port)
        self._rate = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._threads = []
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, direction, count):
        """Pass this many more bytes in one direction, and swallow the rest until the next cut."""
        self._allowed[direction] = self.counted[direction] + count

    def cut(self):
        """Break every open connection, and let new ones through."""
        open_sockets, self._sockets = self._sockets, []
        for end in open_sockets:
            _hang_up(end)
        self._allowed = {}

    def drain(self):
        for thread in self._threads:
            thread.join(10)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                thread = threading.Thread(target=self._join, args=(near,), daemon=True)
                self._threads = [t for t in self._threads if t.is_alive()] + [thread]
                thread.start()

    def _join(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self.connections += 1
            self._sockets += [near, far]
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._rate:
                # A slow link holds little in flight.
                for end in (near, far):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            down = threading.Thread(target=self._pump, args=(far, near, "down"), daemon=True)
            down.start()
            self._pump(near, far, "up")
            down.join()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(8192 if self._rate else 1 << 18):
                if self.counted[direction] >= self._allowed.get(direction, math.inf):
                    self.swallowed[direction] += len(data)
                    continue
                with _COUNTING:
                    self.counted[direction] += len(data)
                if self._rate:
                    time.sleep(len(data) / self._rate)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


_COUNTING = threading.Lock()


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
