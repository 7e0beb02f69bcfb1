"""A master as a process: its folder, its signals and what it prints."""

import asyncio
import gc
import shlex
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ef21.cli import outlets, serving
from ef21.cli.cores import master_threads
from ef21.cli.invitation import invitation
from ef21.cli.progress import Display, unit_of
from ef21.common import kernels
from ef21.common.errors import Error
from ef21.common.net.address import Address
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import Job
from ef21.common.storage.run_folder import RunFolder
from ef21.lab.training import parse_device
from ef21.server.core.admission import resolve_for_cluster
from ef21.server.core.founding import Means
from ef21.server.master import Master
from ef21.server.storage import checkpoints
from ef21.server.storage.weights_file import WeightsFile
from ef21.server.transport import listener

Companion = Callable[[Master, Address], Awaitable[None]]
"""Runs beside a master from the moment it listens, and is cancelled when it ends."""


@dataclass(frozen=True)
class Post:
    """Where a master listens, what it has there, and what it offers."""

    address: Address
    means: Means
    insecure: bool = False
    prometheus: Address | None = None
    stay: bool = False
    """It goes on serving its folder after the run."""


def gather_means(weights: Path | None, device: str = "cpu") -> Means:
    """Check the file and the device before anything starts."""
    file, chosen = WeightsFile(weights) if weights else None, parse_device(device)
    kernels.backend_for(torch.empty(0, device=chosen))
    return Means(file, chosen, master_threads())


def expected_job(choices: Choices, out: Path | None) -> Job:
    """Check the settings before anything starts, and return the job of built-in workers."""
    stored = checkpoints.stored_choices(RunFolder(out)) if out else {}
    return resolve_for_cluster(stored | choices, built_in=True)


@outlets.never_blocking()
def serve(choices: Choices, out: Path | None, post: Post, advertised: Address | None) -> None:
    expected_job(choices, out)
    listener.require_free(post.address)
    display, insecure = Display(), post.insecure
    folder = RunFolder.claim(out)
    if post.stay and (ending := serving.finished_run(folder, choices)):
        with serving.prometheus(post.prometheus, folder, display):
            asyncio.run(
                serving.keep_serving(folder, ending, post.address, display, insecure=insecure)
            )
        return
    master = Master(choices, folder, display, post.means)

    async def invite(master: Master, bound: Address) -> None:
        workers = master.coordinator.lobby.stated.workers
        display.say(
            f"Listening on {bound} {'in plain text' if insecure else 'with TLS'}, for {workers} "
            f"workers. Results go to {folder.path}.\n"
            + invitation(bound, advertised, folder.token, insecure=insecure)
        )

    host(master, post, display, invite)


def host(master: Master, post: Post, display: Display, companion: Companion) -> None:
    """Run a master to its end, print the closing table, and raise unless the run is done."""

    async def until_ended() -> Error | None:
        loop = asyncio.get_running_loop()

        def stop(number: int) -> None:
            signal.signal(number, signal.SIG_DFL)
            master.stop()
            display.say("Stopping. Press Ctrl-C again to quit without saving.")

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)
        bound = master.listen(post.address, insecure=post.insecure)
        beside = asyncio.ensure_future(companion(master, bound))
        try:
            summary, error = await asyncio.to_thread(master.run)
        finally:
            beside.cancel()
            display.close()
        if summary.rounds:
            display.conclude(summary, master.folder)
        if summary.status == "stopped":
            return Error(
                f"stopped after {unit_of(summary)} {summary.rounds}; to resume, run the same "
                f"command with --out {shlex.quote(str(master.folder.path))}"
            )
        if post.stay:
            await serving.keep_serving(
                master.folder, summary, bound, display, insecure=post.insecure
            )
        return error

    listener.allow_many_connections()
    # Otherwise each full collection walks all of torch, and stalls a round.
    gc.freeze()
    # A round holds a few dozen objects for each worker, which need no collector to be freed.
    gc.set_threshold(50_000)
    with serving.prometheus(post.prometheus, master.folder, display):
        if error := asyncio.run(until_ended()):
            raise error
