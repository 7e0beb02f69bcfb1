"""The MLP on Fashion-MNIST, split by label over four workers, under SGD with momentum."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from benchmarks.courses.base import Course
from ef21.common.settings.job import Job, StepSettings
from ef21.common.settings.task import TaskSettings
from ef21.lab.task import Shard, Task, agree, load_shard, load_shards

DATA = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist puts the files."""

TARGET = 0.88

_HELD_OUT_EVERY = 6


@dataclass(frozen=True)
class Mlp(Course):
    held_out: bool = False
    """Whether a sixth of the training rows takes the place of the test set."""

    name = "mlp"
    workers = 4
    batch = 32
    schedule = StepSettings(schedule="linear", warmup=50)
    links = ("unshaped", "100", "10", "20+10", "20+50")
    field = (
        *("ef21", "ef21:auto", "ddp", "ddp+fp16", "ddp:16+fp16", "diloco:32", "fedavg:4"),
        *("powersgd:2", "powersgd:2+fp16", "powersgd:4", "powersgd:4+fp16", "powersgd:8"),
    )
    gain_per_doubling = 0.009
    lengthening = 1.15
    scored_percents = range(60, 101, 2)

    def __post_init__(self) -> None:
        if len(self.data) > 1:
            raise ValueError("mlp takes one folder of data")
        # Agreeing reads every shard. Done now, it travels with the course to each worker.
        _ = self._agreement

    def site(self, index: int) -> Task:
        return Task(self._job, self._kept(load_shard(*self._source, index)), self._agreement)

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.SGD:
        return torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)

    def score(self, weights: Tensor) -> float:
        """The accuracy."""
        correct = total = 0
        for task in _judges(self):
            vector_to_parameters(weights, task.model.parameters())
            for name, mean, count in task.evaluate(final=False):
                if name == "test_accuracy":
                    correct, total = correct + round(mean * count), total + count
        return correct / total

    @property
    def _job(self) -> Job:
        task = TaskSettings(model="mlp", split="label")
        return Job(workers=self.workers, seed=self.seed, task=task)

    @property
    def _source(self) -> tuple[Job, Path, None]:
        return self._job, self.data[0] if self.data else DATA, None

    @cached_property
    def _agreement(self) -> str:
        shards = map(self._kept, load_shards(*self._source))
        return agree(self._job, {str(shard.index): shard.profile for shard in shards})

    def _kept(self, shard: Shard) -> Shard:
        return hold_out(shard) if self.held_out else shard


def hold_out(shard: Shard) -> Shard:
    rows = shard.train
    kept = np.flatnonzero(np.arange(len(rows)) % _HELD_OUT_EVERY)
    return replace(shard, train=rows.take(kept), test=rows.take(slice(0, None, _HELD_OUT_EVERY)))


_judges = cache(Mlp.sites)
