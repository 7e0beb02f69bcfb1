"""Find each contestant's step size and shortest schedule, by one search for all.

The search sees only training data, a sixth of it held out, and other seeds than the race's.
It starts from a contestant's row in tuned.toml, and rewrites that row.
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import contestants, course, emulation
from benchmarks.contestants import Contestant

GOAL = course.TARGET + 0.012
"""Fashion-MNIST's test set is harder than its training set: dense SGD scores about a point less
on it than on held-out rows. The rest of the margin is for the luck of the race's seed."""

_GAIN_PER_DOUBLING = 0.009
"""Roughly what twice the steps add to the accuracy. It sets only the stride of the search."""
_SIZE_RATIO = 1.5
_MOST_BATCHES = 32_000

Score = Callable[[Contestant], float]


def scorer(data: Path, seeds: int) -> Score:
    fields = [course.load(data, seed, held_out=True)[0] for seed in range(1, seeds + 1)]
    starts = [deepcopy(tasks[0].model.state_dict()) for tasks in fields]

    @cache
    def score(contestant: Contestant) -> float:
        accuracies = []
        for tasks, start in zip(fields, starts, strict=True):
            tasks[0].model.load_state_dict(start)
            emulation.train(contestant, tasks)
            accuracies.append(course.accuracy(tasks, tasks[0].model.state_dict()))
        print(f"{contestant}: {', '.join(f'{a:.2%}' for a in accuracies)}", flush=True)
        return fmean(accuracies)

    return score


def best_size(contestant: Contestant, score: Score) -> Contestant:
    """Climb to a step size that beats both its neighbours."""
    for ratio in (_SIZE_RATIO, 1 / _SIZE_RATIO):
        start = contestant
        while True:
            neighbour = replace(contestant, step_size=float(f"{contestant.step_size * ratio:.2g}"))
            if score(neighbour) <= score(contestant):
                break
            contestant = neighbour
        if contestant != start:
            break
    return contestant


def search(contestant: Contestant, score: Score) -> Contestant:
    most = _MOST_BATCHES // (contestant.argument if contestant.kind == "fedavg" else 1)
    sized_at = 0
    for _ in range(4):
        if not sized_at / 2 < contestant.steps < sized_at * 2:
            contestant, sized_at = best_size(contestant, score), contestant.steps
        doublings = max(-1.0, min(1.0, (GOAL - score(contestant)) / _GAIN_PER_DOUBLING))
        steps = min(most, round(contestant.steps * 2**doublings / 10) * 10)
        settled = abs(doublings) < 0.15 or steps == contestant.steps
        contestant = replace(contestant, steps=steps)
        if settled:
            break
    return contestant


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    table = contestants.own_rows()
    parser.add_argument("names", nargs="+", choices=table)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=course.DATA)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    score = scorer(arguments.data, arguments.seeds)
    for name in arguments.names:
        contestants.record(best := search(table[name], score))
        print(f"Recorded {best}", flush=True)


if __name__ == "__main__":
    main()
