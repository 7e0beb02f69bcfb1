"""The model inside a checkpoint, as a safetensors file that is made a chunk at a time."""

import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import torch

from ef21.common.net.inspection import read_chunks
from ef21.common.protocol.manifest import DTYPES, Manifest, tensor_key
from ef21.common.protocol.spans import as_bytes, as_tensor
from ef21.common.storage.tensor_files import AGREEMENT_KEY, read_header
from ef21.common.storage.tensor_format import dtype_of, encode_header
from ef21.server.core.run import RunRecord
from ef21.v1.master_pb2 import Register
from ef21.v1.model_pb2 import TensorSpec


class _Source(NamedTuple):
    """Where a tensor's entries lie in the checkpoint, and their type there."""

    start: int
    dtype: torch.dtype


class ModelExport:
    """Reads one open file, which a newer checkpoint replaces without changing it."""

    def __init__(self, checkpoint: BinaryIO) -> None:
        self._file = checkpoint
        self._stored, self._data_start = read_header(checkpoint)
        self._tensors = self._list_tensors()
        entries = ((name, DTYPES[spec.dtype], spec.shape) for name, spec, _ in self._tensors)
        self._header, self.size = encode_header(entries, self._metadata())

    def chunks(self) -> Iterator[bytes]:
        yield self._header
        for _, spec, source in self._tensors:
            self._file.seek(source.start)
            for data in read_chunks(self._file, math.prod(spec.shape) * source.dtype.itemsize):
                entries = as_tensor(data).view(source.dtype).to(DTYPES[spec.dtype])
                yield as_bytes(entries.view(torch.uint8))

    def _list_tensors(self) -> list[tuple[str, TensorSpec, _Source]]:
        manifest = Manifest(Register.FromString(self._read("manifest")).tensors)
        x = self._source("x")
        sources = {
            slot.name: _Source(x.start + slot.offset * x.dtype.itemsize, x.dtype)
            for slot in manifest.layout.slots
        }
        for spec in manifest.specs:
            if tensor_key(spec.name) in self._stored:
                sources[spec.name] = self._source(tensor_key(spec.name))
        specs = sorted(manifest.specs, key=lambda spec: -DTYPES[spec.dtype].itemsize)
        return [
            (name, spec, sources[spec.name])
            for spec in specs
            if spec.name in sources
            for name in (spec.name, *spec.aliases)
        ]

    def _metadata(self) -> dict[str, str]:
        record = RunRecord.model_validate_json(self._stored["__metadata__"]["ef21.record"])
        # The index ends with the checkpoint's own round, its epoch and a zero.
        number = int(as_tensor(self._read("history/index")).view(torch.int64)[-3])
        agreement = {AGREEMENT_KEY: record.agreement} if record.agreement else {}
        return {"format": "pt", "ef21.round": str(number), **agreement}

    def _source(self, key: str) -> _Source:
        entry = self._stored[key]
        dtype = dtype_of(entry["dtype"])
        assert dtype is not None
        return _Source(self._data_start + entry["data_offsets"][0], dtype)

    def _read(self, key: str) -> bytes:
        start, end = self._stored[key]["data_offsets"]
        self._file.seek(self._data_start + start)
        return self._file.read(end - start)
