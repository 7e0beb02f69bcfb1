"""A worker's own weights y under local steps: what it has to send, and how it follows x.

leave:   Δ = anchor − y      e += Δ      anchor = y      then c = C(e) is sent, and e −= c
rejoin:  y += (x − κ·e) − anchor         anchor = x − κ·e

Steps that are taken in between stay in y − anchor, and so belong to the next Δ.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.methods.base import Method

SKETCH_SIZE, SKETCH_BITS = 256, 8
_SAMPLES_IN_BUCKET = 64
_BLOCK = 1 << 16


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
        ends = self._anchor[..., self._places], self._weights[..., self._places]
        sample = torch.sub(*ends).numpy(force=True) * self._signs * weight
        for anchor, weights, error in _blocks(self._anchor, self._weights, self._error):
            error.add_(anchor.sub_(weights), alpha=weight)
            anchor.copy_(weights)
        sketch: NDArray[np.float32] = sample.reshape(*sample.shape[:-1], SKETCH_SIZE, -1).sum(-1)
        return sketch

    def rejoin(self, x: Tensor, trust: float) -> None:
        vectors = x.expand_as(self._error), self._anchor, self._weights, self._error
        for shared, anchor, weights, error in _blocks(*vectors):
            weights.sub_(anchor)
            weights.add_(torch.sub(shared, error, alpha=trust, out=anchor))

    def stand_at(self, x: Tensor) -> None:
        self._weights.copy_(self._anchor.copy_(x))

    def forget(self) -> None:
        self._error.zero_()


def _blocks(*vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Pieces that stay in a CPU's cache from one operation to the next."""
    size = _BLOCK if vectors[0].is_cpu else vectors[0].shape[-1]
    return zip(*(vector.split(size, -1) for vector in vectors), strict=True)
