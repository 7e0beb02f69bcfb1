"""Opening a data file that may be compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ef21.common.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def plain_name(path: Path) -> str:
    """The file's name in lower case, without the suffix of its compression."""
    return (path.stem if path.suffix.lower() in _OPENERS else path.name).lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with _open(path, "rb") as stream:
        yield stream


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """UTF-8 with or without a byte order mark, and any line ending."""
    with _open(path, "rt", encoding="utf-8-sig") as stream:
        yield stream


@contextmanager
def _open(path: Path, mode: str, **options: str) -> Iterator[Any]:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, mode, **options) as stream:
            yield stream
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
