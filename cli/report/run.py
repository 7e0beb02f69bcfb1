"""All that a report knows of one run folder."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ef21.cli.progress import describe_absence, describe_pace
from ef21.cli.report.logs import Codes, Column, read_columns
from ef21.cli.report.traffic import Floats, Traffic, read_traffic
from ef21.cli.runs import StoredSummary, read_summary
from ef21.cli.units import format_bytes
from ef21.common import tally
from ef21.common.names import POOLED, printable
from ef21.common.storage.run_folder import RunFolder
from ef21.common.storage.tables import from_cell

_MOST_POINTS = 240
_MOST_ABSENCES = 5


class Curve(NamedTuple):
    rounds: Floats
    values: Floats


@dataclass
class Run:
    label: str
    summary: StoredSummary | None
    """A worker's folder has none."""
    traffic: Traffic
    curves: dict[str, Curve]
    """The pooled metrics, by name."""

    @classmethod
    def read(cls, folder: RunFolder, label: str) -> "Run":
        summary = read_summary(folder)
        growing = summary is None or not summary.ended
        traffic = read_traffic(folder.bandwidth, growing=growing)
        return cls(label, summary, traffic, _read_curves(folder.metrics, growing=growing))

    @property
    def timed(self) -> bool:
        """Whether its clock tells of real links."""
        return not (self.summary and self.summary.simulated)

    @property
    def takes_local_steps(self) -> bool:
        if self.summary is not None:
            return tally.takes_local_steps(self.summary)
        strides = np.diff(self.traffic.rounds[self.traffic.rounds > 0])
        return bool(len(strides) and np.median(strides) > 1)

    @property
    def notes(self) -> list[str]:
        """What a reader must know to take the figures rightly."""
        summary, notes = self.summary, []
        if summary is None:
            notes.append("This is one worker's own ledger. The loss is in the master's folder.")
        else:
            notes += _summary_notes(summary, sum(self.traffic.totals))
        if self.timed and not self.traffic.counts_sockets:
            notes.append("Sockets were not counted here, so bytes leave out HTTP/2 and TLS.")
        if gaps := len(self.traffic.gaps):
            times = "once" if gaps == 1 else f"{gaps} times"
            notes.append(f"It was resumed {times}. The time it was down is left out.")
        return [printable(note) for note in notes]


def labels_for(paths: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    resolved = [path.resolve() for path in paths]
    for depth in range(1, 1 + max(len(path.parts) for path in resolved)):
        labels = [printable(str(Path(*path.parts[-depth:]))) for path in resolved]
        if len(set(labels)) == len(labels):
            break
    return labels


def _summary_notes(summary: StoredSummary, logged_bytes: int) -> list[str]:
    notes = [summary.message] if summary.message else []
    if not summary.ended:
        notes.append("The run has not ended. These are its figures so far.")
    elif logged_bytes != sum(summary.wire_bytes):
        notes.append(
            f"bandwidth.csv adds up to {logged_bytes:,} bytes and the summary to "
            f"{sum(summary.wire_bytes):,}, so the ledger is incomplete or was edited."
        )
    if summary.simulated:
        notes.append("Simulated: bytes are payload alone, and no link was timed.")
        if summary.planned_workers > len(summary.workers):
            total = format_bytes(logged_bytes)
            notes.append(f"The {total} are those of the first {len(summary.workers):,} workers.")
    absent = [worker for worker in summary.workers if worker.missing_rounds]
    notes += (describe_absence(worker, summary) for worker in absent[:_MOST_ABSENCES])
    if len(absent) > _MOST_ABSENCES:
        notes.append(f"{len(absent) - _MOST_ABSENCES} more workers missed rounds.")
    if summary.pace_reason:
        notes += describe_pace(summary)
    return [*notes, advice] if (advice := tally.advice(summary)) else notes


def _read_curves(path: Path, *, growing: bool) -> dict[str, Curve]:
    names = Codes()
    columns = {
        "round": Column(int, np.uint32),
        "worker": Column(POOLED.__eq__, np.bool_),
        "name": Column(names.__getitem__, np.int32),
        "value": Column(float, np.float64),
    }
    parts: defaultdict[int, list[Floats]] = defaultdict(list)
    for block in read_columns(path, columns, growing=growing):
        wanted = block["worker"] & np.isfinite(block["value"])
        codes, points = block["name"][wanted], np.array([block["round"], block["value"]])[:, wanted]
        for code in np.unique(codes).tolist():
            parts[code].append(points[:, codes == code])
    return {
        from_cell(cell): _thin(np.concatenate(parts[code], axis=1))
        for cell, code in names.items()
        if code in parts
    }


def _thin(points: Floats) -> Curve:
    """Average ever longer stretches, since a curve changes fastest at its start."""
    points = points[:, np.argsort(points[0], kind="stable")]
    count = points.shape[1]
    if count <= _MOST_POINTS:
        return Curve(*points)
    edges = np.unique((count * np.linspace(0, 1, _MOST_POINTS + 1) ** 2).astype(np.int64))
    return Curve(*np.add.reduceat(points, edges[:-1], axis=1) / np.diff(edges))
