"""`ef21.Optimizer`: the one worker implementation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol, Self, SupportsFloat, TypeVar, Unpack

from torch import Tensor, nn

from ef21.common import kernels
from ef21.common.errors import InputError, RunEnded
from ef21.common.settings.job import Job
from ef21.common.warm_up import load_kernels
from ef21.worker.adapters import edits, open_sessions, proposals, state_dicts, torch_internals
from ef21.worker.adapters.binding import Binding
from ef21.worker.adapters.every_step import EveryStep
from ef21.worker.adapters.keywords import Keywords, open_link
from ef21.worker.adapters.local_steps import JobRule, LocalSteps
from ef21.worker.adapters.loop_position import LoopPosition
from ef21.worker.core.participant import Holdings
from ef21.worker.storage import home
from ef21.worker.transport.link import Link
from ef21.worker.transport.local_session import LocalSession
from ef21.worker.transport.session import Session

Batch = TypeVar("Batch")
Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]

_GROUPS_ARE_FIXED = "the parameter groups are fixed once the optimizer has joined a run"


class Steps(Protocol):
    """What `step()` does: `EveryStep` or `LocalSteps`."""

    def step(self, closure: Callable[[], Any] | None) -> Any: ...


class Optimizer(torch_internals.BaseOptimizer):
    """Trains `model` together with the other workers of a master.

    The constructor joins the run and returns when it starts, with the shared weights in `model`.
    `params` gives parameter groups, each with its own `lr` and `weight_decay`, and
    `samples` is the size of this worker's shard.
    See docs/reference/optimizer.md.
    """

    _session: Session
    _group_count: int
    _showing_shared = False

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
        holdings, binding = holdings_of(samples), self._bind(model, params)
        if lr is None and "size" not in keywords:
            lr = self.param_groups[0].get("lr")
        self._join(open_link(keywords, lr), holdings, binding)

    @classmethod
    def over(cls, link: Link, holdings: Holdings, model: nn.Module) -> Self:
        """Join through an open link, as a worker does whose model and loop depend on the job."""
        optimizer = cls.__new__(cls)
        with link.closing_on_failure():
            binding = optimizer._bind(model, None)
        optimizer._join(link, holdings, binding)
        optimizer._session.elastic = True
        return optimizer

    @property
    def round(self) -> int:
        """How many of the run's steps are done. Without local steps, each is a round."""
        return self._session.participant.step

    @property
    def shared_round(self) -> int:
        """The step that the shared weights stand at, which under local steps is an earlier one."""
        return self._session.participant.round

    @property
    def job(self) -> Job:
        """The run's settings, with this worker's own local keys."""
        return self._link.greeting.job

    @property
    def batch_share(self) -> float:
        """The part of its usual batch that `cluster.balance` advises for the next step."""
        return 1.0 if self.job.local else self._session.participant.contributor.batch_share

    @property
    def name(self) -> str:
        return self._link.greeting.name

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Play one round, after which the model holds the shared x, or take one local step.

        A batch whose gradient is not finite is skipped, and the run goes ahead without it.
        """
        open_sessions.note_use(self._session)
        self._require_own_weights("step")
        if self._session.behind:
            self._session.wait()
        if len(self.param_groups) != self._group_count:
            raise InputError(_GROUPS_ARE_FIXED)
        return self._steps.step(closure)

    def batches(
        self, loader: Iterable[Batch], rounds: int | None = None, *, steps: int | None = None
    ) -> Iterator[Batch]:
        """Cycle `loader` until the run has completed `steps`, by default the job's `rounds`.

        Every worker thus ends on the same step, however small its shard, with the shared weights
        in its model. `rounds` is another name for `steps`.
        """
        if None not in (rounds, steps) and rounds != steps:
            raise InputError("rounds and steps are one setting; give only one of them")
        if (end := rounds if steps is None else steps) is None and self.job.rounds is None:
            raise InputError("batches() needs steps, since the job sets no rounds")
        self._require_own_weights("batches")
        self._session.aim_at(end)
        try:
            self._session.wait()
            yield from self._loop.cycle(loader, lambda: not self._session.at_end)
        finally:
            self._session.end_loop()

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Put the shared weights in the model for a while, to evaluate or save them.

        Between rounds of local steps it holds the site's own, which favour the site's data.
        """
        if self._showing_shared or not self.job.local:
            yield
            return
        with self._binding.holding(self._session.participant.follower.state.replica.x):
            self._showing_shared = True
            try:
                yield
            finally:
                self._showing_shared = False

    def log(self, *, count: int = 1, **metrics: SupportsFloat) -> None:
        """Report means over `count` samples. The master shows them per worker and pooled."""
        if self._session.closed:
            raise RunEnded("log() must come before close()")
        number = self.shared_round if self._showing_shared else self.round
        self._session.participant.reporter.log(number, metrics, count)

    def export(self, path: str | Path) -> None:
        """Write the whole shared model as safetensors, frozen tensors included."""
        home.export(Path(path), self._session.participant)

    def stop(self) -> None:
        """Have the current or next step save the state and exit. Safe in a signal handler."""
        self._link.stop()

    def close(self) -> None:
        """Leave the run, with the shared weights in the model. It ends once all workers have."""
        self._require_own_weights("close")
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
            raise InputError(_GROUPS_ARE_FIXED)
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
        own = dict(self.state)
        state_dicts.copy_into(own, self.param_groups, state_dict)
        # torch would round the state to each parameter's type, and replace its tensors.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(own)

    def _require_own_weights(self, method: str) -> None:
        if self._showing_shared:
            raise InputError(f"{method}() cannot be called inside shared_weights()")

    def _bind(self, model: nn.Module, params: Parameters | None) -> Binding:
        # torch.compile's wrapper would prefix every name.
        model = torch_internals.uncompiled(model)
        self._joined = False
        super().__init__([{"params": model.parameters()}] if params is None else params, {})
        return Binding(model, self.param_groups)

    def _join(self, link: Link, holdings: Holdings, binding: Binding) -> None:
        self._link, self._binding, self._loop = link, binding, LoopPosition(binding.accelerators)
        with link.closing_on_failure():
            job = link.join()
            self._prepare(link)
            open_sessions.make_way(run=link.greeting.run)
            load_kernels(job)
            # A device's kernels are checked on first use, which should precede taking a seat.
            kernels.backend_for(binding.x)
            kind = LocalSession if job.local else Session
            self._session = kind(link, binding, holdings, self._loop_state)
            self._steps = self._make_steps(binding)
        self._session.start(self._load_loop_state)
        self._joined, self._group_count = True, len(self.param_groups)
        if not (link.home and link.home.record):
            edits.announce_start(link.participant.follower)
        open_sessions.add(self._session)

    def _prepare(self, link: Link) -> None:
        """Act on the job, now that it is known."""
        self.defaults.update(proposals.defaults(link.greeting.job))
        for group in self.param_groups:
            group.update(self.defaults | group)

    def _make_steps(self, binding: Binding) -> Steps:
        if not isinstance(session := self._session, LocalSession):
            self.state.update((steps := EveryStep(self, session, binding)).state)
            return steps
        self.state.update((rule := JobRule(self, session, binding)).state)
        return LocalSteps(self, session, binding, rule)

    def _loop_state(self) -> dict[str, Tensor]:
        return self._loop.state()

    def _load_loop_state(self, state: dict[str, Tensor]) -> None:
        self._loop.load_state(state)


def holdings_of(samples: int | None) -> Holdings:
    if samples is not None and not 0 < samples < 1 << 63:
        raise InputError(f"samples is the size of this worker's shard, so not {samples}")
    return Holdings(int(samples or 0))
