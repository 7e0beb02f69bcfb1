"""The state of a run, as summary.json holds it at the end and status.json meanwhile."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

Status = Literal["waiting", "training", "done", "stopped", "diverged", "failed"]
WorkerStatus = Literal["joining", "training", "away", "gone", "left"]


@dataclass(kw_only=True)
class SiteFacts:
    """What the master's core knows of a worker under one name, over all its visits."""

    model_sha256: str | None = None
    round: int | None = None
    """The round at which it left with that hash."""
    samples: int | None = None
    uplink: str = ""
    batch_share: float = 1.0
    bytes_share: float = 1.0
    """What `cluster.balance` leaves it of its batch and of its uplink's bytes."""
    compression_error: float | None = None
    compute_seconds: float = 0.0
    compress_seconds: float = 0.0
    waiting_seconds: float = 0.0
    rounds_held_up: int = 0
    """The rounds in which its update was the last to arrive."""
    rounds_sat_out: int = 0
    """The rounds that closed without it while it was a member."""
    missing_rounds: list[tuple[int, int]] = field(default_factory=list)
    """The first and last round of each stretch in which it was no member."""
    skipped_batches: int = 0
    resyncs: int = 0


@dataclass(kw_only=True)
class WorkerSummary(SiteFacts):
    name: str
    status: WorkerStatus = "left"
    payload_bytes_up: int = 0
    payload_bytes_down: int = 0
    message_bytes_up: int = 0
    message_bytes_down: int = 0
    socket_bytes_up: int | None = None
    socket_bytes_down: int | None = None
    dense_bytes: int = 0
    """What float32 vectors would have cost in its rounds, both ways together."""
    metrics: dict[str, float | None] = field(default_factory=dict)

    @property
    def wire_bytes(self) -> tuple[int, int]:
        """Up and down: the socket's count or, where the platform has none, the messages' own."""
        if self.socket_bytes_up is None or self.socket_bytes_down is None:
            return self.message_bytes_up, self.message_bytes_down
        return self.socket_bytes_up, self.socket_bytes_down


class Summary(BaseModel):
    status: Status = "done"
    message: str = ""
    """Why the run failed."""
    time: float = 0.0
    """When this was written, in seconds since 1970."""
    rounds: int = 0
    """The steps taken. A round is numbered by the step that it completes."""
    exchanges: int = 0
    """The rounds played, which local steps make fewer. 0 in a summary of release 0.1.0."""
    local_steps: int = 1
    """The steps in the latest round, or in the coming one."""
    pace_reason: str = ""
    """Why `method.local_steps = "auto"` chose them."""
    planned_rounds: int | None = None
    planned_workers: int = 0
    seconds: float = 0.0
    """From the first round to the last, without the time that the master was down."""
    loss: float | None = None
    test_accuracy: float | None = None
    metrics: dict[str, float | None] = {}
    model_sha256: str | None = None
    parameters: int = 0
    method: str = ""
    downlink: str = ""
    resyncs: int = 0
    discarded_updates: int = 0
    waiting_for: list[str] = []
    workers: list[WorkerSummary] = []

    @property
    def wire_bytes(self) -> tuple[int, int]:
        counts = [worker.wire_bytes for worker in self.workers]
        return sum(up for up, _ in counts), sum(down for _, down in counts)

    @property
    def saving(self) -> float | None:
        """How many times more dense float32 would have sent than all that was, set-up included."""
        dense, sent = sum(worker.dense_bytes for worker in self.workers), sum(self.wire_bytes)
        return dense / sent if dense and sent else None
