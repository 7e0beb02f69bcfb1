"""The updates of the open round: checked whole, then held until it closes."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common import kernels
from ef21.common.algorithm.excursion import SKETCH_SIZE
from ef21.common.errors import ProtocolError
from ef21.common.packing import packed_size
from ef21.common.payload import Payload
from ef21.common.protocol import broadcasts, buffers, vectors
from ef21.common.protocol.broadcasts import FLOAT32_MAX
from ef21.common.protocol.manifest import Manifest
from ef21.v1.round_pb2 import Update
from ef21.v1.vector_pb2 import Vector

MEMORY_BYTES = 48 << 20
"""Past this, a round's updates wait on disk, so that memory does not grow with the workers."""


@dataclass(slots=True)
class HeldUpdate:
    sequence: int
    round: int
    step_sizes: list[float]
    weight_decays: list[float]
    eta: float
    scheduler_steps: int
    skipped: bool
    skipped_batches: int
    norms: tuple[float, float]
    """Of the gradient, and of its part for the biases."""
    idle: frozenset[int]
    verify: bool
    buffers: dict[int, Tensor]
    noise: dict[int, float]
    compression_error: float | None
    compute_seconds: float
    compress_seconds: float
    steps: int
    elastic: bool
    exchange_seconds: float
    sketch: NDArray[np.float32] | None
    """These four describe local steps."""
    arrived: float
    payload: Payload | slice
    """The message, or where it lies in the spool."""


class Spool(Protocol):
    """Room for bytes outside the master's memory."""

    def write(self, data: bytes) -> slice: ...

    def read(self, place: slice) -> bytes: ...

    def clear(self) -> None: ...


class Updates:
    def __init__(self, manifest: Manifest, spool: Spool, *, local: bool) -> None:
        self._manifest, self._local = manifest, local
        self._spool = spool
        self._size = 0
        self.held: dict[str, HeldUpdate] = {}
        """By worker, in order of arrival."""

    def hold(self, name: str, update: Update, now: float) -> None:
        groups = 0 if self._local else self._manifest.groups
        sizes, decays = update.step_sizes[:], update.weight_decays[:] or [0.0] * groups
        finite = all(0 <= scalar < math.inf for scalar in sizes + decays)
        if not (finite and len(sizes) == len(decays) == groups):
            raise ProtocolError("an update needs a finite step size for each parameter group")
        norms = min(update.gradient_norm, FLOAT32_MAX), min(update.bias_norm, FLOAT32_MAX)
        if not (norms[0] >= 0 and norms[1] >= 0):
            raise ProtocolError("a gradient's norm cannot be negative or NaN")
        idle = frozenset(broadcasts.decode_idle(update.idle, self._manifest))
        new_buffers = buffers.decode(sent, self._manifest) if (sent := update.buffers) else {}
        decoded = vectors.decode(update.vector, self._manifest.layout.size)
        sketch = _decode_sketch(update.sketch) if self._local else None
        self._size += packed_size(decoded)
        spooled = self._size > MEMORY_BYTES
        error = update.compression_error if update.HasField("compression_error") else math.nan
        self.held[name] = HeldUpdate(
            sequence=update.sequence,
            round=update.round,
            step_sizes=sizes,
            weight_decays=decays,
            eta=update.eta,
            scheduler_steps=update.scheduler_steps,
            skipped=update.skipped,
            skipped_batches=max(update.skipped_steps, update.skipped),
            norms=norms,
            idle=idle,
            verify=update.verify,
            buffers=new_buffers,
            noise={buffer.index: buffer.noise for buffer in sent} if sent else {},
            compression_error=error if math.isfinite(error) else None,
            compute_seconds=update.compute_microseconds / 1e6,
            compress_seconds=update.compress_microseconds / 1e6,
            steps=update.steps,
            elastic=update.elastic,
            exchange_seconds=update.exchange_microseconds / 1e6,
            sketch=sketch,
            arrived=now,
            payload=self._spool.write(update.vector.SerializeToString()) if spooled else decoded,
        )

    def discard(self, name: str) -> None:
        del self.held[name]

    def payload(self, name: str) -> Payload:
        place = self.held[name].payload
        if not isinstance(place, slice):
            return place
        vector = Vector.FromString(self._spool.read(place))
        return vectors.decode(vector, self._manifest.layout.size)

    def clear(self) -> None:
        if self._size > MEMORY_BYTES:
            self._spool.clear()
        self.held, self._size = {}, 0


def _decode_sketch(vector: Vector) -> NDArray[np.float32]:
    sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float32, device="cpu")
    kernels.add(sketch, vectors.decode(vector, SKETCH_SIZE))
    if not kernels.all_finite([sketch]):
        raise ProtocolError("a sketch holds a number that is not finite")
    return sketch.numpy()
