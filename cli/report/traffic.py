"""A ledger, reduced to totals, a clock for the rounds, and each worker's rate over time."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ef21.cli.report.logs import Codes, Column, read_columns
from ef21.common.errors import InputError
from ef21.common.storage.ledger import Kind
from ef21.common.storage.tables import from_cell

Floats = NDArray[np.float64]

USES = (
    *("values", "indices", "round headers", "set-up"),
    *("resync", "evaluation", "control", "HTTP/2 and TLS"),
)

_KINDS = {kind: code for code, kind in enumerate(get_args(Kind))}
_DIRECTIONS = {"up": 0, "down": 1, "": 0}
_MOST_INTERVALS = 80


@dataclass
class WorkerTraffic:
    name: str
    totals: tuple[int, int]
    """Up and down, as in all pairs here."""
    rates: Floats
    """Bytes per second in each interval of `Traffic.edges`, a row for each direction."""
    round_bytes: tuple[float, float]
    """Of an update and of a broadcast, over the later half of its rounds."""


@dataclass
class Traffic:
    """Bytes are the socket's where a row has them, and the message's otherwise.

    The clock runs from the first round's first update. It stands still from the last row before
    a gap until the first update after it.
    """

    workers: list[WorkerTraffic] = field(default_factory=list)
    uses: Floats = field(default_factory=lambda: np.zeros((2, len(USES))))
    edges: Floats = field(default_factory=lambda: np.zeros(1))
    rounds: Floats = field(default_factory=lambda: np.zeros(1))
    seconds: Floats = field(default_factory=lambda: np.zeros(1))
    sent: Floats = field(default_factory=lambda: np.zeros(1))
    """The clock, and all bytes so far, at the end of each of `rounds`."""
    gaps: list[float] = field(default_factory=list)
    counts_sockets: bool = True

    @property
    def totals(self) -> tuple[int, int]:
        return sum(w.totals[0] for w in self.workers), sum(w.totals[1] for w in self.workers)


def read_traffic(path: Path, *, growing: bool) -> Traffic:
    traffic, names = Traffic(), Codes()
    rows = _read_rows(path, names, traffic, growing=growing)
    if not len(rows.get("time", ())):
        return traffic
    if not np.isfinite(rows["time"]).all():
        raise InputError(f"{path} holds a time that is not a number")
    if (np.diff(rows["time"]) < 0).any():
        # Sorted by another column in a spreadsheet, or written while the clock was set back.
        order = np.argsort(rows["time"], kind="stable")
        rows = {name: column[order] for name, column in rows.items()}

    is_round, is_gap = rows["kind"] == _KINDS["round"], rows["kind"] == _KINDS["gap"]
    # The clock runs into a row if a round's row lies before it, with no gap between them.
    running = _last_place(is_round) > _last_place(is_gap)
    running &= np.concatenate([[False], running[:-1]])
    clock = np.cumsum(np.diff(rows["time"], prepend=rows["time"][0]) * running)
    traffic.gaps = clock[is_gap].tolist()

    reached = np.maximum.accumulate(rows["round"] * is_round)
    ends = np.append(np.flatnonzero(np.diff(reached)), len(reached) - 1)
    traffic.rounds, traffic.seconds = reached[ends].astype(np.float64), clock[ends]
    traffic.sent = np.cumsum(rows["bytes"], dtype=np.float64)[ends]

    span = clock[is_round].max(initial=0)
    intervals = min(_MOST_INTERVALS, max(1, len(ends) // 3)) if span > 0 else 0
    traffic.edges = np.linspace(0, span, intervals + 1)
    links = _places_by_link(rows["link"], 2 * len(names))
    for cell, code in names.items():
        both = links[2 * code], links[2 * code + 1]
        if cell:
            up, down = (int(rows["bytes"][places].sum()) for places in both)
            rates = [_rates(rows["time"][p], clock[p], rows["bytes"][p], traffic) for p in both]
            update, answer = (_settled_mean(rows["bytes"][p[is_round[p]]]) for p in both)
            worker = WorkerTraffic(from_cell(cell), (up, down), np.array(rates), (update, answer))
            traffic.workers.append(worker)
    return traffic


def _settled_mean(counts: NDArray[np.int64]) -> float:
    return float(counts[len(counts) // 2 :].mean()) if len(counts) else 0.0


def _read_rows(
    path: Path, names: Codes, traffic: Traffic, *, growing: bool
) -> dict[str, NDArray[Any]]:
    """Add up `traffic.uses`, and keep of each row only what the charts need."""
    count = Column(int, np.uint64)
    columns = {
        "time": Column(float, np.float64),
        "round": Column(int, np.uint32),
        "worker": Column(names.__getitem__, np.int32),
        "direction": Column(_DIRECTIONS.__getitem__, np.int8),
        "kind": Column(_KINDS.__getitem__, np.int8),
        **dict.fromkeys(("value_bytes", "index_bytes", "message_bytes"), count),
        "socket_bytes": Column(lambda cell: int(cell) if cell else -1, np.int64),
    }
    kept: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    for block in read_columns(path, columns, growing=growing):
        uncounted = block["socket_bytes"] < 0
        if (uncounted & (block["kind"] != _KINDS["gap"])).any():
            traffic.counts_sockets = False
        messages = block["message_bytes"].astype(np.int64)
        block["bytes"] = np.where(uncounted, messages, block["socket_bytes"])
        block["link"] = 2 * block["worker"] + block["direction"]
        traffic.uses += _uses(block)
        for name in ("time", "round", "kind", "link", "bytes"):
            kept[name].append(block[name])
    # A message that was cut off in flight is longer than what the socket carried of it.
    traffic.uses = traffic.uses.clip(0)
    return {name: np.concatenate(kept.pop(name)) for name in list(kept)}


def _uses(block: dict[str, NDArray[Any]]) -> Floats:
    cells = block["kind"] * 2 + block["direction"]

    def total(column: str) -> Floats:
        """By kind, then by direction."""
        sums = np.bincount(cells, block[column].astype(np.float64), 2 * len(_KINDS))
        return np.asarray(sums, np.float64).reshape(-1, 2)

    values, indices = (total(name)[_KINDS["round"]] for name in ("value_bytes", "index_bytes"))
    messages = total("message_bytes")
    headers = messages[_KINDS["round"]] - values - indices
    others = [messages[_KINDS[kind]] for kind in ("setup", "resync", "evaluation", "control")]
    transport = (total("bytes") - messages).sum(0)
    return np.column_stack([values, indices, headers, *others, transport])


def _last_place(marked: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def _places_by_link(links: NDArray[np.int32], count: int) -> list[NDArray[np.intp]]:
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(links.astype(np.min_scalar_type(count)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(links, minlength=count))[:-1])


def _rates(times: Floats, clock: Floats, counts: NDArray[np.int64], traffic: Traffic) -> Floats:
    """A row's bytes crossed since the row before it, so they are spread over that time."""
    elapsed, on_clock = np.diff(times, prepend=times[:1]), np.diff(clock, prepend=clock[:1])
    # What crossed while the clock stood still belongs to no interval.
    share = np.divide(on_clock, elapsed, out=(clock > 0).astype(np.float64), where=elapsed > 0)
    so_far = np.append(0.0, np.cumsum(counts * share))
    at_edges = np.interp(traffic.edges, np.append(clock[:1].sum(), clock), so_far, left=0)
    return np.asarray(np.diff(at_edges) / np.diff(traffic.edges), np.float64)
