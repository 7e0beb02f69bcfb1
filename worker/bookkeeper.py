"""Entering one connection's messages into the worker's own ledger."""

import threading

from ef21.common.ledger import Entry, Meter
from ef21.common.net import sockets
from ef21.common.wire import accounting
from ef21.v1.master_pb2 import Downstream, Upstream


class Bookkeeper:
    """Feeds a meter from two threads, and holds the greeting until the worker has a name."""

    def __init__(self) -> None:
        self.counter: sockets.SocketCounter | None = None
        self.open = True
        """Whether it has a use for messages."""
        self._meter: Meter | None = None
        self._early: list[tuple[bool, Entry]] | None = []
        self._fault: OSError | None = None
        self._lock = threading.Lock()

    def add(
        self, message: Upstream | Downstream, size: int, number: int, *, returning: bool
    ) -> None:
        entry = accounting.classify(message, size, number, returning=returning)
        with self._lock:
            if fault := self._fault:
                self._fault = None
                raise fault
            self._enter(isinstance(message, Upstream), entry)

    def start(self, meter: Meter | None) -> None:
        with self._lock:
            early, self._early, self._meter = self._early or [], None, meter
            self.open = meter is not None
            for sent, entry in early:
                self._enter(sent, entry)

    def flush(self) -> None:
        """Runs in the background, so a full disk is reported by the next `add`."""
        with self._lock:
            try:
                if self._meter is not None:
                    self._meter.flush()
            except OSError as error:
                self._fault = error

    def close(self) -> None:
        with self._lock:
            if self._meter is not None:
                self._meter.close()
            if self.counter is not None:
                self.counter.close()
            self._meter = self._early = self.counter = None

    def _enter(self, sent: bool, entry: Entry) -> None:
        if self._early is not None:
            self._early.append((sent, entry))
        elif self._meter is not None:
            (self._meter.sent if sent else self._meter.received)(entry)
