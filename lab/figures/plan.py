"""A figure as data, and the runs that fill it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ef21.common import methods
from ef21.common.errors import Diverged, InputError
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import amend, resolve
from ef21.lab import problems, tuning
from ef21.lab.simulator import simulation_of
from ef21.lab.simulator.simulation import Watch, check_job, unwatched
from ef21.lab.simulator.traffic import Axis

_COMPRESSION = {"method.uplink", "method.downlink", "method.value_bits"}
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Curve:
    label: str
    choices: Choices

    def job(self, shared: Choices, overrides: Choices) -> Job:
        """An uncompressed method ignores the compression that it shares with other curves."""
        choices = shared | self.choices | overrides
        name = choices.get("method.name")
        if isinstance(name, str) and not methods.lookup(name).compresses:
            ignored = _COMPRESSION - self.choices.keys()
            choices = {key: value for key, value in choices.items() if key not in ignored}
        job = resolve(choices, built_in=True)
        check_job(job)
        return job


@dataclass(frozen=True)
class Panel:
    title: str
    curves: Sequence[Curve]
    choices: Choices = field(default_factory=dict)


@dataclass(frozen=True)
class Figure:
    title: str
    panels: Sequence[Panel]
    choices: Choices
    x: Axis
    metric: str
    seeds: int = 1
    points: int = 40
    equal_cost: bool = False
    """Give each curve the rounds in which it spends as much of `x` as its panel's first does."""
    tuned: bool = False
    """Search for each curve's step size on the first seed, starting from the one that it states."""
    etas: Sequence[float] = ()
    overrides: Choices = field(default_factory=dict)
    """A user's settings, which beat all others."""


@dataclass(frozen=True)
class Run:
    panel: str
    curve: str
    trial: tuning.Trial


class Source:
    """Builds problems, and keeps the last one, since reading data can outlast a run."""

    def __init__(self, data: str | Path | None = None, test_data: Path | None = None) -> None:
        self.data = data
        self._test_data = test_data
        self._last: tuple[object, problems.Problem] | None = None

    def problem(self, job: Job) -> problems.Problem:
        task = job.task.model_dump(exclude={"batch", "init_batch", "evaluate_every"})
        key = (job.workers, job.seed, task)
        if self._last is None or self._last[0] != key:
            self._last = None
            self._last = key, problems.build(job, self.data, self._test_data)
        return self._last[1]


def jobs_of(figure: Figure) -> dict[tuple[str, str], Job]:
    """By panel and curve."""
    if not 1 <= figure.seeds <= _MOST_SEEDS:
        raise InputError(f"the number of seeds must be 1 to {_MOST_SEEDS}, not {figure.seeds}")
    return {
        (panel.title, curve.label): curve.job(figure.choices | panel.choices, figure.overrides)
        for panel in figure.panels
        for curve in panel.curves
    }


def run(figure: Figure, source: Source, watch: Watch = unwatched) -> Iterator[Run]:
    def attempt(job: Job) -> tuning.Trial:
        return tuning.attempt(job, source.problem(job), figure.metric, figure.points, watch)

    jobs = jobs_of(figure)
    budgets: dict[str, float] = {}
    for (panel, curve), job in jobs.items():
        if figure.equal_cost:
            first, further = _price(job, source.problem(job), figure.x)
            assert job.rounds is not None
            budget = budgets.setdefault(panel, first + further * (job.rounds - 1))
            rounds = max(1, 1 + round((budget - first) / further)) if further else job.rounds
            if abs(rounds - job.rounds) > 1:
                job = amend(job, {"rounds": rounds})
        trial = tuning.search(job, attempt, etas=figure.etas)[0] if figure.tuned else attempt(job)
        jobs[panel, curve] = trial.job
        yield Run(panel, curve, trial)
    for repeat in range(1, figure.seeds):
        for key, job in jobs.items():
            yield Run(*key, attempt(amend(job, {"seed": job.seed + repeat})))


def _price(job: Job, problem: problems.Problem, axis: Axis) -> tuple[float, float]:
    """The cost of the first round, which may be a dense start, and of each further one."""
    assert job.rounds is not None
    further = min(max(1, job.rounds // 20), 30)
    simulation = simulation_of(job, problem)
    try:
        simulation.advance(1)
        first = simulation.cost().along(axis)
        simulation.advance(1 + further)
    except Diverged:
        if job.step.size < 2.0 ** tuning.EXPONENTS[0]:
            raise
        return _price(amend(job, {"step.size": job.step.size / 16}), problem, axis)
    return first, (simulation.cost().along(axis) - first) / further
