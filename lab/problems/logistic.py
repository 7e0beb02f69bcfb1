"""The paper's nonconvex logistic regression, with every worker's gradient in closed form."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from ef21.common.settings.job import Job
from ef21.lab.problems import softmax
from ef21.lab.problems.lanes import LANES
from ef21.lab.problems.network import Network
from ef21.lab.task import Task


class LogisticRegression(Network):
    """f_i = the mean cross-entropy + λ·Σ x²/(1 + x²). Batches are the cluster's."""

    closed_form = True

    def __init__(self, job: Job, data: str | Path | None, test_data: Path | None) -> None:
        super().__init__(job, data, test_data)
        self._regularization = job.task.regularization
        self._classes, features = self.layout.slots[0].shape
        matrix = sparse.vstack([_with_ones(task) for task in self.tasks], format="csr")
        matrix.sort_indices()
        self._examples = softmax.Examples(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.uint16 if features < 1 << 16 else np.uint32),
            matrix.data,
            torch.cat([task.labels for task in self.tasks]).numpy(),
        )
        self._bounds = np.cumsum([0, *self.samples])
        blocks = math.ceil(self._classes / LANES)
        # Torch aligns its memory, so that no group of lanes straddles two cache lines.
        self._weights, sums = torch.zeros(2, blocks, features + 1, LANES).numpy()
        self._scratch = sums, torch.zeros(blocks * LANES).numpy()

    def gradients(self, x: Tensor, done: int, batch: int, out: Tensor) -> None:
        rows = torch.stack([task.rows(done, batch) for task in self.tasks]).numpy()
        rows += self._bounds[:-1, None]
        self._derive(x.numpy(), rows.ravel(), np.arange(len(out) + 1) * batch, out.numpy())

    def exact_gradients(self, x: Tensor, out: Tensor) -> NDArray[np.float64]:
        losses = self._derive(x.numpy(), np.arange(self._bounds[-1]), self._bounds, out.numpy())
        squares = np.square(x.double().numpy())
        return np.asarray(losses + self._regularization * (squares / (1 + squares)).sum(-1))

    def _derive(
        self, x: softmax.Array, rows: softmax.Array, bounds: softmax.Array, out: softmax.Array
    ) -> softmax.Array:
        """Write the gradients on the given rows, and return the mean cross-entropies."""
        if x.ndim == 2:
            alone = [(x[i], rows, bounds[i : i + 2], out[i : i + 1]) for i in range(len(x))]
            return np.concatenate([self._derive(*worker) for worker in alone])
        out[:] = 2 * self._regularization * x / np.square(1 + x * x)
        matrix, bias = x[: -self._classes].reshape(self._classes, -1), x[-self._classes :]
        for block, first in zip(self._weights, range(0, self._classes, LANES), strict=True):
            lanes = min(LANES, self._classes - first)
            block[:-1, :lanes] = matrix[first : first + lanes].T
            block[-1, :lanes] = bias[first : first + lanes]
        losses = np.zeros(len(out))
        softmax.add_gradients(
            self._examples, self._weights, self._classes, rows, bounds, out, losses, *self._scratch
        )
        return losses


def _with_ones(task: Task) -> Any:
    """A worker's examples and a column of ones. Four in five of MNIST's pixels are zero."""
    inputs = task.inputs
    matrix = sparse.csr_matrix(inputs.numpy()) if isinstance(inputs, Tensor) else inputs.matrix
    ones = sparse.csr_matrix(np.ones((len(inputs), 1), np.float32))
    return sparse.hstack([matrix, ones], format="csr")
