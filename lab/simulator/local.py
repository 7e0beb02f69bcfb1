"""A job with local steps, in which each worker's own weights are a row of one matrix."""

import torch

from ef21.common.algorithm.excursion import SKETCH_BITS, Excursion
from ef21.common.algorithm.local_rule import LocalRule
from ef21.common.algorithm.outer import Course
from ef21.common.algorithm.replica import Change, Step, as_sent
from ef21.common.algorithm.schedules import eta_factor, step_factor
from ef21.common.compressors import quantize
from ef21.common.errors import Diverged
from ef21.common.methods import Observation
from ef21.common.settings.job import Job
from ef21.lab.problems.base import Problem
from ef21.lab.simulator.simulation import Simulation


class LocalSimulation(Simulation):
    def __init__(self, job: Job, problem: Problem, *, bit_exact: bool = False) -> None:
        super().__init__(job, problem, bit_exact=bit_exact)
        self._own = problem.start.repeat(job.workers, 1)
        self._rules = [LocalRule(problem.layout, job.step, row) for row in self._own]
        self._excursion = Excursion(self.method, self._own)
        self._course = Course.first(job.method)
        self._round, self._sgd_share = 0, 1.0
        self._away: tuple[int, Change, Step] | None = None
        """The step at which the broadcast in flight is applied, and that broadcast."""

    def _play(self) -> None:
        self._step_alone()
        self.done += 1
        self._rejoin_if_due()
        boundary = self._course.pace.boundary(self._round, self.rounds)
        if self._away is None and self.done >= boundary:
            self._exchange()
            self._rejoin_if_due()
        if self.problem.buffers:
            self.problem.buffers.follow(self._round, self.done)

    def _step_alone(self) -> None:
        job, done = self.job, self.done
        self.problem.gradients(self._own, done, job.task.batch, self._gradient)
        size = as_sent(job.step.size * step_factor(job.step, done, job.rounds))
        size *= self._ramp() * (self._sgd_share if job.step.proportional else 1.0)
        terms = (
            [size],
            [as_sent(job.step.weight_decay)],
            job.method.eta * eta_factor(job.method, done),
        )
        for rule, gradient in zip(self._rules, self._gradient, strict=True):
            rule.step([gradient], *terms)

    def _exchange(self) -> None:
        weights, course = self._weights.tolist(), self._course
        try:
            sketches = [quantize(row, SKETCH_BITS).floats() for row in self._excursion.leave()]
            self._sender.send(Observation(None, 1.0, 0.0), self._round)
            change = self.links.exchange()
        except Diverged:
            raise self._diverged() from None
        seen = course.seeing(weights, sketches)
        self._away = min(self.done + course.pace.lag, self.rounds), change, seen.step(1)
        if self.problem.buffers:
            self.problem.buffers.end_round(self.job, self._round, self.done, weights)
        self._course, self._round = seen.paced(self.job.method), self.done
        self.exchanges += 1

    def _rejoin_if_due(self) -> None:
        if self._away is not None and self.done >= self._away[0]:
            (_, change, step), self._away = self._away, None
            self.replica.advance(change, step)
            self._sgd_share = self._course.sgd_share
            self._excursion.rejoin(self.replica.x, self._course.trust)
            if not torch.isfinite(self.replica.x).all():
                raise self._diverged()
