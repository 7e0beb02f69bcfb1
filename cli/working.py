"""A built-in worker as a process: its signals, its threads and what it prints."""

import signal
from dataclasses import dataclass
from pathlib import Path

import torch

from ef21.common.errors import InputError
from ef21.common.names import printable
from ef21.common.settings.choices import LOCAL_KEYS, Choices, split_local
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import validate
from ef21.lab import training
from ef21.lab.task import Shard, load_shard
from ef21.worker.connection import Endpoint
from ef21.worker.keywords import suggest_name
from ef21.worker.link import Link

_SMALL_MODELS = ("logistic", "mlp", "quadratic", "counterexample")


@dataclass(frozen=True)
class Identity:
    name: str | None
    index: int | None


def work(
    endpoint: Endpoint,
    identity: Identity,
    choices: Choices,
    data: str | None,
    test_data: Path | None,
    device_name: str,
    *,
    out: Path | None,
    wait: float | None,
) -> None:
    validate(choices)
    for key in split_local(choices)[1]:
        raise InputError(f"{key} is set on the master; a worker sets {', '.join(LOCAL_KEYS)}")
    if data is not None and ":" not in data and not Path(data).exists():
        raise InputError(f"{data} does not exist")
    device = training.parse_device(device_name)
    link = Link(
        endpoint,
        choices,
        name=identity.name,
        suggested_name="" if data is None else suggest_name(identity.index),
        index=identity.index,
        wants_index=data is None,
        built_in=True,
        wait=wait,
        out=out,
    )

    def load(job: Job, index: int | None) -> Shard:
        print(f"{link.hello.name} joined the master at {endpoint.address}", flush=True)
        use_threads(job, torch.get_num_threads())
        return load_shard(job, data, test_data, index)

    stop_on_signals(link)
    optimizer = training.train(link, load, device)
    print(printable(f"{optimizer.name} finished after {optimizer.round} rounds"))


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
