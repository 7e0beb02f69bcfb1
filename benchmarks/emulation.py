"""Each contestant's arithmetic in one process, which is all that tuning needs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks import course
from benchmarks.contestants import Contestant
from ef21.common import compressors, methods
from ef21.common.algorithm.aggregator import Aggregator
from ef21.common.algorithm.replica import Replica
from ef21.common.layout import Layout
from ef21.common.methods.channel import Outbox
from ef21.common.settings.job import Job, MethodSettings
from ef21.lab.task import Task


def train(contestant: Contestant, tasks: Sequence[Task]) -> None:
    """Train the first task's model in place."""
    _TRAINERS[contestant.kind](contestant, tasks)


def _all_reduce(contestant: Contestant, tasks: Sequence[Task]) -> None:
    """All-reduce and PowerSGD are linear, so the workers act as one with all their batches."""
    model = tasks[0].model
    optimizer = torch.optim.SGD(model.parameters(), momentum=course.MOMENTUM, fused=True)
    matrices = [p for p in model.parameters() if p.dim() == 2 and contestant.kind == "powersgd"]
    memories = [_PowerSgd(matrix, contestant.argument) for matrix in matrices]
    for done in range(contestant.steps):
        optimizer.zero_grad()
        inputs, labels = zip(*(task.batch(done, course.BATCH) for task in tasks), strict=True)
        tasks[0].loss(torch.cat(inputs), torch.cat(labels)).backward()
        if done >= 2:
            for matrix, memory in zip(matrices, memories, strict=True):
                memory.compress(matrix.grad)
        factor = course.step_factor(done, contestant.steps)
        optimizer.param_groups[0]["lr"] = contestant.step_size * factor
        optimizer.step()


class _PowerSgd:
    """One matrix under torch's hook, with its error feedback and warm start."""

    def __init__(self, matrix: Tensor, rank: int) -> None:
        self.error = torch.zeros_like(matrix)
        self.right = torch.randn(matrix.shape[1], rank, generator=torch.Generator().manual_seed(0))
        self.worthwhile = 2 * sum(matrix.shape) * rank < matrix.numel()

    def compress(self, gradient: Tensor) -> None:
        if self.worthwhile:
            left = torch.linalg.qr(self.error.add_(gradient) @ self.right).Q
            self.right = (left.T @ self.error).T
            self.error.sub_(torch.mm(left, self.right.T, out=gradient))


def _average_models(contestant: Contestant, tasks: Sequence[Task]) -> None:
    shared = parameters_to_vector(tasks[0].model.parameters()).detach()
    copies = shared.repeat(len(tasks), 1)
    for task, copy in zip(tasks, copies, strict=True):
        vector_to_parameters(copy, task.model.parameters())
    for done in range(contestant.steps):
        for task in tasks:
            train_locally(contestant, task, done)
        copies[:] = copies.mean(0)


def train_locally(contestant: Contestant, task: Task, done: int) -> None:
    """One worker's part in a round of FedAvg."""
    parameters, local_steps = list(task.model.parameters()), contestant.argument
    for step in range(done * local_steps, (done + 1) * local_steps):
        gradient = torch.autograd.grad(task.loss(*task.batch(step, course.BATCH)), parameters)
        rate = contestant.step_size * course.step_factor(step, contestant.steps * local_steps)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradient, alpha=-rate)


def _ef21(contestant: Contestant, tasks: Sequence[Task]) -> None:
    defaults, parameters = MethodSettings(), list(tasks[0].model.parameters())
    layout = Layout.of_shapes(parameter.shape for parameter in parameters)
    replica = Replica(layout, course.SCHEDULE, parameters_to_vector(parameters).detach())
    vector_to_parameters(replica.x, parameters)
    uplinks = [compressors.create(defaults.uplink, layout, seed=i) for i in range(len(tasks))]
    aggregator = Aggregator(Job(seed=len(tasks)), layout, replica.estimate, defaults.uplink)
    method = methods.lookup(defaults.name)
    workers = [(method(layout, lambda: torch.zeros(layout.size)), Outbox(u)) for u in uplinks]
    for done in range(contestant.steps):
        size = contestant.step_size * course.step_factor(done, contestant.steps)
        for task, (worker, outbox) in zip(tasks, workers, strict=True):
            loss = tasks[0].loss(*task.batch(done, course.BATCH))
            if not loss.isfinite():
                return
            gradient = [piece.flatten() for piece in torch.autograd.grad(loss, parameters)]
            worker.update(methods.Observation(gradient, defaults.eta, size), outbox)
        terms = [(1 / len(tasks), outbox.take()) for _, outbox in workers]
        change = aggregator.answer(terms, replica.estimate)
        replica.advance(change, replica.plan(change, done + 1, [size], [0.0], 1 - course.MOMENTUM))


_TRAINERS: dict[str, Callable[[Contestant, Sequence[Task]], None]] = {
    "ddp": _all_reduce,
    "powersgd": _all_reduce,
    "fedavg": _average_models,
    "ef21": _ef21,
}
