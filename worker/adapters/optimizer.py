"""`ef21.Optimizer`: the one worker implementation."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, Unpack

import torch
from torch import Tensor, nn

from ef21.common import kernels
from ef21.common.errors import InputError, RunEnded
from ef21.common.methods.base import Observation
from ef21.common.settings.job import Job
from ef21.common.warm_up import load_kernels
from ef21.v1.master_pb2 import Upstream
from ef21.worker.adapters import (
    edits,
    gradients,
    open_sessions,
    proposals,
    state_dicts,
    torch_internals,
)
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.keywords import Keywords, open_link
from ef21.worker.adapters.loop_position import LoopPosition
from ef21.worker.adapters.schedulers import Schedulers
from ef21.worker.core.participant import Holdings
from ef21.worker.storage import home
from ef21.worker.transport.link import Link
from ef21.worker.transport.session import Session

Batch = TypeVar("Batch")
Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer(torch_internals.BaseOptimizer):
    """Trains `model` together with the other workers of a master.

    The constructor joins the run and returns when it starts, with the shared weights in `model`.
    Each `step()` is one round. `params` gives parameter groups, each with its own `lr` and
    `weight_decay`, and `samples` is the size of this worker's shard.
    See docs/reference/optimizer.md.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        params: Parameters | None = None,
        samples: int | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(
                "pass the model itself, as in ef21.Optimizer(model, lr=0.1), since its buffers "
                "are shared too; parameter groups go in params="
            )
        if samples is not None and not 0 < samples < 1 << 63:
            raise InputError(f"samples is the size of this worker's shard, so not {samples}")
        binding = self._bind(model, params)
        if lr is None and "size" not in keywords:
            lr = self.param_groups[0].get("lr")
        self._join(open_link(keywords, lr), Holdings(int(samples or 0)), binding)

    @classmethod
    def over(cls, link: Link, holdings: Holdings, model: nn.Module) -> Self:
        """Join through an open link, as a worker does whose model depends on the job."""
        optimizer = cls.__new__(cls)
        with link.closing_on_failure():
            binding = optimizer._bind(model, None)
        optimizer._join(link, holdings, binding)
        return optimizer

    @property
    def round(self) -> int:
        """How many rounds the run has completed."""
        return self._session.participant.round

    @property
    def job(self) -> Job:
        """The run's settings, with this worker's own local keys."""
        return self._link.greeting.job

    @property
    def batch_share(self) -> float:
        """The part of its usual batch that `cluster.balance` advises for the next step."""
        return self._session.participant.contributor.batch_share

    @property
    def name(self) -> str:
        return self._link.greeting.name

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Play one round, after which the model holds the shared x.

        A batch whose gradient is not finite is skipped, and the round goes ahead without it.
        """
        session, binding, message = self._session, self._binding, Upstream()
        open_sessions.note_use(session)
        if session.interrupted:
            session.wait()
        state, update, job = session.participant.follower.state, message.update, self.job
        done = state.round
        update.verify = self._edits.need_checksum(done)
        previous = self._previous.gradient(closure) if self._previous else None
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradient = None
        if previous is not None or not self._previous:
            gradient = gradients.usable(binding, *torch_internals.loss_scaling(self), update)

        if job.step.size != self.defaults["lr"]:
            proposals.adopt_step_size(self.param_groups, self.defaults, job.step.size)
        self._schedulers.before_round(done, state.carried.scheduler_steps)
        groups, skipped = self.param_groups[: state.manifest.groups], gradient is None
        size, eta = proposals.propose(groups, job, done, update), proposals.eta(groups, job, done)
        update.scheduler_steps, update.skipped = self._schedulers.steps, skipped
        update.idle.extend(binding.idle())
        update.eta = eta if job.step.recovers_gradient else 0
        session.submit(Observation(gradient, eta, size, previous), message)
        session.wait()
        self._schedulers.after_round(state.round, state.carried.scheduler_steps, skipped=skipped)
        return loss

    def batches(self, loader: Iterable[Batch], rounds: int | None = None) -> Iterator[Batch]:
        """Cycle `loader` until the run has completed `rounds`, by default the job's.

        Every worker thus ends on the same round, however small its shard.
        """
        if rounds is None and self.job.rounds is None:
            raise InputError("batches() needs rounds, since the job sets none")
        self._session.aim_at(rounds)
        try:
            self._session.wait()
            yield from self._loop.cycle(loader, lambda: not self._session.at_end)
        finally:
            self._session.end_loop()

    def log(self, *, count: int = 1, **metrics: SupportsFloat) -> None:
        """Report means over `count` samples. The master shows them per worker and pooled."""
        if self._session.closed:
            raise RunEnded("log() must come before close()")
        self._session.participant.reporter.log(self.round, metrics, count)

    def export(self, path: str | Path) -> None:
        """Write the whole shared model as safetensors, frozen tensors included."""
        home.export(Path(path), self._session.participant)

    def stop(self) -> None:
        """Have the current or next step save the state and exit. Safe in a signal handler."""
        self._link.stop()

    def close(self) -> None:
        """Leave the run. The master finishes once all its workers have."""
        self._loop.release()
        try:
            with edits.announcing_end(self._session.participant.follower):
                self._session.close()
        finally:
            open_sessions.remove(self._session)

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
        proposals.check_group(param_group)
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # torch's own spends several times as long on its profiler label as on this loop.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups and the momentum. The weights and g_i are the run's, and stay."""
        own = state_dicts.views(self._binding, self._method)
        state_dicts.copy_into(own, self.param_groups, state_dict)
        # torch would round the state to each parameter's type, and replace its tensors.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(own)

    def _bind(self, model: nn.Module, params: Parameters | None) -> Binding:
        # torch.compile's wrapper would prefix every name.
        model = torch_internals.uncompiled(model)
        self._joined = False
        super().__init__([{"params": model.parameters()}] if params is None else params, {})
        return Binding(model, self.param_groups)

    def _join(self, link: Link, holdings: Holdings, binding: Binding) -> None:
        self._link, self._binding, self._loop = link, binding, LoopPosition(binding.accelerators)
        with link.closing_on_failure():
            self.defaults.update(proposals.defaults(link.join()))
            open_sessions.make_way(run=link.greeting.run)
            load_kernels(link.greeting.job)
            # A device's kernels are checked on first use, which should precede taking a seat.
            kernels.backend_for(binding.x)
            self._session = Session(link, binding, holdings, self._loop)
        for group in self.param_groups:
            group.update(self.defaults | group)
        self._session.start()
        self._joined, self._method = True, link.participant.contributor.sender.method
        if not (link.home and link.home.record):
            edits.announce_start(link.participant.follower)
        self._schedulers, self._edits = Schedulers(self), edits.Edits(binding)
        needs_previous = self._method.needs_previous_gradient
        self._previous = gradients.PreviousPoint(binding) if needs_previous else None
        self.state.update(state_dicts.views(binding, self._method))
        open_sessions.add(self._session)
