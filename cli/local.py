"""`ef21 run`: a master in this process, and its workers in processes of their own."""

import asyncio
import gc
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ef21.cli import hosting, outlets, processes, working
from ef21.cli.cores import usable_cores
from ef21.cli.progress import Display
from ef21.common import plugins
from ef21.common.errors import Error, InputError
from ef21.common.net.address import Address
from ef21.common.net.tokens import Token
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import check_uplink
from ef21.common.storage.run_folder import RunFolder
from ef21.common.warm_up import load_kernels
from ef21.lab import problems, training
from ef21.lab.task import Agreement, Shard, agree, load_shard, load_shards
from ef21.server.master import Master
from ef21.worker.core.greeting import Introduction
from ef21.worker.storage.home import Home
from ef21.worker.transport.connection import Endpoint
from ef21.worker.transport.link import Link

LOOPBACK = Address("127.0.0.1", 0)


class Sources(NamedTuple):
    data: str | None
    test_data: Path | None
    device: str
    plugins: list[Path]


def run_built_in(choices: Choices, out: Path | None, post: hosting.Post, sources: Sources) -> None:
    # A fork would not inherit a pool of threads.
    torch.set_num_threads(1)
    job = hosting.expected_job(choices, out)
    check_uplink(job)
    shards: list[Shard] = []
    summary = ""
    if job.task.model not in problems.SYNTHETIC:
        shards = load_shards(job, sources.data, sources.test_data)
        profiles = {f"worker-{index}": shard.profile for index, shard in enumerate(shards)}
        summary = Agreement.model_validate_json(agree(job, profiles)).summary()
    elif sources.data or sources.test_data:
        raise InputError(f"task.model = {job.task.model} makes its own data, so give it none")
    # Once, ahead of the forks.
    load_kernels(job)
    folder = RunFolder.claim(out)
    inherited = shards if processes.FORKS else []
    worker = partial(_built_in_worker, job, folder.path, sources, inherited)
    calls = [partial(worker, index) for index in range(job.workers)]
    _run(choices, folder, post, calls, own_loops=False, data_summary=summary)


def run_command(choices: Choices, out: Path | None, post: hosting.Post, command: list[str]) -> None:
    if shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]}: no such program")
    job = hosting.expected_job(choices, out)
    folder = RunFolder.claim(out)
    worker = partial(_command_worker, job, folder.path, command)
    calls = [partial(worker, index) for index in range(job.workers)]
    _run(choices, folder, post, calls, own_loops=True)


def _run(
    choices: Choices,
    folder: RunFolder,
    post: hosting.Post,
    calls: Sequence[Callable[[str, str], None]],
    *,
    own_loops: bool,
    data_summary: str = "",
) -> None:
    # Users' scripts print to the same terminal, which a live display would garble.
    display = Display(live=not own_loops)
    gc.freeze()
    workers = processes.Workers(calls)

    async def supervise(master: Master, bound: Address) -> None:
        if master.trained:
            display.say(f"Training is over. Writing the results to {folder.path}.")
            return
        display.say(f"Training with {len(calls)} workers. Results go to {folder.path}.")
        if data_summary:
            display.say(data_summary)
        workers.release(str(bound), master.identity.token.reveal())
        while not (workers.all_exited or (workers.any_exited and not master.started)):
            await asyncio.sleep(0.05)
            workers.poll()
        # The last worker's goodbye may still be on its way.
        await asyncio.sleep(0.5 if master.started else 0)
        cause = "every worker has exited" if master.started else "a worker exited before joining"
        master.stop(workers.failure or Error(cause))

    master = None
    try:
        with outlets.never_blocking():
            master = Master(choices, folder, display, post.means)
            hosting.host(master, post, display, supervise)
        if master.trained:
            return
        # A script may have more to do after its loop.
        if own_loops:
            workers.wait()
    finally:
        workers.end(patiently=master is not None and master.started)
    if workers.failure:
        raise Error(f"the run finished, but {workers.failure}")


def _state_folder(run_folder: Path, index: int) -> Path:
    return run_folder / "workers" / str(index)


def _threads_each(job: Job) -> int:
    return max(1, usable_cores() // job.workers)


@outlets.never_blocking()
def _built_in_worker(
    job: Job,
    run_folder: Path,
    sources: Sources,
    shards: list[Shard],
    index: int,
    server: str,
    token: str,
) -> None:
    if not processes.FORKS:
        plugins.load(sources.plugins)
    # The master, in the same terminal, says all that a worker would.
    logging.getLogger("ef21").setLevel(logging.ERROR)
    working.use_threads(job, _threads_each(job))
    device = training.parse_device(sources.device)
    endpoint = Endpoint(Address.parse(server), Token.read(token))
    home = Home(_state_folder(run_folder, index), results=False)
    link = Link(endpoint, Introduction(index=index, built_in=True), home)

    def load(job: Job, _: int | None) -> Shard:
        return shards[index] if shards else load_shard(job, sources.data, sources.test_data, index)

    working.stop_on_signals(link)
    training.train(link, load, device)


def _command_worker(
    job: Job, run_folder: Path, command: list[str], index: int, server: str, token: str
) -> None:
    environment = {"OMP_NUM_THREADS": str(_threads_each(job)), **os.environ} | {
        "EF21_SERVER": server,
        "EF21_TOKEN": token,
        "EF21_INDEX": str(index),
        "EF21_WORKERS": str(job.workers),
        "EF21_STATE": str(_state_folder(run_folder, index).absolute()),
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
