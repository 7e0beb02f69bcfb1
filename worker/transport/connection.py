"""One gRPC stream to the master, on a socket of its own."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from ef21.common.errors import TryAgain
from ef21.common.limits import MAX_MESSAGE_BYTES
from ef21.common.net import channels, frames, sockets
from ef21.common.net.address import Address
from ef21.common.net.runtime import grpc
from ef21.common.net.tokens import Token
from ef21.common.storage.ledger import Entry, Ledger, Meter
from ef21.v1.master_pb2 import Downstream, Progress, Upstream

_TICK_SECONDS = 0.1
_FLUSH_SECONDS = 0.5
_HEARTBEAT_BYTES = 2
_FRAMES_AHEAD = 256
"""Up to 64 MiB, so that a broadcast can arrive while the caller computes."""


@dataclass(frozen=True)
class Endpoint:
    address: Address
    token: Token
    insecure: bool = False
    wait: float | None = None
    """How long to keep dialling, in place of the defaults."""


class Connection:
    """Sending never waits or fails. A broken stream shows in `receive`, as `TryAgain`.

    Ctrl-C inside grpcio could leave one of its locks held. So other threads send and read, and the
    caller meets them only at `SimpleQueue`s, which no interruption can leave half changed.
    """

    def __init__(
        self, endpoint: Endpoint, silence: float, ledger: Ledger | None, *, returning: bool
    ) -> None:
        self.silence = silence
        """How long `receive` waits without a frame before it gives the master up."""
        self.progress_seconds = silence
        """How often it tells the master that a download is advancing."""
        self.round = 0
        self.arrived = 0.0
        """When the last frame that was taken had come in."""
        self._endpoint = endpoint
        self._returning = returning
        self._assembler = frames.Assembler(Downstream)
        self._book = None if ledger is None else _Bookkeeper(ledger)
        self._last_sent = time.monotonic()
        self._outbox: SimpleQueue[Iterable[frames.Encoded] | None] = SimpleQueue()
        self._inbox: SimpleQueue[tuple[bytes, float] | None] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._failure: Exception | None = None
        """What `receive` raises from now on, whatever has arrived."""
        self._ending: Exception | None = None
        """What it raises after the last frame."""
        self._cut = self._closed = False
        self._channel = channels.open_channel(
            endpoint.address, endpoint.token, insecure=endpoint.insecure
        )
        threading.Thread(target=self._converse, name="ef21-reader", daemon=True).start()

    @property
    def broken(self) -> bool:
        """After an orderly end, the master's last messages are still to be received."""
        return self._cut or (self._ending is not None and self._inbox.qsize() <= 1)

    def send(self, messages: Iterable[Upstream]) -> None:
        """A list is encoded at once. Anything else is read on another thread, as frames leave."""
        if messages:
            self._last_sent, number = time.monotonic(), self.round
            encoded = (frames.encode(m, number, returning=self._returning) for m in messages)
            self._outbox.put(list(encoded) if isinstance(messages, list) else encoded)

    def receive(self) -> Downstream:
        """An interruption may lose a message, after which only `send` and `close` are of use."""
        while True:
            frame = self._next_frame()
            self._show_progress(frame)
            if assembled := self._assembler.feed(frame, MAX_MESSAGE_BYTES):
                if self._book is not None:
                    entry = frames.classify(*assembled, self.round, returning=self._returning)
                    self._book.add(entry, sent=False)
                return assembled[0]

    def book_as(self, worker: str) -> None:
        """Start writing to the worker's own ledger, if it keeps one, once its name is known."""
        if self._book is not None:
            self._book.start(worker, self._endpoint.address.port)

    def abort(self, reason: str) -> None:
        """Make `receive` raise. Safe in a signal handler, since it takes no lock."""
        self._failure = TryAgain(reason)

    def close(self, *, flush_seconds: float = 0.0) -> None:
        """End the stream, first giving the master that long to read what was sent."""
        self._outbox.put(None)
        try:
            self._failure, self.silence = None, flush_seconds
            deadline = time.monotonic() + flush_seconds
            with suppress(Exception):
                while self._ending is None and time.monotonic() < deadline:
                    self._next_frame()
        finally:
            self._closed = True
            self._taken.put(None)
            self._channel.close()
            self._assembler.close()
            if self._book is not None:
                self._book.close()

    def _next_frame(self) -> bytes:
        # It counts its own waits, so time in which this process stood still is not held against
        # the master.
        waited = 0.0
        while self._failure is None:
            try:
                item = self._inbox.get(timeout=_TICK_SECONDS)
            except Empty:
                if (waited := waited + _TICK_SECONDS) > self.silence:
                    silent = f"no answer in {self.silence:.0f} s"
                    self.abort(channels.with_route(silent, self._endpoint.address))
                continue
            if item is not None:
                self._taken.put(None)
                frame, self.arrived = item
                return frame
            self._failure = self._failure or self._ending
        raise self._failure

    def _converse(self) -> None:
        """Only so much is read ahead, so a receiver that falls far behind holds the sender back."""
        endpoint = self._endpoint
        try:
            train: Any = self._channel.stream_stream(channels.TRAIN)
            # Kept in an attribute, so that a forked child never finalizes it, which cancels it.
            self._call = train(self._outgoing_frames(), metadata=(endpoint.token.authorization,))
        except ValueError:  # The channel has been closed already.
            return
        self._call.add_done_callback(self._note_status)
        with suppress(grpc.RpcError):
            for count, frame in enumerate(self._call, 1):
                self._inbox.put((frame, time.perf_counter()))
                self._show_progress(frame)
                if count >= _FRAMES_AHEAD and not self._closed:
                    self._taken.get()
        self._ending = channels.explain(self._call, endpoint.address, insecure=endpoint.insecure)
        self._inbox.put(None)

    def _show_progress(self, frame: bytes) -> None:
        quiet = time.monotonic() - self._last_sent >= self.progress_seconds
        if quiet and len(frame) > _HEARTBEAT_BYTES:
            self.send([Upstream(progress=Progress())])

    def _note_status(self, call: grpc.Call) -> None:
        self._cut = call.code() != grpc.StatusCode.OK

    def _outgoing_frames(self) -> Iterator[bytes]:
        """grpcio runs this on a thread of its own, and asks for a frame when the last has left."""
        try:
            for messages in iter(self._outbox.get, None):
                for message in messages:
                    if self._book is not None:
                        self._book.add(message.entry, sent=True)
                    yield from message.frames
        except Exception as error:
            # With a message missing, nothing that follows could be understood.
            self._failure = error


