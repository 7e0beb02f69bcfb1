"""One worker's gRPC stream on the master: its queue of outgoing messages and its byte counts."""

import asyncio
import socket
import time
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from ef21.common.ledger import Entry, Ledger, Meter
from ef21.common.limits import CHUNK_BYTES
from ef21.common.net import sockets
from ef21.common.net.address import Address
from ef21.common.net.runtime import grpc
from ef21.common.wire import accounting, chunks
from ef21.v1.master_pb2 import Downstream

_LINGER_SECONDS = 1.0


class Outgoing(NamedTuple):
    """A message, encoded once for any number of streams."""

    frames: list[bytes]
    entry: Entry

    @classmethod
    def encode(cls, message: Downstream, number: int, *, returning: bool = False) -> "Outgoing":
        frames = list(chunks.frames(Downstream, message.SerializeToString()))
        size = sum(map(len, frames))
        return cls(frames, accounting.classify(message, size, number, returning=returning))


class Stream:
    def __init__(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        self.context = context
        self.returning = False
        self.meter: Meter | None = None
        self.closing = False
        self.last_sent = time.monotonic()
        self._queue: asyncio.Queue[Iterable[Outgoing] | None] = asyncio.Queue()
        self._counter = _counter_of(context.peer())
        self._received = 0
        self._last: Outgoing | None = None
        if self._counter is not None:
            self._counter.limit_unsent(CHUNK_BYTES)

    def book_as(self, worker: str, ledger: Ledger, *, returning: bool) -> None:
        self.meter = Meter(ledger, worker, self._counter, "down")
        self.returning = returning

    def send(self, messages: Iterable[Outgoing]) -> None:
        self.last_sent = time.monotonic()
        self._queue.put_nowait(messages)

    def close(self, *, silent: bool) -> None:
        self.closing = True
        self._queue.put_nowait(None)
        if silent and self._counter is not None:
            self._counter.hang_up()

    def end_with(self, last: Outgoing) -> None:
        """Drop what has not begun to leave, and close after one last message."""
        self._last = last
        self.close(silent=False)

    async def write_until_closed(self) -> None:
        while self._last is None and (messages := await self._queue.get()) is not None:
            for message in messages:
                if self._last is not None:
                    break
                await self._write(message)
        if self._last is not None:
            await self._write(self._last)

    async def _write(self, message: Outgoing) -> None:
        if self.meter is not None:
            self.meter.sent(message.entry)
        for frame in message.frames:
            await self.context.write(frame)

    def shows_life(self) -> bool:
        """Whether any byte has come since the last call: part of an upload, or a ping's answer.

        Without a count to go by, an open stream is alive until gRPC's keepalive ends it.
        """
        if self._counter is None:
            return True
        if self.meter is not None:
            self.meter.poll()
        before, self._received = self._received, self._counter.read()[1]
        return self._received > before

    async def settle(self) -> None:
        """Wait briefly for the peer's last bytes, and book them."""
        deadline = time.monotonic() + _LINGER_SECONDS
        try:
            while self._counter and self._counter.is_open() and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            if self.meter is not None:
                self.meter.close()
        finally:
            if self._counter is not None:
                self._counter.close()


def _counter_of(peer: str) -> sockets.SocketCounter | None:
    """Find the socket behind a peer such as `ipv4:192.0.2.1:50000`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    address = Address(host.strip("[]").partition("%")[0], int(port))

    def matches(candidate: socket.socket) -> bool:
        its_host, its_port, *_ = candidate.getpeername()
        return (its_host.removeprefix("::ffff:").partition("%")[0], its_port) == address

    return sockets.find_counter(list(sockets.open_sockets().values()), matches)
