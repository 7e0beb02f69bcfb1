"""One worker's process in a heat: the ordinary training loop of each contestant.

With its model, data and optimizer built, it prints `ready` and waits for a line. That starts the
clock, and it connects. Worker 0 prints `mark STEPS SECONDS` as it goes, and `done` when it has
saved the snapshots that are scored after the heat.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ef21
from benchmarks import diloco, emulation
from benchmarks.contestants import Contestant
from benchmarks.courses.base import Course, Site, weights_of
from benchmarks.exchange import Exchange, Meeting

ENTRY = "entry.pickle"
"""The course and the contestant."""
SNAPSHOTS = "snapshots.safetensors"

_MARK_SECONDS = 0.25


class Stopwatch:
    def __init__(self, model: nn.Module, scored: set[int], folder: Path | None) -> None:
        """Only the worker with a `folder` keeps time. The last of `scored` ends the schedule."""
        self._model, self._due, self._folder = model, sorted(scored), folder
        self._snapshots: dict[str, Tensor] = {}
        self._start = self._last = 0.0

    def start(self) -> None:
        print("ready", flush=True)
        sys.stdin.readline()
        self._start = time.perf_counter()

    def passed(self, done: int, shared: Callable[[], AbstractContextManager] = nullcontext) -> None:
        """Say that the model, within `shared()`, holds the shared result of `done` steps."""
        seconds, due = time.perf_counter() - self._start, done >= self._due[0]
        if self._folder and (done == 0 or due or seconds > self._last + _MARK_SECONDS):
            print("mark", done, seconds, flush=True)
            self._last = seconds
        if self._folder and due:
            with shared():
                self._snapshots[str(done)] = weights_of(self._model)
        self._due = [steps for steps in self._due if steps > done]
        if not self._due:
            if self._folder:
                save_file(self._snapshots, self._folder / SNAPSHOTS)
                print("done", flush=True)
            # Leaving now could reset a connection that a slower worker still needs.
            sys.stdin.read()


def train_with_ef21(course: Course, contestant: Contestant, site: Site, watch: Stopwatch) -> None:
    """The master holds the schedule."""
    join = ef21.Optimizer  # Imported on first use, which must precede the clock.
    watch.start()
    optimizer = join(site.model, lr=contestant.step_size)
    watch.passed(0)
    for done, batch in enumerate(islice(course.batches(site), contestant.steps), 1):
        optimizer.zero_grad()
        site.loss(*batch).backward()
        optimizer.step()
        watch.passed(done)


def train_with_wrap(course: Course, contestant: Contestant, site: Site, watch: Stopwatch) -> None:
    own, wrap = course.optimizer(site.model, contestant.step_size), ef21.wrap
    watch.start()
    with wrap(site.model, own, local_steps=contestant.argument) as optimizer:
        scheduler = course.scheduler(optimizer, contestant.steps)
        watch.passed(0)
        for batch in optimizer.batches(course.batches(site), steps=contestant.steps):
            optimizer.zero_grad()
            site.loss(*batch).backward()
            optimizer.step()
            scheduler.step()
            if optimizer.round < contestant.steps:
                watch.passed(optimizer.round, optimizer.shared_weights)
    watch.passed(contestant.steps)


def train_with_ddp(course: Course, contestant: Contestant, site: Site, watch: Stopwatch) -> None:
    optimizer, meeting = course.optimizer(site.model, contestant.step_size), Meeting()
    if contestant.kind == "ef21-hook":
        optimizer.param_groups[0]["momentum"] = 0
    scheduler = course.scheduler(optimizer, contestant.steps)
    batches, accumulated = course.batches(site), contestant.batches_a_step
    watch.start()
    meeting.join()
    model = DistributedDataParallel(site.model, init_sync=False, gradient_as_bucket_view=True)
    site.model = model
    _install_hook(contestant, model, optimizer)
    watch.passed(0)
    for done in range(1, contestant.steps + 1):
        optimizer.zero_grad()
        for number, batch in enumerate(islice(batches, accumulated), 1):
            with model.no_sync() if number < accumulated else nullcontext():
                (site.loss(*batch) / accumulated).backward()
        optimizer.step()
        scheduler.step()
        watch.passed(done)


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


def train_with_diloco(course: Course, contestant: Contestant, site: Site, watch: Stopwatch) -> None:
    inner, meeting = diloco.Inner(course, contestant, site), Meeting()
    outer = diloco.Outer(contestant, inner.weights)
    watch.start()
    meeting.join()
    watch.passed(0)
    for start, end in diloco.rounds(contestant):
        exchange = Exchange(len(outer.weights))
        outer.step(exchange.mean(inner.train(outer.weights, end - start)))
        inner.weights.copy_(outer.weights)
        watch.passed(end)


def train_with_flower(course: Course, contestant: Contestant, site: Site, watch: Stopwatch) -> None:
    from benchmarks import flower

    arrays = [parameter.detach().numpy() for parameter in site.model.parameters()]

    def fit(done: int) -> None:
        watch.passed(done)
        emulation.train_locally(course, contestant, site, done)

    watch.start()
    flower.take_part(os.environ["FLOWER_SERVER"], arrays, fit)


def main(folder: Path, index: int) -> None:
    course, contestant = pickle.loads((folder / ENTRY).read_bytes())
    site = course.site(index)
    scored = {round(contestant.steps * percent / 100) for percent in course.scored_percents}
    watch = Stopwatch(site.model, scored, None if index else folder)
    loops = {"ef21": train_with_ef21, "fedavg": train_with_flower, "diloco": train_with_diloco}
    loop = train_with_wrap if contestant.wraps else loops.get(contestant.kind, train_with_ddp)
    loop(course, contestant, site, watch)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
