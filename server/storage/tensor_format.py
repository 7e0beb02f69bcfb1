"""The layout of a safetensors file, for where the library would hold whole tensors in memory."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import safetensors.torch
import torch

from ef21.common.protocol.manifest import DTYPES

_ALIGNMENT = 8

Entry = tuple[str, torch.dtype, Sequence[int]]
"""A tensor's key, type and shape."""


def encode_header(entries: Iterable[Entry], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """What precedes tensors that follow one another in this order, and the whole file's size.

    With the widest types first, every tensor is aligned without padding.
    """
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key, dtype, shape in entries:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _codes()[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + end


def dtype_of(code: str) -> torch.dtype | None:
    return next((dtype for dtype, known in _codes().items() if known == code), None)


@cache
def _codes() -> dict[torch.dtype, str]:
    """What safetensors calls each type. It has no public table, so it is asked by example."""
    examples = {name: torch.zeros(1, dtype=dtype) for name, dtype in DTYPES.items()}
    described = safetensors.deserialize(safetensors.torch.save(examples))
    return {DTYPES[name]: entry["dtype"] for name, entry in described}
