"""Images as MNIST (IDX files) and CIFAR-10 (binary batches) publish them."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ef21.common.errors import InputError
from ef21.lab.data.files import open_bytes, plain_name
from ef21.lab.data.names import listing
from ef21.lab.data.rows import Dataset, Rows

IDX_IMAGES = re.compile(r"images[-._]idx3[-._]ubyte$")
_IDX_LABELS = re.compile(r"labels[-._]idx1[-._]ubyte$")
_IDX_UNSIGNED_BYTES = b"\0\0\x08"
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_CLASSES = 10


def read_folder(folder: Path) -> Dataset:
    files = _files_by_plain_name(folder)
    if batches := [files[name] for name in files if re.fullmatch(r"data_batch_\d+\.bin", name)]:
        test_batch = files.get("test_batch.bin")
        return read_cifar(batches), read_cifar([test_batch]) if test_batch else None
    images = [name for name in files if IDX_IMAGES.search(name)]
    test = [name for name in images if "t10k" in name or "test" in name]
    train = [name for name in images if name not in test]
    if len(train) > 1 or len(test) > 1:
        raise InputError(f"{folder} holds several sets ({listing(images)}); name one images file")
    if not train:
        raise InputError(
            f"{folder} holds neither IDX files (train-images-idx3-ubyte) nor CIFAR-10's binary "
            "batches (data_batch_1.bin); for any other format, name the file"
        )
    return read_idx(files[train[0]]), read_idx(files[test[0]]) if test else None


def read_idx(images: Path) -> Rows:
    """An images file, with the labels file beside it if there is one."""
    rows = Rows(str(images), "images", _read_idx_array(images, 3)[:, None])
    prefix = IDX_IMAGES.sub("", plain_name(images))
    for name, path in _files_by_plain_name(images.parent).items():
        if _IDX_LABELS.fullmatch(name, len(prefix)) and name.startswith(prefix):
            return rows.labelled(_read_idx_array(path, 1))
    return rows


def read_cifar(batches: list[Path]) -> Rows:
    records = np.concatenate([_read_cifar_records(path) for path in batches])
    source = batches[0].parent if len(batches) > 1 else batches[0]
    pixels = records[:, 1:].reshape(-1, *_CIFAR_SHAPE)
    return Rows(str(source), "images", pixels).labelled(records[:, 0])


def _files_by_plain_name(folder: Path) -> dict[str, Path]:
    """Of a file and its compressed copy, the plain one, which is quicker to read."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    files: dict[str, Path] = {}
    for path in filter(Path.is_file, paths):
        files.setdefault(plain_name(path), path)
    return files


def _read_idx_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    header = struct.Struct(f">4s{dimensions}I")
    with open_bytes(path) as stream:
        content = stream.read()
    if len(content) < header.size or content[:4] != _IDX_UNSIGNED_BYTES + bytes([dimensions]):
        raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = header.unpack_from(content)[1:]
    if (found := len(content) - header.size) != math.prod(shape):
        raise InputError(f"{path} holds {found:,} values, but its header says {math.prod(shape):,}")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def _read_cifar_records(path: Path) -> NDArray[np.uint8]:
    size = 1 + math.prod(_CIFAR_SHAPE)
    with open_bytes(path) as stream:
        content = np.frombuffer(stream.read(), np.uint8)
    if len(content) % size or (content[::size] >= _CIFAR_CLASSES).any():
        raise InputError(
            f"{path} is not a whole CIFAR-10 batch: records of {size:,} bytes, each starting with "
            "a label from 0 to 9"
        )
    return content.reshape(-1, size)
