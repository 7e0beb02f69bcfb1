"""The checkpoint on disk: replacing it atomically, resuming from it, and serving it to joiners."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.limits import CHUNK_BYTES
from ef21.common.protocol.manifest import Manifest
from ef21.common.protocol.spans import as_bytes, as_tensor
from ef21.common.settings.choices import LOCAL_KEYS, Choices
from ef21.common.settings.resolve import amend, as_choices
from ef21.common.storage import tensor_files
from ef21.common.storage.files import drafting, sync
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.server.core.actions import Save
from ef21.server.core.run import HOST, Run, RunRecord, Start
from ef21.server.storage.fallbacks import Fallbacks
from ef21.v1.master_pb2 import Downstream, Register
from ef21.v1.model_pb2 import Span

_MAY_CHANGE = ("rounds", "step.size", "task.evaluate_every", "cluster.", *LOCAL_KEYS)


def read_record(path: Path) -> RunRecord:
    with tensor_files.open_state(path) as file:
        return file.record(RunRecord)


def load(path: Path, record: RunRecord | None = None, device: torch.device = HOST) -> Start:
    """Read a checkpoint, under its own record or an amended one."""
    record = record or read_record(path)
    with tensor_files.open_state(path) as file:
        manifest = Manifest(Register.FromString(as_bytes(file.tensor("manifest"))).tensors)
        run = Run(record, manifest, device)
        file.restore(run.state)
        run.aggregator.load_state(file.group("downlink/"))
    return Start(run, record, loaded=True)


def tensors_of(run: Run) -> dict[str, Tensor]:
    """What a checkpoint holds. They are the live tensors, not copies."""
    table = Register(tensors=run.state.manifest.specs).SerializeToString()
    # The last broadcast is kept for a worker whose update was applied just as it went away.
    tensors = tensor_files.shared_tensors(run.state, broadcasts=1) | {"manifest": as_tensor(table)}
    return tensors | tensor_files.prefixed("downlink/", run.aggregator.state())


def stored_choices(folder: RunFolder) -> Choices:
    """The settings of the folder's run or, if none has begun, those that its master was given."""
    if folder.checkpoint.exists():
        return as_choices(read_record(folder.checkpoint).job)
    try:
        return dict(json.loads(folder.choices.read_bytes())["choices"])
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{folder.choices} is damaged, or not from ef21") from None


def finished(folder: RunFolder) -> Summary | None:
    """The summary of the folder's run, if that is done and all its results are written.

    The summary is written last. Until then, the one in the folder may be of an earlier end.
    """
    if not folder.checkpoint.exists():
        return None
    try:
        summary = Summary.model_validate_json(folder.summary.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    with tensor_files.open_state(folder.checkpoint) as file:
        done = file.record(RunRecord).done and summary.status == "done"
        return summary if done and summary.rounds == file.round else None


def resume(folder: RunFolder, choices: Choices, device: torch.device = HOST) -> Start | None:
    """Load the folder's run under the settings now given, or return None if it holds none."""
    if not folder.checkpoint.exists():
        folder.require_unused()
        return None
    with tensor_files.open_state(folder.checkpoint) as file:
        record, number = file.record(RunRecord), file.round
    stored = as_choices(record.job)
    for key, value in choices.items():
        fixed = not key.startswith(_MAY_CHANGE) or key == "cluster.weights"
        if fixed and stored.get(key) != value:
            raise InputError(
                f"{folder.path} holds a run with {key} = {stored.get(key)!r}, not {value!r}; "
                "choose a new --out for a new run"
            )
    # The status is newer than the checkpoint, and so knows the time of rounds yet to be replayed.
    seconds = record.seconds
    with contextlib.suppress(OSError, ValueError):
        seconds = max(seconds, Summary.model_validate_json(folder.status.read_bytes()).seconds)
    job, written = amend(record.job, choices), finished(folder) is not None
    done = record.done and (job.rounds or 0) <= max(record.job.rounds or 0, number)
    if done and written:
        raise InputError(
            f"{folder.path} holds a run that finished after {number} rounds; choose a new "
            "--out, or raise rounds to train it further"
        )
    record = record.model_copy(update={"job": job, "seconds": seconds, "done": done})
    return load(folder.checkpoint, record, device)._replace(reopened=written)


class CheckpointStore:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = self._latest = folder.checkpoint
        self._renaming = threading.Lock()
        self.fallbacks = Fallbacks(folder)

    def prepare(self, save: Save) -> contextlib.AbstractContextManager[None]:
        """Entering the result writes a draft, and leaving it makes that the checkpoint."""
        return self._writing(save, tensors_of(save.run), save.run.state.round)

    @contextlib.contextmanager
    def _writing(self, save: Save, tensors: dict[str, Tensor], number: int) -> Iterator[None]:
        with drafting(self._path) as draft:
            tensor_files.write_state(draft, save.record, tensors)
            self._latest = draft
            if save.all_sites_model:
                path = self._folder.all_sites_model
                tensor_files.write_model(path, save.run.state, save.record.agreement)
            yield
            sync(draft)
            with self._renaming:
                self._latest = draft.replace(self._path)
            sync(self._path.parent)
            self._folder.choices.unlink(missing_ok=True)
            self.fallbacks.offer(number)

    def slices(self, spans: Sequence[Span]) -> Iterator[Downstream]:
        # Opened now, the file stays readable after a newer checkpoint has replaced it.
        with self._renaming:
            return _read_spans(self._latest.open("rb"), spans) if spans else iter(())


def _read_spans(file: BinaryIO, spans: Sequence[Span]) -> Iterator[Downstream]:
    with file:
        header, data_start = tensor_files.read_header(file)
        for span in spans:
            file.seek(data_start + header[span.key]["data_offsets"][0] + span.start)
            for start in range(span.start, span.end, CHUNK_BYTES):
                yield Downstream(slice=file.read(min(CHUNK_BYTES, span.end - start)))
