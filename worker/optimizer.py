"""`ef21.Optimizer`: the one worker implementation."""

import atexit
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, Unpack

import torch
from torch import Tensor, nn

from ef21.common import schedules
from ef21.common.errors import Error, InputError, RunEnded
from ef21.common.methods.base import Observation
from ef21.common.settings.job import Job
from ef21.v1.round_pb2 import Update
from ef21.worker import gradients
from ef21.worker.binding import Binding
from ef21.worker.keywords import Keywords, open_link
from ef21.worker.link import Link
from ef21.worker.loop_position import LoopPosition
from ef21.worker.schedulers import Schedulers
from ef21.worker.session import Session, Site

Batch = TypeVar("Batch")

# torch wraps these to hide them from its compiler, and the wrapper spends a second importing it.
_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
_zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

_SHARED_GROUP_KEYS = {"eta", "beta", "betas", "eps", "epsilon", "rule", "uplink", "value_bits"}


class Optimizer(torch.optim.Optimizer):
    """Trains `model` together with the other workers of a master.

    The constructor joins the run and returns when it starts, with the shared weights in `model`.
    Each `step()` is one round. `params` gives parameter groups, each with its own `lr` and
    `weight_decay`, and `samples` is the size of this worker's shard. See docs/optimizer.md.
    """

    # Without this, GradScaler would skip step() on an overflow, and the round would wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        samples: int | None = None,
        joined: tuple[Link, Site] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(
                "pass the model itself, as in ef21.Optimizer(model, lr=0.1), since its buffers "
                "are shared too; parameter groups go in params="
            )
        if samples is not None and not 0 < samples < 1 << 63:
            raise InputError(f"samples is the size of this worker's shard, so not {samples}")
        # torch.compile's wrapper would prefix every name.
        model = getattr(model, "_orig_mod", model)
        self._joined = False
        super().__init__(model.parameters() if params is None else params, {})
        binding = Binding(model, self.param_groups)
        if lr is None and "size" not in keywords:
            lr = self.param_groups[0].get("lr")
        link, site = joined or (
            open_link(keywords, None if lr is None else float(lr)),
            Site(int(samples or 0)),
        )
        self._link, self._loop = link, LoopPosition()
        try:
            self._adopt_defaults(link.join())
            self._session = Session(link, binding, site, self._loop)
        except BaseException as cause:
            link.close(cause if isinstance(cause, Error) else None)
            raise
        self._session.start()
        participant = self._session.participant
        self._joined, self._stepped = True, False
        self._schedulers = Schedulers(self)
        needs_previous = participant.method.needs_previous_gradient
        self._previous = gradients.PreviousPoint(binding) if needs_previous else None
        self._expose_state()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    @property
    def round(self) -> int:
        """How many rounds the run has completed."""
        return self._session.participant.round

    @property
    def job(self) -> Job:
        """The run's settings, with this worker's own local keys."""
        return self._session.job

    @property
    def batch_share(self) -> float:
        """The part of its usual batch that `cluster.balance` advises for the next step."""
        return self._session.participant.batch_share

    @property
    def name(self) -> str:
        return self._link.hello.name

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Play one round, after which the model holds the shared x.

        A batch whose gradient is not finite is skipped, and the round goes ahead without it.
        """
        participant = self._session.participant
        previous = self._previous.gradient(closure) if self._previous else None
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        gradient = gradients.usable(participant.binding, scale, overflow)
        if self._previous and previous is None:
            gradient = None

        done, carried = self.round, participant.state.carried
        if not self._stepped and done:
            # A scheduler that steps every round has stepped once more since the last one.
            per_round = carried.scheduler_steps == done - 1
            self._schedulers.advance_to(carried.scheduler_steps + per_round)
        self._stepped = True
        proposal = self._propose(skipped=gradient is None)
        observation = Observation(gradient, self._eta(), self._step_size(proposal), previous)
        self._session.step(observation, proposal)
        if self.round > done + 1:
            self._schedulers.advance_to(carried.scheduler_steps)
        return loss

    def batches(self, loader: Iterable[Batch], rounds: int | None = None) -> Iterator[Batch]:
        """Cycle `loader` until the run has completed `rounds`, by default the job's.

        Every worker thus ends on the same round, however small its shard.
        """
        limits = [limit for limit in (rounds, self.job.rounds) if limit is not None]
        if not limits:
            raise InputError("batches() needs rounds, since the job sets none")
        self._session.last_round = min(limits)
        try:
            yield from self._loop.cycle(loader, lambda: not self._session.at_end)
        finally:
            self._session.last_round = self.job.rounds

    def log(self, *, count: int = 1, **metrics: SupportsFloat) -> None:
        """Report means over `count` samples. The master shows them per worker and pooled."""
        if self._session.closed:
            raise RunEnded("log() must come before close()")
        if not 0 <= count < 1 << 53:
            raise InputError(f"count is a number of samples, so not {count}")
        for name, value in metrics.items() if count else ():
            number = float(value.detach() if isinstance(value, Tensor) else value)
            self._session.reporter.add(self.round, name, number, int(count))

    def export(self, path: str | Path) -> None:
        """Write the whole shared model as safetensors, frozen tensors included."""
        self._session.export(Path(path))

    def stop(self) -> None:
        """Have the current or next step save the state and exit. Safe in a signal handler."""
        self._link.stop()

    def close(self) -> None:
        """Leave the run. The master finishes once all its workers have."""
        atexit.unregister(self._close_at_exit)
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, cause: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        exits_well = isinstance(cause, SystemExit) and not cause.code
        if cause is not None and not exits_well:
            self._session.abandon(cause)
        self.close()
        return isinstance(cause, RunEnded)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._joined:
            raise InputError("the parameter groups are fixed once the optimizer has joined a run")
        for key in _SHARED_GROUP_KEYS & param_group.keys():
            raise InputError(f"{key} cannot differ between parameter groups; pass it as a keyword")
        _add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups and the momentum. The weights and g_i are the run's, and stay."""
        own = dict(self.state)
        # torch would round the state to each parameter's type, and replace its tensors.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(own)
        parameters = (p for group in self.param_groups for p in group["params"])
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for parameter, key in zip(parameters, keys, strict=True):
            for name, view in own.get(parameter, {}).items():
                view.copy_(state_dict["state"].get(key, {}).get(name, view))

    def _adopt_defaults(self, job: Job) -> None:
        # `momentum` is how torch's schedulers read and set 1 − η.
        self.defaults.update(
            lr=job.step.size, weight_decay=job.step.weight_decay, momentum=1 - job.method.eta
        )
        for group in self.param_groups:
            for key, value in self.defaults.items():
                group.setdefault(key, value)

    def _expose_state(self) -> None:
        participant = self._session.participant
        binding = participant.binding
        for name, vector in participant.method.state.items():
            if name != "estimate":
                pieces = binding.manifest.layout.split(vector)
                for parameter, piece in zip(binding.parameters, pieces, strict=True):
                    self.state[parameter][name] = piece.view(parameter.shape)

    def _propose(self, *, skipped: bool) -> Update:
        job = self.job
        groups = self.param_groups[: self._session.participant.state.manifest.groups]
        factor = schedules.step_factor(job.step, self.round, job.rounds)
        sizes = [factor * float(group["lr"]) for group in groups]
        decays = [float(group["weight_decay"]) for group in groups]
        if not all(0 <= number < math.inf for number in sizes + decays):
            raise InputError(
                f"lr {sizes} and weight decay {decays} must be finite and not negative"
            )
        return Update(
            step_sizes=sizes,
            weight_decays=decays if any(decays) else (),
            scheduler_steps=self._schedulers.steps,
            skipped=skipped,
        )

    def _eta(self) -> float:
        momentum = self.param_groups[0]["momentum"]
        if not 0 <= momentum < 1 or any(g["momentum"] != momentum for g in self.param_groups):
            raise InputError("all parameter groups need the same momentum, in [0, 1)")
        method = self.job.method
        eta = method.eta if momentum == self.defaults["momentum"] else 1 - momentum
        return float(eta) * schedules.eta_factor(method, self.round)

    def _step_size(self, proposal: Update) -> float:
        method = self._session.participant.method
        if method.carries_step and len(set(proposal.step_sizes)) > 1:
            raise InputError(f"{self.job.method.name} needs one lr for all parameter groups")
        return proposal.step_sizes[0]

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            # The interpreter sets this when it prints an uncaught exception.
            if (cause := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
                self._session.abandon(cause)
            self._session.close()
