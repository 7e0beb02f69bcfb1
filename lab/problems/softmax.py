"""The kernel for the logistic regression's gradients, over the nonzero entries of its examples.

Examples are the rows of a CSR matrix whose last column is all ones, for the bias. Weights and
gradients are held transposed, as (blocks of classes, columns, `LANES`), so that one entry of an
example costs one vector operation. Gradients leave in the model's own layout.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops.jit import exact, inlined
from ef21.lab.problems.lanes import LANES, add_multiple, load, prefetch, store

Array: TypeAlias = NDArray[Any]


class Examples(NamedTuple):
    starts: Array
    columns: Array
    entries: Array
    labels: Array


@exact
def add_gradients(
    examples: Examples,
    weights: Array,
    classes: int,
    rows: Array,
    bounds: Array,
    out: Array,
    losses: Array,
    sums: Array,
    errors: Array,
) -> None:
    """Add the mean cross-entropy of rows[bounds[i]:bounds[i + 1]] to losses[i], and its gradient
    to out[i]. The scratch `sums` is shaped like the weights and zero; `errors` has a lane a class.
    """
    for worker in range(len(out)):
        first, last = bounds[worker], bounds[worker + 1]
        work = 0
        for row in rows[first:last]:
            work += examples.starts[row + 1] - examples.starts[row]
        # Transposing costs as much as adding one example with an entry in every column.
        direct = work < weights.shape[1]
        for position in range(first, last):
            _prefetch_row(examples, rows[min(position + 2, len(rows) - 1)])
            row = rows[position]
            start, end = examples.starts[row], examples.starts[row + 1]
            columns, entries = examples.columns[start:end], examples.entries[start:end]
            _predict(weights, columns, entries, errors)
            losses[worker] += _compare(errors, classes, examples.labels[row], last - first)
            if direct:
                _add_directly(out[worker], columns, entries, errors[:classes])
            else:
                _add_transposed(sums, columns, entries, errors)
        if not direct:
            _move(sums, classes, out[worker])


@inlined
def _prefetch_row(examples: Examples, row: int) -> None:
    """A batch's rows lie at random, and waiting for them would take as long as the arithmetic."""
    prefetch(examples.labels, row)
    for at in range(examples.starts[row], examples.starts[row + 1], LANES):
        prefetch(examples.entries, at)
        prefetch(examples.columns, at)


@inlined
def _predict(weights: Array, columns: Array, entries: Array, logits: Array) -> None:
    logits[:] = 0
    for block in range(len(weights)):
        total, first = load(logits, block), block * weights.shape[1]
        for at in range(len(columns)):
            total = add_multiple(total, entries[at], load(weights, first + columns[at]))
        store(logits, block, total)


@inlined
def _compare(logits: Array, classes: int, label: int, batch: int) -> float:
    """Turn the logits into (softmax − one-hot) / batch, and return the cross-entropy / batch."""
    largest = logits[0]
    for index in range(1, classes):
        largest = max(largest, logits[index])
    margin, total = largest - logits[label], np.float32(0)
    for index in range(classes):
        logits[index] = np.exp(logits[index] - largest)
        total += logits[index]
    scale = np.float32(1 / batch) / total
    for index in range(classes):
        logits[index] *= scale
    logits[label] -= np.float32(1 / batch)
    return float(margin + np.log(total)) / batch


@inlined
def _add_transposed(sums: Array, columns: Array, entries: Array, errors: Array) -> None:
    for block in range(len(sums)):
        error, first = load(errors, block), block * sums.shape[1]
        for at in range(len(columns)):
            group = first + columns[at]
            store(sums, group, add_multiple(load(sums, group), entries[at], error))


@inlined
def _add_directly(out: Array, columns: Array, entries: Array, errors: Array) -> None:
    features = len(out) // len(errors) - 1
    for index, error in enumerate(errors):
        row = out[index * features :]
        for at in range(len(columns) - 1):
            row[columns[at]] += error * entries[at]
        out[len(errors) * features + index] += error


@inlined
def _move(sums: Array, classes: int, out: Array) -> None:
    """Add the transposed sums to a gradient, and clear them."""
    features = sums.shape[1] - 1
    for index in range(classes):
        source, row = sums[index // LANES, :, index % LANES], out[index * features :]
        for column in range(features):
            row[column] += source[column]
        out[classes * features + index] += source[features]
    for at in range(sums.size):
        sums.flat[at] = 0
