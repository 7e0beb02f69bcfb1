"""A worker's own weights y under local steps: what it has to send, and how it follows x.

leave:   Δ = anchor − y      e += Δ      anchor = y      then c = C(e) is sent, and e −= c
rejoin:  y += (x − κ·e) − anchor         anchor = x − κ·e

Steps that are taken in between stay in y − anchor, and so belong to the next Δ.
"""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.methods.base import Method

SKETCH_SIZE, SKETCH_BITS = 256, 8
_SAMPLES_IN_BUCKET = 64


class Excursion:
    """Its vectors have shape (d,) on a worker and (n, d) in the simulator."""

    def __init__(self, method: Method, weights: Tensor) -> None:
        """They become part of the method's state, and so are saved with it."""
        self._weights = method.state["weights"] = weights
        self._anchor = method.vector("anchor").copy_(weights)
        self._error = method.state["error"]
        # Every site must draw the same sample, whatever its version of NumPy.
        noise = hashlib.shake_128(b"sketch").digest(8 * SKETCH_SIZE * _SAMPLES_IN_BUCKET)
        draws = np.frombuffer(noise, "<i8")
        self._places = torch.from_numpy(draws % weights.shape[-1]).to(weights.device)
        self._signs = np.sign(draws).astype(np.float32)

    def leave(self, weight: float = 1.0) -> NDArray[np.float32]:
        """Add weight·Δ to e. Return Δ's sketch, whose angles to other sites' are about Δ's own."""
        displacement = self._anchor.sub_(self._weights)
        sample = displacement[..., self._places].numpy(force=True) * self._signs * weight
        self._error.add_(displacement, alpha=weight)
        self._anchor.copy_(self._weights)
        sketch: NDArray[np.float32] = sample.reshape(*sample.shape[:-1], SKETCH_SIZE, -1).sum(-1)
        return sketch

    def rejoin(self, x: Tensor, trust: float) -> None:
        self._weights.sub_(self._anchor)
        torch.sub(x.expand_as(self._error), self._error, alpha=trust, out=self._anchor)
        self._weights.add_(self._anchor)

    def stand_at(self, x: Tensor) -> None:
        self._weights.copy_(self._anchor.copy_(x))

    def forget(self) -> None:
        self._error.zero_()
