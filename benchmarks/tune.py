"""Find each contestant's settings and shortest schedule, by one search for all.

It starts from a contestant's row in tuned.toml, and rewrites that row. On the MLP it sees only
training data, a sixth of it held out, and also tunes the step size. On text, everyone keeps the
course's rate. DiLoCo's outer rate and momentum are tuned on every course.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from statistics import fmean

import torch
from torch import Tensor

from benchmarks import contestants, courses, emulation, targets
from benchmarks.contestants import Contestant
from benchmarks.courses.base import Course, weights_of
from benchmarks.courses.mlp import Mlp

_MLP_MARGIN = 0.012
"""Fashion-MNIST's test set is harder than its training set: dense SGD scores about a point less
on it than on held-out rows. The rest of the margin is for the luck of the race's seed."""

_SIZE_RATIO = 1.5
_OUTER_RATIO = 1.25
_MOMENTUM_STRIDE = 0.15
_MOST_BATCHES = 32_000

Shortfall = Callable[[Contestant], float]


def judge(trials: Sequence[Course]) -> Shortfall:
    """The mean shortfall over one course's seeds."""
    goals = [targets.target(course) + _MLP_MARGIN * isinstance(course, Mlp) for course in trials]
    train = lru_cache(len(trials))(emulation.train)

    def weights(course: Course, contestant: Contestant) -> Tensor:
        if contestant.argument != "all":
            return train(course, contestant)
        # A single outer step only scales the displacement, so one training serves every rate.
        average = train(course, replace(contestant, outer_rate=1.0))
        return weights_of(course.site(0).model).lerp(average, contestant.outer_rate)

    @cache
    def shortfall(contestant: Contestant) -> float:
        scores = [course.score(weights(course, contestant)) for course in trials]
        print(f"{contestant}: {', '.join(f'{score:.4f}' for score in scores)}", flush=True)
        return fmean(map(trials[0].shortfall, scores, goals))

    return shortfall


def neighbours(course: Course, contestant: Contestant) -> Iterator[Contestant]:
    for sign in (1, -1):
        if isinstance(course, Mlp):
            yield replace(contestant, step_size=_rounded(contestant.step_size * _SIZE_RATIO**sign))
        if contestant.kind != "diloco":
            continue
        rate = _rounded(contestant.outer_rate * _OUTER_RATIO**sign)
        yield replace(contestant, outer_rate=rate)
        # More momentum acts much like a higher rate, so the best settings lie along a ridge.
        momentum = round(contestant.outer_momentum - sign * _MOMENTUM_STRIDE, 2)
        if contestant.argument != "all" and 0 <= momentum < 1:
            yield replace(contestant, outer_momentum=momentum)
            yield replace(contestant, outer_rate=rate, outer_momentum=momentum)


def climb(course: Course, contestant: Contestant, shortfall: Shortfall) -> Contestant:
    """To settings that beat all their neighbours."""
    for neighbour in neighbours(course, contestant):
        if shortfall(neighbour) < shortfall(contestant):
            return climb(course, neighbour, shortfall)
    return contestant


def search(course: Course, contestant: Contestant, shortfall: Shortfall) -> Contestant:
    most = _MOST_BATCHES // contestant.batches_a_step
    climbed_at = 0
    for _ in range(4):
        if not climbed_at / 2 < contestant.steps < climbed_at * 2:
            contestant, climbed_at = climb(course, contestant, shortfall), contestant.steps
        doublings = max(-1.0, min(1.0, shortfall(contestant)))
        steps = min(most, int(_rounded(contestant.steps * 2**doublings, 3)))
        settled = 2 ** abs(doublings) < course.lengthening or steps == contestant.steps
        contestant = replace(contestant, steps=steps)
        if settled:
            break
    return contestant


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("names", nargs="+", help="rows of tuned.toml")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="default: 1 2 3")
    courses.add_options(parser)
    given = parser.parse_args()
    rows = {name: row for name, row in contestants.own_rows(given.course).items() if not row.wraps}
    if not set(given.names) <= set(rows):
        parser.error(f"on {given.course}, it tunes {', '.join(rows)}")
    torch.set_num_threads(1)
    trials = courses.chosen(parser, given)
    if given.course == Mlp.name:
        trials = [replace(course, held_out=True) for course in trials]
    shortfall = judge(trials)
    for name in given.names:
        contestants.record(given.course, best := search(trials[0], rows[name], shortfall))
        print(f"Recorded {best}", flush=True)


if __name__ == "__main__":
    main()
