"""The layout of a safetensors file, for where the library would hold whole tensors in memory."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ef21.common.protocol.manifest import DTYPES
from ef21.common.protocol.spans import blocks

_ALIGNMENT = 8
_BLOCK_BYTES = 4 << 20

Entry = tuple[str, torch.dtype, Sequence[int]]
"""A tensor's key, type and shape."""


def write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Blocks of zeros, which are most of a young run's state, become holes."""
    keys = sorted(tensors, key=lambda key: (-tensors[key].itemsize, key))
    header, size = encode_header(((k, tensors[k].dtype, tensors[k].shape) for k in keys), metadata)
    zeros = bytes(_BLOCK_BYTES)
    with path.open("wb") as file:
        file.write(header)
        for key in keys:
            for block in blocks(tensors[key], _BLOCK_BYTES):
                if zeros.startswith(block):
                    file.seek(len(block), os.SEEK_CUR)
                else:
                    file.write(block)
        file.truncate(size)


def encode_header(entries: Iterable[Entry], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """What precedes tensors that follow one another in this order, and the whole file's size.

    With the widest types first, every tensor is aligned without padding.
    """
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key, dtype, shape in entries:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _code(dtype), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + end


def dtype_of(code: str) -> torch.dtype | None:
    return next((dtype for dtype in DTYPES.values() if _code(dtype) == code), None)


@cache
def _code(dtype: torch.dtype) -> str:
    """What safetensors calls a type. It has no public table, so it is asked by example."""
    example = {"example": torch.empty(1, dtype=dtype, device="cpu")}
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save(example))
    return str(entry["dtype"])
