"""One worker's process in a heat: the ordinary training loop of each contestant.

It prints `ready` once connected and waits for a line. Then worker 0 prints `mark STEPS SECONDS`
as it goes, and `done` when it has saved the snapshots that are scored after the heat.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ef21
from benchmarks import course
from benchmarks.contestants import Contestant
from ef21.lab.task import Task, load_shard

SNAPSHOTS = "snapshots.safetensors"
AGREEMENT = "agreement.json"

_MARK_SECONDS = 0.25


class Stopwatch:
    def __init__(self, model: nn.Module, steps: int, folder: Path | None) -> None:
        """Only the worker with a `folder` keeps time."""
        self._model, self._steps, self._folder = model, steps, folder
        self._wanted = {round(steps * percent / 100) for percent in range(60, 101, 2)}
        self._snapshots: dict[str, Tensor] = {}
        self._start = self._last = 0.0

    def passed(self, done: int) -> None:
        """Say that the model holds the result of `done` steps."""
        if done == 0:
            print("ready", flush=True)
            sys.stdin.readline()
            self._start = time.perf_counter()
        elif self._folder:
            self._mark(done, time.perf_counter() - self._start)
        if done == self._steps:
            if self._folder:
                save_file(self._snapshots, self._folder / SNAPSHOTS)
                print("done", flush=True)
            # Leaving now could reset a connection that a slower worker still needs.
            sys.stdin.read()

    def _mark(self, done: int, seconds: float) -> None:
        if done in self._wanted or seconds > self._last + _MARK_SECONDS:
            print("mark", done, seconds, flush=True)
            self._last = seconds
        if done in self._wanted:
            weights = self._model.state_dict().items()
            self._snapshots |= {f"{done}/{name}": tensor.clone() for name, tensor in weights}


def train_with_ef21(contestant: Contestant, task: Task, stopwatch: Stopwatch) -> None:
    """The master holds the schedule."""
    optimizer = ef21.Optimizer(task.model, lr=contestant.step_size)
    stopwatch.passed(0)
    for done in range(contestant.steps):
        optimizer.zero_grad()
        task.loss(*task.batch(done, course.BATCH)).backward()
        optimizer.step()
        stopwatch.passed(done + 1)


def train_with_ddp(contestant: Contestant, task: Task, stopwatch: Stopwatch) -> None:
    distributed.init_process_group("gloo")
    task.model = model = DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    momentum = course.MOMENTUM if contestant.is_peer else 0
    optimizer = torch.optim.SGD(model.parameters(), momentum=momentum, fused=True)
    _install_hook(contestant, model, optimizer)
    stopwatch.passed(0)
    for done in range(contestant.steps):
        factor = course.step_factor(done, contestant.steps)
        optimizer.param_groups[0]["lr"] = contestant.step_size * factor
        optimizer.zero_grad()
        task.loss(*task.batch(done, course.BATCH)).backward()
        optimizer.step()
        stopwatch.passed(done + 1)


def _install_hook(
    contestant: Contestant, model: DistributedDataParallel, optimizer: torch.optim.Optimizer
) -> None:
    if contestant.kind == "ef21-hook":
        ef21.ddp.register(model, optimizer)
    elif contestant.kind == "powersgd":
        # Two dense steps are the fewest that it allows.
        state = powerSGD_hook.PowerSGDState(None, contestant.argument, start_powerSGD_iter=2)
        hook: Any = powerSGD_hook.powerSGD_hook
        wrapped = default_hooks.fp16_compress_wrapper(hook) if contestant.half else hook
        model.register_comm_hook(state, wrapped)
    elif contestant.half:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)


def train_with_flower(contestant: Contestant, task: Task, stopwatch: Stopwatch) -> None:
    from benchmarks import emulation, flower

    arrays = [parameter.detach().numpy() for parameter in task.model.parameters()]

    def fit(done: int) -> None:
        stopwatch.passed(done)
        emulation.train_locally(contestant, task, done)

    flower.take_part(os.environ["FLOWER_SERVER"], arrays, fit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    positional = {"name": str, "step_size": float, "steps": int, "index": int, "seed": int}
    for name, kind in (positional | {"data": Path, "folder": Path}).items():
        parser.add_argument(name, type=kind)
    given = parser.parse_args()
    contestant, job = Contestant(given.name, given.step_size, given.steps), course.job(given.seed)
    shard = load_shard(job, given.data, None, given.index)
    task = Task(job, shard, (given.folder / AGREEMENT).read_text())
    stopwatch = Stopwatch(task.model, contestant.steps, None if given.index else given.folder)
    loops = {"ef21": train_with_ef21, "fedavg": train_with_flower}
    loops.get(contestant.kind, train_with_ddp)(contestant, task, stopwatch)


if __name__ == "__main__":
    main()
