"""The tables that the terminal and the page share, as text."""

from collections import Counter
from typing import NamedTuple

from ef21.cli.report.run import Run
from ef21.cli.report.traffic import WorkerTraffic
from ef21.cli.status_table import pace_of
from ef21.cli.units import (
    format_bytes,
    format_duration,
    format_metric,
    format_number,
    format_rate,
)
from ef21.common import tally
from ef21.common.limits import MAX_WORKERS
from ef21.common.names import natural_order
from ef21.common.summary import WorkerSummary

_OVERVIEW = (
    *("status", "method", "uplink", "downlink", "workers", "parameters"),
    *("steps", "rounds", "local steps", "time"),
    *("loss", "test accuracy", "bytes up", "bytes down", "dense would be", "saving"),
)
_BRIEF = ("worker", "uplink", "up", "down", "mean up", "mean down", "last")
_FULL = (
    *("worker", "samples", "uplink", "loss", "test accuracy", "up", "down", "mean up", "mean down"),
    *("compute ms", "compress ms", "wait ms", "last"),
)
_MOST_UPLINKS = 2
_RUNS_ACROSS = 4


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def overview(runs: list[Run], *, narrow: bool = True) -> Table:
    """A column for each run or, where they would not fit, a row of its main figures."""
    facts = [_facts(run) for run in runs]
    if narrow and len(runs) > _RUNS_ACROSS:
        names = ["rounds", "time", "loss", "test accuracy", "bytes up", "bytes down", "saving"]
        names = ["steps"] * any("steps" in known for known in facts) + names
        rows = [
            [run.label, *(known.get(name, "") for name in names)]
            for run, known in zip(runs, facts, strict=True)
        ]
        return Table(["run", *(name.replace(" ", "\n") for name in names)], rows)
    rows = [[name, *(known.get(name, "") for known in facts)] for name in _OVERVIEW]
    return Table(["", *(run.label for run in runs)], [row for row in rows if any(row[1:])])


def workers(run: Run, *, brief: bool) -> Table:
    summaries = {worker.name: worker for worker in run.summary.workers} if run.summary else {}
    busiest = sorted(run.traffic.workers, key=lambda worker: -sum(worker.totals))[:MAX_WORKERS]
    facts = [
        _worker_facts(run, worker, summaries.get(worker.name))
        for worker in sorted(busiest, key=lambda worker: natural_order(worker.name))
    ]
    names = [name for name in (_BRIEF if brief else _FULL) if any(f.get(name) for f in facts)]
    return Table(names, [[known.get(name, "") for name in names] for known in facts])


def _facts(run: Run) -> dict[str, str]:
    summary, traffic = run.summary, run.traffic
    up, down = map(format_bytes, traffic.totals)
    facts = {"bytes up": up, "bytes down": down}
    if summary is None:
        # A worker's ledger numbers its rounds by their steps, and lacks those before it joined.
        unit = "steps" if run.takes_local_steps else "rounds"
        done, seconds = int(traffic.rounds[-1]), float(traffic.seconds[-1])
        return facts | {unit: f"{done:,}", "time": format_duration(seconds)}
    if run.takes_local_steps:
        facts |= {"steps": f"{summary.rounds:,}", "local steps": f"{summary.local_steps:,}"}
    uplinks = Counter(worker.uplink for worker in summary.workers if worker.uplink)
    dense = sum(worker.dense_bytes for worker in summary.workers)
    return facts | {
        "status": summary.status + (", simulated" if summary.simulated else ""),
        "method": summary.method,
        "uplink": ", ".join(uplinks) if len(uplinks) <= _MOST_UPLINKS else f"{len(uplinks)} kinds",
        "downlink": summary.downlink,
        "workers": f"{summary.planned_workers if summary.simulated else len(summary.workers):,}",
        "parameters": f"{summary.parameters:,}" if summary.parameters else "",
        "rounds": f"{tally.rounds_played(summary):,}",
        "time": format_duration(summary.seconds) if run.timed else "",
        "loss": format_metric("loss", summary.loss),
        "test accuracy": format_metric("test_accuracy", summary.test_accuracy),
        "dense would be": format_bytes(dense or None),
        "saving": f"{format_number(summary.saving)}x" if summary.saving else "",
    }


def _worker_facts(run: Run, worker: WorkerTraffic, summary: WorkerSummary | None) -> dict[str, str]:
    up, down = map(format_bytes, worker.totals)
    facts = {"worker": worker.name, "up": up, "down": down}
    if run.timed and worker.rates.size:
        facts["mean up"], facts["mean down"] = map(format_rate, worker.rates.mean(axis=1))
    if summary is None or run.summary is None:
        return facts
    facts |= {
        "samples": f"{summary.samples:,}" if summary.samples else "",
        "uplink": summary.uplink,
        "loss": format_metric("loss", summary.metrics.get("loss")),
        "test accuracy": format_metric("test_accuracy", summary.metrics.get("test_accuracy")),
    }
    if pace := pace_of(summary, run.summary):
        times = (format_number(1000 * seconds) for seconds in pace.seconds)
        facts |= zip(("compute ms", "compress ms", "wait ms"), times, strict=True)
        facts["last"] = f"{pace.held_up:.0%}"
    return facts
