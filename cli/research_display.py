"""Progress bars and result tables for the commands that simulate."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from ef21.cli.units import format_bytes
from ef21.common import methods
from ef21.common.names import printable
from ef21.lab.figures.charts import LABELS, by_curve, power_of_two
from ef21.lab.figures.plan import Figure, Run
from ef21.lab.simulator.results import SimulatedSummary
from ef21.lab.simulator.simulation import Simulation
from ef21.lab.tuning import Trial

_Item = TypeVar("_Item")


class Bars:
    """One bar for the current run's rounds, and one for the curves. Only a terminal shows them."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._rounds = self._progress.add_task("starting", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *details: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def watch(self, simulation: Simulation) -> None:
        job = simulation.job
        if simulation.done == 1:
            label = f"{job.method.name}, n = {job.workers}, γ = {power_of_two(job.step.size)}"
            self._progress.reset(self._rounds, total=simulation.rounds, description=label)
        if simulation.done % (1 + simulation.rounds // 200) == 0:
            self._progress.update(self._rounds, completed=simulation.done)

    def track(self, runs: Iterable[_Item], count: int) -> Iterable[_Item]:
        return self._progress.track(runs, count, description="curves")


def show_summary(summary: SimulatedSummary, folder: Path) -> None:
    scores = [f"loss {summary.loss:.4g}", f"‖∇f‖² {summary.grad_norm_sq:.3g}"]
    if summary.test_accuracy is not None:
        scores.append(f"test accuracy {summary.test_accuracy:.1%}")
    _print(
        f"{summary.method}: {summary.rounds:,} rounds with n = {summary.planned_workers:,} "
        f"in {summary.seconds:.1f} s",
        ", ".join(scores),
        f"Each worker sent {format_bytes(summary.payload_bytes_up)} and received "
        f"{format_bytes(summary.payload_bytes_down)}. The paper would count "
        f"{summary.paper_bits_up:,.0f} bits ({format_bytes(summary.paper_bits_up / 8)}).",
        f"Results are in {printable(str(folder))}",
    )


def show_trials(trials: Sequence[Trial], best: Path) -> None:
    table = Table("γ", "η", LABELS[trials[0].metric], "", box=None)
    for trial in sorted(trials, key=lambda each: (each.job.method.eta, each.job.step.size)):
        mark = "best" if trial is trials[0] else ""
        table.add_row(power_of_two(trial.job.step.size), _eta(trial), _scores([trial]), mark)
    _print(table, f"step.size = {trials[0].job.step.size!r}, saved in {printable(str(best))}")


def show_runs(figure: Figure, runs: Sequence[Run], plot: Path) -> None:
    headers = ("", "γ", "η", "Rounds", "Sent", "Received", LABELS[figure.metric])
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None)
    for (panel, curve), trials in by_curve(runs).items():
        first, cost = trials[0], trials[0].curve[-1].cost
        table.add_row(
            printable(f"{panel}: {curve}" if panel else curve),
            power_of_two(first.job.step.size),
            _eta(first),
            f"{cost.round:,}",
            format_bytes(cost.bytes_up),
            format_bytes(cost.bytes_down),
            _scores(trials),
        )
    _print(table, f"Results are in {printable(str(plot))}, with its numbers in {plot.stem}.csv")


def _eta(trial: Trial) -> str:
    settings = trial.job.method
    return f"{settings.eta:g}" if methods.lookup(settings.name).uses_eta else ""


def _scores(trials: Sequence[Trial]) -> str:
    """The median over the seeds."""
    if any(trial.diverged for trial in trials):
        return "diverged"
    return f"{statistics.median(trial.score for trial in trials):.4g}"


def _print(*items: str | Table) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for item in items:
        console.print(item, soft_wrap=isinstance(item, str))
