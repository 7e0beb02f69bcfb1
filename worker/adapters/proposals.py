"""Reading a round's step sizes and momentum from torch's parameter groups."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ef21.common import methods
from ef21.common.algorithm import schedules
from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.v1.round_pb2 import Update

Group = dict[str, Any]

_SHARED_KEYS = {"eta", "beta", "betas", "eps", "epsilon", "rule", "uplink", "value_bits"}


def defaults(job: Job) -> Group:
    # `momentum` is how torch's schedulers read and set 1 − η.
    step = job.step
    return {"lr": step.size, "weight_decay": step.weight_decay, "momentum": 1 - job.method.eta}


def follow_step_size(optimizer: torch.optim.Optimizer, job: Job) -> None:
    """Follow a master that has resumed with another `step.size`, in the groups that use it."""
    if (before := optimizer.defaults["lr"]) != job.step.size:
        for group in optimizer.param_groups:
            if group["lr"] == before:
                group["lr"] = job.step.size
        optimizer.defaults["lr"] = job.step.size


def check_group(group: Group) -> None:
    if key := min(_SHARED_KEYS & group.keys(), default=None):
        raise InputError(f"{key} cannot differ between parameter groups; pass it as a keyword")


def propose(groups: Sequence[Group], job: Job, done: int, into: Update) -> float:
    """State the step that this worker expects after `done` rounds. Return the first group's γ."""
    factor = schedules.step_factor(job.step, done, job.rounds)
    sizes, decays = [], []
    for group in groups:
        sizes.append(size := factor * float(group["lr"]))
        decays.append(decay := float(group["weight_decay"]))
        if not (0 <= size <= 1e30 and 0 <= decay <= 1e30):
            raise InputError(f"lr {size} and weight decay {decay} must be finite and not negative")
    if len(set(sizes)) > 1 and methods.lookup(job.method.name).carries_step:
        raise InputError(f"{job.method.name} needs one lr for all parameter groups")
    into.step_sizes.extend(sizes)
    if any(decays):
        into.weight_decays.extend(decays)
    return sizes[0]


def eta(groups: Sequence[Group], job: Job, done: int) -> float:
    momentum = groups[0]["momentum"]
    for group in groups:
        if not 0 <= momentum == group["momentum"] < 1:
            raise InputError("all parameter groups need the same momentum, in [0, 1)")
    # 1 − (1 − η) is not always η.
    unchanged = math.isclose(1 - momentum, job.method.eta, rel_tol=1e-9)
    weight = job.method.eta if unchanged else 1 - float(momentum)
    return weight * schedules.eta_factor(job.method, done)
