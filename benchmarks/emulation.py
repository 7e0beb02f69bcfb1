"""Each contestant's arithmetic in one process, which is all that tuning needs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import vector_to_parameters

from benchmarks import diloco
from benchmarks.contestants import Contestant
from benchmarks.courses.base import Course, Site, flatten, weights_of
from ef21.common import compressors, methods
from ef21.common.algorithm.aggregator import Aggregator
from ef21.common.algorithm.replica import Replica
from ef21.common.layout import Layout
from ef21.common.methods.channel import Outbox
from ef21.common.settings.job import Job, MethodSettings


def train(course: Course, contestant: Contestant) -> Tensor:
    """Return the final shared weights."""
    return _TRAINERS[contestant.kind](course, contestant, course.sites())


def _all_reduce(course: Course, contestant: Contestant, sites: Sequence[Site]) -> Tensor:
    """All-reduce and PowerSGD are linear, so the workers act as one with all their batches."""
    model, streams = sites[0].model, list(map(course.batches, sites))
    optimizer = course.optimizer(model, contestant.step_size)
    scheduler = course.scheduler(optimizer, contestant.steps)
    matrices = [p for p in model.parameters() if p.dim() == 2 and contestant.kind == "powersgd"]
    memories = [_PowerSgd(matrix, contestant.argument) for matrix in matrices]
    for done in range(contestant.steps):
        optimizer.zero_grad()
        inputs, labels = zip(*map(next, streams * contestant.batches_a_step), strict=True)
        sites[0].loss(torch.cat(inputs), torch.cat(labels)).backward()
        if done >= 2:
            for matrix, memory in zip(matrices, memories, strict=True):
                memory.compress(matrix.grad)
        optimizer.step()
        scheduler.step()
    return weights_of(model)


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


def _diloco(course: Course, contestant: Contestant, sites: Sequence[Site]) -> Tensor:
    inners = [diloco.Inner(course, contestant, site) for site in sites]
    outer = diloco.Outer(contestant, inners[0].weights)
    for start, end in diloco.rounds(contestant):
        outer.step(diloco.mean([inner.train(outer.weights, end - start) for inner in inners]))
    return outer.weights


def _average_models(course: Course, contestant: Contestant, sites: Sequence[Site]) -> Tensor:
    copies = [flatten(site.model) for site in sites]
    for done in range(contestant.steps):
        for site in sites:
            train_locally(course, contestant, site, done)
        shared = torch.stack(copies).mean(0)
        for copy in copies:
            copy.copy_(shared)
    return copies[0]


def train_locally(course: Course, contestant: Contestant, site: Site, done: int) -> None:
    """One worker's part in a round of FedAvg."""
    parameters, local_steps = list(site.model.parameters()), contestant.argument
    for step in range(done * local_steps, (done + 1) * local_steps):
        gradient = torch.autograd.grad(site.loss(*site.batch(step, course.batch)), parameters)
        rate = contestant.step_size * course.step_factor(step, contestant.steps * local_steps)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradient, alpha=-rate)


def _ef21(course: Course, contestant: Contestant, sites: Sequence[Site]) -> Tensor:
    defaults, parameters = MethodSettings(), list(sites[0].model.parameters())
    layout = Layout.of_shapes(parameter.shape for parameter in parameters)
    replica = Replica(layout, course.schedule, weights_of(sites[0].model))
    vector_to_parameters(replica.x, parameters)
    uplinks = [compressors.create(defaults.uplink, layout, seed=i) for i in range(len(sites))]
    aggregator = Aggregator(Job(seed=len(sites)), layout, replica.estimate, defaults.uplink)
    method = methods.lookup(defaults.name)
    workers = [(method(layout, lambda: torch.zeros(layout.size)), Outbox(u)) for u in uplinks]
    for done in range(contestant.steps):
        size = contestant.step_size * course.step_factor(done, contestant.steps)
        for site, (worker, outbox) in zip(sites, workers, strict=True):
            loss = sites[0].loss(*site.batch(done, course.batch))
            if not loss.isfinite():
                return replica.x
            gradient = [piece.flatten() for piece in torch.autograd.grad(loss, parameters)]
            worker.update(methods.Observation(gradient, defaults.eta, size), outbox)
        terms = [(1 / len(sites), outbox.take()) for _, outbox in workers]
        change = aggregator.answer(terms, replica.estimate)
        replica.advance(change, replica.plan(change, done + 1, [size], [0.0], defaults.eta))
    return replica.x


_TRAINERS: dict[str, Callable[[Course, Contestant, Sequence[Site]], Tensor]] = {
    "ddp": _all_reduce,
    "powersgd": _all_reduce,
    "diloco": _diloco,
    "fedavg": _average_models,
    "ef21": _ef21,
}
