"""A job's rounds in one process, with the workers as the rows of the method's vectors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ef21.common import kernels, methods
from ef21.common.algorithm.replica import Change, Replica, as_sent
from ef21.common.algorithm.schedules import eta_factor, step_factor
from ef21.common.algorithm.sender import Sender
from ef21.common.errors import Diverged, InputError
from ef21.common.methods import Observation
from ef21.common.methods.beer import Beer
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import check_compressors
from ef21.lab.problems.base import Problem, check_size
from ef21.lab.simulator.links import BatchedLinks, Links
from ef21.lab.simulator.traffic import Cost

Watch: TypeAlias = Callable[["Simulation"], None]
"""Called after each round."""


def unwatched(simulation: "Simulation") -> None:
    pass


@dataclass(frozen=True)
class Point:
    """A run's state after some rounds."""

    cost: Cost
    metrics: dict[str, float]
    """`objective` is f, `grad_norm_sq` is ‖∇f‖², and the rest are pooled over samples."""
    scores: list[tuple[int, str, float, int]]
    """Worker, metric, mean and count, if scored."""

    @property
    def round(self) -> int:
        return self.cost.round


class Simulation:
    def __init__(self, job: Job, problem: Problem, *, bit_exact: bool = False) -> None:
        check_job(job)
        check_size(job.workers, problem.layout.size)
        assert job.rounds is not None
        self.job = job
        self.rounds = job.rounds
        self.done = self.exchanges = 0
        self.problem = problem
        self.replica = Replica(problem.layout, job.shared_step, problem.start.clone())
        shares = np.array(
            problem.samples if job.cluster.weights == "samples" else [1] * job.workers
        )
        self._weights = shares / shares.sum()
        links = BatchedLinks if problem.closed_form and not bit_exact else Links
        self.links = links(job, self.replica, self._weights.astype(np.float32))
        self._sender = Sender(job, problem.layout, self._zeros, self.links)
        self.method = self._sender.method

        self._gradient = self._zeros()
        self._previous = self._zeros() if self.method.needs_previous_gradient else None
        self._exact = self._zeros() if self.method.needs_exact_gradient else None
        self._previous_x = problem.start.clone()
        self._pieces = problem.layout.split(self._gradient)
        if problem.buffers:
            problem.buffers.reset()

    def cost(self) -> Cost:
        return self.links.traffic.cost(self.done)

    def advance(self, until: int, watch: Watch = unwatched) -> None:
        """Play rounds until `until` of them are done."""
        with self._computing():
            while self.done < until:
                self._play()
                watch(self)

    def evaluate(self, *, scored: bool) -> Point:
        """Measure the current x. With `scored`, workers also report what they do on the cluster."""
        x = self.replica.x
        with self._computing():
            values = self.problem.exact_gradients(x, self._gradient)
            gradient = torch.from_numpy(self._weights).float() @ self._gradient
            metrics = {
                "objective": float(self._weights @ values),
                "grad_norm_sq": kernels.squared_distance(gradient, None),
                "loss": float(np.average(values, weights=self.problem.samples)),
            }
            if not all(map(math.isfinite, metrics.values())):
                raise self._diverged()
            scores = list(self.problem.scores(x, final=self.done == self.rounds)) if scored else []
        return Point(self.cost(), metrics | _pool(scores), scores)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Use threads as a real worker does, and leave overflow to be reported as divergence."""
        threads = torch.get_num_threads()
        torch.set_num_threads(threads if self.problem.threaded else 1)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                yield
        finally:
            torch.set_num_threads(threads)

    def _play(self) -> None:
        job, method, replica = self.job, self.method, self.replica
        starting = self.done == 0 and job.method.init == "gradient"
        observation = self._observe(job.task.init_batch if starting else None)
        try:
            self._sender.send(observation, self.done)
            change = self.links.exchange()
        except Diverged:
            raise self._diverged() from None
        if starting and method.cumulative:
            self.links.traffic.values_up = 0
        if isinstance(method, Beer):
            torch.add(self.problem.start, method.displacement.mean(0), out=replica.x)
        else:
            self._descend(change, observation)
        if not kernels.all_finite([replica.x]):
            raise self._diverged()
        self.done = self.exchanges = self.done + 1
        if self.problem.buffers:
            self.problem.buffers.end_round(job, self.done - 1, self.done, self._weights.tolist())

    def _descend(self, change: Change, observation: Observation) -> None:
        replica, carried = self.replica, self.method.carries_step
        sizes, decays = (
            [observation.step_size * self._ramp()],
            [as_sent(self.job.step.weight_decay)],
        )
        step = replica.plan(change, self.done + 1, sizes, decays, observation.eta, carried=carried)
        replica.advance(change, step)
        self.links.aggregator.fade()
        self._sender.fade()

    def _ramp(self) -> float:
        return self.problem.buffers.ramp(self.done + 1) if self.problem.buffers else 1.0

    def _observe(self, batch: int | None) -> Observation:
        job, problem, x = self.job, self.problem, self.replica.x
        batch = batch or job.task.batch
        step_size = as_sent(job.step.size * step_factor(job.step, self.done, job.rounds))
        if isinstance(self.method, Beer):
            x = problem.start + self.method.displacement
            step_size *= self._ramp()
        previous = exact = None
        if self._previous is not None:
            with problem.buffers.unchanged() if problem.buffers else nullcontext():
                problem.gradients(self._previous_x, self.done, batch, self._previous)
            self._previous_x.copy_(x)
            previous = problem.layout.split(self._previous)
        problem.gradients(x, self.done, batch, self._gradient)
        if self._exact is not None:
            problem.exact_gradients(x, self._exact)
            exact = problem.layout.split(self._exact)
        eta = job.method.eta * eta_factor(job.method, self.done)
        return Observation(self._pieces, eta, step_size, previous, exact)

    def _zeros(self) -> Tensor:
        return torch.zeros(self.job.workers, self.problem.layout.size)

    def _diverged(self) -> Diverged:
        return Diverged(
            f"training diverged after {self.done} rounds; "
            f"try a step.size below {self.job.step.size:g}"
        )


def check_job(job: Job) -> None:
    """Refuse what the simulator cannot honour, before any data is read."""
    check_compressors(job)
    cluster = job.cluster
    unsupported = {
        "cluster.balance": cluster.balance,
        "cluster.deadline": cluster.deadline is not None,
        "cluster.participation": cluster.participation < 1,
    }
    for key, is_set in unsupported.items():
        if is_set:
            raise InputError(f"the simulator plays every worker in every round, so leave out {key}")
    if job.method.local_steps == "auto":
        raise InputError("the simulator has no link to time, so give method.local_steps a number")
    has_master = not issubclass(methods.lookup(job.method.name), Beer)
    if not has_master and (job.step.weight_decay or cluster.weights != "equal"):
        raise InputError(
            f"{job.method.name} has no master to apply step.weight_decay or cluster.weights"
        )


def _pool(scores: list[tuple[int, str, float, int]]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, int] = defaultdict(int)
    for _, name, mean, count in scores:
        totals[name] += mean * count
        counts[name] += count
    return {name: total / counts[name] for name, total in totals.items()}
