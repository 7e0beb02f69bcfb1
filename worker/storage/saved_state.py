"""A stopped worker's state on disk: all that it needs to continue with the same bits."""

from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.protocol.manifest import Manifest
from ef21.common.protocol.spans import as_bytes, as_tensor
from ef21.common.storage import tensor_files
from ef21.common.storage.files import replacing
from ef21.common.storage.run_folder import RunFolder
from ef21.common.storage.tensor_files import prefixed
from ef21.v1.master_pb2 import Register
from ef21.v1.round_pb2 import Update
from ef21.worker.core.follower import Weights
from ef21.worker.core.greeting import Identity
from ef21.worker.core.local_rounds import Place
from ef21.worker.core.participant import Participant


class WorkerRecord(Identity):
    sequence: int | None
    uplink: str
    follows_estimate: bool = False
    """Under the dense downlink, release 0.1.0 kept x up to date but no other shared vector."""
    place: Place | None = None


def read_record(folder: RunFolder) -> WorkerRecord | None:
    if not folder.worker_state.exists():
        return None
    with tensor_files.open_state(folder.worker_state) as file:
        return file.record(WorkerRecord)


def save(folder: RunFolder, participant: Participant, loop: dict[str, Tensor]) -> None:
    """`loop` is the training loop's own state. A replica that is not sound is not saved."""
    who, follower, contributor = participant.greeting, participant.follower, participant.contributor
    if who.run is None or follower.stage is not Weights.SOUND:
        return
    record = WorkerRecord(
        run=who.run,
        id=who.id,
        name=who.name,
        index=who.index,
        sequence=contributor.sequence,
        uplink=contributor.job.method.uplink,
        follows_estimate=True,
        place=participant.local.place if participant.local else None,
    )
    state, pending = follower.state, contributor.pending
    tensors = (
        tensor_files.shared_tensors(state)
        | prefixed("method/", contributor.sender.method.state)
        | prefixed("idle/", contributor.sender.kept)
        | prefixed("compressor/", contributor.outbox.compressor.state())
        | prefixed("own/", follower.model.buffers() | follower.model.changed_frozen())
        | prefixed("loop/", loop)
    )
    tensors["manifest"] = as_tensor(Register(tensors=state.manifest.specs).SerializeToString())
    tensors["pending"] = as_tensor(pending.SerializeToString() if pending else b"")
    with replacing(folder.worker_state) as draft:
        tensor_files.write_state(draft, record, tensors)


def restore(folder: RunFolder, participant: Participant) -> dict[str, Tensor]:
    """Load what `save` wrote, and return the loop's state."""
    follower, contributor = participant.follower, participant.contributor
    with tensor_files.open_state(folder.worker_state) as file:
        record, method = file.record(WorkerRecord), contributor.job.method
        saved = Manifest(Register.FromString(as_bytes(file.tensor("manifest"))).tensors)
        try:
            saved.require_same(follower.state.manifest)
        except InputError as error:
            raise InputError(f"cannot continue from {folder.worker_state}: {error}") from None
        file.restore(follower.state)
        for name, vector in contributor.sender.method.state.items():
            vector.copy_(file.tensor(f"method/{name}"))
        contributor.sender.kept.update(file.group("idle/"))
        if record.uplink == method.uplink:
            contributor.outbox.compressor.load_state(file.group("compressor/"))
        follower.model.load(own := file.group("own/"))
        follower.adopt({spec.name: spec.digest for spec in saved.frozen if spec.name in own})
        pending = as_bytes(file.tensor("pending"))
        contributor.resume(record.sequence, Update.FromString(pending) if pending else None)
        if participant.local and record.place:
            participant.local.place = record.place
        if method.downlink == "dense" and not record.follows_estimate:
            participant.distrust()
        return file.group("loop/")
