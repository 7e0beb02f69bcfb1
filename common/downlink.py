"""How the master turns a round's updates into the change in ĝ that it broadcasts."""

from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors.base import Compressor, Residual
from ef21.common.packing import packed_size
from ef21.common.payload import Dense, Payload, Sparse, Terms, Values
from ef21.common.replica import Change


class Downlink(Protocol):
    def combine(self, terms: Terms, estimate: Tensor) -> Change:
        """From each worker's message, return the change to ĝ = `estimate`, without applying it."""

    def rebase(self, estimate: Tensor) -> None:
        """Set g = ĝ."""

    def state(self) -> dict[str, Tensor]: ...

    def load_state(self, state: dict[str, Tensor]) -> None: ...


class ExactDownlink:
    """Keeps ĝ = g: sends the smallest of the messages, their sparse sum and their dense sum."""

    def __init__(self, *, cumulative: bool) -> None:
        self._from_zero = not cumulative

    def combine(self, terms: Terms, estimate: Tensor) -> Change:
        dense_size = 4 * len(estimate)
        relayed: list[tuple[float, Payload]] = []
        relayed_size = 0
        rest = iter(terms)
        for term in rest:
            relayed.append(term)
            relayed_size += packed_size(term[1])
            if relayed_size >= dense_size:
                return self._change(self._sum(chain(relayed, rest), estimate))
        if len(relayed) > 1 and all(isinstance(p, Sparse) for _, parts in relayed for p in parts):
            merged = (kernels.sum_sparse(relayed),)
            # Values alone usually outweigh the relay, which spares coding the indices.
            if 4 * len(merged[0].indices) < relayed_size and packed_size(merged) < relayed_size:
                return self._change(merged)
        return Change(tuple(relayed), self._from_zero)

    def _sum(self, terms: Terms, estimate: Tensor) -> Payload:
        """The dense sum, or its nonzero entries where that is smaller."""
        summed = torch.zeros_like(estimate)
        kernels.add_terms(summed, terms)
        total = summed.numpy(force=True)
        dense: Payload = (Dense(0, Values(total)),)
        if np.count_nonzero(total != 0) > 0.9 * len(total):
            return dense
        indices = total.nonzero()[0].astype("uint32")
        return min(dense, (Sparse(0, indices, Values(total[indices])),), key=packed_size)

    def _change(self, payload: Payload) -> Change:
        return Change(((1.0, payload),), self._from_zero)

    def rebase(self, estimate: Tensor) -> None:
        pass

    def state(self) -> dict[str, Tensor]:
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        pass


class CompressedDownlink:
    """EF21-BC: keeps g itself and sends C(g − ĝ), whose size does not grow with the workers."""

    def __init__(self, compressor: Compressor, estimate: Tensor) -> None:
        self.compressor = compressor
        self.aggregate = estimate.clone()

    def combine(self, terms: Terms, estimate: Tensor) -> Change:
        kernels.add_terms(self.aggregate, terms)
        return Change(((1.0, self.compressor.compress(Residual(self.aggregate, estimate))),))

    def rebase(self, estimate: Tensor) -> None:
        self.aggregate.copy_(estimate)

    def state(self) -> dict[str, Tensor]:
        return {**self.compressor.state(), "aggregate": self.aggregate}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.aggregate = state.pop("aggregate")
        self.compressor.load_state(state)
