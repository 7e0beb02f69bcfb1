"""The same methods and compressors as a communication hook for DistributedDataParallel.

There is no master. Every rank sends its message to every other and adds them all in rank order,
so all ranks hold the same bits of g, which the hook leaves in `.grad`.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from ef21.common import methods
from ef21.common.errors import InputError
from ef21.common.settings.choices import flatten
from ef21.common.settings.job import LOCAL_METHOD
from ef21.common.settings.resolve import check_compressors, resolve
from ef21.worker.adapters.ddp.hook import Hook

__all__ = ["Hook", "register"]


def register(
    model: DistributedDataParallel,
    optimizer: torch.optim.Optimizer,
    *,
    method: str = "ef21-sgdm",
    eta: float | None = None,
    init: str | None = None,
    uplink: str | None = None,
    value_bits: int | None = None,
    fade: float | None = None,
    seed: int = 0,
    scaler: torch.GradScaler | None = None,
) -> Hook:
    """Make each backward pass of `model` one round. Every rank calls this, before the first.

    The keywords are those of a job. The hook only reads `optimizer`, for its kind and its step
    size, and `scaler`, for the scale of the loss.
    """
    _check_method(method)
    stated = {"name": method, "eta": eta, "init": init, "uplink": uplink, "value_bits": value_bits}
    step = {"rule": _closest_rule(optimizer, method), "fade": fade}
    job = resolve(flatten({"method": stated, "step": step, "seed": seed}), built_in=False)
    check_compressors(job)
    hook = Hook(model, job, optimizer, scaler)
    model.register_comm_hook(hook, Hook.reduce)
    return hook


def _closest_rule(optimizer: torch.optim.Optimizer, method: str) -> str:
    """The step rule whose defaults suit `optimizer`. Any but SGD may magnify a small gradient."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"register needs the model's torch optimizer, not {optimizer!r:.40}")
    if isinstance(optimizer, torch.optim.SGD):
        return "sgd"
    if methods.lookup(method).carries_step:
        raise InputError(f"{method} sends steps, not gradients, so the optimizer must be SGD")
    return "adamw"


def _check_method(name: str) -> None:
    method = methods.lookup(name)
    if method.simulator_only:
        cause = "exact gradients" if method.needs_exact_gradient else "a model for each worker"
        raise InputError(f"{name} needs {cause}, so only the simulator runs it")
    if name == LOCAL_METHOD:
        raise InputError("a DDP hook runs at every step, so for local steps use ef21.wrap")
    if method.needs_previous_gradient:
        raise InputError(
            f"{name} needs two gradients of each batch, and a DDP hook sees one; use ef21.Optimizer"
        )
