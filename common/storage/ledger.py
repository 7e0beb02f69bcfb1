"""bandwidth.csv: one row for each message, with its bytes as encoded and as the kernel saw them."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ef21.common.net.sockets import SocketCounter
from ef21.common.storage.tables import TableWriter, as_field, from_cell, read_rows

COLUMNS = (
    *("time", "round", "worker", "direction", "kind"),
    *("value_bytes", "index_bytes", "message_bytes", "socket_bytes"),
)

Direction = Literal["up", "down"]
Kind = Literal["round", "setup", "resync", "evaluation", "control", "gap"]

_BATCH_ROWS = 256


class Entry(NamedTuple):
    kind: Kind
    round: int
    message_bytes: int
    value_bytes: int = 0
    index_bytes: int = 0


@dataclass(slots=True)
class Totals:
    payload_bytes: int = 0
    message_bytes: int = 0
    socket_bytes: int | None = None
    last_round: int = 0

    def add(self, entry: Entry, socket_bytes: int | None) -> None:
        self.payload_bytes += entry.value_bytes + entry.index_bytes
        self.message_bytes += entry.message_bytes
        if socket_bytes is not None:
            self.socket_bytes = (self.socket_bytes or 0) + socket_bytes
        if entry.kind == "round":
            self.last_round = entry.round


class Ledger:
    def __init__(self, path: Path) -> None:
        """Open a ledger, or continue one."""
        self.totals: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)
        """By worker and direction."""
        self._unwritten: list[tuple[float, str, Direction, Entry, int | None]] = []
        last = None
        for last in read_rows(path):
            if last["kind"] != "gap":
                self._recount(last)
        self._table = TableWriter(path, COLUMNS)
        if last is not None and last["kind"] != "gap":
            # Nothing was counted between the last row and now, and a crash loses unwritten rows.
            self._table.write((f"{time.time():.4f}", last["round"], "", "", "gap", 0, 0, 0, ""))

    def _recount(self, row: dict[str, str]) -> None:
        kind: Kind = "round" if row["kind"] == "round" else "control"
        numbers = (int(row[c]) for c in ("round", "message_bytes", "value_bytes", "index_bytes"))
        socket_bytes = int(row["socket_bytes"]) if row["socket_bytes"] else None
        totals = self.totals[from_cell(row["worker"]), row["direction"]]
        totals.add(Entry(kind, *numbers), socket_bytes)

    def write(
        self, worker: str, direction: Direction, entry: Entry, socket_bytes: int | None
    ) -> None:
        """Rows and totals follow at the next flush, since they are far cheaper in bulk."""
        self._unwritten.append((time.time(), worker, direction, entry, socket_bytes))
        if len(self._unwritten) >= _BATCH_ROWS:
            self._write_rows()

    def flush(self) -> None:
        self._write_rows()
        self._table.flush()

    def close(self) -> None:
        try:
            self._write_rows()
        finally:
            self._table.close()

    def _write_rows(self) -> None:
        rows, self._unwritten, lines = self._unwritten, [], []
        for stamp, worker, direction, entry, socket_bytes in rows:
            totals = self.totals[worker, direction]
            if entry.kind == "round" and entry.round <= totals.last_round:
                entry = entry._replace(kind="resync")
            totals.add(entry, socket_bytes)
            kind, number, message_bytes, value_bytes, index_bytes = entry
            lines.append(
                f"{stamp:.4f},{number},{as_field(worker)},{direction},{kind},{value_bytes},"
                f"{index_bytes},{message_bytes},{'' if socket_bytes is None else socket_bytes}\n"
            )
        self._table.write_lines(lines)


class Meter:
    """Books one connection's messages, each with the growth of the socket's count since the last.

    A sent message has not left when `send` returns. Its row waits until the kernel has had as many
    bytes acknowledged as it holds, so that a row is never dated before its bytes crossed the link.
    """

    def __init__(
        self, ledger: Ledger, worker: str, counter: SocketCounter | None, outgoing: Direction
    ) -> None:
        self._ledger = ledger
        self._worker = worker
        self._counter = counter
        self._outgoing = outgoing
        self._incoming: Direction = "up" if outgoing == "down" else "down"
        self._booked_sent = self._booked_received = 0
        self._in_flight: deque[Entry] = deque()
        self._round = 0

    def sent(self, entry: Entry) -> None:
        self._round = entry.round
        if self._counter is None:
            self._ledger.write(self._worker, self._outgoing, entry, None)
        else:
            self._in_flight.append(entry)

    def received(self, entry: Entry) -> None:
        growth = None
        if self._counter is not None:
            sent, received = self._counter.read()
            self._book_acknowledged(sent)
            growth, self._booked_received = received - self._booked_received, received
        self._ledger.write(self._worker, self._incoming, entry, growth)

    def poll(self) -> None:
        if self._counter is not None and self._in_flight:
            self._book_acknowledged(self._counter.read()[0])

    def flush(self) -> None:
        self.poll()
        self._ledger.flush()

    def close(self) -> None:
        """Book what is left: messages cut off in flight, pings, and the closing handshake."""
        if self._counter is not None:
            self._in_flight.append(Entry("control", self._round, 0))
            self._book_acknowledged(self._counter.read()[0], closing=True)
            self.received(Entry("control", self._round, 0))

    def _book_acknowledged(self, sent: int, *, closing: bool = False) -> None:
        unbooked, in_flight = sent - self._booked_sent, self._in_flight
        while in_flight and (closing or in_flight[0].message_bytes <= unbooked):
            entry = in_flight.popleft()
            share = min(unbooked, entry.message_bytes)
            # When one reading covers several messages, their framing goes to the last of them.
            if not in_flight or not (closing or in_flight[0].message_bytes <= unbooked - share):
                share = unbooked
            unbooked -= share
            self._booked_sent += share
            self._ledger.write(self._worker, self._outgoing, entry, share)
