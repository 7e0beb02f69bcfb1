"""The functions f_i of all workers at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.layout import Layout

if TYPE_CHECKING:
    from ef21.lab.problems.buffers import Buffers

MAX_ENTRIES = 1 << 30
"""Of n·d. The simulator holds up to six float32 arrays of that size."""


class Problem(ABC):
    """A point `x` has shape (d,), or (n, d) where each worker has its own. `out` is (n, d)."""

    closed_form: ClassVar[bool] = True
    """Gradients are so cheap that a Python call for each worker would dominate a round."""

    layout: Layout
    start: Tensor
    """x⁰."""
    samples: Sequence[int]
    """The size of each worker's shard."""
    agreement: str = ""
    buffers: "Buffers | None" = None
    """The model's state outside x, if it has any."""
    threaded: bool = False
    """The model is large enough to gain from more than one of torch's threads."""

    @abstractmethod
    def gradients(self, x: Tensor, done: int, batch: int, out: Tensor) -> None:
        """Write each worker's stochastic gradient s for the round after `done` rounds."""

    @abstractmethod
    def exact_gradients(self, x: Tensor, out: Tensor) -> NDArray[np.float64]:
        """Write each ∇f_i(x), and return each f_i(x)."""

    def scores(self, x: Tensor, *, final: bool) -> Iterator[tuple[int, str, float, int]]:
        """What the cluster's workers would report: worker, metric, mean and count."""
        return iter(())


def check_size(workers: int, size: int) -> None:
    if workers * size > MAX_ENTRIES:
        raise InputError(
            f"{workers:,} workers with {size:,} weights each are too many for one process: "
            f"the product's limit is {MAX_ENTRIES:,}"
        )
