"""The table of a model's tensors, which is all that the master knows of it."""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import zip_longest
from operator import attrgetter

import torch
from torch import Tensor

from ef21.common.errors import InputError, ProtocolError
from ef21.common.layout import Layout, Slot
from ef21.common.limits import MAX_MODEL_ENTRIES, MAX_TENSORS
from ef21.common.protocol.spans import blocks
from ef21.v1.model_pb2 import Span, TensorSpec

TRAINED, FROZEN, BUFFER = TensorSpec.ROLE_TRAINED, TensorSpec.ROLE_FROZEN, TensorSpec.ROLE_BUFFER

_ROLE_WORDS = {TRAINED: "trained", FROZEN: "frozen", BUFFER: "buffer"}
_MAX_DIMENSIONS = 32

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64),
        *(torch.float8_e4m3fn, torch.float8_e5m2),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
}
"""What a model file can hold."""


class Manifest:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = tuple(specs)
        _check(self.specs)
        self.trained = [spec for spec in self.specs if spec.role == TRAINED]
        self.buffers = {i: spec for i, spec in enumerate(self.specs) if spec.role == BUFFER}
        self.frozen = [spec for spec in self.specs if spec.role == FROZEN]
        self.batch_norms = [
            (row, mean.variance_row)
            for row, mean in self.buffers.items()
            if mean.variance_row
            and mean.variance_row in self.buffers
            and self.buffers[mean.variance_row].shape == mean.shape
        ]
        """The rows of each BatchNorm layer's running mean and running variance."""
        slots: list[Slot] = []
        for spec in self.trained:
            offset = slots[-1].end if slots else 0
            slots.append(Slot(spec.name, tuple(spec.shape), offset, spec.group, spec.embedding))
        self.layout = Layout(tuple(slots))
        self.groups = max((spec.group + 1 for spec in self.trained), default=0)
        if not self.layout.size:
            raise InputError("the model has no weights to train")
        if self.layout.size > MAX_MODEL_ENTRIES:
            raise InputError(
                f"the model has {self.layout.size:,} weights to train; "
                f"the limit is {MAX_MODEL_ENTRIES:,}"
            )

    def parameters_in(self, span: Span) -> list[str]:
        """The names of the trained and frozen tensors that a span covers."""
        if span.key != "x":
            return [spec.name for spec in self.frozen if tensor_key(spec.name) == span.key]
        slots, offset = self.layout.slots, attrgetter("offset")
        first, last = (bisect_left(slots, at // 4, key=offset) for at in (span.start, span.end))
        return [slot.name for slot in slots[first:last]]

    def require_same(self, other: "Manifest") -> None:
        """Refuse a worker's model that is not the run's, naming the first tensor that differs."""
        for ours, theirs in zip_longest(self.specs, other.specs):
            if _describe(ours) != _describe(theirs):
                raise InputError(
                    f"the model differs from the run's: this worker has {_describe(theirs)} "
                    f"where the run has {_describe(ours)}"
                )


def tensor_key(name: str) -> str:
    """How spans and checkpoints name a tensor that is not part of x."""
    return f"tensor/{name}"


def allocate(spec: TensorSpec) -> Tensor:
    return torch.empty(tuple(spec.shape), dtype=DTYPES[spec.dtype], device="cpu")


def digest(tensor: Tensor) -> bytes:
    return digest_pieces([tensor])


def digest_pieces(pieces: Iterable[Tensor]) -> bytes:
    sha256 = hashlib.sha256()
    for piece in pieces:
        for block in blocks(piece):
            sha256.update(block)
    return sha256.digest()[:16]


def _describe(spec: TensorSpec | None) -> str:
    if spec is None:
        return "no more tensors"
    # Trained tensors are float32 in every replica, so each worker may round them as it likes.
    detail = f"group {spec.group}" if spec.role == TRAINED else spec.dtype
    names = " = ".join([spec.name, *spec.aliases])
    return f"{names} of shape {list(spec.shape)} ({_ROLE_WORDS[spec.role]}, {detail})"


def _check(specs: tuple[TensorSpec, ...]) -> None:
    names = [name for spec in specs for name in (spec.name, *spec.aliases)]
    if len(names) > MAX_TENSORS:
        raise InputError(f"the model has {len(names):,} tensors; the limit is {MAX_TENSORS:,}")
    if len(set(names)) < len(names) or "__metadata__" in names:
        raise ProtocolError("the table of tensors repeats a name")
    for spec in specs:
        if spec.role not in _ROLE_WORDS or spec.group >= MAX_TENSORS:
            raise ProtocolError(f"{spec.name} has an unknown role or group")
        dtype = DTYPES.get(spec.dtype)
        if dtype is None or (spec.role == TRAINED and not dtype.is_floating_point):
            raise InputError(f"{spec.name} has the type {spec.dtype}, which ef21 cannot handle")
        extent = (max(1, length) for length in spec.shape)
        if len(spec.shape) > _MAX_DIMENSIONS or math.prod(extent) > MAX_MODEL_ENTRIES:
            raise InputError(f"{spec.name} is over the limit of {MAX_MODEL_ENTRIES:,} entries")
