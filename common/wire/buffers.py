"""A model's buffers, which travel whole, to and from protobuf."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ef21.common.errors import ProtocolError
from ef21.common.manifest import Manifest, allocate
from ef21.common.wire.spans import byte_view
from ef21.v1.model_pb2 import Buffer


def encode(buffers: Mapping[int, Tensor]) -> list[Buffer]:
    return [Buffer(index=i, data=byte_view(t).cpu().numpy().tobytes()) for i, t in buffers.items()]


def decode(buffers: Iterable[Buffer], manifest: Manifest) -> dict[int, Tensor]:
    decoded: dict[int, Tensor] = {}
    for buffer in buffers:
        spec = manifest.buffers.get(buffer.index)
        if spec is None or buffer.index in decoded:
            raise ProtocolError("a buffer is unknown or repeated")
        tensor = decoded[buffer.index] = allocate(spec)
        data = bytearray(buffer.data)
        if not data or len(data) != tensor.nbytes:
            raise ProtocolError(f"the buffer {spec.name} has the wrong size")
        byte_view(tensor).copy_(torch.frombuffer(data, dtype=torch.uint8))
        if tensor.isnan().any():
            raise ProtocolError(f"the buffer {spec.name} holds NaN")
    return decoded
