"""The paper's search for a step size among the powers of two."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ef21.common import methods
from ef21.common.errors import Diverged, InputError
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import amend
from ef21.lab.problems import Problem
from ef21.lab.problems.synthetic import Synthetic
from ef21.lab.simulator import simulation_of
from ef21.lab.simulator.simulation import Point, Watch, unwatched

EXPONENTS = range(-20, 21)
METRICS = ("grad_norm_sq", "objective", "test_loss", "test_accuracy")

_PATIENCE = 2
"""The search ends when this many step sizes on each side of the best have done worse."""
_BLOW_UP = 100
"""A run is dropped once f has risen by this many times max(1, |f(x⁰)|)."""


@dataclass(frozen=True)
class Trial:
    job: Job
    curve: list[Point]
    diverged: bool
    metric: str

    @property
    def score(self) -> float:
        """The metric's median over the last tenth of the run, or NaN after divergence."""
        if self.diverged:
            return math.nan
        tail = [point for point in self.curve if point.round >= 0.9 * self.curve[-1].round]
        return statistics.median(point.metrics[self.metric] for point in tail)

    @property
    def cost(self) -> float:
        """Orders trials, best first."""
        if self.diverged:
            return math.inf
        return -self.score if self.metric == "test_accuracy" else self.score

    @property
    def overshot(self) -> bool:
        first, last = self.curve[0].metrics, self.curve[-1].metrics
        return self.diverged or last["objective"] > first["objective"]


def default_metric(problem: Problem) -> str:
    """f, wherever ‖∇f‖² is also small at a bad model: a dead network, or saturated weights."""
    return "grad_norm_sq" if isinstance(problem, Synthetic) else "objective"


def attempt(
    job: Job, problem: Problem, metric: str, points: int = 10, watch: Watch = unwatched
) -> Trial:
    """Run a job, evaluating it at `points` even stretches and more often in the last tenth."""
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; the metrics are {', '.join(METRICS)}")
    simulation = simulation_of(job, problem)
    rounds, tail = simulation.rounds, max(2, points // 4)
    marks = {rounds * index // points for index in range(points)}
    marks |= {rounds - rounds * index // (10 * tail) for index in range(tail + 1)}
    curve: list[Point] = []
    try:
        for mark in sorted(marks):
            simulation.advance(mark, watch)
            curve.append(simulation.evaluate(scored=metric.startswith("test_")))
            if metric not in curve[0].metrics:
                raise InputError(f"{metric} needs test data, and this job has none")
            first, last = curve[0].metrics["objective"], curve[-1].metrics["objective"]
            if last - first > _BLOW_UP * max(1.0, abs(first)):
                return Trial(job, curve, True, metric)
    except Diverged:
        if not curve:
            raise
        return Trial(job, curve, True, metric)
    return Trial(job, curve, False, metric)


def search(
    job: Job, run: Callable[[Job], Trial], *, etas: Sequence[float] = (), exhaustive: bool = False
) -> list[Trial]:
    """Try step sizes outward from the job's own, for each η. Returns the trials, best first."""
    if etas and not methods.lookup(job.method.name).uses_eta:
        etas = ()
    variants = [amend(job, {"method.eta": float(eta)}) for eta in etas] or [job]
    start = round(math.log2(job.step.size)) if job.step.size else 0
    start = min(max(start, EXPONENTS[0]), EXPONENTS[-1])
    trials: list[Trial] = []
    for variant in variants:
        tried: dict[int, Trial] = {}
        while (exponent := _next_exponent(tried, start, exhaustive=exhaustive)) is not None:
            tried[exponent] = run(amend(variant, {"step.size": 2.0**exponent}))
        trials += tried.values()
    trials.sort(key=lambda trial: trial.cost)
    if trials[0].diverged:
        raise Diverged(f"{job.method.name} diverged at every step size down to 2^{EXPONENTS[0]}")
    return trials


def _next_exponent(tried: dict[int, Trial], start: int, *, exhaustive: bool) -> int | None:
    if not tried:
        return start
    sound = [exponent for exponent, trial in tried.items() if not trial.overshot]
    if not sound and min(tried) > EXPONENTS[0]:
        return min(tried) - 1
    # Runs that end above their start score erratically, so one of them cannot end the search.
    leaders = [min(group, key=lambda k: tried[k].cost) for group in (list(tried), sound) if group]
    distances = {k: min(abs(k - best) for best in leaders) for k in EXPONENTS if k not in tried}
    near = [k for k, distance in distances.items() if exhaustive or distance <= _PATIENCE]
    return min(near, key=distances.__getitem__, default=None)
