"""How the step size γ and the momentum weight η vary over a run. Rounds count from 0 here."""

import math

from ef21.common.settings.job import MethodSettings, StepSettings


def step_factor(step: StepSettings, done: int, rounds: int | None) -> float:
    """γ_t / γ after `done` rounds. A decay starts when the warm-up ends and needs `rounds`."""
    if done < step.warmup:
        return (done + 1) / step.warmup
    elapsed = done - step.warmup
    if step.schedule == "constant":
        return 1.0
    if step.schedule == "inverse-sqrt":
        return 1 / math.sqrt(elapsed + 1)
    assert rounds is not None
    progress = min(1.0, elapsed / max(1, rounds - step.warmup))
    return 1 - progress if step.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


def eta_factor(method: MethodSettings, done: int) -> float:
    """η_t / η after `done` rounds."""
    return 1 / math.sqrt(done + 1) if method.eta_schedule == "inverse-sqrt" else 1.0


def passes(period: int, done: int, number: int) -> bool:
    """Whether the round from step `done` to step `number` reaches a multiple of `period`."""
    return number // period > done // period
