"""The figures that a user can ask for: one of the paper's, or a comparison on their own job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ef21.common.errors import InputError
from ef21.common.settings.choices import Choices, parse_assignments
from ef21.lab import tuning
from ef21.lab.figures.paper import EXPERIMENTS
from ef21.lab.figures.plan import Curve, Figure, Panel, Source, jobs_of
from ef21.lab.simulator.traffic import Axis

DEFAULT_CONTENDERS = ("ef21-sgdm", "ef21-sgd", "ef14-sgd", "sgdm")


def reproduction(
    name: str, source: Source, overrides: Choices, *, quick: bool, tuned: bool, seeds: int | None
) -> tuple[Figure, list[str]]:
    """A figure of the paper, and notes on how this run departs from it."""
    number = name.lower().removeprefix("figure").lstrip("-_ ")
    experiment = {str(key): value for key, value in EXPERIMENTS.items()}.get(number)
    if experiment is None:
        raise InputError(f"the paper has Figures 1 to {len(EXPERIMENTS)}, and no {name!r}")
    figure, dataset = experiment.figure, experiment.dataset
    if seeds is None:
        seeds = min(figure.seeds, 3) if quick else figure.seeds
    figure = replace(
        figure,
        title=f"Figure {number}: {figure.title}",
        seeds=seeds,
        tuned=tuned,
        overrides=(experiment.quick if quick else {}) | overrides,
    )
    first = next(iter(jobs_of(figure).values()))
    if dataset is not None and source.data is None:
        raise InputError(f"Figure {number} needs --data: {dataset.name}, or a set to stand in")
    problem, notes = source.problem(first), []
    if dataset is not None:
        genuine = (sum(problem.samples), problem.layout.size) == (dataset.rows, dataset.parameters)
        role = "" if genuine else f", as a stand-in for {dataset.name}"
        notes.append(f"Data: {Path(str(source.data)).name}{role}.")
        if not genuine:
            figure = replace(figure, title=f"Figure {number}: on a stand-in for {dataset.name}")
    if figure.overrides:
        changes = ", ".join(f"{key} = {value}" for key, value in figure.overrides.items())
        notes.append(f"Unlike the paper: {changes}.")
    notes.append("Step sizes are tuned for the end." if tuned else "The paper's step sizes.")
    return figure, notes


def comparison(
    choices: Choices,
    contenders: Sequence[str],
    source: Source,
    *,
    axis: Axis,
    metric: str | None,
    seeds: int,
    etas: Sequence[float],
) -> Figure:
    """Each contender is a method's name, then any settings of its own: NAME,KEY=VALUE,..."""
    curves = [_contender(text) for text in dict.fromkeys(contenders or DEFAULT_CONTENDERS)]
    figure = Figure("Each method tuned, at equal cost", [Panel("", curves)], choices, axis, "")
    figure = replace(figure, seeds=seeds, points=20, equal_cost=True, tuned=True, etas=etas)
    first = next(iter(jobs_of(figure).values()))
    return replace(figure, metric=metric or tuning.default_metric(source.problem(first)))


def _contender(text: str) -> Curve:
    name, *assignments = (part.strip() for part in text.split(","))
    if not all("=" in assignment for assignment in assignments):
        raise InputError(
            f"--method takes one name and its settings, as in ef21-sgdm,method.uplink=sign, "
            f"not {text!r}; repeat --method for each method"
        )
    return Curve(text, parse_assignments(assignments) | {"method.name": name})
