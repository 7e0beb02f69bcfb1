"""Everything that the master and its workers hold alike, and how a broadcast advances it."""

import hashlib
import zlib
from collections.abc import Mapping

from torch import Tensor

from ef21.common.algorithm.replica import Replica
from ef21.common.errors import ProtocolError
from ef21.common.limits import LEAST_ETA
from ef21.common.protocol import broadcasts, buffers, courses
from ef21.common.protocol.history import START, History, Position
from ef21.common.protocol.manifest import Manifest, tensor_key
from ef21.common.protocol.spans import blocks
from ef21.v1.round_pb2 import Broadcast, Carried


class SharedState:
    def __init__(self, manifest: Manifest, replica: Replica) -> None:
        self.manifest = manifest
        self.replica = replica
        self.extras: dict[str, Tensor] = {}
        """The buffers' shared values, on the host. A master adds the frozen tensors it was sent."""
        self.carried = Carried()
        self.history = History(START)

    @property
    def position(self) -> Position:
        return self.history.position

    @property
    def round(self) -> int:
        return self.history.position.round

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, by the key that spans and checkpoints use."""
        extras = {tensor_key(name): tensor for name, tensor in self.extras.items()}
        return self.replica.vectors() | extras

    def apply(self, broadcast: Broadcast) -> None:
        """Check a broadcast whole, then apply it."""
        replica, stepping = self.replica, broadcast.HasField("step")
        steps, local = broadcast.round - self.round, broadcast.carried.HasField("course")
        if steps != stepping and not (stepping and local and steps > 0):
            raise ProtocolError(f"round {broadcast.round} came after {self.position.round}")
        if not (stepping or broadcast.HasField("roster")):
            raise ProtocolError("a broadcast has neither a step nor a roster")
        if local:
            courses.decode(broadcast.carried.course)
        change = broadcasts.decode_change(broadcast, replica.layout.size)
        new_buffers = buffers.decode(sent, self.manifest) if (sent := broadcast.buffers) else None
        step = broadcasts.decode_step(broadcast.step, self.manifest) if stepping else None
        if step and replica.settings.recovers_gradient and not LEAST_ETA <= step.eta <= 1:
            raise ProtocolError(f"a step under {replica.settings.rule} needs an η of at most 1")

        replica.advance(change, step)
        if new_buffers:
            self.set_buffers(new_buffers)
        self.record(broadcast)

    def record(self, broadcast: Broadcast) -> None:
        """Enter a broadcast whose tensors have been applied into the history."""
        epoch = self.history.position.epoch
        if broadcast.HasField("roster"):
            epoch = broadcast.roster.epoch
        self.carried.CopyFrom(broadcast.carried)
        self.history.append(broadcast.SerializeToString(), Position(broadcast.round, epoch))

    def set_buffers(self, values: Mapping[int, Tensor]) -> None:
        for index, value in values.items():
            self.extras[self.manifest.buffers[index].name] = value

    def checksum(self) -> int:
        """The CRC-32 of x. Drift in ĝ or in the step rule's state reaches x within a round."""
        crc = 0
        for block in blocks(self.replica.x):
            crc = zlib.crc32(block, crc)
        return crc

    def sha256(self) -> str:
        sha256 = hashlib.sha256()
        shared_buffers = (self.extras[spec.name] for spec in self.manifest.buffers.values())
        for tensor in (self.replica.x, *shared_buffers):
            for block in blocks(tensor):
                sha256.update(block)
        return sha256.hexdigest()
