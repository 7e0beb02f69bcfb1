"""Dealing one file's rows to the workers."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ef21.lab.data.rows import Rows

Indices: TypeAlias = NDArray[np.int64]


def split_rows(labels: Indices, workers: int, split: str, seed: int) -> list[Indices]:
    """Each worker's rows. Given a row for each worker, none is left without."""
    # NumPy keeps RandomState's streams fixed, so sites on different versions cut the same shards.
    random = np.random.RandomState(divmod(seed, 1 << 32))
    shuffled = random.permutation(len(labels))
    if split == "iid":
        return np.array_split(shuffled, workers)
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1)
    if split != "label":
        return _dirichlet(classes, workers, float(split.partition(":")[2]), random)
    per_class, remainder = divmod(workers, len(classes))
    if remainder or min(map(len, classes)) < per_class:
        return np.array_split(by_label, workers)
    return [part for rows in classes for part in np.array_split(rows, per_class)]


def hold_out_fifth(rows: Rows) -> tuple[Rows, Rows]:
    """Training and test rows: a fifth of each class is held out, the same whatever the seed."""
    assert rows.labels is not None
    held_out = np.zeros(len(rows), bool)
    held_out[split_rows(rows.labels, 1, "label", seed=0)[0][::5]] = True
    return rows.take(~held_out), rows.take(held_out)


def _dirichlet(
    classes: list[Indices], workers: int, concentration: float, random: np.random.RandomState
) -> list[Indices]:
    """Deal each class in shares drawn from Dir(concentration)."""
    owners = []
    for rows in classes:
        # Gamma(a) is Gamma(a + 1)·U^(1/a). In logarithms, a small a cannot underflow to 0/0.
        logarithms = np.log(random.standard_gamma(concentration + 1, workers))
        logarithms -= random.standard_exponential(workers) / concentration
        shares = np.cumsum(np.exp(logarithms - logarithms.max()))
        owners.append(
            np.searchsorted(shares, (np.arange(len(rows)) + 0.5) / len(rows) * shares[-1])
        )
    owner = np.concatenate(owners)
    sizes = np.bincount(owner, minlength=workers)
    # An empty shard takes one row from a shard that has more than one.
    empty = np.flatnonzero(sizes == 0)
    spare = np.setdiff1d(np.arange(len(owner)), np.unique(owner, return_index=True)[1])
    owner[random.permutation(spare)[: len(empty)]] = empty
    dealt = np.concatenate(classes)[np.argsort(owner, kind="stable")]
    return np.split(dealt, np.cumsum(np.bincount(owner, minlength=workers))[:-1])
