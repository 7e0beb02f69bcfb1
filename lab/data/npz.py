"""NumPy archives of examples and labels. Nothing is unpickled."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from ef21.common.errors import InputError
from ef21.lab.data.names import listing
from ef21.lab.data.rows import Dataset, Rows, dense_rows

_INPUTS = ("x", "inputs", "features", "data", "images", "arr_0")
_LABELS = ("y", "labels", "label", "target", "targets", "arr_1")
_CHANNELS = (1, 3, 4)
_DAMAGE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path) -> Dataset:
    try:
        with path.open("rb") as stream, NpzFile(stream, allow_pickle=False) as archive:
            train = _read_part(path, archive, "train") or _read_part(path, archive, "")
            if train is None:
                raise InputError(
                    f"{path} holds the arrays {listing(archive.files)}; name them x and y, or "
                    "x_train, y_train, x_test and y_test"
                )
            return train, _read_part(path, archive, "test")
    except InputError:
        raise
    except _DAMAGE as error:
        cause = "it holds Python objects" if "allow_pickle" in str(error) else error
        raise InputError(f"cannot read {path} as arrays of numbers or text: {cause}") from None


def _read_part(path: Path, archive: NpzFile, part: str) -> Rows | None:
    inputs, labels = (_find(path, archive, part, names) for names in (_INPUTS, _LABELS))
    if inputs is None:
        return None
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] in _CHANNELS and inputs.shape[1] not in _CHANNELS:
        inputs = np.ascontiguousarray(inputs.transpose(0, 3, 1, 2))
    rows = dense_rows(str(path), inputs)
    if labels is None:
        return rows
    if labels.dtype.kind not in "biufSU":
        raise InputError(f"{path} has labels of type {labels.dtype}, not numbers or text")
    return rows.labelled(labels[:, 0] if labels.shape[1:] == (1,) else labels)


def _find(path: Path, archive: NpzFile, part: str, names: tuple[str, ...]) -> NDArray[Any] | None:
    stem = f"({'|'.join(names)})"
    pattern = f"{stem}_?{part}|{part}_?{stem}" if part else stem
    found = [name for name in archive.files if re.fullmatch(pattern, name, re.IGNORECASE)]
    if len(found) > 1:
        raise InputError(f"{path} holds both {listing(found)}; keep one of them")
    return np.asarray(archive[found[0]]) if found else None
