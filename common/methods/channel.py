"""One sender's channel: it compresses what a method sends and collects the round's payload."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors.base import Compressor, Residual
from ef21.common.payload import Dense, Part, Payload, Values

SMALLEST_UNIT = 1e-30
"""A smaller unit counts as zero, since dividing by it would overflow float32."""


class Outbox:
    """A `Channel` for vectors of shape (d,)."""

    def __init__(self, compressor: Compressor) -> None:
        self.compressor = compressor
        self.measure = False
        """Set it to have the coming round's `error` measured. `take` clears it."""
        self.error: float | None = None
        """‖r − c‖² / ‖r‖² in the last measured round, for the residual r and the message c."""
        self._parts: list[Part] = []
        self._owed: float | None = None

    def send(self, residual: Residual, unit: float = 1.0) -> int:
        payload = (
            self.compressor.compress(residual) if unit == 1 else self._in_units(residual, unit)
        )
        if self.measure and self._owed is None:
            self._owed = _length(residual)
        if residual.estimate is None:
            kernels.add(residual.target, payload, -1.0)
        else:
            kernels.add(residual.estimate, payload, 1.0)
        if self._owed is not None:
            self.error = (_length(residual) / self._owed) ** 2 if self._owed else 0.0
        self._parts += payload
        return count_values(payload)

    def send_whole(self, vector: Tensor) -> None:
        self._parts.append(Dense(0, Values(vector.to("cpu", copy=True).numpy())))
        if self.measure:
            self.error = 0.0

    def take(self) -> Payload:
        """End the round, and return all that was sent in it."""
        payload = tuple(self._parts)
        self._parts.clear()
        self.measure, self._owed = False, None
        return payload

    def _in_units(self, residual: Residual, unit: float) -> Payload:
        if residual.gradient is not None:
            kernels.blend(residual.target, residual.gradient, residual.eta)
        if unit < SMALLEST_UNIT:
            return ()
        owed = residual.target if residual.estimate is None else residual.target - residual.estimate
        return tuple(
            replace(p, values=Values(p.values.codes, float(np.float32(p.values.scale * unit))))
            for p in self.compressor.compress(Residual(owed / unit))
        )


def count_values(payload: Payload) -> int:
    return sum(len(part.values.codes) for part in payload)


def _length(residual: Residual) -> float:
    if residual.estimate is None:
        return float(torch.linalg.vector_norm(residual.target))
    return float(torch.dist(residual.target, residual.estimate))
