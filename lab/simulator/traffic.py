"""What a simulated run would put on the wire: the bytes of its values and indices, as encoded."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from torch import Tensor

from ef21.common.compressors.base import RowCosts
from ef21.common.packing import PART_BYTES
from ef21.common.payload import Payload, Sparse, Values
from ef21.common.wire import vectors
from ef21.v1.vector_pb2 import Vector

Axis: TypeAlias = Literal["round", "paper_bits", "bytes_up", "bytes"]


@dataclass(frozen=True)
class Cost:
    """Totals so far, for the mean worker."""

    round: int
    paper_bits: float
    """The paper's count: 32 for each value sent up, leaving out a dense start."""
    bytes_up: float
    bytes_down: float

    def along(self, axis: Axis) -> float:
        return self.bytes_up + self.bytes_down if axis == "bytes" else float(getattr(self, axis))


class Traffic:
    """Running totals. Byte counts come in pairs: of values, and of indices."""

    def __init__(self, workers: int) -> None:
        self.up = np.zeros((2, workers), np.int64)
        self.down = np.zeros(2, np.int64)
        """To any one worker, since all get the same broadcast."""
        self.values_up = 0
        """From all workers."""
        self._relay = np.zeros(2, np.int64)
        self._relayed_parts = 0

    def cost(self, done: int) -> Cost:
        workers = self.up.shape[1]
        bytes_up = int(self.up.sum()) / workers
        return Cost(done, 32 * self.values_up / workers, bytes_up, int(self.down.sum()))

    def book_rows(self, costs: RowCosts) -> None:
        self.up[0] += costs.value_bytes
        self.up[1] += costs.index_bytes
        self._relay += (costs.value_bytes.sum(), costs.index_bytes.sum())
        self._relayed_parts += int(np.count_nonzero(costs.entries))

    def book_update(self, worker: int, payload: Payload) -> None:
        sizes = encoded_size(payload)
        self.up[:, worker] += sizes
        self._relay += sizes
        self._relayed_parts += len(payload)

    def book_broadcast(self, sizes: tuple[int, int]) -> None:
        self.down += sizes
        self._relay[:] = self._relayed_parts = 0

    def exact_broadcast(self, total: Tensor) -> tuple[int, int]:
        """The size of what `ExactDownlink` would pick, given the sum of this round's messages."""
        values, indices = self._relay.tolist()
        relay = values + indices + PART_BYTES * (self._relayed_parts - 1)
        numbers = total.numpy()
        nonzero = np.count_nonzero(numbers != 0)
        options = [(relay, (values, indices)), (numbers.nbytes, (numbers.nbytes, 0))]
        if 4 * nonzero < min(relay, 0.9 * numbers.nbytes):
            places = np.flatnonzero(numbers != 0).astype(np.uint32)
            sizes = encoded_size((Sparse(0, places, Values(numbers[places])),))
            options.append((sum(sizes), sizes))
        return min(options, key=lambda option: option[0])[1]


def encoded_size(payload: Payload) -> tuple[int, int]:
    vector = Vector()
    vectors.encode(payload, vector)
    return vectors.count_bytes(vector)
