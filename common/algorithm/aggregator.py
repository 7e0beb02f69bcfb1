"""The master's half of a round: g += Σ w_i·c_i, and the broadcast b = C(g − ĝ).

A broadcast is one term, made from the updates' sum, so that no site is sent another's own update.
"""

from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common import compressors, kernels, methods
from ef21.common.algorithm.replica import Change, fade
from ef21.common.compressors.matched import Matched
from ef21.common.layout import Layout
from ef21.common.packing import packed_size
from ef21.common.payload import Dense, Payload, Sparse, Terms, Values
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import LOSSLESS_DOWNLINKS


class Aggregator:
    """Holds g, and answers updates over a `downlink`. The DDP hook has none, and only adds.

    Under a lossless downlink g is the replica's ĝ itself, which only broadcasts may change.
    Under local steps g is what is left of the mean displacement: b = C(g), and g −= b.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        estimate: Tensor,
        downlink: str | None = None,
        value_bits: int | None = None,
    ) -> None:
        self.aggregate = estimate
        self.compressor: compressors.Compressor | None = None
        self._step, self._downlink, self._local = job.step, downlink, job.local
        self._cumulative = methods.lookup(job.method.name).cumulative
        if downlink is not None and downlink not in LOSSLESS_DOWNLINKS:
            adaptive = job.step.adaptive
            self.aggregate = estimate.clone()
            self.compressor = compressors.create(
                downlink, layout, value_bits=value_bits, seed=job.seed, adaptive_step=adaptive
            )

    def add(self, terms: Terms) -> float:
        """Enter each worker's weighted message into g, and return their mean `packed_size`."""
        if not self._cumulative:
            self.aggregate.zero_()
        sizes = []

        def measured() -> Terms:
            for weight, payload in terms:
                sizes.append(packed_size(payload))
                yield weight, payload

        kernels.add_terms(self.aggregate, measured())
        return fmean(sizes)

    def answer(self, terms: Terms, estimate: Tensor, update_bytes: float | None = None) -> Change:
        """Take a round's messages, and return the change to ĝ = `estimate`, without applying it.

        If the messages come already summed, `update_bytes` is their mean size.
        """
        if self.compressor is None:
            total = torch.zeros_like(estimate)
            kernels.add_terms(total, terms)
            if self._downlink == "exact":
                return Change(((1.0, _lossless(total.numpy(force=True))),), not self._cumulative)
            whole = total.add_(estimate) if self._cumulative else total
            return Change(((1.0, (Dense(0, Values(whole.numpy(force=True))),)),), from_zero=True)
        added_bytes = self.add(terms)
        if isinstance(self.compressor, Matched):
            self.compressor.update_bytes = added_bytes if update_bytes is None else update_bytes
        residual = compressors.Residual(self.aggregate, None if self._local else estimate)
        payload = self.compressor.compress(residual)
        if self._local:
            compressors.deliver(residual, payload)
        return Change(((1.0, payload),))

    def fade(self) -> None:
        if self._downlink not in LOSSLESS_DOWNLINKS:
            fade(self.aggregate, self._step)

    def rebase(self, estimate: Tensor) -> None:
        """Set g = ĝ. What is left of a displacement is no worker's, so that stays."""
        if not self._local:
            self.aggregate.copy_(estimate)

    def forget(self) -> None:
        """Broadcasts that this g knows nothing of have been made since, so it has had its turn."""
        if self._local and self.compressor is not None:
            self.aggregate.zero_()

    def state(self) -> dict[str, Tensor]:
        return {**self.compressor.state(), "aggregate": self.aggregate} if self.compressor else {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        if self.compressor is not None:
            self.aggregate.copy_(state.pop("aggregate"))
            self.compressor.load_state(state)


def _lossless(numbers: NDArray[np.float32]) -> Payload:
    """All the entries, or the nonzero ones where that is smaller."""
    dense: Payload = (Dense(0, Values(numbers)),)
    nonzero = numbers != 0
    if np.count_nonzero(nonzero) > 0.9 * len(numbers):
        return dense
    indices = np.flatnonzero(nonzero).astype(np.uint32)
    return min(dense, (Sparse(0, indices, Values(numbers[indices])),), key=packed_size)
