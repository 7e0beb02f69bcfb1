"""`step()` as a step of the site's own optimizer, with a round after every so many."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch

from ef21.common.algorithm import batch_norm
from ef21.common.algorithm.local_rule import LocalRule
from ef21.common.layout import Gradient
from ef21.common.settings.job import Job
from ef21.v1.round_pb2 import Update
from ef21.worker.adapters import edits, gradients, proposals, state_dicts, torch_internals
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.schedulers import Schedulers
from ef21.worker.transport.local_session import LocalSession


class Skipped(Exception):
    """The batch's gradient is not finite, so no step is taken on it."""


class Evaluation:
    """One call of `step()`. Calling it runs the closure, and makes the gradient fit to step on."""

    gradient: Gradient

    def __init__(
        self,
        optimizer: torch_internals.BaseOptimizer,
        binding: Binding,
        closure: Callable[[], Any] | None,
    ) -> None:
        self._optimizer, self._binding, self.closure = optimizer, binding, closure
        self.facts = Update()
        self.losses: list[Any] = []
        """An optimizer such as L-BFGS evaluates one batch many times."""

    def __call__(self) -> Any:
        with torch.enable_grad():
            self.losses.append(self.closure() if self.closure else None)
        scale, overflow = torch_internals.loss_scaling(self._optimizer)
        if scale is not None:
            gradients.unscale(self._binding, scale)
        if (gradient := gradients.usable(self._binding, None, overflow, self.facts)) is None:
            self.facts.skipped = True
            raise Skipped
        self.gradient = gradient
        return self.losses[-1]


class Inner(Protocol):
    """The optimizer that a site runs alone."""

    proportional: bool
    """Its steps grow with the gradient, as SGD's do."""

    def step(self, batch: Evaluation, job: Job, done: int, factor: float) -> None:
        """Take the step after `done`, at `factor` times the rate that the job's schedule gives."""


class LocalSteps:
    def __init__(
        self,
        optimizer: torch_internals.BaseOptimizer,
        session: LocalSession,
        binding: Binding,
        inner: Inner,
    ) -> None:
        self._optimizer, self._session, self._binding = optimizer, session, binding
        self._inner, self._schedulers = inner, Schedulers(optimizer)
        self._edits = edits.Edits(binding)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        session = self._session
        session.require_open()
        self._edits.watch_frozen()
        if not (done := session.rounds.step):
            edits.require_unedited(self._binding)
        if not (place := session.rounds.place).edits:
            place.edits = edits.announce_local(self._binding)
        self._schedulers.before_round(done, session.rounds.scheduler_steps(done))
        batch = Evaluation(self._optimizer, self._binding, closure)
        fixed = session.participant.follower.state.carried.statistics_round
        factor = batch_norm.ramp(fixed, done + 1)
        factor *= place.sgd_share if self._inner.proportional else 1.0
        try:
            with suppress(Skipped):
                self._inner.step(batch, session.link.greeting.job, done, factor)
        finally:
            self._binding.collect()
        batch.facts.scheduler_steps = self._schedulers.steps
        session.after_step(batch.facts)
        return batch.losses[0] if batch.losses else None


class JobRule:
    """The `Inner` of `ef21.Optimizer`, which steps as it would with one site."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, session: LocalSession, binding: Binding
    ) -> None:
        self._optimizer, self._binding = optimizer, binding
        settings = session.link.greeting.job.step
        self.proportional = settings.proportional
        self._rule = LocalRule(binding.manifest.layout, settings, binding.x)
        own = {f"own.{name}": vector for name, vector in self._rule.state.items()}
        session.participant.contributor.sender.method.state.update(own)
        self.state = state_dicts.views(binding, self._rule.state)

    def step(self, batch: Evaluation, job: Job, done: int, factor: float) -> None:
        batch()
        binding, terms = self._binding, Update()
        proposals.follow_step_size(self._optimizer, job)
        groups = self._optimizer.param_groups[: binding.manifest.groups]
        proposals.propose(groups, job, done, terms)
        sizes = [size * factor for size in terms.step_sizes]
        decays = terms.weight_decays[:] or [0.0] * len(sizes)
        eta = proposals.eta(groups, job, done)
        binding.collect()
        self._rule.step(batch.gradient, sizes, decays, eta, binding.idle())
        binding.publish()
