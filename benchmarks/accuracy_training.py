"""Two ways to train the same sites: ef21 on a real cluster, and torch's dense optimizers."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

import ef21
from benchmarks.courses.base import Site
from ef21.common.algorithm import schedules
from ef21.common.net.address import Address
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import resolve
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.server.core.actions import Notice
from ef21.server.master import Master


def train_dense(sites: Sequence[Site], settings: Choices, *, bfloat16: bool) -> None:
    """Train the first site's model on all sites' batches."""
    job, first = resolve(settings, built_in=False), sites[0]
    optimizer = _torch_optimizer(job, first.model)
    scheduler = _scheduler(job, optimizer)
    for done in range(settings["rounds"]):
        optimizer.zero_grad()
        for site in sites:
            _backward(first, site.batch(done, job.task.batch), bfloat16, 1 / len(sites))
        optimizer.step()
        scheduler.step()


def train_cluster(
    sites: Sequence[Site], settings: Choices, *, bfloat16: bool, wrap: bool
) -> Summary:
    """Each site is a thread with its own `ef21.Optimizer`, and its own TLS socket on loopback.

    With `wrap`, the `step` settings go to dense training's optimizer and scheduler, not the master.
    """
    job = resolve(settings, built_in=False)
    if wrap:
        settings = {key: value for key, value in settings.items() if not key.startswith("step.")}

    def work(index: int, keywords: dict[str, Any]) -> None:
        site = sites[index]
        if wrap:
            own = _torch_optimizer(job, site.model)
            optimizer = ef21.wrap(site.model, own, index=index, **keywords)
        else:
            optimizer = ef21.Optimizer(site.model, index=index, **keywords)
        with optimizer:
            scheduler = _scheduler(job, optimizer) if wrap else None
            for batch in optimizer.batches(_batches(site, job.task.batch)):
                optimizer.zero_grad()
                _backward(site, batch, bfloat16)
                optimizer.step()
                if scheduler:
                    scheduler.step()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(sites) + 1) as pool:
        claimed = RunFolder.claim(Path(folder))
        master = Master(settings | {"workers": len(sites)}, claimed, _Warnings())
        address = master.listen(Address("127.0.0.1", 0))
        keywords = {"server": str(address), "token": master.identity.token.reveal(), "wait": 5}
        serving = pool.submit(master.run)
        try:
            list(pool.map(work, range(len(sites)), repeat(keywords)))
        except BaseException:
            master.stop()
            raise
        summary, error = serving.result()
    if error:
        raise error
    return summary


class _Warnings:
    def notice(self, notice: Notice) -> None:
        if notice.warning:
            print(f"  The master warns: {notice.text}", flush=True)

    def progress(self, summary: Summary) -> None:
        pass


def _torch_optimizer(job: Job, model: nn.Module) -> Optimizer:
    """The step size has ef21's meaning, so SGD's learning rate is η times it."""
    step, eta = job.step, job.method.eta
    if step.rule == "adamw":
        betas = (1 - eta, step.beta)
        return AdamW(model.parameters(), step.size, betas, weight_decay=0, fused=True)
    return SGD(model.parameters(), eta * step.size, momentum=1 - eta, fused=True)


def _scheduler(job: Job, optimizer: Optimizer) -> LambdaLR:
    return LambdaLR(optimizer, lambda done: schedules.step_factor(job.step, done, job.rounds))


def _batches(site: Site, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return (site.batch(done, size) for done in count())


def _backward(
    site: Site, batch: tuple[Tensor, Tensor], bfloat16: bool, weight: float = 1.0
) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        loss = site.loss(*batch)
    torch.autograd.backward(weight * loss)
