"""The safetensors file that a run starts from, read a block at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.names import printable
from ef21.common.storage.tensor_files import AGREEMENT_KEY, read_header
from ef21.common.storage.tensor_format import dtype_of
from ef21.server.core.starting_weights import Stored

_BLOCK_BYTES = 1 << 20


class WeightsFile:
    """It is checked at once, and read once the founders have described their model."""

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, printable(path.name)
        if path.is_dir():
            raise InputError(f"--weights {path} is a folder; name the .safetensors file in it")
        try:
            with path.open("rb") as file, safe_open(path, "pt", backend="pread"):
                self._version = self._present_version()
                self._header, self._data_start = read_header(file)
        except OSError as error:
            raise self._unreadable(error) from None
        except SafetensorError as error:
            raise InputError(
                f"--weights {path} is damaged, or not a safetensors file ({error}); "
                "safetensors.torch.save_model(model, path) writes one"
            ) from None
        metadata = self._header.pop("__metadata__", None) or {}
        if "ef21.record" in metadata:
            raise InputError(
                f"--weights {path} is a run's saved state; give its model.safetensors, "
                "or resume that run with --out"
            )
        if not self._header:
            raise InputError(f"--weights {path} holds no tensors")
        self.agreement: str = metadata.get(AGREEMENT_KEY, "")
        self.tensors = {
            key: Stored(tuple(entry["shape"]), dtype_of(entry["dtype"]))
            for key, entry in self._header.items()
        }

    def read(self, key: str) -> Iterator[Tensor]:
        (start, end), dtype = self._header[key]["data_offsets"], self.tensors[key].dtype
        assert dtype is not None
        try:
            with self._path.open("rb") as file:
                file.seek(self._data_start + start)
                for at in range(start, end, _BLOCK_BYTES):
                    block = torch.empty(min(_BLOCK_BYTES, end - at), dtype=torch.uint8)
                    file.readinto(block.numpy().data)
                    yield block.view(dtype)
            if self._present_version() != self._version:
                raise InputError(f"the master's --weights {self.name} has changed since it started")
        except OSError as error:
            raise self._unreadable(error) from None

    def _present_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"cannot read --weights {self._path}: {error.strerror or error}")
