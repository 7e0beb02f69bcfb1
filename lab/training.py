"""The built-in worker: an ordinary training loop around `ef21.Optimizer`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ef21.common.algorithm.schedules import passes
from ef21.common.errors import Diverged, InputError
from ef21.common.settings.job import Job
from ef21.lab import problems
from ef21.lab.problems.synthetic import SyntheticTask
from ef21.lab.task import Shard, Task, agree
from ef21.worker.adapters.optimizer import Optimizer
from ef21.worker.core.participant import Holdings
from ef21.worker.transport.link import Link

ShardLoader = Callable[[Job, int | None], Shard]


def train(
    link: Link,
    load_shard: ShardLoader,
    device: torch.device,
    say: Callable[[str], None] | None = None,
) -> Optimizer:
    """Train the job's task to its end, and return the closed optimizer."""
    with link.closing_on_failure():
        task, holdings = _prepare(link, load_shard, device)
        if say and isinstance(task, Task):
            say(task.summary)
    with Optimizer.over(link, holdings, task.model) as optimizer:
        while not _finished(optimizer):
            job, done, shared = optimizer.job, optimizer.round, optimizer.shared_round
            every = job.task.evaluate_every or max(1, (job.rounds or 1000) // 10)
            starting = done == 0 and job.method.init == "gradient"
            size = (starting and job.task.init_batch) or job.task.batch
            # BatchNorm needs two samples.
            size = max(min(size, 2), round(size * optimizer.batch_share))
            loss = optimizer.step(partial(_backward, task, optimizer, *task.batch(done, size)))
            if not _finished(optimizer):
                optimizer.log(loss=loss, count=size)
                if passes(every, shared, optimizer.shared_round):
                    with optimizer.shared_weights():
                        _evaluate(task, optimizer, final=False)
        _evaluate(task, optimizer, final=True)
    return optimizer


def parse_device(text: str) -> torch.device:
    try:
        device = torch.device(text)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"cannot use the device {text!r}: {cause}") from None
    return device


def _prepare(
    link: Link, load_shard: ShardLoader, device: torch.device
) -> tuple[Task | SyntheticTask, Holdings]:
    job = link.join()
    if job.task.model in problems.SYNTHETIC:
        synthetic = problems.synthetic_task(job, link.greeting.index or 0)
        link.exchange_profiles("")
        return synthetic, Holdings(samples=1)
    shard = load_shard(job, link.greeting.index)
    agreement = agree(job, link.exchange_profiles(shard.profile))
    return Task(job, shard, agreement, device), Holdings(shard.samples, shard.digest, agreement)


def _finished(optimizer: Optimizer) -> bool:
    """A master that resumes the run may change its length."""
    return optimizer.round >= (optimizer.job.rounds or math.inf)


def _backward(
    task: Task | SyntheticTask, optimizer: Optimizer, inputs: Tensor, labels: Tensor
) -> Tensor:
    optimizer.zero_grad()
    loss = task.loss(inputs, labels)
    loss.backward()
    return loss


def _evaluate(task: Task | SyntheticTask, optimizer: Optimizer, *, final: bool) -> None:
    for name, value, count in task.evaluate(final):
        if final and not math.isfinite(value):
            raise Diverged(f"the final {name} is {value}")
        optimizer.log(count=count, **{name: value})
