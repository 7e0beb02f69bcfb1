"""The sites that the accuracy studies train, and how they are scored."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.courses import mlp
from benchmarks.courses.text import DistilGpt2, Reader
from ef21.common.settings.job import Job
from ef21.lab.data import text
from ef21.lab.task import Shard, Task, agree, load_shard, load_shards

_WORDS, _WIDTH, _CLASSES, _LENGTH = 5000, 32, 10, 4
_COMMON = 1000
"""Any later word is in less than one batch of 70, at 32 texts a batch."""


def built_in(job: Job, data: Path, held_out: bool) -> list[Task]:
    return _tasks(job, load_shards(job, data, None), held_out)


def with_batch_norm(job: Job, data: Path, held_out: bool) -> list[Task]:
    sites = built_in(job, data, held_out)
    for site in sites:
        torch.manual_seed(job.seed)
        site.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, 2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
        )
    return sites


def unequal(job: Job, data: Path, held_out: bool) -> list[Task]:
    """Three sites of sizes 1:3:10, with the classes 0 to 2, 3 to 5 and 6 to 9."""
    whole = load_shard(job, data, None, None)
    labels = whole.train.labels
    assert labels is not None
    shards = []
    for index, (first, end, size) in enumerate([(0, 3, 2400), (3, 6, 7200), (6, 10, 24_000)]):
        rows = np.flatnonzero((first <= labels) & (labels < end))[:size]
        shards.append(replace(whole, train=whole.train.take(rows), index=index))
    return _tasks(job, shards, held_out)


def texts(job: Job, data: Path, held_out: bool) -> list["Texts"]:
    return [Texts(job.seed, index) for index in range(job.workers)]


def fine_tune(job: Job, data: Path, held_out: bool) -> list[Reader]:
    return DistilGpt2((data,), job.seed).sites()


def held_out_loss(sites: Sequence[Reader]) -> dict[str, float]:
    """The first site's model on all sites' held-out text."""
    for site in sites:
        site.model = sites[0].model
    return {"test_loss": fmean(site.held_out_loss() for site in sites)}


def pooled(sites: Sequence[Task]) -> dict[str, float]:
    """The first site's model on all sites' test rows."""
    for site in sites:
        site.model = sites[0].model
    scores = [metric for site in sites for metric in site.evaluate(final=False)]
    return {
        name: float(np.average(means, weights=counts))
        for name in ("test_accuracy", "test_loss")
        for _, means, counts in [zip(*(s for s in scores if s[0] == name), strict=True)]
    }


def by_class(sites: Sequence[Task]) -> dict[str, float]:
    assert sites[0]._test is not None
    inputs, labels = sites[0]._test
    right = (sites[0].model(inputs).argmax(1) == labels).float()
    classes = {f"class_{c}": right[labels == c].mean().item() for c in labels.unique().tolist()}
    return {"test_accuracy": right.mean().item(), **classes}


def _tasks(job: Job, shards: list[Shard], held_out: bool) -> list[Task]:
    shards = list(map(_hold_out, shards)) if held_out else shards
    agreement = agree(job, {str(shard.index): shard.profile for shard in shards})
    return [Task(job, shard, agreement) for shard in shards]


def _hold_out(shard: Shard) -> Shard:
    if shard.train.kind != "text":
        return mlp.hold_out(shard)
    train, test = text.hold_out(shard.train)
    return replace(shard, train=train, test=test)


class Texts:
    """Bags of words with Zipf's frequencies. Each word adds hidden scores to the classes."""

    def __init__(self, seed: int, index: int) -> None:
        torch.manual_seed(seed)
        self._scores = torch.randn(_WORDS, _CLASSES)
        table = nn.EmbeddingBag(_WORDS, _WIDTH, mode="sum")
        nn.init.normal_(table.weight, std=0.02)
        self.model: nn.Module = nn.Sequential(table, nn.Linear(_WIDTH, _CLASSES))
        shares = 1 / torch.arange(1.0, _WORDS + 1)
        self._bounds = (shares.cumsum(0) / shares.sum())[:-1]
        self._generator = torch.Generator().manual_seed(1000 * seed + index + 1)

    def batch(self, done: int, size: int) -> tuple[Tensor, Tensor]:
        draws = torch.rand(size, _LENGTH, generator=self._generator)
        return self._labelled(torch.bucketize(draws, self._bounds))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(inputs), labels)

    def accuracies(self) -> dict[str, float]:
        """On fresh texts, and on texts of rare words alone."""
        rare = torch.randint(_COMMON, _WORDS, (50_000, _LENGTH), generator=self._generator)
        tests = {"accuracy": self.batch(0, 50_000), "rare": self._labelled(rare)}
        return {
            name: (self.model(words).argmax(1) == labels).float().mean().item()
            for name, (words, labels) in tests.items()
        }

    def _labelled(self, words: Tensor) -> tuple[Tensor, Tensor]:
        return words, self._scores[words].sum(1).argmax(1)
