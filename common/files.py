"""Writing a file so that a crash or a full disk leaves the previous one intact."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ef21.common.errors import Error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def drafting(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield where to write the next version of `path`, and clean up if writing fails."""
    draft = draft or draft_of(path)
    try:
        yield draft
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, *, durable: bool = True, contested: bool = False) -> Iterator[Path]:
    """Like `drafting`, and then put the draft in place.

    A path that others may be writing too is `contested`, and gets a draft of its own. Any other
    has one draft, which overwrites whatever a crash has left.
    """
    own = path.with_name(f"{path.name}.{secrets.token_hex(4)}") if contested else path
    with drafting(path, draft_of(own)) as draft:
        try:
            yield draft
            if durable:
                sync(draft)
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, mode: int = 0o666, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.unlink(missing_ok=True)
        draft.touch(mode)
        draft.write_text(text, encoding="utf-8")
