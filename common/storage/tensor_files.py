"""Model files, and versioned state files: safetensors with a JSON record in the header."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.protocol.history import History, Position
from ef21.common.protocol.manifest import DTYPES, tensor_key
from ef21.common.protocol.shared_state import SharedState
from ef21.common.protocol.spans import as_bytes, as_tensor
from ef21.common.storage.files import make_private, replacing
from ef21.common.storage.tensor_format import write_file

STATE_VERSION = "1"
AGREEMENT_KEY = "ef21.agreement"

Record = TypeVar("Record", bound=BaseModel)


def write_model(
    path: Path, state: SharedState, agreement: str, frozen: Mapping[str, Tensor] | None = None
) -> None:
    """Write a `state_dict`, in the model's own types. Tied weights appear under each name.

    Workers on one machine may all write it to the same path.
    """
    manifest = state.manifest
    pieces = manifest.layout.split(state.replica.x)
    known = {spec.name: piece for spec, piece in zip(manifest.trained, pieces, strict=True)}
    known |= {**state.extras, **(frozen or {})}
    tensors: dict[str, Tensor] = {}
    for spec in manifest.specs:
        if spec.name in known:
            tensor = known[spec.name].reshape(tuple(spec.shape)).to(DTYPES[spec.dtype])
            tensors |= dict.fromkeys((spec.name, *spec.aliases), tensor)
    metadata = {"format": "pt", "ef21.round": str(state.position.round)}
    with replacing(path, contested=True) as draft:
        _save(draft, tensors, metadata | ({AGREEMENT_KEY: agreement} if agreement else {}))


def write_state(draft: Path, record: BaseModel, tensors: Mapping[str, Tensor]) -> None:
    _save(draft, tensors, {"ef21.version": STATE_VERSION, "ef21.record": record.model_dump_json()})


def shared_tensors(state: SharedState, broadcasts: int | None = None) -> dict[str, Tensor]:
    """What `StateFile.restore` needs, with the last `broadcasts` of the history, or all of it."""
    entries = list(state.history.entries)[-(broadcasts or 0) :]
    index = [(*start, len(data)) for start, data in entries] + [(*state.position, 0)]
    return state.tensors() | {
        "carried": as_tensor(state.carried.SerializeToString()),
        "history/index": torch.tensor(index, device="cpu"),
        "history/data": as_tensor(b"".join(data for _, data in entries)),
    }


class StateFile:
    """An open state file. Tensors are read one at a time, and nothing stays mapped."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path = path
        self._file = file

    def record(self, schema: type[Record]) -> Record:
        metadata = self._file.metadata() or {}
        if (version := metadata.get("ef21.version")) != STATE_VERSION:
            raise InputError(
                f"{self._path} has format version {version}, and this ef21 reads {STATE_VERSION}"
            )
        return schema.model_validate_json(metadata.get("ef21.record", ""))

    @property
    def round(self) -> int:
        return int(self.tensor("history/index")[-1, 0])

    def restore(self, state: SharedState) -> None:
        for key, vector in state.replica.vectors().items():
            vector.copy_(self.tensor(key))
        state.extras = self.group(tensor_key(""))
        state.carried.ParseFromString(as_bytes(self.tensor("carried")))
        index = self.tensor("history/index").tolist()
        data = io.BytesIO(as_bytes(self.tensor("history/data")))
        state.history = History(Position(*index[0][:2]))
        for (*_, length), (number, epoch, _) in pairwise(index):
            state.history.append(data.read(length), Position(number, epoch))

    def tensor(self, key: str) -> Tensor:
        # safetensors makes an empty tensor on the default device.
        with torch.device("cpu"):
            tensor: Tensor = self._file.get_tensor(key)
        return tensor

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose keys start with `prefix`, by the rest of their keys."""
        keys = [key for key in self._file.keys() if key.startswith(prefix)]  # noqa: SIM118
        return {key.removeprefix(prefix): self.tensor(key) for key in keys}


@contextmanager
def open_state(path: Path) -> Iterator[StateFile]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            yield StateFile(path, file)
    except (OSError, SafetensorError, ValidationError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"cannot read {path}, which may be damaged: {reason}") from None


def read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file that was just opened, and where its data starts."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return header, file.tell()


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _save(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    write_file(path, tensors, metadata)
    make_private(path)
