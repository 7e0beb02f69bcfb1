"""A model's buffers, which travel whole, to and from protobuf."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from ef21.common.errors import ProtocolError
from ef21.common.manifest import Manifest, allocate
from ef21.common.wire.spans import as_bytes, as_tensor, byte_view
from ef21.v1.model_pb2 import Buffer


def encode(buffers: Mapping[int, Tensor]) -> list[Buffer]:
    return [Buffer(index=i, data=as_bytes(byte_view(t))) for i, t in buffers.items()]


def decode(buffers: Iterable[Buffer], manifest: Manifest) -> dict[int, Tensor]:
    decoded: dict[int, Tensor] = {}
    for buffer in buffers:
        spec = manifest.buffers.get(buffer.index)
        if spec is None or buffer.index in decoded:
            raise ProtocolError("a buffer is unknown or repeated")
        tensor = decoded[buffer.index] = allocate(spec)
        data = as_tensor(buffer.data)
        if not len(data) or len(data) != tensor.nbytes:
            raise ProtocolError(f"the buffer {spec.name} has the wrong size")
        byte_view(tensor).copy_(data)
        if tensor.isnan().any():
            raise ProtocolError(f"the buffer {spec.name} holds NaN")
    return decoded
