"""Keeping a worker's torch LR schedulers level with the run when it has missed rounds."""

import gc
import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ef21.worker.adapters.torch_internals import inner_schedulers


class Schedulers:
    """The schedulers that drive one optimizer.

    `shared_steps` is how often the run's schedule had stepped when its last round began.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._found: list[LRScheduler] | None = None
        self._due_round = 0
        self._follows = False
        """It has missed a round or a batch, so its loop may have missed a scheduler step."""

    @property
    def steps(self) -> int:
        schedulers = self._outermost()
        return max(map(_steps, schedulers)) if schedulers else 0

    def before_round(self, done: int, shared_steps: int) -> None:
        if done != self._due_round:
            self._follows = True
            # A scheduler that steps every round has stepped once more since the last one.
            self._advance_to(done if shared_steps == done - 1 else shared_steps)
        self._due_round = done + 1

    def after_round(self, done: int, shared_steps: int, *, skipped: bool) -> None:
        self._follows |= skipped or done != self._due_round
        self._due_round = done
        if self._follows:
            self._advance_to(shared_steps)

    def _advance_to(self, steps: int) -> None:
        if (missed := steps - self.steps) <= 0:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
            for scheduler in self._outermost() * missed:
                scheduler.step()

    def _outermost(self) -> list[LRScheduler]:
        # Only the scheduler itself can be advanced, and torch has no way from an optimizer to it.
        # Short of patching torch or reading the stack, that leaves one search of the heap, once
        # `initial_lr` shows that there is a scheduler. It goes by class, since gc.get_objects would
        # take hold of tuples that other threads are building, which makes those threads fail.
        if self._found is None and "initial_lr" in self._optimizer.param_groups[0]:
            found = [
                candidate
                for candidate in gc.get_referrers(*_family(LRScheduler))
                if issubclass(type(candidate), LRScheduler)
                and not isinstance(candidate, ReduceLROnPlateau)
                and _groups(getattr(candidate, "optimizer", None)) is self._optimizer.param_groups
            ]
            inner = {id(part) for scheduler in found for part in inner_schedulers(scheduler)}
            self._found = [scheduler for scheduler in found if id(scheduler) not in inner]
        return self._found or []


def _family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(heir for child in children for heir in _family(child))]


def _groups(optimizer: Any) -> Any:
    """An optimizer and its wrappers, such as Accelerate's, Lightning's and ours, share one list."""
    return getattr(optimizer, "param_groups", None)


def _steps(scheduler: LRScheduler) -> int:
    # A ChainedScheduler keeps no count of its own.
    count = getattr(scheduler, "last_epoch", None)
    return _steps(inner_schedulers(scheduler)[0]) if count is None else max(0, int(count))
