"""A built-in worker as a process: its signals, its threads and what it prints."""

import signal
from pathlib import Path

import torch

from ef21.common.errors import InputError
from ef21.common.names import printable
from ef21.common.settings.choices import LOCAL_KEYS, split_local
from ef21.common.settings.job import Job
from ef21.lab import training, warm_up
from ef21.lab.task import Shard, load_shard
from ef21.worker.connection import Endpoint
from ef21.worker.home import Home
from ef21.worker.introduction import Introduction
from ef21.worker.link import Link

_SMALL_MODELS = ("logistic", "mlp", "quadratic", "counterexample")


def work(
    endpoint: Endpoint,
    introduction: Introduction,
    data: str | None,
    test_data: Path | None,
    device_name: str,
    out: Path | None,
) -> None:
    if key := min(split_local(introduction.choices)[1], default=None):
        raise InputError(f"{key} is set on the master; a worker sets {', '.join(LOCAL_KEYS)}")
    if data is not None and ":" not in data and not Path(data).exists():
        raise InputError(f"{data} does not exist")
    device = training.parse_device(device_name)
    link = Link(endpoint, introduction, Home(out, results=True) if out else None)

    def load(job: Job, index: int | None) -> Shard:
        print(f"{link.hello.name} joined the master at {endpoint.address}", flush=True)
        use_threads(job, torch.get_num_threads())
        warm_up.compile_kernels(job)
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
