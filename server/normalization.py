"""Noticing that the sites' BatchNorm statistics differ, and fixing them for the rest of the run.

A layer that normalizes by each site's own batches learns to rely on which site a batch is from,
and then fails on pooled statistics. Refreshing shared ones does not work either: the gradient
cannot see the refresh, so the two keep undoing each other.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ef21.common.manifest import Manifest
from ef21.common.settings.job import Job
from ef21.server import buffers
from ef21.v1.round_pb2 import Carried

Offers = Sequence[tuple[float, dict[int, Tensor]]]

SETTLED_ROUND = 50
"""Until here, running statistics still remember how they started."""
RAMP_ROUNDS = 100
"""Fixing the statistics makes the loss steeper at once, so the step size warms up again."""
_MOST_SKEW = 0.003
"""Shuffled batches of 32 gave at most 0.001, and a split by label at least 0.009."""

NOTICE = (
    "the sites' BatchNorm statistics differ, so every worker now normalizes with fixed, shared "
    f"ones, and the step size warms up again over {RAMP_ROUNDS} rounds. "
    "cluster.fix_batch_norm = false prevents this"
)


def ramp(carried: Carried, number: int) -> float:
    """The factor on the step sizes of round `number`."""
    fixed = carried.statistics_round
    return min(1.0, (number - fixed) / RAMP_ROUNDS) if fixed else 1.0


def merge(
    job: Job, manifest: Manifest, carried: Carried, number: int, offers: Offers
) -> dict[int, Tensor]:
    """Merge round `number`'s buffers. If the sites disagree, fix the statistics, in `carried`."""
    merged = buffers.merge(offers)
    if not merged:
        return merged
    layers = list(_layers(manifest))
    if carried.statistics_round:
        # A worker that lagged behind may still offer its own.
        fixed = {row for layer in layers for row in layer}
        return {row: value for row, value in merged.items() if row not in fixed}
    if not job.cluster.fix_batch_norm or number < SETTLED_ROUND or number == job.rounds:
        return merged
    pooled, skew = {}, 0.0
    for mean, variance in layers:
        if mean in merged and variance in merged:
            between = _variance_between(offers, mean, merged[mean])
            total = merged[variance].double() + between
            pooled[variance] = total.to(merged[variance].dtype)
            skew = max(skew, (between / total).nan_to_num(0).mean().item())
    if skew <= _MOST_SKEW:
        return merged
    carried.statistics_round = number
    return merged | pooled


def _layers(manifest: Manifest) -> Iterator[tuple[int, int]]:
    """The rows of each layer's running mean and running variance."""
    for row, mean in manifest.buffers.items():
        variance = manifest.buffers.get(mean.variance_row) if mean.variance_row else None
        if variance is not None and variance.shape == mean.shape:
            yield row, mean.variance_row


def _variance_between(offers: Offers, row: int, mean: Tensor) -> Tensor:
    squares = (
        (weight, {row: torch.square(offered[row].double() - mean.double())})
        for weight, offered in offers
        if row in offered
    )
    return buffers.merge(squares)[row]
