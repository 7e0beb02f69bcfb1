"""A built-in model on one worker's shard: its batches, its loss and its metrics."""

import hashlib
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.lab import models
from ef21.lab.data.agreement import METADATA_KEY, Agreement, agree
from ef21.lab.data.shard import Shard, load_shard, load_shards
from ef21.lab.data.tensors import Inputs, prepare
from ef21.lab.data.text import CONTEXT
from ef21.lab.models.small import Logistic

__all__ = [
    "METADATA_KEY",
    "Agreement",
    "Metric",
    "Shard",
    "Task",
    "agree",
    "load_shard",
    "load_shards",
]

Metric: TypeAlias = tuple[str, float, int]
"""A name, a mean, and the count by which it is pooled with other workers'."""

_MOST_TRAINING_EXAMPLES = {"cnn": 4096, "resnet18": 512, "gpt": 256}
"""How many of its own examples a worker scores at the end. The cheap models score them all."""


class Task:
    def __init__(
        self, job: Job, shard: Shard, agreement: str, device: str | torch.device = "cpu"
    ) -> None:
        agreed = Agreement.from_json(agreement, "the run's agreement on its data")
        if cause := agreed.misfit(shard.facts):
            raise InputError(f"{shard.train.source} does not fit the run: it {cause}")
        # Its last stage sees one pixel of such an image, and BatchNorm needs two values.
        if agreed.model == "resnet18" and job.task.batch == 1 and max(agreed.input_shape[1:]) <= 8:
            raise InputError("on images of 8 × 8 or less, resnet18 needs task.batch of at least 2")
        self.device = torch.device(device)
        model = models.build(agreed.model, agreed.input_shape, len(agreed.classes), job.seed)
        self.model = model.to(self.device)
        self.inputs, self.labels = prepare(shard.train, agreed)
        """Every training example, on the CPU. Only batches go to the device."""
        self._test = None
        if shard.test is not None and len(shard.test) > (CONTEXT if agreed.kind == "text" else 0):
            self._test = prepare(shard.test, agreed)
        self.summary = agreed.summary()
        self._agreed = agreed
        self._examples = len(self.labels)
        self._regularization = job.task.regularization
        self._stream = (
            f"{job.seed} {shard.digest if shard.index is None else shard.index} ".encode()
        )

    def rows(self, round: int, size: int) -> Tensor:  # noqa: A002
        """The examples of a round's batch, drawn with replacement. No state is kept."""
        noise = hashlib.shake_128(b"%b%d" % (self._stream, round)).digest(8 * size)
        return torch.from_numpy(np.frombuffer(noise, "<i8") % self._examples)

    def batch(self, round: int, size: int) -> tuple[Tensor, Tensor]:  # noqa: A002
        rows = self.rows(round, size)
        every = self.inputs
        inputs = every.index_select(0, rows) if isinstance(every, Tensor) else every[rows]
        return inputs.to(self.device), self.labels.index_select(0, rows).to(self.device)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = functional.cross_entropy(self.model(inputs).flatten(0, -2), labels.flatten())
        if isinstance(self.model, Logistic):
            return loss + self._regularization * self.model.penalty()
        return loss

    def evaluate(self, final: bool) -> list[Metric]:
        """Metrics on the test rows and, at the end, on the worker's own training rows."""
        metrics: list[Metric] = []
        stride = CONTEXT if self._agreed.kind == "text" else 1
        if self._test is not None:
            loss, accuracy, count = self._score(*self._test, stride)
            metrics += [("test_accuracy", accuracy, count), ("test_loss", loss, count)]
        if final:
            most = _MOST_TRAINING_EXAMPLES.get(self._agreed.model, self._examples)
            stride = max(stride, math.ceil(self._examples / most))
            loss, accuracy, _ = self._score(self.inputs, self.labels, stride)
            if isinstance(self.model, Logistic):
                loss += self._regularization * self.model.penalty().item()
            # A sample stands for the whole shard, so that shards are pooled by their sizes.
            metrics += [
                ("loss", loss, self._examples),
                ("train_accuracy", accuracy, self._examples),
            ]
        return metrics

    def _score(self, inputs: Inputs, labels: Tensor, stride: int) -> tuple[float, float, int]:
        """The mean cross-entropy, the accuracy and the number of labels."""
        loss, correct, count = 0.0, 0, 0
        for rows, logits in infer(self.model, self._agreed, inputs, stride):
            logits, truth = logits.flatten(0, -2), labels[rows].flatten().to(self.device)
            loss += functional.cross_entropy(logits, truth, reduction="sum").item()
            correct += int((logits.argmax(1) == truth).sum())
            count += len(truth)
        return loss / count, correct / count, count


def infer(
    model: nn.Module, agreement: Agreement, inputs: Inputs, stride: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """The logits of every `stride`th example in eval mode, a bounded batch at a time."""
    size = 2048 if agreement.model in ("logistic", "mlp") else 64
    device, was_training = next(model.parameters()).device, model.training
    model.eval()
    try:
        for start in range(0, len(inputs), size * stride):
            rows = slice(start, start + size * stride, stride)
            with torch.no_grad():
                logits = model(inputs[rows].to(device))
            yield rows, logits
    finally:
        model.train(was_training)
