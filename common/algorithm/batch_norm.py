"""Noticing that the sites' BatchNorm statistics differ, and fixing them for the rest of the run.

A layer that normalizes by each site's own batches learns to rely on which site a batch is from,
and then fails on pooled statistics. Refreshing shared ones does not work either: the gradient
cannot see the refresh, so the two keep undoing each other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ef21.common.algorithm import buffers
from ef21.common.algorithm.buffers import BUFFER_ROUNDS
from ef21.common.algorithm.schedules import passes
from ef21.common.settings.job import Job

RAMP_ROUNDS = 100
"""Fixing the statistics makes the loss steeper at once, so the step size warms up again."""
_MOST_SKEW = 0.003
"""The share of a layer's variance that may lie between sites, whatever its cause."""
_LEAST_RATIO = 2
"""Of that share to what sampling alone would give. See docs/explanation/batch-norm.md."""

NOTICE = (
    "the sites' BatchNorm statistics differ, so every worker now normalizes with fixed, shared "
    f"ones, and the step size warms up again over {RAMP_ROUNDS} rounds. "
    "cluster.fix_batch_norm = false prevents this"
)


class Offer(NamedTuple):
    """One worker's changed buffers and their sampling noise, by their rows in the table."""

    weight: float
    buffers: dict[int, Tensor]
    noise: dict[int, float]


def ramp(fixed_round: int, number: int) -> float:
    """The factor on the step sizes of round `number`."""
    return min(1.0, (number - fixed_round) / RAMP_ROUNDS) if fixed_round else 1.0


def merge(
    job: Job,
    layers: Sequence[tuple[int, int]],
    fixed_round: int,
    done: int,
    number: int,
    offers: Sequence[Offer],
) -> tuple[dict[int, Tensor], int]:
    """Merge the buffers of the round from `done` to `number`. Return the fixing round too, or 0.

    `layers` holds the rows of each running mean and its running variance.
    """
    merged = buffers.merge((offer.weight, offer.buffers) for offer in offers)
    if fixed_round or not merged:
        # A worker that lagged behind may still offer its own.
        fixed = {row for layer in layers for row in layer}
        return {row: value for row, value in merged.items() if row not in fixed}, fixed_round
    if not (job.cluster.fix_batch_norm and passes(BUFFER_ROUNDS, done, number)) or job.ends_by(
        number
    ):
        return merged, 0
    # Each comparison is another chance for noise to pass, so the bar rises with their number.
    bar = _LEAST_RATIO + math.log(number // BUFFER_ROUNDS)
    pooled, large, real = {}, False, False
    for mean, variance in layers:
        if mean in merged and variance in merged:
            between = _variance_between(offers, mean, merged[mean])
            total = merged[variance].double() + between
            pooled[variance] = total.to(merged[variance].dtype)
            skew = (between / total).nan_to_num(0).mean().item()
            large |= skew > _MOST_SKEW
            real |= skew > bar * _skew_by_chance(offers, mean)
    # These need not be one layer. Each takes out much of the sites' offset, so the first shows
    # best that it is real, though it may be small there.
    return (merged | pooled, number) if large and real else (merged, 0)


def _variance_between(offers: Sequence[Offer], row: int, mean: Tensor) -> Tensor:
    squares = (
        (offer.weight, {row: torch.square(offer.buffers[row].double() - mean.double())})
        for offer in offers
        if row in offer.buffers
    )
    return buffers.merge(squares)[row]


def _skew_by_chance(offers: Sequence[Offer], row: int) -> float:
    """The expected variance of independent sites about their weighted mean: Σ w·(1 − w)·noise."""
    sites = [(offer.weight, offer.noise.get(row, 0.0)) for offer in offers if row in offer.buffers]
    total = sum(weight for weight, _ in sites)
    return sum(weight * (total - weight) * noise for weight, noise in sites) / total**2