class _Bookkeeper:
    """Feeds the worker's own ledger, and holds the greeting until the worker has a name."""

    def __init__(self, ledger: Ledger) -> None:
        """Make it before dialling, since it knows the connection's socket by being new."""
        self._ledger = ledger
        self._older_sockets = sockets.open_sockets()
        self._counter: sockets.SocketCounter | None = None
        self._meter: Meter | None = None
        self._early: list[tuple[bool, Entry]] = []
        self._fault: OSError | None = None
        self._lock = threading.Lock()

    def add(self, entry: Entry, *, sent: bool) -> None:
        with self._lock:
            if fault := self._fault:
                self._fault = None
                raise fault
            self._enter(sent, entry)

    def start(self, worker: str, port: int) -> None:
        def matches(candidate: socket.socket) -> bool:
            return bool(candidate.getpeername()[1] == port)

        now_open = sockets.open_sockets()
        new = [now_open[inode] for inode in now_open.keys() - self._older_sockets.keys()]
        with self._lock:
            self._counter = sockets.find_counter(new, matches)
            self._meter = Meter(self._ledger, worker, self._counter, "up")
            for sent, entry in self._early:
                self._enter(sent, entry)
        threading.Thread(target=self._keep_flushing, name="ef21-ledger", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            if self._meter is not None:
                self._meter.close()
            if self._counter is not None:
                self._counter.close()
            self._meter = self._counter = None

    def _keep_flushing(self) -> None:
        """A full disk is reported by the next `add`."""
        while self._meter is not None:
            time.sleep(_FLUSH_SECONDS)
            with self._lock:
                try:
                    if self._meter is not None:
                        self._meter.flush()
                except OSError as error:
                    self._fault = error

    def _enter(self, sent: bool, entry: Entry) -> None:
        if self._meter is None:
            self._early.append((sent, entry))
        else:
            (self._meter.sent if sent else self._meter.received)(entry)
