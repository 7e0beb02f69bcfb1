"""torch's SGD, Adam and AdamW as step rules, so that every step of theirs can be a round.

SGD's buffer b = μ·b + s is the momentum v = η₀·b, where η₀ is 1 − μ as the optimizer was made.
Adam's first moment is v itself. Weight decay that is not decoupled is part of s.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.layout import Gradient, OnDemand
from ef21.common.limits import LEAST_ETA
from ef21.common.settings.job import LOCAL_METHOD, Job
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.proposals import Group

TRANSLATED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
"""These very classes. A subclass may step in any way."""

_UNSUPPORTED = ("amsgrad", "dampening", "differentiable", "maximize")
_LEAST_MOMENTUM = 0.8
"""With less, EF21's compressed estimate cannot follow SGD's noisy gradient, as the paper shows."""
_WAY_OUT = "pass local_steps= to run the optimizer itself at each site"


class Translation:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_sgd = isinstance(optimizer, torch.optim.SGD)
        self._is_adamw = isinstance(optimizer, torch.optim.AdamW)
        first = optimizer.param_groups[0]
        self._fixed, self._eta = self._constants(first), 1 - self._momentum(first)
        self._name = type(optimizer).__name__
        if any(optimizer.state.values()):
            raise self._refusal("the state of earlier steps")
        # A scheduler that is made before the wrapper has changed the rate already.
        groups = [g | {"lr": g.get("initial_lr", g["lr"])} for g in optimizer.param_groups]
        step = self.groups(groups)[0]
        self.keywords: dict[str, Any] = self._fixed | {
            "eta": self._eta,
            "size": step["lr"],
            "weight_decay": step["weight_decay"],
        }
        """For `ef21.Optimizer`, to take the same steps."""
        if self._is_sgd and self._momentum(first) < _LEAST_MOMENTUM:
            # SGD is linear, so the mean of the sites' own steps is the pooled step too.
            self.keywords["method"] = LOCAL_METHOD

    def require(self, job: Job) -> None:
        """Refuse a job under which the steps would not be torch's."""
        method = job.method
        wanted = {"name": ("ef21-sgdm", "sgdm"), "init": ("zero",), "eta_schedule": ("constant",)}
        for key, values in wanted.items():
            if (value := getattr(method, key)) not in values:
                raise InputError(
                    f"with method.{key} = {value} the steps would not be {self._name}'s; leave "
                    "it out, or use ef21.Optimizer"
                )

    def groups(self, groups: Sequence[Group]) -> list[Group]:
        """As `ef21.Optimizer` would have them."""
        translated, momentum = [], self._momentum(groups[0])
        for group in groups:
            self._check(group, momentum)
            rate = float(group["lr"]) / (self._eta if self._is_sgd else 1)
            decay = group["weight_decay"] if self._decoupled(group) else 0.0
            translated.append({"lr": rate, "weight_decay": decay, "momentum": momentum})
        return translated

    def gradient(self, gradient: Gradient, groups: Sequence[Group], binding: Binding) -> Gradient:
        """The s that gives v torch's own update. The parameters' gradients stay as they are."""
        scale = self._eta / (1 - self._momentum(groups[0])) if self._is_sgd else 1.0
        decays = [0.0 if self._decoupled(g) else float(g["weight_decay"]) for g in groups]
        if scale == 1 and not any(decays):
            return gradient
        slots = binding.manifest.layout.slots

        def piece(index: int) -> Tensor:
            slot = slots[index]
            decayed = gradient[index].add(
                binding.x[slot.offset : slot.end], alpha=decays[slot.group]
            )
            return decayed if scale == 1 else decayed.mul_(scale)

        return OnDemand(range(len(slots)), piece)

    def _momentum(self, group: Group) -> float:
        momentum = float(group["momentum"] if self._is_sgd else group["betas"][0])
        if not 0 <= momentum <= 1 - LEAST_ETA:
            raise InputError(f"the momentum must be at least 0 and below 1, not {momentum}")
        return momentum

    def _decoupled(self, group: Group) -> bool:
        return bool(group.get("decoupled_weight_decay", self._is_adamw))

    def _constants(self, group: Group) -> dict[str, Any]:
        """What a run fixes for all its groups and steps."""
        if self._is_sgd:
            return {"rule": "nesterov" if group["nesterov"] else "sgd"}
        return {"rule": "adam", "beta": float(group["betas"][1]), "epsilon": float(group["eps"])}

    def _check(self, group: Group, momentum: float) -> None:
        for key in _UNSUPPORTED:
            if group.get(key):
                raise self._refusal(f"{key}={group[key]}")
        if self._momentum(group) != momentum:
            raise self._refusal(f"{'momentum' if self._is_sgd else 'betas'} that differs by group")
        for key, value in self._constants(group).items():
            if value != self._fixed[key]:
                name = {"rule": "nesterov", "beta": "betas[1]", "epsilon": "eps"}[key]
                raise self._refusal(f"{name} that differs by group, or from step to step")

    def _refusal(self, what: str) -> InputError:
        return InputError(f"a round every step cannot honour {self._name}'s {what}; {_WAY_OUT}")
