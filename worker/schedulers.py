"""Keeping a worker's torch LR schedulers level with the run when it has missed rounds."""

import gc
import warnings
from functools import cached_property
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Schedulers:
    """The schedulers that drive one optimizer, as of its first step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def steps(self) -> int:
        return _steps(self._outermost[0]) if self._outermost else 0

    def advance_to(self, steps: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
            for scheduler in self._outermost:
                for _ in range(steps - _steps(scheduler)):
                    scheduler.step()

    @cached_property
    def _outermost(self) -> list[LRScheduler]:
        # A scheduler refers to its optimizer but not the reverse, so they must be looked for.
        # Each leaves `initial_lr` behind, which spares the search when there is none.
        if "initial_lr" not in self._optimizer.param_groups[0]:
            return []
        found = [
            candidate
            for candidate in gc.get_objects()
            if issubclass(type(candidate), LRScheduler)
            and not isinstance(candidate, ReduceLROnPlateau)
            and _unwrapped(getattr(candidate, "optimizer", None)) is self._optimizer
        ]
        inner = {id(part) for scheduler in found for part in _parts(scheduler)}
        return [scheduler for scheduler in found if id(scheduler) not in inner]


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning hand a scheduler their wrapper of the optimizer."""
    return getattr(optimizer, "optimizer", optimizer)


def _parts(scheduler: LRScheduler) -> list[LRScheduler]:
    return list(getattr(scheduler, "_schedulers", ()))


def _steps(scheduler: LRScheduler) -> int:
    # A ChainedScheduler keeps no count of its own.
    count = getattr(scheduler, "last_epoch", None)
    return _steps(_parts(scheduler)[0]) if count is None else max(0, int(count))
