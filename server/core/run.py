"""A founded run: what its founders agreed, its tensors, and the record that a checkpoint keeps."""

from typing import NamedTuple

import torch
from pydantic import BaseModel

from ef21.common import methods
from ef21.common.algorithm.aggregator import Aggregator
from ef21.common.algorithm.replica import PatientReplica
from ef21.common.protocol.manifest import Manifest
from ef21.common.protocol.shared_state import SharedState
from ef21.common.settings.job import Job
from ef21.server.core.roster import Member, Site

HOST = torch.device("cpu")


class Charter(BaseModel, frozen=True):
    """What stays as it is for as long as a master lives."""

    id: int
    job: Job
    profiles: dict[str, str]
    agreement: str
    downlink: str
    """The job's downlink, with `auto` decided by the founders' uplinks."""
    downlink_bits: int | None
    founder: str = ""
    """The worker or the file whose weights the run started from."""


class RunRecord(Charter, frozen=True):
    """A checkpoint's header. It is a copy: `Training.record` collects each part from its owner."""

    members: dict[str, Member] = {}
    resting: list[int] = []
    sites: dict[str, Site] = {}
    exited: dict[str, int] = {}
    seconds: float = 0.0
    exchanges: int | None = None
    discarded_updates: int = 0
    peak_norms: tuple[float, float] = (0.0, 0.0)
    all_sites_round: int | None = None
    stopped: bool = False
    """The checkpoint was made by a stop, not ahead of a crash."""
    done: bool = False


class Run:
    def __init__(self, charter: Charter, manifest: Manifest, device: torch.device = HOST) -> None:
        """Allocate a run whose x is yet to be filled in."""
        job, layout = charter.job, manifest.layout
        self.charter, self.job = charter, job
        self.method = methods.lookup(job.method.name)
        x = torch.empty(layout.size, dtype=torch.float32, device=device)
        self.replica = PatientReplica(layout, job.shared_step, x)
        self.state = SharedState(manifest, self.replica)
        self.aggregator = Aggregator(
            job, layout, self.replica.estimate, charter.downlink, charter.downlink_bits
        )


class Start(NamedTuple):
    """A run as it was founded, or `loaded` from a checkpoint."""

    run: Run
    record: RunRecord
    loaded: bool = False
    reopened: bool = False
    """It had finished, and is now to train further."""
