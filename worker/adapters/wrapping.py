"""`ef21.wrap`: a user's own torch optimizer, with its own settings, as an `ef21.Optimizer`."""

from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn

from ef21.common.errors import InputError
from ef21.common.settings.job import LOCAL_METHOD, Job
from ef21.common.settings.resolve import as_choices
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.every_step import EveryStep
from ef21.worker.adapters.keywords import Keywords, open_link
from ef21.worker.adapters.local_steps import LocalSteps
from ef21.worker.adapters.optimizer import Optimizer, Steps, holdings_of
from ef21.worker.adapters.own_optimizer import OwnOptimizer
from ef21.worker.adapters.translation import TRANSLATED, Translation
from ef21.worker.transport.link import Link
from ef21.worker.transport.local_session import LocalSession

_OPTIMIZERS_OWN = ("lr", "size", "params", "rule", "eta", "beta", "epsilon", "weight_decay")
_OPTIMIZERS_SETTINGS = (
    *("method.eta", "method.eta_schedule"),
    *("step.rule", "step.weight_decay", "step.beta", "step.epsilon"),
)


def wrap(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    samples: int | None = None,
    **keywords: Unpack[Keywords],
) -> Optimizer:
    """Train `model` with `optimizer`, together with the other workers of a master.

    Use the result in the optimizer's place, and build any scheduler on it. `local_steps` is the
    number of steps in a round, or "auto". See docs/reference/optimizer.md.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError("wrap takes the model and then its torch optimizer")
    if isinstance(optimizer, Optimizer):
        raise InputError("this optimizer is an ef21.Optimizer already")
    if key := next((key for key in _OPTIMIZERS_OWN if key in keywords), None):
        raise InputError(f"wrap has no keyword {key}; the optimizer itself says how to step")
    return _Wrapped(model, optimizer, samples, keywords)


class _Wrapped(Optimizer):
    """It shares its list of parameter groups with the optimizer that it wraps."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        keywords: Keywords,
    ) -> None:
        holdings, self._own = holdings_of(samples), OwnOptimizer(optimizer)
        self._translation = _translate(optimizer, keywords)
        binding = self._bind(model, [{"params": g["params"]} for g in optimizer.param_groups])
        self.param_groups, self.defaults = optimizer.param_groups, optimizer.defaults
        self._join(open_link(self._stated(keywords), None), holdings, binding)
        if self.job.local:
            self.state = optimizer.state

    def state_dict(self) -> dict[str, Any]:
        return self._own.optimizer.state_dict() if self.job.local else super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.job.local:
            self._own.load_state_dict(state_dict)
            self.state = self._own.optimizer.state
        else:
            super().load_state_dict(state_dict)
            self._own.optimizer.param_groups = self.param_groups

    def _stated(self, keywords: Keywords) -> Keywords:
        """What the optimizer fixes is stated too, so that a job which differs is refused."""
        if self._translation is not None:
            return cast(Keywords, self._translation.keywords | keywords)
        if keywords.get("method", LOCAL_METHOD) != LOCAL_METHOD:
            name = type(self._own.optimizer).__name__
            raise InputError(f"this {name} runs through local steps, so leave out method=")
        first = self.param_groups[0]
        size = float(first.get("initial_lr", first.get("lr")) or 0)
        return cast(Keywords, {**keywords, "method": LOCAL_METHOD, "size": size})

    def _prepare(self, link: Link) -> None:
        job = link.greeting.job
        if not job.local:
            assert self._translation is not None
            self._translation.require(job)
            return
        ignored = _OPTIMIZERS_SETTINGS if self._translation is None else ("method.eta_schedule",)
        stated, usual = as_choices(job), as_choices(Job())
        if key := next((key for key in ignored if stated[key] != usual[key]), None):
            name = type(self._own.optimizer).__name__
            raise InputError(f"the job sets {key}, but {name} steps as it does; leave that out")

    def _make_steps(self, binding: Binding) -> Steps:
        if not isinstance(session := self._session, LocalSession):
            steps = EveryStep(self, session, binding, self._translation)
            self.state.update(steps.state)
            return steps
        return LocalSteps(self, session, binding, self._own)

    def _loop_state(self) -> dict[str, Tensor]:
        return super()._loop_state() | (self._own.state() if self.job.local else {})

    def _load_loop_state(self, state: dict[str, Tensor]) -> None:
        if self.job.local:
            self._own.load_state(state)
        super()._load_loop_state(state)


def _translate(optimizer: torch.optim.Optimizer, keywords: Keywords) -> Translation | None:
    """None if it can only run through local steps."""
    if type(optimizer) not in TRANSLATED:
        return None
    try:
        return Translation(optimizer)
    except InputError:
        if keywords.get("local_steps") is None:
            raise
        return None
