"""A built-in worker as a process: its signals, its threads and what it prints."""

import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ef21.cli import outlets
from ef21.cli.terminal import plain_console
from ef21.common.errors import InputError, RunStopped
from ef21.common.names import printable
from ef21.common.settings.choices import LOCAL_KEYS, split_local
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import validate
from ef21.lab import training
from ef21.lab.data.marks import Hint
from ef21.lab.task import Shard, load_shard
from ef21.worker.core.greeting import Introduction
from ef21.worker.storage.home import Home
from ef21.worker.transport.connection import Endpoint
from ef21.worker.transport.link import Link

_SMALL_MODELS = ("logistic", "mlp", "quadratic", "counterexample")
_DECIMAL = "task.decimal"
_FILE_KEYS = (_DECIMAL, "task.zero_based")
"""They describe this site's files alone, so they are no part of the job."""


@outlets.never_blocking()
def work(
    endpoint: Endpoint,
    introduction: Introduction,
    data: str | None,
    test_data: Path | None,
    device_name: str,
    out: Path | None,
) -> None:
    own = validate(introduction.choices).task
    choices = {key: value for key, value in introduction.choices.items() if key not in _FILE_KEYS}
    introduction = replace(introduction, choices=choices)
    if key := min(split_local(choices)[1], default=None):
        own_keys = ", ".join((*LOCAL_KEYS, *_FILE_KEYS))
        raise InputError(f"{key} is set on the master; a worker sets {own_keys}")
    if data is not None and ":" not in data and not Path(data).exists():
        raise InputError(f"{data} does not exist")
    device = training.parse_device(device_name)
    link = Link(endpoint, introduction, Home(out, results=True) if out else None)

    def load(job: Job, index: int | None) -> Shard:
        print(f"{link.greeting.name} joined the master at {endpoint.address}", flush=True)
        use_threads(job, torch.get_num_threads())
        option = f"--set {_DECIMAL}=. or --set {_DECIMAL}=, on this worker"
        hint = Hint(own.decimal or job.task.decimal, option, for_all_sites=own.decimal is None)
        if own.zero_based is not None:
            task = job.task.model_copy(update={"zero_based": own.zero_based})
            job = job.model_copy(update={"task": task})
        return load_shard(job, data, test_data, index, hint)

    stop_on_signals(link)
    say = partial(plain_console().print, soft_wrap=True)
    try:
        optimizer = training.train(link, load, device, say)
    except RunStopped:
        saved = link.home is not None and link.home.folder.worker_state.exists()
        print("Stopped. The same command continues from its saved state." if saved else "Stopped.")
        raise
    unit = "steps" if optimizer.job.local else "rounds"
    print(printable(f"{optimizer.name} finished after {optimizer.round} {unit}"))


def use_threads(job: Job, available: int) -> None:
    """Threads cost a small model more than they give, above all where workers share cores."""
    torch.set_num_threads(1 if job.task.model in _SMALL_MODELS else available)


def stop_on_signals(link: Link) -> None:
    """The first signal saves the worker's state and exits. A second one does not wait."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        link.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
