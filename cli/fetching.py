"""`ef21 fetch`: copying a remote run's results into a folder that holds no other run."""

import contextlib
import json
import shutil
from pathlib import Path

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from safetensors import SafetensorError, safe_open

from ef21.cli.progress import unit_of
from ef21.cli.remote import AFTER_THE_END, Remote
from ef21.cli.runs import FETCH_RECORD, read_summary
from ef21.cli.terminal import plain_console
from ef21.cli.units import format_bytes
from ef21.common.errors import Error, InputError, ProtocolError, Unreachable
from ef21.common.names import printable
from ef21.common.net.inspection import digest, item_paths
from ef21.common.storage.files import make_private, replacing, write_text
from ef21.common.storage.run_folder import FORMAT_VERSION, RunFolder
from ef21.v1.inspect_pb2 import Item, ReadRequest

_ANSWER_SECONDS = 20.0
_SILENCE_SECONDS = 120.0


def fetch(remote: Remote, out: Path | None) -> None:
    try:
        if (run := remote.run_id(_ANSWER_SECONDS)) is None:
            raise Error(f"the run at {remote.address} has not started, so it has no results yet")
        folder = RunFolder.claim(out or Path("runs", f"fetched-{run:016x}"))
        try:
            _dedicate(folder, run)
            _copy_all(remote, folder)
        finally:
            folder.release()
    except Unreachable as error:
        raise Unreachable(f"{error}\n{AFTER_THE_END}") from None


def _dedicate(folder: RunFolder, run: int) -> None:
    """Mark the folder as this run's copy, unless something else has written results there."""
    record = folder.path / FETCH_RECORD
    text = json.dumps({"format": FORMAT_VERSION, "run": f"{run:016x}"}) + "\n"
    foreign = [folder.checkpoint, folder.worker_state, folder.key]
    if not (record.is_file() and record.read_bytes() == text.encode()):
        foreign = [*item_paths(folder).values(), record, *foreign]
    for path in foreign:
        if path.exists():
            raise InputError(
                f"{folder.path} already holds {path.name}, which was not fetched from this run; "
                "choose a new --out"
            )
    write_text(record, text)
    folder.protect()


def _copy_all(remote: Remote, folder: RunFolder) -> None:
    console = plain_console()
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn())
    progress = Progress(*columns, TransferSpeedColumn(), console=console, transient=True)
    with progress if console.is_terminal else contextlib.nullcontext():
        for item, path in item_paths(folder).items():
            received = _copy(remote, item, path, progress)
            if received is not None:
                size = format_bytes(path.stat().st_size)
                console.print(f"{path.name:<28}{size:>8}  {format_bytes(received):>8} received")
            elif path == folder.summary:
                # The run was resumed, and that summary is not of the model now beside it.
                path.unlink(missing_ok=True)
    summary = read_summary(folder)
    unit = unit_of(summary) if summary else "round"
    state = f"{summary.status}, at {unit} {summary.rounds:,}" if summary else "of unknown status"
    model = f" Its model is from {unit} {_round_of(folder.model)}." if folder.model.exists() else ""
    console.print(f"The run is {state}.{model}", soft_wrap=True)
    console.print(printable(f"Results are in {folder.path}"), soft_wrap=True)


def _copy(remote: Remote, item: Item.ValueType, path: Path, progress: Progress) -> int | None:
    """Update one file, and return the bytes received, or None if the run has no such file."""
    request = ReadRequest(item=item)
    if path.is_file():
        request.held_bytes = path.stat().st_size
        with path.open("rb") as held:
            request.held_sha256 = digest(held, request.held_bytes)
    pieces = remote.read(request, _SILENCE_SECONDS)
    if (first := next(pieces, None)) is None:
        return None
    kept = request.held_bytes if first.header.continues else 0
    due = missing = first.header.size - kept
    if kept and not due:
        return 0
    task = progress.add_task(path.name, total=due)
    with replacing(path) as draft:
        if kept:
            shutil.copyfile(path, draft)
        with draft.open("ab") as file:
            for piece in pieces:
                if (missing := missing - len(piece.data)) < 0:
                    break
                progress.advance(task, file.write(piece.data))
        if missing:
            raise ProtocolError(f"the master's {path.name} is not of the size that it announced")
        if path.suffix == ".safetensors":
            make_private(draft)
    progress.remove_task(task)
    return due


def _round_of(model: Path) -> str:
    try:
        with safe_open(model, "numpy") as file:
            return f"{int(file.metadata()['ef21.round']):,}"
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise ProtocolError(f"the master sent a damaged {model.name}") from None
