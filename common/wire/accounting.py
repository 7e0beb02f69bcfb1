"""What a message is for, and how its bytes divide, for the ledger."""

from collections.abc import Iterable

from ef21.common.ledger import Entry, Kind
from ef21.common.wire import vectors
from ef21.v1.master_pb2 import Downstream, Upstream
from ef21.v1.vector_pb2 import Vector

_CONTROL = ("progress", "heartbeat", "leave", "finish", "farewell", "failure")


def classify(
    message: Upstream | Downstream, size: int, current_round: int, *, returning: bool
) -> Entry:
    """Label a message of `size` bytes. Joining is `setup` the first time, and `resync` after."""
    name = message.WhichOneof("kind")
    if isinstance(message, Upstream) and name == "update":
        return Entry("round", message.update.round, size, *_split([message.update.vector]))
    if isinstance(message, Downstream) and name == "broadcast":
        broadcast = message.broadcast
        values, indices = _split(term.vector for term in broadcast.terms)
        kind: Kind = "round" if broadcast.HasField("step") else "control"
        return Entry(kind, broadcast.round, size, values + len(broadcast.step.x), indices)
    if name == "report":
        return Entry("evaluation", current_round, size)
    if name in _CONTROL:
        return Entry("control", current_round, size)
    return Entry("resync" if returning else "setup", current_round, size)


def _split(all_vectors: Iterable[Vector]) -> tuple[int, int]:
    values = indices = 0
    for vector in all_vectors:
        value_bytes, index_bytes = vectors.count_bytes(vector)
        values += value_bytes
        indices += index_bytes
    return values, indices
