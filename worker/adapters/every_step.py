"""`step()` as one round: the gradient goes to the master, and the shared step comes back."""

from collections.abc import Callable
from typing import Any

import torch

from ef21.common.methods.base import Observation
from ef21.v1.master_pb2 import Upstream
from ef21.worker.adapters import edits, gradients, proposals, state_dicts, torch_internals
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.schedulers import Schedulers
from ef21.worker.adapters.translation import Translation
from ef21.worker.transport.session import Session


class EveryStep:
    def __init__(
        self,
        optimizer: torch_internals.BaseOptimizer,
        session: Session,
        binding: Binding,
        translation: Translation | None = None,
    ) -> None:
        """With a `translation`, the optimizer's groups are in torch's own terms."""
        self._optimizer, self._session, self._binding = optimizer, session, binding
        self._translation = translation
        self._schedulers, self._edits = Schedulers(optimizer), edits.Edits(binding)
        method = session.participant.contributor.sender.method
        self._previous = (
            gradients.PreviousPoint(binding) if method.needs_previous_gradient else None
        )
        # g_i must stay what the master has been told.
        own = {name: vector for name, vector in method.state.items() if name != "estimate"}
        self.state = state_dicts.views(binding, own)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        session, binding, message = self._session, self._binding, Upstream()
        state, update = session.participant.follower.state, message.update
        done, job = state.round, session.link.greeting.job
        update.verify = self._edits.need_checksum(done)
        previous = self._previous.gradient(closure) if self._previous else None
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradient = None
        if previous is not None or not self._previous:
            scaling = torch_internals.loss_scaling(self._optimizer)
            gradient = gradients.usable(binding, *scaling, update)
        skipped, idle = gradient is None, binding.idle()

        if self._translation is None:
            proposals.follow_step_size(self._optimizer, job)
        self._schedulers.before_round(done, state.carried.scheduler_steps)
        groups = self._optimizer.param_groups[: state.manifest.groups]
        if self._translation is not None:
            gradient = gradient and self._translation.gradient(gradient, groups, binding)
            groups = self._translation.groups(groups)
            # Where every site skips its batch, torch would take no step at all.
            idle = list(range(len(binding.parameters))) if skipped else idle
        size, eta = proposals.propose(groups, job, done, update), proposals.eta(groups, job, done)
        update.scheduler_steps, update.skipped = self._schedulers.steps, skipped
        update.eta = eta if job.step.recovers_gradient else 0
        update.idle.extend(idle)
        session.submit(Observation(gradient, eta, size, previous), message)
        session.wait()
        self._schedulers.after_round(state.round, state.carried.scheduler_steps, skipped=skipped)
        return loss
